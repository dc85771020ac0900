"""The inside of `Optimizer`."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradrail._base import trees
from gradrail._core.transformation import Pair, stage_of
from gradrail._interop import by_parameter, meanings
from gradrail._interop.amp import Scaling
from gradrail._interop.by_parameter import ByParameter
from gradrail._interop.dropins import gradients_of
from gradrail._interop.groups import Groups, as_tree, listed, parameters_of
from gradrail._interop.holder import Holder, are_same, has_no_rate
from gradrail._interop.options import Options
from gradrail._tensors.leaves import Leaves

_GRAD = operator.attrgetter("grad")


class Stepper(Holder):
    """Takes the steps.

    Attributes:
        view: The state by parameter, if anyone has asked for it since the last step. Trainers move
            it between devices by editing that, so edits are taken over.
    """

    def __init__(self, tx: Pair) -> None:
        self.tx, self.options = tx, Options(stage_of(tx, "tx"))
        super().__init__(self.options.stage)
        self.version = meanings.record_of(self.options.meanings)
        self._foreign_version: Any = None
        self.view: ByParameter | None = None
        self._unedited: list[Any] | None = None
        self._members: list[Tensor] = []
        self._is_new = True

    def step(self, groups: Groups, extras: dict[str, Any]) -> None:
        if self.view is not None or not are_same(listed(groups), self._members):
            self.refresh(groups)
        if self._foreign_version is not None:
            self._check_meanings(groups)
        if self._is_new and has_no_rate(groups) and self.largest(self.params) == 0:
            return  # a step that is only meant to make the first state, which exists already
        self._is_new = False
        grads = as_tree(list(map(_GRAD, self.params)), self.keys)
        overrides = self.options.overrides(groups, self.params)
        # The kernel checks every leaf anyway, so only if it declines are they looked at here.
        parts = list(self.fixed.parts)
        if not (extras or self.flat_shards):
            kept = self.runner.fused_step(self.tree, grads, parts, overrides)
            if kept is not None:
                self.fixed.become_parts(parts)
                self.keeps = [kept]
                return
        self.refresh(groups)
        grads, call = as_tree(gradients_of(self.params), self.keys), self.call(extras)
        call.overrides = overrides
        call.is_an_optimizers = True
        with torch.no_grad():
            moved, state = self.runner.checked_step(grads, list(self.fixed.parts), call)
            for param, result in zip(self.params, trees.flatten(moved), strict=True):
                if result is not None and result is not param:
                    param.copy_(result)
            self.fixed.become(state)
        self.keeps = call.keeps

    def screen(self, groups: Groups, extras: dict[str, Any], scaling: Scaling) -> bool:
        """Does a `GradScaler`'s work, and says whether to go on and step."""
        self.refresh(groups)
        call = self.call(extras)
        call.skips_as_none = call.waits = True
        leaves = Leaves(as_tree(gradients_of(self.params), self.keys), call)
        with torch.no_grad():
            if self.overflowed(leaves, scaling):
                self.become(self.run(leaves, scaling, overflowed=True), leaves)
                self.keeps = [False]
                return False
            self.overflows.judge(False, scaling, leaves, self.state)
            self.undo(scaling)
        return True

    def refresh(self, groups: Groups) -> None:
        """Follows any change to the parameters or the view."""
        if not self._is_current(groups):
            given = self.view if self.view is not None else self.split() if self.fixed else {}
            self.start(groups, given, strict=False)
        self.view = self._unedited = None

    def shown(self, groups: Groups) -> ByParameter:
        if self.view is None or not self._is_current(groups):
            self.refresh(groups)
            self.view = self.split()
            self._unedited = _contents(self.view)
        return self.view

    def start(self, groups: Groups, given: ByParameter, strict: bool) -> None:
        """Starts a state for the groups' parameters, and fills it from another."""
        params, names = parameters_of(groups)
        self.options.forget()
        self.options.overrides(groups, params)
        active = [
            param
            if param.requires_grad
            or param.grad is not None
            or by_parameter.has_own_entries(given.get(param, {}))
            else None
            for param in params
        ]
        self.adopt(params, active, names, given, strict)
        if strict:
            self._foreign_version = None
        elif by_parameter.version_in(given) not in (None, self.version):
            self._foreign_version = by_parameter.version_in(given)
        self._members, self._is_new = list(listed(groups)), self._is_new and not strict
        self.view = self._unedited = None

    def _check_meanings(self, groups: Groups) -> None:
        """For a checkpoint that came through the view, as `ZeroRedundancyOptimizer` loads one."""
        defaults = [self.options.defaults] * len(groups)
        meanings.require_same(groups, self._foreign_version, defaults, self.options.meanings)
        self.options.accept(groups)
        self._foreign_version = None

    def _is_current(self, groups: Groups) -> bool:
        if self.state is None or not are_same(listed(groups), self._members):
            return False
        if self.view is not None and not (
            self._unedited and are_same(_contents(self.view), self._unedited)
        ):
            return False
        pairs = zip(self.params, self.active, strict=True)
        asleep = [param for param, own in pairs if own is None and not is_lazy(param)]
        woken = any(param.requires_grad or param.grad is not None for param in asleep)
        return not woken and self.is_for(self.params)


def _contents(view: ByParameter) -> list[Any]:
    return [
        x for param, entries in view.items() for entry in entries.values() for x in (param, entry)
    ]
