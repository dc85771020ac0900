"""The inside of `Optimizer`."""

from __future__ import annotations

import contextlib
import operator
from typing import Any

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.interrupts import uninterrupted
from gradrail._rule.runner import Runner
from gradrail._tensors.arithmetic import ByLeaf
from gradrail._tensors.call import Call, Overrides
from gradrail._torch import meanings
from gradrail._torch.amp import Scaling
from gradrail._torch.callers import is_priming
from gradrail._torch.dropins import gradients_of
from gradrail._torch.follower import Follower
from gradrail._torch.groups import Groups
from gradrail._torch.holder import has_no_rate

_GRAD = operator.attrgetter("grad")


class Stepper(Follower):
    """Takes the steps."""

    def begin_to_evaluate(self, groups: Groups) -> None:
        if not self.evaluation.is_on:
            with torch.inference_mode(False):
                self.refresh(groups)
            self.evaluation.begin(self.state, self.tree)

    def end_evaluating(self) -> None:
        if self.evaluation.is_on:
            self.evaluation.end(self.state, self.tree)

    def step(self, groups: Groups, extras: dict[str, Any], factor: Tensor | None = None) -> None:
        """Takes a step, with the gradients times any `factor`, which is applied in float32."""
        if self._has_changed_unseen(groups):
            self.refresh(groups)
        if self._foreign_version is not None:
            self._check_meanings(groups)
        if (self._is_new or self._seemed_empty) and self._is_primed(groups):
            self.refresh(groups)
            self.show([param for param in self.params if param.grad is not None])
            return
        overrides = self._arrangement.overrides(groups)
        if overrides is None:
            self.refresh(groups)
            overrides = self._arrangement.overrides(groups)
        if self.estimates.paths:
            self.estimates.require_unset(groups, self.state)
        self._is_new = False
        self.has_stepped = True
        self._add_remainders()
        call = self._call(list(map(_GRAD, self.params)), extras, overrides)
        # The kernel checks every leaf anyway, so only if it declines are they looked at here.
        if not self._step_as_one_program(call, factor):
            before = self.fixed
            self.refresh(groups)
            self._add_remainders()  # of a model that has just been cast
            earlier = call
            call = self._call(gradients_of(self.params), extras, overrides)
            call.known = earlier.known
            if self.fixed is before and earlier.value is not None:
                call.tensors().norms = earlier.value.norms  # for which the ranks have met
            # A new state takes the route of later steps, so that one step readies a CUDA graph.
            if self.fixed is before or not self._step_as_one_program(call, factor):
                self._step_by_segments(call, factor)
        if self.estimates.paths:
            self.estimates.show(groups, self.state)
        if self.live.is_out or self.state is not self._shown_state:
            self._after_a_step()

    def _add_remainders(self) -> None:
        if self.remainders.waiting:
            self.remainders.add_to_the_weights()

    def rates_differ(self) -> bool:
        """Whether the groups have given some rule a rate for each leaf."""
        rates = [own["lr"][0] for own in self._arrangement.last_read.values() if "lr" in own]
        return any(isinstance(rate, ByLeaf) for rate in rates)

    def _is_primed(self, groups: Groups) -> bool:
        """Whether this step is only meant to make the first state, which needs none."""
        self._seemed_empty = False
        if not has_no_rate(groups):
            return False
        return is_priming() or (self._is_new and bool(self.largest(self.params) == 0))

    def _call(self, grads: list[Any], extras: dict[str, Any], overrides: Overrides | None) -> Call:
        call = self.call(grads, extras)
        call.overrides = overrides
        call.are_grads = True
        call.rounding = self._rounding
        return call

    def _runner_for(self, call: Call, factor: Tensor | None) -> Runner:
        return self.runner if factor is None else self.scaled_runner(call, factor, False, True)

    def _step_as_one_program(self, call: Call, factor: Tensor | None) -> bool:
        # One call of the CPU kernel cannot be interrupted. A device's step is several.
        with contextlib.nullcontext() if self._is_on_host else uninterrupted():
            outcome = self._runner_for(call, factor).as_one_program(call, "params")
            if outcome:
                self.become(outcome)
        return outcome is not None

    def _step_by_segments(self, call: Call, factor: Tensor | None) -> None:
        with torch.no_grad(), uninterrupted():
            outcome = self._runner_for(call, factor).by_segments(call, "params")
            for param, result in zip(self.params, trees.flatten(outcome.tree), strict=True):
                if result is not None and result is not param:
                    param.copy_(result)
            self.become(outcome)

    def step_scaled(self, groups: Groups, extras: dict[str, Any], scaling: Scaling) -> bool:
        """Does a `GradScaler`'s work and steps, unless it returns False for an overflow."""
        self.refresh(groups)
        call = self._call(gradients_of(self.params), extras, None)
        with torch.no_grad():
            if self.overflowed(call, scaling):
                self.run(call, "gradients", scaling, overflowed=True)
                self._after_a_step()
                return False
            self.overflows.judge(False, scaling, call.tensors(), self.state)
        # In fp16 a small gradient would not survive its unscaling, so there that comes last.
        is_in_fp16 = any(x.dtype == torch.float16 for x in call.tensors().tensors.values())
        factor = scaling.inverse(call.tensors().device) if is_in_fp16 else None
        if factor is None:
            self.undo(scaling)
        self.step(groups, extras, factor)
        if factor is not None:
            self.undo(scaling)
        return True

    def _check_meanings(self, groups: Groups) -> None:
        """For a checkpoint that was assigned to the state, as `ZeroRedundancyOptimizer` does."""
        own = [group for group in groups if self.lineup.own(group) is None]
        meanings.require_same(own, self._foreign_version, self.lineup.options.meanings)
        self._foreign_version = None
