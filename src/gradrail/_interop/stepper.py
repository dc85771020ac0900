"""The inside of `Optimizer`."""

from __future__ import annotations

import contextlib
import operator
from typing import Any

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.interrupts import uninterrupted
from gradrail._base.numbers import move
from gradrail._base.torch_internals import is_eager, is_priming
from gradrail._interop import meanings
from gradrail._interop.amp import Scaling
from gradrail._interop.dropins import gradients_of
from gradrail._interop.follower import Follower
from gradrail._interop.groups import Groups, as_tree
from gradrail._interop.holder import has_no_rate
from gradrail._tensors import shards
from gradrail._tensors.arithmetic import ByLeaf, working_dtype
from gradrail._tensors.call import Overrides
from gradrail._tensors.leaves import Leaves
from gradrail._tracing.inputs import Given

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
        known: dict[Any, Any] = {}
        # The kernel checks every leaf anyway, so only if it declines are they looked at here.
        if not self._step_quickly(extras, overrides, known, factor):
            before = self.fixed
            self.refresh(groups)
            self._add_remainders()  # of a model that has just been cast
            # A new state takes the route of later steps, so that one step readies a CUDA graph.
            if self.fixed is before or not self._step_quickly(extras, overrides, known, factor):
                self._step_by_rules(extras, overrides, known, factor)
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

    def _step_quickly(
        self, extras: dict[str, Any], overrides: Overrides, known: Any, factor: Tensor | None
    ) -> bool:
        if self.flat_shards:
            return False
        grads = as_tree(list(map(_GRAD, self.params)), self.keys)
        given = Given(grads, self.tree, self.state, extras, overrides, known)
        mode = self._mode
        if factor is not None:
            # A norm that the ranks shared could not serve the rules, which get unscaled copies.
            if shards.any_in(self.params):
                return False
            given.factor = factor, 1.0
            widened = tuple((index, torch.float32) for index in _in_fp16(self.params))
            mode = mode._replace(has_factor=True, rounded_to=widened)
        # One call of the CPU kernel cannot be interrupted. A device's step is several.
        with contextlib.nullcontext() if self._is_on_host else uninterrupted():
            done = self.runner.quick_step(given, mode)
            if done:
                if done[0] is not given.state:
                    self.fixed.become(done[0])
                self.keeps = list(done[1])
        return done is not None

    def _step_by_rules(
        self, extras: dict[str, Any], overrides: Overrides, known: Any, factor: Tensor | None
    ) -> None:
        flat = gradients_of(self.params)
        if factor is not None:
            flat = [
                x if x is None else x.to(working_dtype(x)) * move(factor, x.device) for x in flat
            ]
        grads = as_tree(flat, self.keys)
        call = self.call(extras)
        call.overrides = overrides
        call.is_an_optimizers = True
        call.rounding = rounding = self._mode.rounding
        call.counts = [trees.at(self.state, path) for path in rounding.counts] if rounding else []
        call.known = known if is_eager() else None
        with torch.no_grad(), uninterrupted():
            moved, state = self.runner.checked_step(
                grads, self.runner.stage.unpack(self.state), call
            )
            for param, result in zip(self.params, trees.flatten(moved), strict=True):
                if result is not None and result is not param:
                    param.copy_(result)
            self.fixed.become(state)
            self.keeps = call.keeps

    def step_scaled(self, groups: Groups, extras: dict[str, Any], scaling: Scaling) -> bool:
        """Does a `GradScaler`'s work and steps, unless it returns False for an overflow."""
        self.refresh(groups)
        call = self.call(extras)
        call.skips_as_none = call.waits = True
        leaves = Leaves(as_tree(gradients_of(self.params), self.keys), call)
        with torch.no_grad():
            if self.overflowed(leaves, scaling):
                self.become(self.run(leaves, scaling, overflowed=True), leaves)
                self.keeps = [False]
                self._after_a_step()
                return False
            self.overflows.judge(False, scaling, leaves, self.state)
        # In fp16 a small gradient would not survive its unscaling, so there that comes last.
        factor = scaling.inverse(leaves.device) if _in_fp16(self.params) else None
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


def _in_fp16(params: list[Tensor]) -> list[int]:
    """The indices of the parameters whose gradients are fp16."""
    return [i for i, x in enumerate(params) if x.grad is not None and x.grad.dtype == torch.float16]
