"""Sums, means and maxima of grouped leaves, with their derivatives, on one rank or many."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradrail._base.numbers import INF, move, peak, wide_dtype
from gradrail._targets.norm import Per, as_rows
from gradrail._tensors import ranks
from gradrail._tensors.grouping import Grouping
from gradrail._tensors.shards import Sharding, summing_groups

# Until the end, a result is a table: a row of sums or maxima, and a row of the entries' counts.


def reduce(operation: str, grouping: Grouping, per: Per, process_group: Any) -> Tensor:
    """The sum, mean or max of wide leaves. That of no entries is 0."""
    device = grouping.device
    shardings = {i: sharding for _, indices, sharding in grouping.groups for i in indices}
    tables = {i: move(_of_rows(operation, x, per), device) for i, x in grouping.dense().items()}
    for sharding in dict.fromkeys(filter(None, (shardings[index] for index in tables))):
        own = {index: table for index, table in tables.items() if shardings[index] == sharding}
        tables |= _across_mesh(operation, own, sharding, per)
    nothing = _of_rows(operation, torch.zeros(0, device=device), "leaf")
    indices = range(grouping.count) if per == "leaf" else tables
    table = torch.cat([nothing[:, :0], *(tables.get(index, nothing) for index in indices)], 1)
    if per == "tree":
        table = _pooled(operation, torch.cat([nothing, table], 1).T)
    if process_group is not None:
        if operation != "max":
            table = table / ranks.count_mesh_peers(process_group, grouping.shardings())
        table = ranks.stacked(move(table, ranks.device_of(process_group)), process_group)
        table = move(_pooled(operation, table), device)
    values, counts = table.unbind()
    if operation == "mean":
        return values / counts.clamp(min=1)
    return torch.where(counts > 0, values, 0.0)


def _of_rows(operation: str, tensor: Tensor, per: Per) -> Tensor:
    rows = as_rows(tensor, per)
    rows = torch.view_as_real(rows).flatten(1) if rows.is_complex() else rows
    wide = wide_dtype(rows.device)
    if operation != "max":
        values = rows.sum(1, dtype=wide)
    elif rows.shape[1]:
        values = peak(rows, 1).to(wide)
    else:
        values = rows.new_full((len(rows),), -INF, dtype=wide)
    return torch.stack([values, torch.full_like(values, rows.shape[1])])


def _pooled(operation: str, tables: Tensor) -> Tensor:
    """Joins tables that are stacked along axis 0."""
    values = peak(tables[:, 0], 0) if operation == "max" else tables[:, 0].sum(0)
    return torch.stack([values, tables[:, 1].sum(0)])


def _across_mesh(
    operation: str, tables: dict[int, Tensor], sharding: Sharding, per: Per
) -> dict[int, Tensor]:
    joined = torch.cat(list(tables.values()), 1)
    for group in summing_groups(sharding, per):
        joined = _pooled(operation, ranks.stacked(joined, group))
    parts = joined.split([table.shape[1] for table in tables.values()], 1)
    return dict(zip(tables, parts, strict=True))
