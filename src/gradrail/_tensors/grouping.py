"""Sorts leaves into groups of dense tensors, each served by one backend."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradrail._backends import choice
from gradrail._backends.norm import Norm, Per, count_rows
from gradrail._backends.per_leaf import PerLeaf
from gradrail._base.devices import CPU, is_host
from gradrail._base.numbers import move, wide_dtype
from gradrail._base.torch_internals import (
    PLAIN_TYPES,
    is_eager,
    is_flipped,
    is_transformed,
    needs_grad,
)
from gradrail._tensors import shards, sparse
from gradrail._tensors.ranks import Attendance
from gradrail._tensors.shards import Sharding

# The leaves that are not None, by their index in the flattened tree, in order.
Present: TypeAlias = dict[int, Tensor]
# A backend with its tensors, the indices of their leaves, and how those lie on a device mesh.
Group: TypeAlias = tuple[PerLeaf, Sequence[int], Sharding | None]

_ATTENDED = Attendance(True)


class Grouping:
    """The groups of some leaves. A sparse leaf is there as its values, a DTensor as its shard.

    Attributes:
        count: The number of leaves, `None` included.
        differentiable: Whether derivatives may be flowing through the leaves.
        on_host: Whether values may be read as Python numbers, which is free on eager CPU.
        device: Where norms are joined: the first device that is not the CPU.
        copied: The indices of the leaves whose dense tensor is not in their own memory.
        attendance: Whether any rank has a gradient at this step.
        norms: Those measured since the entries last changed. So a guard and a clip share a pass.
        exact_norms: Those of them that have been given their derivatives.
    """

    def __init__(
        self,
        groups: list[Group],
        count: int,
        differentiable: bool,
        on_host: bool = True,
        device: torch.device = CPU,
        copied: Collection[int] = (),
    ) -> None:
        self.groups, self.count, self.differentiable = groups, count, differentiable
        self.on_host, self.device, self.copied = on_host, device, copied
        self.attendance = _ATTENDED
        self.norms: dict[Any, Norm] = {}
        self.exact_norms: dict[Any, Norm] = {}

    def shardings(self) -> list[Sharding]:
        """The distinct ways in which leaves lie on meshes."""
        return list(dict.fromkeys(sharding for _, _, sharding in self.groups if sharding))

    def dense(self) -> Present:
        """Each leaf's dense tensor."""
        found = {
            index: tensor
            for backend, indices, _ in self.groups
            for index, tensor in zip(indices, backend.tensors, strict=True)
        }
        return {index: found[index] for index in sorted(found)}

    def repacked(self, leaves: Present, results: list[list[Tensor]]) -> Present:
        """The leaves, around each group's new dense tensors."""
        found = dict(leaves)
        for (backend, indices, _), tensors in zip(self.groups, results, strict=True):
            for index, old, new in zip(indices, backend.tensors, tensors, strict=True):
                leaf = leaves.get(index)
                if leaf is old:
                    found[index] = new
                elif leaf is not None and (new is not old or index in self.copied):
                    found[index] = repack(leaf, new)
        return found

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


def as_one_group(leaves: Present, count: int, backend: str, writing: bool) -> Grouping | None:
    """The grouping of unchecked leaves, if one backend takes them all as they are."""
    tensors = list(leaves.values())
    taken = choice.take_all(tensors, backend, writing)
    if taken is None:
        return None
    device = tensors[0].device if tensors else CPU
    on_host = (is_host(device) or not tensors) and choice.reads_on_host(backend)
    groups: list[Group] = [(taken[0], list(leaves), None)] if leaves else []
    return Grouping(groups, count, taken[1], on_host, device)


def group(
    leaves: Present, elsewhere: Present, count: int, backend: str, name: Callable[[int], str]
) -> Grouping:
    """Groups checked leaves.

    Args:
        elsewhere: Sharded parameters that have no gradient here. Another rank may have one, so this
            rank joins its collectives with an empty shard.
    """
    reduced = _reduce_partials(leaves, name)
    kinds: dict[Any, type[PerLeaf]] = {}
    members: dict[Any, Present] = {}
    copied = set(reduced)
    for index in sorted([*leaves, *elsewhere]):
        whole = leaves[index] if index in leaves else elsewhere[index]
        leaf, sharding = whole, None
        if shards.is_dtensor(whole):
            sharding = shards.sharding_of(whole)
            own = shards.local(whole) if index in leaves else shards.empty_shard(whole)
            leaf = reduced.get(index, own)
        traits = (type(leaf), leaf.device, leaf.dtype, leaf.layout, is_flipped(leaf))
        if traits not in kinds:
            kinds[traits] = choice.serve(leaf, backend, partial(name, index))
        kind = kinds[traits]
        is_sparse = leaf.layout != torch.strided
        dense = sparse.canonical(leaf).values().clone() if is_sparse else kind.prepare(leaf)
        if dense is not leaf:
            copied.add(index)
        key = (kind.name, leaf.device, None if kind.mixes_dtypes else leaf.dtype, sharding)
        members.setdefault(key, {})[index] = dense

    groups: list[Group] = [
        (choice.first_choice(kind_name).of(list(tensors.values())), list(tensors), sharding)
        for (kind_name, _, _, sharding), tensors in members.items()
    ]
    differentiable = is_transformed() or any(needs_grad(leaf) for leaf in leaves.values())
    devices = [device for _, device, _, _ in members if not is_host(device)]
    plain = all(traits[0] in PLAIN_TYPES for traits in kinds) and not devices and is_eager()
    on_host = plain and choice.reads_on_host(backend)
    return Grouping(groups, count, differentiable, on_host, devices[0] if devices else CPU, copied)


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
