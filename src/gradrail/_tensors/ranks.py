"""Joins norms across ranks, with one small all-reduce for each process group."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradrail._base.devices import CPU
from gradrail._base.numbers import INF, Flag, Number, as_tensor
from gradrail._base.torch_internals import needs_grad
from gradrail._targets.norm import Factor, Norm, Per, concatenate
from gradrail._tensors.shards import Sharding, summing_groups


class Attendance:
    """Whether any rank has a gradient. The question rides on the all-reduces of the norms.

    Attributes:
        anywhere: The answer so far.
        asked: Whether another rank has been heard.
    """

    def __init__(self, here: bool) -> None:
        self.anywhere: Flag = here
        self.asked = False


def sendable(tensor: Tensor, group: Any) -> Tensor:
    """A tensor where a group can take it. NCCL cannot on the CPU, where FSDP2 may keep leaves."""
    return tensor.to(device_of(group)) if tensor.is_cpu else tensor


def _summed(own: Tensor, group: Any) -> Tensor:
    """The sum over a group, which may overwrite `own`."""
    sent = sendable(own, group)
    dist.all_reduce(sent, group=group)
    return sent.to(own.device)


def _gather(norm: Norm, group: Any, attendance: Attendance) -> Norm:
    """Every rank's norms, along a new first axis.

    Each rank fills its own row of zeros, so the sum is exact, keeps NaN (gloo's MAX drops it) and
    needs no common scale to be agreed first.
    """
    table = norm.magnitude.new_zeros((dist.get_world_size(group), 3, *norm.magnitude.shape))
    present = as_tensor(attendance.anywhere, table.device).expand_as(norm.magnitude)
    table[dist.get_rank(group)] = torch.stack([norm.magnitude, norm.total, present])
    table = _summed(table, group)
    if attendance.anywhere is not True:
        attendance.anywhere, attendance.asked = table[:, 2].any(), True
    return Norm(table[:, 0], table[:, 1], norm.p)


def across_meshes(
    norms: list[Norm], shardings: list[Sharding | None], per: Per, attendance: Attendance
) -> list[Norm]:
    """Completes vectors of local norms, each from leaves that are sharded in one way.

    Shards add up. Replicas, and plain tensors, count once but are compared all the same, so that a
    NaN in one copy reaches every rank.
    """
    norms = list(norms)
    kinds = list(dict.fromkeys(sharding for sharding in shardings if sharding))
    pending = {sharding: summing_groups(sharding, per) for sharding in kinds}
    for group in dict.fromkeys(group for sharding in kinds for group in sharding.groups()):
        adding = {sharding for sharding in kinds if group in pending[sharding]}
        # Ranks hold different numbers of units, so only those that are cut apart can be sent.
        sent = [i for i, sharding in enumerate(shardings) if per != "unit" or sharding in adding]
        if not sent:
            continue
        copies = {None, *(s for s in kinds if _holds_copies(group, s, pending[s]))}
        table = _gather(concatenate([norms[i] for i in sent]), group, attendance)
        sizes = [len(norms[i].magnitude) for i in sent]
        sums, largest = table.pooled().split(sizes), table.pooled(replicas=True).split(sizes)
        for i, added, agreed in zip(sent, sums, largest, strict=True):
            if shardings[i] in adding:
                norms[i] = added
            elif shardings[i] in copies:
                norms[i] = agreed
        for sharding in adding:
            pending[sharding].remove(group)
    return norms


def _holds_copies(group: Any, sharding: Sharding, pending: list[Any]) -> bool:
    """Whether the ranks of a group should all have the same norm for leaves so sharded."""
    if not pending or group in sharding.groups():
        return True
    return len(sharding.ranks().intersection(dist.get_process_group_ranks(group))) == 1


def across_group(own: Norm, group: Any, shardings: list[Sharding], attendance: Attendance) -> Norm:
    """Adds the norms of ranks that hold other leaves."""
    norm = own.on(device_of(group))
    if norm.p != INF:
        norm = Norm(norm.magnitude, norm.total / count_mesh_peers(group, shardings), norm.p)
    return _gather(norm, group, attendance).pooled()


def count_mesh_peers(group: Any, shardings: list[Sharding]) -> int:
    """How many ranks of a group report this rank's leaves, because they share a mesh with it."""
    peers = {dist.get_rank()}.union(*(sharding.ranks() for sharding in shardings))
    return len(peers.intersection(dist.get_process_group_ranks(group)))


def device_of(group: Any) -> torch.device:
    """Where a group communicates. It cannot depend on the leaves, which a rank may lack."""
    if dist.get_backend(group) in ("gloo", "mpi") or not torch.accelerator.is_available():
        return CPU
    return torch.empty(0, device=torch.accelerator.current_accelerator()).device


def shared_by_stages(factor: Factor, group: Any, shardings: list[Sharding]) -> Factor:
    """A factor that the ranks of a `process_group=` each apply to their own leaves."""
    if group is None or not needs_grad(factor.first):
        return factor
    if count_mesh_peers(group, shardings) > 1:
        raise RuntimeError(
            "cannot differentiate where process_group overlaps a leaf's device mesh; "
            "pass a group of only the ranks that hold other leaves."
        )
    return shared_factor(factor, [group])


def shared_factor(factor: Factor, groups: list[Any]) -> Factor:
    return Factor(shared_by(factor.first, groups), shared_by(factor.second, groups), factor.clipped)


def shared_by(value: Number, groups: list[Any]) -> Number:
    """A value that all ranks have and each uses on its own shard: its gradient is their sum."""
    return _Shared.apply(value, groups) if groups and needs_grad(value) else value


def slope_of(term: Tensor, groups: list[Any]) -> Tensor:
    """Zero, with the derivative of this rank's `term` of a sum over the groups."""
    return _Term.apply(term, groups, False) if groups else term - term.detach()


def stacked(values: Tensor, group: Any) -> Tensor:
    """Every rank's values along a new first axis, with their derivatives."""
    rows = [torch.zeros_like(values)] * dist.get_world_size(group)
    rows[dist.get_rank(group)] = values
    return _Term.apply(torch.stack(rows), [group], True)


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, groups: list[Any]) -> Tensor:
        ctx.groups = groups
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Term.apply(grad, ctx.groups, True), None


class _Term(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor, groups: list[Any], add_up: bool) -> Tensor:
        ctx.groups = groups
        if not add_up:
            return torch.zeros_like(term)
        total = term.clone(memory_format=torch.contiguous_format)
        for group in groups:
            total = _summed(total, group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Shared.apply(grad, ctx.groups), None, None
