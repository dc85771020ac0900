"""Runs a row of stages by the plan: each segment as a program, and the rest on tensors."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradrail._base.devices import is_host
from gradrail._base.torch_internals import is_computed
from gradrail._base.trees import State
from gradrail._program.entries import every_leaf
from gradrail._rule.context import Flow, Output, Row
from gradrail._rule.eager import Eager
from gradrail._rule.ending import end
from gradrail._rule.outcome import Outcome, filled_in, with_holes
from gradrail._rule.planner import Planner
from gradrail._rule.tracer import Mode
from gradrail._targets.choice import Target, differentiating_target, target_for
from gradrail._tensors import arithmetic, shards, sparse
from gradrail._tensors.call import Call
from gradrail._tensors.presence import Presence
from gradrail._tensors.tensors import Tensors


class Segments(Eager):
    """A program reads the state as the call got it, and what it changes joins the next state."""

    def __init__(self, call: Call, given: Tensors, backend: str, planner: Planner) -> None:
        super().__init__(call, given, backend)
        self._planner = planner
        self._has_ended = False

    def run(self, row: Row, flow: Flow, output: Output | None = None) -> Flow:
        """With an `output`, the row is the outermost one, and its last program may end the step."""
        if self.is_checking:
            return super().run(row, flow)
        start = 0
        while start < len(row) and flow.presence.keep is not False:
            attempt = partial(self._attempt, row[start:], flow, output)
            segment = self._planner.segment(row, start, attempt)
            flow = segment.found or self.run_one(*row[start], flow)
            start = max(segment.stop, start + 1)
        return flow

    def run_to_the_end(self, row: Row, flow: Flow, output: Output) -> Flow:
        flow = self.run(row, flow, output)
        if flow.presence.keep is False:
            return flow
        if output == "params" and not self._has_ended and self.may_write_early([]):
            self._attempt([], flow, output, [], self._backend, True)
        if not self._has_ended:
            end(self, flow, output)
        return flow

    def _attempt(
        self, rest: Row, flow: Flow, output: Output | None, row: Row, backend: str, is_last: bool
    ) -> Any:
        """Runs some stages, which are the first of the `rest`, as a program if there is one."""
        stages = [inner for stage, _ in row for inner in stage.walk()]
        following = rest[len(row)][0] if len(rest) > len(row) else None
        found = self._mode_for(flow, stages, backend, output if is_last else None, following)
        if found is None:
            return None
        outcome = self._planner.programs(row).run(*found)
        if not isinstance(outcome, Outcome):
            return outcome
        self.finished(stages)
        return self._after(outcome, flow, found[1])

    def _mode_for(
        self, flow: Flow, stages: list[Any], backend: str, output: Output | None, following: Any
    ) -> tuple[Call, Mode] | None:
        """The arguments of a program for some stages, unless no target could run one just now."""
        updates: Tensors = flow.updates
        is_pure = self.differentiates or updates.has_slopes()
        target = _target_for(flow, backend, is_pure)
        if target is None or not updates.tensors or self.is_lazy_for(updates):
            return None
        # A program would take the rows that the updates list for those of the gradients.
        has_lazy = any(stage.is_lazy for stage in stages)
        if has_lazy and not sparse.list_the_same(updates.tensors, updates.as_passed()):
            return None
        overwrites = not is_pure and self.may_write_early(stages)
        are_callers = overwrites and self._are_the_callers(updates)
        if output == "params" and not (overwrites and self._are_plain_leaves(updates)):
            output = None
        if is_pure or (output in ("gradients", "factor") and not are_callers):
            output = None
        if output is None:
            # Later stages would get half-precision results rounded, and so round them twice.
            is_exact = getattr(following, "rounds_its_input", False) or all(
                leaf.itemsize >= 4 for leaf in updates.tensors.values()
            )
            output = "gradients" if are_callers and is_exact else "new"

        call = copy.copy(self.call)
        call.updates = updates.tree()
        call.value = updates
        call.receipt = []
        passed = updates.as_passed()
        call.shown = [passed.get(index) for index in range(updates.count)]
        call.incoming = []
        incoming = with_holes(flow.presence, flow.weight, call.incoming)
        unlike = [(i, x.dtype) for i, x in passed.items() if x.dtype != updates.tensors[i].dtype]
        if any(dtype.itemsize == 1 for _, dtype in unlike):  # no target rounds to float8
            return None
        origin = updates.origin
        return call, Mode(
            output,
            target,
            has_params=call.params is not None,
            across_ranks=_are_shards(updates),
            rounding=call.rounding if output == "params" else None,
            are_grads=call.are_grads,
            is_whole=False,
            is_pure=is_pure,
            overwrites_moments=overwrites,
            overwrites_updates=are_callers,
            are_constant=self.overwrites() or not torch.is_grad_enabled(),
            leaves=None if updates.leaves == every_leaf(origin.count) else updates.leaves,
            rounded_to=tuple((index, dtype.to_real()) for index, dtype in unlike),
            incoming=None if incoming == (Presence(), None) else incoming,
            remainders=flow.remainders,
        )

    def _are_the_callers(self, updates: Tensors) -> bool:
        own = self.overwritable()
        return all(own.get(index) is leaf for index, leaf in updates.tensors.items())

    @staticmethod
    def _are_plain_leaves(updates: Tensors) -> bool:
        params = updates.origin.flat_params()
        return not any(is_computed(params[index]) for index in updates.tensors)

    def _after(self, outcome: Outcome, flow: Flow, mode: Mode) -> Flow:
        """The flow that a program has left."""
        ending = outcome.ending
        self.state = _merged(self.state, self.call.state, outcome.state)
        self.seen |= ending.seen
        self.exports += outcome.exports
        self.differentiates |= mode.is_pure
        updates: Tensors = flow.updates
        if outcome.news is not None:
            news = dict(sorted((updates.part(ending.passing).tensors | outcome.news).items()))
            gradients = updates.as_passed()
            if ending.is_unrounded:
                gradients = news | arithmetic.widened_sparse(gradients)
            updates = Tensors(updates.origin, news, ending.leaves, gradients)
        elif not ending.is_unchanged:
            updates = updates.part(ending.leaves)
        presence, weight = filled_in(ending.form, outcome.values)
        if mode.output in ("params", "updates", "factor"):
            self._has_ended = True
            self.results = {} if mode.output == "params" else updates.rounded().tensors
        return self.settled(Flow(updates, presence, weight, flow.remainders))


def _target_for(flow: Flow, backend: str, is_pure: bool) -> Target | None:
    updates: Tensors = flow.updates
    if not is_pure:
        return target_for(updates.device, backend)
    is_certain = not isinstance(flow.presence.keep, Tensor) and all(
        case.keep is False for case in flow.presence.exceptions
    )
    is_local = is_host(updates.device) and not updates.spans_ranks()
    return differentiating_target(backend) if is_certain and is_local else None


def _are_shards(updates: Tensors) -> bool:
    origin = updates.origin
    return (
        origin.flat_shards is not None
        or bool(origin.sharded_params())
        or shards.any_in(updates.tensors)
    )


def _merged(latest: State, first: State, other: State) -> State:
    """One state with the changes that two others have each made to the first."""
    if other is first:
        return latest
    if latest is first:
        return other
    if isinstance(first, dict):
        return {key: _merged(latest[key], first[key], other[key]) for key in first}
    return type(first)(map(_merged, latest, first, other))
