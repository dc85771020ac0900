"""Changes the entries of grouped leaves. Each backend returns its group's dense tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradrail._backends import choice
from gradrail._backends.norm import Factor, Per
from gradrail._backends.per_leaf import Entrywise
from gradrail._base.numbers import Flag, Number, as_tensor, move
from gradrail._base.torch_internals import count_stored, is_flipped, is_immutable
from gradrail._tensors import ranks, shards
from gradrail._tensors.grouping import Grouping, Present

Results = list[list[Tensor]]


def scale(
    grouping: Grouping, factor: Factor, per: Per, inplace: bool, differentiable: bool
) -> Results:
    """Multiplies by one factor, or by one for each leaf or unit."""
    if per == "tree" and not differentiable:
        return [backend.scale(factor, per, inplace) for backend, _, _ in grouping.groups]
    firsts = grouping.share_out(as_tensor(factor.first, grouping.device), per)
    seconds: Sequence[Number] = [1.0] * len(firsts)
    if not factor.is_whole:
        seconds = grouping.share_out(as_tensor(factor.second, grouping.device), per)
    results = []
    for (backend, _, sharding), first, second in zip(grouping.groups, firsts, seconds, strict=True):
        own = Factor(first, second, factor.clipped)
        own = ranks.shared_factor(own, shards.summing_groups(sharding, per))
        results.append(choice.for_derivatives(backend, differentiable).scale(own, per, inplace))
    return results


def clamp(
    grouping: Grouping, low: Number, high: Number, inplace: bool, differentiable: bool, report: bool
) -> tuple[Results, Flag]:
    """Clamps every entry, and says whether any of this rank's was out of bounds."""
    results = []
    clamped: Flag = False
    for backend, _, sharding in grouping.groups:
        sharing = shards.summing_groups(sharding, "tree")
        bounds = ranks.shared_by(low, sharing), ranks.shared_by(high, sharing)
        kernels = choice.for_derivatives(backend, differentiable)
        own, outside = kernels.clamp(*bounds, inplace, report)
        results.append(own)
        outside = move(outside, grouping.device)
        clamped = outside if clamped is False else outside | clamped
    return results, clamped


def map_entries(grouping: Grouping, function: Entrywise, inplace: bool) -> Results:
    return [
        choice.for_derivatives(backend, grouping.differentiable).map(function, inplace)
        for backend, _, _ in grouping.groups
    ]


def select(grouping: Grouping, keep: Flag, filler: float, inplace: bool) -> Results:
    """Keeps the entries if `keep` holds, and otherwise sets them to `filler`.

    A known `False` gives zeros, with no history for a NaN to flow back through.
    """
    if not isinstance(keep, Tensor):
        return [backend.zero(inplace) for backend, _, _ in grouping.groups]
    return [
        choice.for_derivatives(backend, grouping.differentiable).select(keep, filler, inplace)
        for backend, _, _ in grouping.groups
    ]


def overwrite(olds: Present, news: Present) -> Present:
    """Writes each new leaf into the old one where that can stand for it. Returns those to use."""
    results = dict(news)
    batches: dict[Any, tuple[list[Tensor], list[Tensor]]] = {}
    for index, new in news.items():
        old = olds.get(index)
        if old is None or old is new or old.requires_grad or new.requires_grad:
            continue
        if form_of(old) == form_of(new) and not is_immutable(old):
            results[index], target = old, shards.local(old)
            traits = (type(target), target.device, target.dtype, target.layout, is_flipped(target))
            targets, sources = batches.setdefault(traits, ([], []))
            targets.append(target)
            sources.append(shards.local(new))
    for targets, sources in batches.values():
        choice.choose(targets[0])[0].copy(targets, sources)
    return results


def form_of(leaf: Any) -> tuple[Any, ...]:
    """All that two leaves must share for one to stand for the other."""
    if type(leaf) is Tensor and leaf.layout == torch.strided:
        return leaf.shape, leaf.dtype, torch.strided, None, False
    compressed = leaf.layout not in (torch.strided, torch.sparse_coo)
    placements = leaf.placements if shards.is_dtensor(leaf) else None
    return leaf.shape, leaf.dtype, leaf.layout, placements, compressed and count_stored(leaf)
