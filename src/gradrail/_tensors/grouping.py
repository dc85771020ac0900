"""Sorts leaves into groups of dense tensors that can be measured together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradrail._base.checks import COMMON_DTYPES
from gradrail._base.numbers import move, wide_dtype
from gradrail._base.torch_internals import count_stored, needs_grad
from gradrail._targets.norm import Per, count_rows
from gradrail._tensors import shards, sparse
from gradrail._tensors.origin import Origin
from gradrail._tensors.shards import Sharding

# The leaves that are not None, by their index in the flattened tree, in order.
Present: TypeAlias = dict[int, Tensor]


class Group(NamedTuple):
    """Dense tensors on one device, the indices of their leaves, and how those lie on a mesh."""

    tensors: list[Tensor]
    indices: Sequence[int]
    sharding: Sharding | None


class Grouping:
    """The groups of some leaves. A sparse leaf is there as its values, a DTensor as its shard.

    Attributes:
        count: The number of leaves, `None` included.
        device: Where norms are joined.
        attendance: Whether any rank has a gradient at this step.
    """

    def __init__(self, groups: list[Group], origin: Origin, device: torch.device) -> None:
        self.groups = groups
        self.count = origin.count
        self.device = device
        self.attendance = origin.attendance

    def shardings(self) -> list[Sharding]:
        """The distinct ways in which leaves lie on meshes."""
        return list(dict.fromkeys(sharding for _, _, sharding in self.groups if sharding))

    def dense(self) -> Present:
        """Each leaf's dense tensor."""
        found = {
            index: tensor
            for tensors, indices, _ in self.groups
            for index, tensor in zip(indices, tensors, strict=True)
        }
        return {index: found[index] for index in sorted(found)}

    def mapped(
        self, leaves: Present, function: Callable[[Tensor, int, Sharding | None], Tensor]
    ) -> Present:
        """The leaves, each around a function of its dense tensor, its index and its sharding."""
        found = {
            index: repack(leaves[index], function(tensor, index, sharding))
            for tensors, indices, sharding in self.groups
            for index, tensor in zip(indices, tensors, strict=True)
            if index in leaves
        }
        return {index: found[index] for index in leaves}

    # Vectors with a value for each leaf (`None` included) or for each unit

    def stretches(self, per: Per) -> dict[int, int]:
        """The length of each leaf's stretch of a vector. A run of `None` leaves is one stretch."""
        lengths, end = {}, 0
        for index, tensor in self.dense().items():
            if per == "leaf" and index > end:
                lengths[end] = index - end
            lengths[index], end = count_rows(tensor, per), index + 1
        if per == "leaf" and self.count > end:
            lengths[end] = self.count - end
        return lengths

    def share_out(self, vector: Tensor, per: Per) -> list[Tensor]:
        """Each group's part of a vector."""
        if per in ("tree", "example") or self._is_one_group():
            return [vector] * len(self.groups)
        lengths = self.stretches(per)
        pieces = dict(zip(lengths, vector.split(list(lengths.values())), strict=True))
        return [torch.cat([pieces[i] for i in indices]) for _, indices, _ in self.groups]

    def collect(self, vectors: list[Tensor], per: Per, absent: float) -> Tensor:
        """The inverse of `share_out`, with `absent` for `None` leaves."""
        if self._is_one_group():
            return vectors[0]
        lengths = self.stretches(per)
        pieces: Present = {}
        for (_, indices, _), vector in zip(self.groups, vectors, strict=True):
            own = move(vector, self.device).split([lengths[i] for i in indices])
            pieces.update(zip(indices, own, strict=True))
        filler = torch.full(
            (self.count,), absent, dtype=wide_dtype(self.device), device=self.device
        )
        filled = [pieces[i] if i in pieces else filler[:length] for i, length in lengths.items()]
        return torch.cat([filler[:0], *filled])

    def _is_one_group(self) -> bool:
        return len(self.groups) == 1 and len(self.groups[0][1]) == self.count


def group(leaves: Present, elsewhere: Present, origin: Origin, device: torch.device) -> Grouping:
    """Groups checked leaves.

    Args:
        elsewhere: Sharded parameters that have no gradient here. Another rank may have one, so this
            rank joins its collectives with an empty shard.
    """
    reduced = _reduce_partials(leaves, origin.name) if shards.any_in(leaves) else {}
    members: dict[Any, Present] = {}
    for index in sorted([*leaves, *elsewhere]):
        dense = leaves[index] if index in leaves else elsewhere[index]
        sharding = None
        if shards.is_dtensor(dense):
            sharding = shards.sharding_of(dense)
            own = shards.local(dense) if index in leaves else shards.empty_shard(dense)
            dense = reduced.get(index, own)
        if dense.layout != torch.strided:
            dense = sparse.canonical(dense).values()
        # A leaf of a rare dtype goes apart, so that a kernel can take the others.
        key = dense.device, dense.dtype in COMMON_DTYPES, sharding
        members.setdefault(key, {})[index] = dense
    groups = [Group(list(own.values()), list(own), key[2]) for key, own in members.items()]
    return Grouping(groups, origin, device)


def _reduce_partials(leaves: Present, name: Callable[[int], str]) -> Present:
    if not shards.any_partial(list(leaves.values())):
        return {}
    partials = {index: leaf for index, leaf in leaves.items() if shards.is_partial(leaf)}
    for index, leaf in partials.items():
        if needs_grad(leaf):
            raise RuntimeError(
                f"{name(index)} is a partial DTensor that requires grad; "
                f"redistribute it to Replicate or Shard first."
            )
    return shards.reduce_partials(partials)


def repack(leaf: Tensor, dense: Tensor) -> Tensor:
    """A leaf of the same kind as `leaf`, around a new dense tensor."""
    if shards.is_dtensor(leaf):
        return shards.with_local(leaf, dense)
    if leaf.layout != torch.strided:
        return sparse.with_values(sparse.canonical(leaf), dense)
    return dense


def form_of(leaf: Any) -> tuple[Any, ...]:
    """All that two leaves must share for one to stand for the other."""
    if type(leaf) is Tensor and leaf.layout == torch.strided:
        return leaf.shape, leaf.dtype, torch.strided, None, False
    compressed = leaf.layout not in (torch.strided, torch.sparse_coo)
    placements = leaf.placements if shards.is_dtensor(leaf) else None
    return leaf.shape, leaf.dtype, leaf.layout, placements, compressed and count_stored(leaf)
