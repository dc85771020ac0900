"""Runs stages one after another: each stretch between two barriers in the kernel, if it can be."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from gradrail._backends.choice import runs_pure_programs
from gradrail._backends.targets import NATIVE, Target, target_for
from gradrail._base.devices import is_host
from gradrail._base.torch_internals import allows_custom_backward, is_computed, on_host_if_shared
from gradrail._base.trees import State
from gradrail._core.fused import Fused, Mode, Output, Result
from gradrail._core.pure import Pure, all_have_history
from gradrail._core.stage import Planned, Stage
from gradrail._program.entries import leaf_set, members
from gradrail._program.program import MOST_PARTS
from gradrail._tensors import shards
from gradrail._tensors.leaves import Leaves
from gradrail._tracing.inputs import Given

# What follows the stages: the end of `update`, the end of `step`, or the rest of an outer chain.
Ending: TypeAlias = Literal["update", "step", "inner"]


class Stretches:
    """A row of stages."""

    def __init__(self, stages: list[Stage]) -> None:
        self.stages = stages
        self._fused: dict[tuple[int, int, bool], Fused] = {}
        # The stages from here on are known to be as quick rule by rule.
        self._worth_trying_until = len(stages)

    def run(
        self,
        planned: list[Planned],
        leaves: Leaves,
        states: list[State],
        ending: Ending,
        start: int = 0,
    ) -> list[State]:
        """The next states of the stages from `start` on."""
        following: list[State] = []
        worth_trying_from = start
        while (position := start + len(following)) < len(planned):
            done = None
            target = position >= worth_trying_from and _target(leaves, self.stages[position])
            if target:
                fusing = position, target, planned, leaves, states, ending
                done, worth_trying_from = self._fuse(*fusing)
            following += done or [planned[position].run(leaves)]
        return following

    def _fuse(
        self,
        start: int,
        target: Target,
        planned: list[Planned],
        leaves: Leaves,
        states: list[State],
        ending: Ending,
    ) -> tuple[list[State] | None, int]:
        """The next states of the longest stretch from `start`, and where another could begin."""
        call, stop = leaves._call, len(planned)
        is_pure = _has_derivatives(leaves)
        if not is_pure and start >= self._worth_trying_until:
            return None, start + 1
        while stop > start:
            key = start, stop, is_pure
            if key not in self._fused:
                paths = [(index,) for index in range(stop - start)]
                self._fused[key] = (Pure if is_pure else Fused)(self.stages[start:stop], paths)
            fused = self._fused[key]
            # A kernel writes only once nothing in it can fail, so its own holds do not count.
            own_holds = sum(each.holds for each in planned[start:stop])
            call.holds -= own_holds
            mode = _mode(leaves, ending if stop == len(planned) else "inner", is_pure, target)
            result = fused.run(_given(leaves, states[start:stop], target), mode)
            if result:
                _take(result, leaves, mode.output)
                return result.state, stop
            call.holds += own_holds
            if mode not in fused.unfit:
                return None, start + 1
            error = fused.unfit[mode]
            if error is None:
                if stop == len(planned) and not is_pure:
                    self._worth_trying_until = start
                return None, stop
            stop = (start + stop) // 2 if error.position is None else start + error.position
        return None, start + 1


def _target(leaves: Leaves, stage: Stage) -> Target | None:
    """What would run a stretch that starts at a stage, if anything would."""
    if not allows_custom_backward() or not leaves._present or leaves._keep is False:
        return None
    if len(leaves._routed()) * MOST_PARTS < len(leaves):
        return None
    call, grouping = leaves._call, leaves._grouped()
    has_derivatives = _has_derivatives(leaves)
    target = NATIVE if has_derivatives else target_for(grouping.device, stage.settings.backend)
    if target is not NATIVE:
        return target
    if not runs_pure_programs(leaves._settings.backend) or leaves._keep is not True:
        return None
    if not has_derivatives:
        return NATIVE if grouping.on_host else None
    may_be_new = not call.inplace or all_have_history(leaves._present.values())
    return NATIVE if may_be_new and is_host(grouping.device) and not _spans_ranks(leaves) else None


def _has_derivatives(leaves: Leaves) -> bool:
    return leaves._call.differentiates or leaves._grouped().differentiable


def _spans_ranks(leaves: Leaves) -> bool:
    call = leaves._call
    has_dtensors = any(map(shards.is_dtensor, leaves._present.values()))
    return has_dtensors or call.flat_shards is not None or call.spans_ranks(len(leaves))


def _mode(leaves: Leaves, ending: Ending, is_pure: bool, target: Target) -> Mode:
    call, present = leaves._call, leaves._present
    overwrites = call.inplace and not (call.holds or is_pure)
    may_write = leaves._may_overwrite() and not is_pure
    output: Output = "new"
    if (
        ending == "step"
        and overwrites
        and not any(is_computed(leaves._flat_params()[i]) for i in present)
    ):
        output = "params"
    elif may_write and not (leaves._must_be_spared() or leaves._grouped().copied):
        # What comes after an inner stretch would get the results rounded, and so round them twice.
        is_exact = ending == "update" or all(leaf.itemsize >= 4 for leaf in present.values())
        output = "updates" if is_exact else "new"
    return Mode(
        output,
        is_whole=False,
        overwrites=overwrites,
        are_constant=call.inplace or not torch.is_grad_enabled(),
        leaves=None if leaves._positions is None else leaf_set(leaves._positions),
        rounded_to=tuple((index, x.dtype.to_real()) for index, x in leaves._originals.items()),
        has_factor=leaves._factor is not None,
        has_skip=leaves._keep is not True,
        across_ranks=_spans_ranks(leaves),
        ends_skips=not call.skips_as_none,
        is_pure=is_pure,
        target=target,
        rounding=call.rounding if output == "params" else None,
    )


def _given(leaves: Leaves, states: list[State], target: Target) -> Given:
    call, factor = leaves._call, leaves._factor
    halves: list[Any] = [] if factor is None else [factor.first, factor.second]
    if target.on_host:
        halves = [on_host_if_shared(x) if isinstance(x, Tensor) else x for x in halves]
    known = {} if call.known is None else call.known
    extras = (
        call.extras if call.group_weight is None else {**call.extras, "weight": call.group_weight}
    )
    given = Given(leaves._as_tree(), call.params, states, extras, call.overrides, known)
    given.inplace = call.inplace
    given.factor = halves
    given.keep = leaves._keep
    given.counts = call.counts
    return given


def _take(result: Result, leaves: Leaves, output: Output) -> None:
    """Makes the leaves what the kernel has left."""
    keep, went_ahead = (x if isinstance(x, Tensor) else bool(x) for x in result.exports[:2])
    leaves._call.keeps.append(went_ahead)
    leaves._factor = None
    leaves._must_be_new = False
    thawed = members(result.leaves)
    if len(thawed) < len(leaves._routed()):
        leaves._positions = thawed
    leaves._swap({index: leaves._present[index] for index in thawed if index in leaves._present})
    if output == "params":
        leaves._swap({})
    elif result.news is not None and keep is not False:
        leaves._become(leaves._like(result.news))
    if keep is not leaves._keep:
        leaves.keep_if_(keep)
