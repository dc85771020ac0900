"""Joins the groups' norms into the tree's, and gives them their derivatives."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradrail._backends.interface import Norm, Per, as_rows, count_rows
from gradrail._backends.per_leaf import along_rows, as_reals
from gradrail._base.numbers import INF, Number, as_tensor, move
from gradrail._tensors import ranks
from gradrail._tensors.layout import Layout
from gradrail._tensors.shards import Sharding, summing_groups


def measure_tree(layout: Layout, p: float) -> Norm:
    """The norm of all the leaves."""
    parts = layout.parts
    if len(parts) == 1 and parts[0][2] is None:
        return parts[0][0].norms(p, Per.TREE)
    norms = [group.norms(p, Per.TREE).on(layout.device).reshape(1, 1) for group, _, _ in parts]
    return _pool(layout, norms, Per.TREE, 1, p).reshape()


def measure_examples(layout: Layout, p: float, examples: int) -> Norm:
    """The norm of each example, over all the leaves."""
    norms = [
        group.norms(p, Per.EXAMPLE).on(layout.device).reshape(len(group.tensors), examples)
        for group, _, _ in layout.parts
    ]
    return _pool(layout, norms, Per.EXAMPLE, examples, p)


def _pool(layout: Layout, tables: list[Norm], per: int, width: int, p: float) -> Norm:
    # Every rank must send the same slots, whichever backends and leaves it has.
    nothing = Norm.exactly(torch.zeros(1, width, device=layout.device), p).on(layout.device)
    if not layout.is_sharded():
        return Norm.cat([nothing, *tables]).pooled()
    slots: dict[Sharding | None, list[Norm]] = {None: [nothing]}
    for (_, _, sharding), table in zip(layout.parts, tables, strict=True):
        slots.setdefault(sharding, []).append(table)
    local = [Norm.cat(members).pooled() for members in slots.values()]
    return (
        Norm.cat(ranks.across_meshes(local, list(slots), per)).reshape(len(slots), width).pooled()
    )


def measure_rows(layout: Layout, p: float, per: int) -> Norm:
    """The norm of each leaf, or of each unit."""
    norms = [group.norms(p, per) for group, _, _ in layout.parts]
    magnitudes = layout.collect([norm.magnitude for norm in norms], per, absent=0.0)
    norm = Norm(magnitudes, layout.collect([norm.total for norm in norms], per, absent=1.0), p)
    if not layout.is_sharded():
        return norm
    return Norm.cat(ranks.across_meshes(norm.split(layout.rows(per)), layout.shardings(), per))


def largest_anywhere(layout: Layout, values: list[Number]) -> list[Number]:
    """The largest of each non-negative value over the ranks that hold the leaves."""
    if not layout.is_sharded():
        return values
    own = Norm.exactly(torch.stack([as_tensor(value, layout.device) for value in values]), INF)
    # Passed as if from a plain tensor, whose copies on all the meshes are compared.
    shardings = [None, *dict.fromkeys(sharding for _, _, sharding in layout.parts if sharding)]
    return list(ranks.across_meshes([own] * len(shardings), shardings, Per.TREE)[0].magnitude)


def with_derivatives(layout: Layout, norm: Norm, per: int, process_group: Any = None) -> Norm:
    """The same norm, as a differentiable function of the leaves.

    Any backend measures the value. The sum of powers is then stated in torch operations, in the
    measured magnitude, and contributes its derivatives alone.
    """
    if not layout.parts:
        return norm
    norm = norm.on(layout.device)
    magnitudes, totals = layout.share_out(norm.magnitude, per), layout.share_out(norm.total, per)
    terms = [
        _terms(group.tensors, Norm(magnitude, total, norm.p).on(group.tensors[0].device), per)
        for (group, _, _), magnitude, total in zip(layout.parts, magnitudes, totals, strict=True)
    ]
    pooled = per in (Per.TREE, Per.EXAMPLE)
    further = [] if process_group is None else [process_group]
    slopes = [
        ranks.slope_of(term, [*summing_groups(sharding, per), *further])
        for (_, _, sharding), (term, _) in zip(layout.parts, terms, strict=True)
    ]

    def joined(values: list[Tensor]) -> Number:
        if pooled:
            return sum(move(value, layout.device) for value in values)
        return layout.collect(values, per, absent=0.0)

    slope = joined(slopes)
    if norm.p == INF:  # entries that tie for the maximum share its derivative
        slope = slope / joined([ties for _, ties in terms]).clamp(min=1)
    return Norm(norm.magnitude, norm.total + slope, norm.p)


def _terms(tensors: list[Tensor], norm: Norm, per: int) -> tuple[Tensor, Any]:
    """One group's share of `norm.total` and, for p = inf, how many entries make it up."""
    if per in (Per.TREE, Per.EXAMPLE):
        own = [norm] * len(tensors)
    else:
        own = norm.split([count_rows(tensor, per) for tensor in tensors])
    sums = [_row_sums(as_rows(t, per), n) for t, n in zip(tensors, own, strict=True)]

    def joined(values: list[Tensor]) -> Tensor:
        if per in (Per.TREE, Per.EXAMPLE):
            return torch.stack(values).sum(0).reshape(norm.magnitude.shape)
        return torch.cat(values)

    ties = joined([count for _, count in sums]) if norm.p == INF else None
    return joined([total for total, _ in sums]), ties


def _row_sums(rows: Tensor, norm: Norm) -> tuple[Tensor, Any]:
    reals = as_reals(rows)
    # Unusable rows are replaced before any arithmetic, so that they pass back 0 and not NaN.
    usable = along_rows((norm.magnitude > 0) & norm.finite, reals)
    reals = torch.where(usable, reals, 0.0) / torch.where(
        usable, along_rows(norm.magnitude, reals), 1.0
    )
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
