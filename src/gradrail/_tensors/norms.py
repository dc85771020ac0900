"""Joins the groups' norms into the tree's, and gives them their derivatives."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradrail._base.numbers import INF, Flag, Number, as_tensor, move
from gradrail._base.reals import along_rows, as_reals
from gradrail._targets.measuring import measured
from gradrail._targets.norm import (
    Factor,
    Norm,
    Per,
    as_rows,
    concatenate,
    count_rows,
    in_range,
    joined,
    summary,
)
from gradrail._targets.row_norms import sums_are_in_range
from gradrail._tensors import ranks
from gradrail._tensors.grouping import Grouping
from gradrail._tensors.shards import Sharding, summing_groups


def measure(
    grouping: Grouping, known: dict[Any, Norm], per: Per, p: float, group: Any, backend: str
) -> Norm:
    """The norm of the tree, or of each leaf or unit, without derivatives.

    Args:
        known: The norms of these leaves so far, to which it adds.
        group: Ranks that hold other leaves.
    """
    key = per, p, group
    if key in known:
        return known[key]
    if per != "tree":
        norm = _measure_rows(grouping, p, per, backend)
    elif group is not None:
        own = measure(grouping, known, per, p, None, backend)
        norm = ranks.across_group(own, group, grouping.shardings(), grouping.attendance)
    elif grouping.groups and ("leaf", p, None) in known:
        norm = known["leaf", p, None].on(grouping.device).pooled()
    else:
        norm = _measure_tree(grouping, p, backend)
    known[key] = norm
    return norm


def _measure_tree(grouping: Grouping, p: float, backend: str) -> Norm:
    norms = [measured(own.tensors, p, "tree", backend) for own in grouping.groups]
    if len(norms) == 1 and grouping.groups[0].sharding is None:
        return norms[0]
    tables = [norm.on(grouping.device).reshape(1, 1) for norm in norms]
    return _pool(grouping, tables, "tree", 1, p).reshape()


def measure_examples(grouping: Grouping, p: float, examples: int, backend: str) -> Norm:
    """The norm of each example, over all the leaves."""
    norms = [
        measured(tensors, p, "example", backend).on(grouping.device).reshape(len(tensors), examples)
        for tensors, _, _ in grouping.groups
    ]
    return _pool(grouping, norms, "example", examples, p)


def _pool(grouping: Grouping, tables: list[Norm], per: Per, width: int, p: float) -> Norm:
    if tables and not grouping.shardings():
        return concatenate(tables).pooled()
    # Every rank must send the same slots, whichever backends and leaves it has.
    nothing = in_range(torch.zeros(1, width, device=grouping.device), p).on(grouping.device)
    slots: dict[Sharding | None, list[Norm]] = {None: [nothing]}
    for (_, _, sharding), table in zip(grouping.groups, tables, strict=True):
        slots.setdefault(sharding, []).append(table)
    local = [concatenate(members).pooled() for members in slots.values()]
    return (
        concatenate(ranks.across_meshes(local, list(slots), per, grouping.attendance))
        .reshape(len(slots), width)
        .pooled()
    )


def _measure_rows(grouping: Grouping, p: float, per: Per, backend: str) -> Norm:
    norms = [measured(own.tensors, p, per, backend) for own in grouping.groups]
    norm = joined(norms, lambda parts, absent: grouping.collect(parts, per, absent), p)
    if not grouping.shardings():
        return norm
    lengths = grouping.stretches(per)
    known = {index: sharding for _, indices, sharding in grouping.groups for index in indices}
    pieces, shardings = norm.split(list(lengths.values())), [known.get(i) for i in lengths]
    return concatenate(ranks.across_meshes(pieces, shardings, per, grouping.attendance))


def largest_anywhere(grouping: Grouping, values: list[Number]) -> list[Number]:
    """The largest of each non-negative value over the ranks that hold the leaves."""
    if not grouping.shardings():
        return values
    own = in_range(torch.stack([as_tensor(value, grouping.device) for value in values]), INF)
    # Passed as if from a plain tensor, whose copies on all the meshes are compared.
    shardings = [None, *grouping.shardings()]
    agreed = ranks.across_meshes([own] * len(shardings), shardings, "tree", grouping.attendance)
    return list(agreed[0].magnitude)


def summarize(
    grouping: Grouping, per: Per, norm: Norm, factor: Factor
) -> tuple[Number, Flag, Flag]:
    """`summary`, over all the ranks that hold the rows."""
    smallest, clipped, finite = summary(norm, factor, grouping.device)
    if per == "unit" and grouping.shardings():  # each rank has seen only its own
        inverse, clips, faults = largest_anywhere(grouping, [1 / smallest, clipped, ~finite])
        return 1 / inverse, clips > 0, faults == 0
    return smallest, clipped, finite


def with_derivatives(grouping: Grouping, plain: Norm, per: Per, process_group: Any = None) -> Norm:
    """The same norm, as a differentiable function of the leaves.

    Any target measures the value. The sum of powers is then stated in torch operations, relative
    to the measured magnitude, and contributes its derivatives alone.
    """
    if not grouping.groups:
        return plain
    norm = plain.on(grouping.device)
    magnitudes, totals = (
        grouping.share_out(norm.magnitude, per),
        grouping.share_out(norm.total, per),
    )
    terms = [
        _terms(tensors, Norm(magnitude, total, norm.p).on(tensors[0].device), per)
        for (tensors, _, _), magnitude, total in zip(
            grouping.groups, magnitudes, totals, strict=True
        )
    ]
    pooled = per in ("tree", "example")
    further = [] if process_group is None else [process_group]
    slopes = [
        ranks.slope_of(term, [*summing_groups(sharding, per), *further])
        for (_, _, sharding), (term, _) in zip(grouping.groups, terms, strict=True)
    ]

    def gathered(values: list[Tensor]) -> Tensor:
        if pooled:
            return torch.stack([move(value, grouping.device) for value in values]).sum(0)
        return grouping.collect(values, per, absent=0.0)

    slope = gathered(slopes)
    if norm.p == INF:  # entries that tie for the maximum share its derivative
        slope = slope / gathered([ties for _, ties in terms]).clamp(min=1)
    return Norm(norm.magnitude, norm.total + slope, norm.p)


def _terms(tensors: list[Tensor], norm: Norm, per: Per) -> tuple[Tensor, Any]:
    """One group's share of `norm.total` and, for p = inf, how many entries make it up."""
    if (per, norm.p) == ("tree", 2) and all(sums_are_in_range(x, 2) for x in tensors):
        usable = (norm.magnitude > 0) & norm.finite
        squares = sum(torch.where(usable, x, 0.0).double().square().sum() for x in tensors)
        return squares / torch.where(usable, norm.magnitude, 1.0).square(), None
    if per in ("tree", "example"):
        own = [norm] * len(tensors)
    else:
        own = norm.split([count_rows(tensor, per) for tensor in tensors])
    sums = [_row_sums(as_rows(t, per), n) for t, n in zip(tensors, own, strict=True)]

    def gathered(values: list[Tensor]) -> Tensor:
        if per in ("tree", "example"):
            return torch.stack(values).sum(0).reshape(norm.magnitude.shape)
        return torch.cat(values)

    ties = gathered([count for _, count in sums]) if norm.p == INF else None
    return gathered([total for total, _ in sums]), ties


