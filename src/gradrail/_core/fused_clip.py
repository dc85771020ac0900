"""A guard and a clip in one kernel."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch

from gradrail._backends.choice import first_choice
from gradrail._backends.per_leaf import Shrunk
from gradrail._backends.scalars import below_the_peak, read_fields
from gradrail._base import trees
from gradrail._base.numbers import INF, Flag, Number
from gradrail._base.torch_internals import is_eager
from gradrail._base.trees import State, Tree
from gradrail._core.rule import Rule


class FusedClip(Protocol):
    def __call__(self, tree: Tree, states: list[State], kernel: Any = None) -> bool | None:
        """Runs a row in place, replaces the first few states, and says whether the step is kept.

        If the kernel declines, it returns None and changes nothing. `kernel` stands in for the
        backend's `clip_by_norm`, and then `tree` is its `Job`.
        """


class _Measured:
    """Stands in for leaves whose finite norm a kernel has found, and notes what rules decide."""

    def __init__(self, norm: float, by_leaf: bytearray, tree: Tree, kernel: Any) -> None:
        self.whole, self._by_leaf, self._tree = norm, by_leaf, tree[0][0] if kernel else tree
        self.keep: Flag = True
        self.limit: Number = INF

    def norm(self, per: str = "tree", detach: bool = False) -> Number:
        if per == "tree":
            return self.whole
        magnitudes, totals = np.frombuffer(self._by_leaf).reshape(-1, 2).T
        norms = torch.from_numpy(magnitudes * np.sqrt(totals))  # only `monitor` asks, with p = 2
        flat = trees.flatten(self._tree)
        if len(flat) == len(norms):
            return norms
        present = torch.tensor([leaf is not None for leaf in flat], device=norms.device)
        return norms.new_zeros(len(flat)).masked_scatter_(present, norms)

    def shrink_to_(self, limit: Number, detach: bool = False) -> Shrunk:
        self.limit, clipped = limit, type(limit) is float and self.whole > limit
        return self.whole, limit / self.whole if clipped else 1.0, clipped, True

    def is_finite(self, per: str = "tree") -> bool:
        return True

    def keep_if_(self, condition: Flag) -> None:
        self.keep = condition


def _advanced(rule: Rule, state: State, grads: _Measured) -> State:
    """A rule's next state. Between two peaks a monitor's needs no leaf's norm, and no Python."""
    fields = rule.name == "monitor" and below_the_peak(rule.fields_of(state), grads.whole)
    return {rule.name: fields} if fields else rule.advance(state, grads)


def constant_norm(rules: list[Rule]) -> FusedClip | None:
    """The kernel makes the metrics too: on a small tree, calling `apply` would add half again."""
    clip, backend, otherwise = rules[-1], first_choice(), decided_limit(rules)
    if clip.constants is None or "max_norm" not in clip.constants:
        return None
    p, limit, last = clip.settings.norm_type, clip.constants["max_norm"], len(rules) - 1
    guards = [index for index in range(last) if rules[index].name == "skip_nonfinite"]
    monitors = [index for index in range(last) if index not in guards]

    def run(tree: Tree, states: list[State], kernel: Any = None) -> bool | None:
        for index in guards:
            if not is_eager():  # the kernel would decline, and the read cannot be traced
                return None
            # A finite step changes the guard's state only if the step before was skipped.
            if read_fields(rules[index].fields_of(states[index]))["skipped"] is not False:
                return otherwise(tree, states, kernel)
        old = clip.fields_of(states[last])
        if monitors:
            return watched(tree, states, kernel, old)
        fields = (kernel or backend.clip_by_norm)(tree, p, limit, old)
        if fields is None:
            return None
        states[last] = {clip.name: fields}
        return True

    def watched(tree: Tree, states: list[State], kernel: Any, old: Any) -> bool | None:
        following = list(states)

        def limit_for(norm: float, by_leaf: bytearray) -> Number:
            grads = _Measured(norm, by_leaf, tree, kernel)
            for index in monitors:
                following[index] = _advanced(rules[index], states[index], grads)
            return limit

        fields = (kernel or backend.clip_by_norm)(tree, p, limit_for, old)
        if fields is None:
            return None
        states[: last + 1] = *following[:last], {clip.name: fields}
        return True

    return run


def constant_bound(rules: list[Rule]) -> FusedClip | None:
    (rule,), backend = rules, first_choice()
    if rule.constants is None or "bound" not in rule.constants:
        return None
    bound = rule.constants["bound"]

    def run(tree: Tree, states: list[State], kernel: Any = None) -> bool | None:
        rule.fields_of(states[0])
        clamped = backend.clip_by_value(tree, bound)
        if clamped is None:
            return None
        states[0] = rule.advance(states[0], SimpleNamespace(clamp_=lambda low, high: clamped))
        return True

    return run


def decided_limit(rules: list[Rule]) -> FusedClip:
    """The rules run between the kernel's two passes, and give it the limit."""
    p, backend = rules[0].settings.norm_type, first_choice()

    def run(tree: Tree, states: list[State], kernel: Any = None) -> bool | None:
        following, keep = states[: len(rules)], True

        def limit_for(norm: float, by_leaf: bytearray) -> Number | None:
            nonlocal keep
            grads = _Measured(norm, by_leaf, tree, kernel)
            for index, rule in enumerate(rules):
                following[index], keep = _advanced(rule, states[index], grads), grads.keep is True
                if not keep:
                    return False if grads.keep is False else None
            return grads.limit

        if (kernel or backend.clip_by_norm)(tree, p, limit_for) is None:
            return None
        states[: len(rules)] = following
        return keep

    return run
