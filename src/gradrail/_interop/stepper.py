"""The inside of `Optimizer`."""

from __future__ import annotations

import contextlib
import operator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradrail._base import trees
from gradrail._base.devices import is_host
from gradrail._base.interrupts import uninterrupted
from gradrail._base.torch_internals import is_eager
from gradrail._core.transformation import Pair, stage_of
from gradrail._interop import by_parameter, meanings
from gradrail._interop.amp import Scaling
from gradrail._interop.by_parameter import ByParameter
from gradrail._interop.dropins import gradients_of
from gradrail._interop.groups import Groups, as_tree, listed, parameters_of
from gradrail._interop.holder import Holder, are_same, has_no_rate
from gradrail._interop.options import Options
from gradrail._tensors.leaves import Leaves
from gradrail._tracing.inputs import Given

_GRAD = operator.attrgetter("grad")
_SHAPE = operator.attrgetter("shape")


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
        is_reshaped = self._unchecked and list(map(_SHAPE, self._unchecked)) != self._shapes
        if is_reshaped or self.view is not None or not are_same(listed(groups), self._members):
            self.refresh(groups)
        if self._foreign_version is not None:
            self._check_meanings(groups)
        if self._is_new and has_no_rate(groups) and self.largest(self.params) == 0:
            return  # a step that is only meant to make the first state, which exists already
        self._is_new = False
        grads = as_tree(list(map(_GRAD, self.params)), self.keys)
        overrides = self.options.overrides(groups, self.params)
        # The kernel checks every leaf anyway, so only if it declines are they looked at here.
        given = Given(grads, self.tree, self.state, extras, overrides, {})
        if not self.flat_shards and self._step_quickly(given):
            return
        self.refresh(groups)
        grads, call = as_tree(gradients_of(self.params), self.keys), self.call(extras)
        call.overrides = overrides
        call.is_an_optimizers = True
        call.known = given.known if is_eager() else None
        with torch.no_grad(), uninterrupted():
            moved, state = self.runner.checked_step(
                grads, self.runner.stage.unpack(self.state), call
            )
            for param, result in zip(self.params, trees.flatten(moved), strict=True):
                if result is not None and result is not param:
                    param.copy_(result)
            self.fixed.become(state)
            self.keeps = call.keeps

    def _step_quickly(self, given: Given) -> bool:
        # One call of the CPU kernel cannot be interrupted. A device's step is several.
        with contextlib.nullcontext() if self._is_on_host else uninterrupted():
            done = self.runner.quick_step(given, owns_state=True)
            if done:
                if done[0] is not given.state:
                    self.fixed.become(done[0])
                self.keeps = list(done[1])
        return done is not None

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
        options = self.options.resumed_from(by_parameter.version_in(given))
        if strict:
            options.accept(groups)
        options.forget()
        options.overrides(groups, params)
        active = [
            param
            if param.requires_grad
            or param.grad is not None
            or by_parameter.has_own_entries(given.get(param, {}))
            else None
            for param in params
        ]
        self.adopt(params, active, names, given, strict)
        self.options, self.version = options, meanings.record_of(options.meanings)
        self._unchecked = _without_moments(self.split())
        self._shapes = list(map(_SHAPE, self._unchecked))
        self._is_on_host = all(is_host(param.device) for param in params)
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


def _without_moments(view: ByParameter) -> list[Tensor]:
    """The parameters that have a state in which a kernel would not notice a change of shape."""

    def is_a_moment(entry: Any, param: Tensor) -> bool:
        return isinstance(entry, Tensor) and entry.dim() > 0 and entry.shape == param.shape

    return [
        param
        for param, entries in view.items()
        if by_parameter.has_own_entries(entries)
        and not any(is_a_moment(entry, param) for entry in entries.values())
    ]


def _contents(view: ByParameter) -> list[Any]:
    return [
        x for param, entries in view.items() for entry in entries.values() for x in (param, entry)
    ]
