"""What the clippers share: the rule around a step function, and their metrics."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from gradrail._backends.choice import check_backend
from gradrail._backends.interface import Factor
from gradrail._base import checks
from gradrail._base.numbers import Number
from gradrail._base.protocol import State, Tree
from gradrail._core.fields import Blanks, Fields, Values, read, written
from gradrail._core.rule import Rule
from gradrail._tensors.leaves import Leaves


class Clipper(Rule):
    """A rule that wraps no other.

    Args:
        init: Returns the first fields.
        step: Rewrites the leaves and returns the fields that changed.
        check: Raises on leaves or fields that do not fit, before anything is written.
        reshape: What `step` does to the shapes of the leaves, if anything.
        shortcut: Does `step` in place on a bare tree, or returns None without writing. It is
            not used if `may_fail`, so it can take thresholds to be constants.
    """

    def __init__(
        self,
        init: Callable[[Blanks], Fields],
        step: Callable[[Leaves, Values], Values],
        backend: str,
        *,
        check: Callable[[Leaves, Fields], object] | None = None,
        reshape: Callable[[Leaves], None] | None = None,
        shortcut: Callable[[Tree, Fields], Values | None] | None = None,
        norm_type: float | None = None,
        process_group: Any = None,
        may_fail: bool = False,
    ) -> None:
        self._init, self._step, self._check, self._reshape = init, step, check, reshape
        self._backend = check_backend(backend)
        plain = backend == "auto" and process_group is None and not may_fail
        self._shortcut = shortcut if plain else None
        self.process_group = checks.process_group(process_group)
        self.norm_type, self.may_fail, self.reshapes = norm_type, may_fail, reshape is not None

    def init(self, params: Tree) -> State:
        return {self.name: self._init(Blanks(params))}

    def check(self, leaves: Leaves, state: State) -> None:
        super().check(leaves, state)
        leaves.bind(self._backend)
        if self._check:
            self._check(leaves, state[self.name])

    def reshape(self, leaves: Leaves) -> None:
        if self._reshape:
            self._reshape(leaves)

    def apply(self, leaves: Leaves, state: State) -> State:
        fields, host = state[self.name], leaves.bind(self._backend).host
        return {self.name: written(fields, self._step(leaves, read(fields, host)), host)}

    def shortcut(self, updates: Tree, state: State) -> State | None:
        name = self.name
        if self._shortcut is None or not self.owns(state):
            return None
        changed = self._shortcut(updates, state[name])
        return None if changed is None else {name: written(state[name], changed, True)}


def clip_fields(new: Blanks) -> Fields:
    """The fields of any clipper. `_step` counts applied steps, for schedules."""
    return {"clipped": new.flag(), "clipped_steps": new.count(), "_step": new.count()}


def scale_fields(new: Blanks) -> Fields:
    """The fields of a clipper that scales."""
    return {"scale": new.metric(1.0), **clip_fields(new)}


def norm_fields(new: Blanks) -> Fields:
    """The fields of a clipper that scales and knows the global norm."""
    return {"norm": new.metric(), **scale_fields(new)}


def report(state: Values, clipped: Number, applied: Number, **more: Number) -> Values:
    """The next values of `clip_fields`, and `more`."""
    more["clipped"], more["clipped_steps"] = clipped, state["clipped_steps"] + clipped
    more["_step"] = state["_step"] + applied
    return more


def strongest(factor: Factor) -> tuple[Number, Number]:
    """The smallest of a vector of factors, and whether any of them clips."""
    values = factor.value.detach()
    return torch.cat([values, values.new_ones(1)]).amin(0), factor.clipped.any()
