"""Norms as plain torch operations, one leaf at a time. They serve any tensor on any device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradrail._base.numbers import INF, peak, wide_dtype
from gradrail._base.reals import along_rows, as_reals
from gradrail._base.torch_internals import is_eager
from gradrail._targets import blocks
from gradrail._targets.norm import Norm, Per, as_rows, concatenate, count_rows, in_range


def row_norms(tensors: list[Tensor], p: float, per: Per) -> Norm:
    """The norms of all the rows, tensor after tensor. They carry no graph."""
    found: dict[int, Norm] = {}
    for batch in _batches(tensors, per):
        own = [tensors[index].detach() for index in batch]
        if own[1:]:
            norm = _of_a_matrix(torch.cat([as_rows(tensor, per) for tensor in own]), p)
            found.update(zip(batch, norm.split([count_rows(x, per) for x in own]), strict=True))
        else:
            found[batch[0]] = _of_a_tensor(own[0], p, per)
    return concatenate([found[index] for index in range(len(tensors))])


def _batches(tensors: list[Tensor], per: Per) -> list[list[int]]:
    """The indices of tensors of one shape and dtype, as many together as fit in a block."""
    batches: dict[Any, list[list[int]]] = {}
    for index, tensor in enumerate(tensors):
        own = batches.setdefault((tensor.shape, tensor.dtype) if is_eager() else index, [])
        if not own or (len(own[-1]) + 1) * tensor.numel() > blocks.most_for(tensor):
            own.append([])
        own[-1].append(index)
    return [batch for own in batches.values() for batch in own]


def _of_a_tensor(tensor: Tensor, p: float, per: Per) -> Norm:
    most = blocks.size_for(tensor)
    if most is None:
        return _of_a_matrix(as_rows(tensor, per), p)
    rows = count_rows(tensor, per)
    cuts = list(blocks.cut(tensor.shape, most))
    # A long row has a norm for each of its blocks. They go straight into one table, because small
    # tensors kept among the freed copies would stop the allocator from reusing those.
    table = torch.empty(
        2, max(rows, len(cuts)), dtype=wide_dtype(tensor.device), device=tensor.device
    )
    start = 0
    for block in cuts:
        part = _of_a_matrix(as_rows(tensor[block], "leaf" if rows == 1 else per), p)
        stop = start + len(part.magnitude)
        table[0, start:stop] = part.magnitude
        table[1, start:stop] = part.total
        start = stop
    magnitudes, totals = table.reshape(2, rows, -1)
    return Norm(magnitudes.T, totals.T, p).pooled()


def sums_are_in_range(tensor: Tensor, p: float) -> bool:
    """Whether a plain float64 norm of the tensor can neither overflow nor underflow."""
    narrow = tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return narrow and p in (1, 2, INF) and wide_dtype(tensor.device) == torch.float64


def _of_a_matrix(rows: Tensor, p: float) -> Norm:
    wide = wide_dtype(rows.device)
    if rows.numel() == 0:
        return in_range(torch.zeros(rows.shape[0], dtype=wide, device=rows.device), p)
    reals = as_reals(rows)
    if sums_are_in_range(rows, p):
        value = peak(reals.abs(), 1) if p == INF else torch.linalg.vector_norm(reals, p, dim=1)
        return in_range(value, p)
    magnitude = peak(reals.abs().flatten(1), 1)
    if rows.is_complex():
        # The largest modulus, unless that overflows although both parts are finite.
        modulus = torch.hypot(*reals.unbind(-1)).amax(1).clamp(max=torch.finfo(wide).max)
        magnitude = torch.where(magnitude < INF, modulus, magnitude)
    reals = reals / along_rows(magnitude, reals)
    sizes = torch.hypot(*reals.unbind(-1)) if rows.is_complex() else reals.abs()
    total = sizes.amax(1) if p == INF else (sizes**p).sum(1)
    return Norm(magnitude, torch.where((magnitude > 0) & (magnitude < INF), total, 1.0), p)
