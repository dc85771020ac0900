"""Scales, clamps and masks the stored entries of some leaves, so that a sparse one stays sparse."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradrail._base.numbers import Flag, Number, as_tensor, cast, move
from gradrail._base.reals import along_rows, as_reals, from_reals
from gradrail._program.operations import computed
from gradrail._targets.norm import Factor, Per
from gradrail._targets.rounding import round_inward
from gradrail._tensors import ranks, shards
from gradrail._tensors.arithmetic import working_dtype
from gradrail._tensors.grouping import Grouping, Present
from gradrail._tensors.shards import Sharding


def scaled(grouping: Grouping, leaves: Present, factor: Factor, per: Per) -> Present:
    """The leaves, in float32 at least, times one factor or one for each of their rows."""
    given = [factor.first] if factor.is_whole else [factor.first, factor.second]
    halves: list[Any] = [as_tensor(half, grouping.device) for half in given]
    if not any(leaf.dtype in (torch.float64, torch.complex128) for leaf in leaves.values()):
        halves = [half.float() for half in halves]  # once, and not for each leaf
    lengths = {} if per == "tree" else grouping.stretches(per)
    rows = [
        dict(zip(lengths, x.split([*lengths.values()]), strict=True)) for x in halves if lengths
    ]

    def scale(tensor: Tensor, index: int, sharding: Sharding | None) -> Tensor:
        reals = as_reals(tensor, torch.float32)
        for half in [own[index] for own in rows] or halves:
            half = ranks.shared_by(half, shards.summing_groups(sharding, per))
            reals = reals * along_rows(cast(move(half, reals.device), reals.dtype), reals)
        return from_reals(reals, working_dtype(tensor))

    return grouping.mapped(leaves, scale)


def clamped(grouping: Grouping, leaves: Present, low: Number, high: Number) -> tuple[Present, Flag]:
    """The leaves within bounds that each dtype holds, and whether any here was outside."""
    bounds: dict[Any, Any] = {}
    outside = []

    def clamp(tensor: Tensor, index: int, sharding: Sharding | None) -> Tensor:
        reals = as_reals(tensor, torch.float32)
        key = tensor.device, tensor.dtype, sharding
        if key not in bounds:
            sharing = shards.summing_groups(sharding, "tree")
            given = [ranks.shared_by(move(x, tensor.device), sharing) for x in (low, high)]
            bounds[key] = [cast(x, reals.dtype) for x in round_inward(*given, tensor.dtype)]  # type: ignore[call-arg,arg-type]
        least, most = bounds[key]
        outside.append(move(((reals < least) | (reals > most)).any(), grouping.device))
        return from_reals(computed("hold", [reals, least, most]), tensor.dtype)

    results = grouping.mapped(leaves, clamp)
    return results, torch.stack(outside).any() if outside else False


def kept(grouping: Grouping, leaves: Present, flag: Flag, filler: float) -> Present:
    """The leaves where a flag holds, and `filler` elsewhere. A vector has a flag for each leaf.

    A known False gives a constant, with no history for a NaN to flow back through.
    """

    def select(tensor: Tensor, index: int, sharding: Sharding | None) -> Tensor:
        if not isinstance(flag, Tensor):
            return torch.full_like(tensor, filler)
        own = move(flag[index] if flag.dim() else flag, tensor.device)
        if tensor.itemsize > 1 and not tensor.is_complex():
            return torch.where(own, tensor, filler)
        return from_reals(torch.where(own, as_reals(tensor, torch.float32), filler), tensor.dtype)

    return grouping.mapped(leaves, select)