def _row_sums(rows: Tensor, norm: Norm) -> tuple[Tensor, Any]:
    reals = as_reals(rows)
    # Unusable rows are replaced before any arithmetic, so that they pass back 0 and not NaN.
    usable = along_rows((norm.magnitude > 0) & norm.finite, reals)
    magnitude = torch.where(usable, along_rows(norm.magnitude, reals), 1.0)
    reals = torch.where(usable, reals, 0.0) / magnitude
    if norm.p == 2:
        return (reals * reals).flatten(1).sum(1), None
    # Likewise zeros, where the slope of a power or a modulus is infinite or undefined.
    nonzero = (reals != 0).any(-1, keepdim=True) if rows.is_complex() else reals != 0
    reals = torch.where(nonzero, reals, 1.0)
    sizes = torch.hypot(*reals.unbind(-1)) if rows.is_complex() else reals.abs()
    counted = nonzero.squeeze(-1) if rows.is_complex() else nonzero
    if norm.p != INF:
        return torch.where(counted, sizes**norm.p, 0.0).sum(1), None
    top = along_rows(norm.total, sizes) * (1 - 4 * torch.finfo(sizes.dtype).eps)
    counted = counted & (sizes >= top)
    return torch.where(counted, sizes, 0.0).sum(1), counted.sum(1).to(sizes.dtype)
