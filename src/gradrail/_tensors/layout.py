"""Sorts leaves into groups of dense tensors, each served by one backend."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from gradrail._backends.choice import BACKENDS, choose
from gradrail._backends.foreach import Foreach
from gradrail._backends.interface import Per, count_rows
from gradrail._backends.per_leaf import PerLeaf
from gradrail._base.numbers import CPU, move, wide_dtype
from gradrail._base.torch_internals import (
    PLAIN_TYPES,
    count_stored,
    foreach,
    is_eager,
    is_flipped,
    is_transformed,
    needs_grad,
)
from gradrail._tensors import shards, sparse
from gradrail._tensors.shards import Sharding

# A backend's group, where its tensors are among the leaves, and how they lie on a mesh.
Part = tuple[PerLeaf, Sequence[int], "Sharding | None"]


class Layout:
    """The groups of a list of leaves.

    Attributes:
        count: The number of leaves, `None` included.
        device: Where norms are joined: the first device that is not the CPU.
        host: Whether values may be read as Python numbers, which is free on eager CPU.
        tracked: Whether derivatives may be flowing through the leaves.
        detached: The indices of the leaves whose dense tensor is not in their own memory.
    """

    __slots__ = ("count", "detached", "device", "host", "parts", "tracked")

    def __init__(
        self,
        parts: list[Part],
        count: int,
        tracked: bool,
        host: bool = True,
        device: torch.device = CPU,
        detached: Collection[int] = (),
    ) -> None:
        self.parts, self.count, self.tracked = parts, count, tracked
        self.host, self.device, self.detached = host, device, detached

    def shardings(self) -> list[Sharding | None]:
        """How each leaf lies on a mesh."""
        found: list[Sharding | None] = [None] * self.count
        for _, indices, sharding in self.parts:
            for index in indices if sharding else ():
                found[index] = sharding
        return found

    def is_sharded(self) -> bool:
        return any(sharding for _, _, sharding in self.parts)

    def is_one_run(self) -> bool:
        """Whether the tree's vectors are simply those of its one group."""
        return len(self.parts) == 1 and len(self.parts[0][1]) == self.count

    def dense(self) -> list[Tensor | None]:
        found: list[Tensor | None] = [None] * self.count
        for group, indices, _ in self.parts:
            for index, tensor in zip(indices, group.tensors, strict=True):
                found[index] = tensor
        return found

    def rows(self, per: int) -> list[int]:
        """How many entries of a vector each leaf has. `None` keeps its place among leaves."""
        absent = int(per == Per.LEAF)
        return [absent if t is None else count_rows(t, per) for t in self.dense()]

    def share_out(self, vector: Tensor, per: int) -> list[Tensor]:
        """Each group's entries of a value that has one for each leaf, or each unit."""
        if per in (Per.TREE, Per.EXAMPLE) or self.is_one_run():
            return [vector] * len(self.parts)
        pieces = vector.split(self.rows(per))
        return [torch.cat([pieces[i] for i in indices]) for _, indices, _ in self.parts]

    def collect(self, vectors: list[Tensor], per: int, absent: float) -> Tensor:
        """The inverse of `share_out`, with `absent` for `None` leaves."""
        if self.is_one_run():
            return vectors[0]
        rows = self.rows(per)
        blank = torch.full((1,), absent, dtype=wide_dtype(self.device), device=self.device)
        pieces = [blank[: int(per == Per.LEAF)]] * self.count
        for (_, indices, _), vector in zip(self.parts, vectors, strict=True):
            own = move(vector, self.device).split([rows[i] for i in indices])
            for index, piece in zip(indices, own, strict=True):
                pieces[index] = piece
        return torch.cat([blank[:0], *pieces])


def arrange(flat: list[Any], params: list[Any], backend: str, name: Callable[[int], str]) -> Layout:
    """Lays out checked leaves. `params`, if not empty, tell where absent shards would be."""
    tracked = is_transformed() or any(needs_grad(leaf) for leaf in flat)
    partial = {i: x for i, x in enumerate(flat) if shards.is_dtensor(x) and shards.is_partial(x)}
    for index, leaf in partial.items():
        if needs_grad(leaf):
            raise RuntimeError(
                f"{name(index)} is a partial DTensor that requires grad; "
                f"redistribute it to Replicate or Shard first."
            )
    reduced = shards.reduce_partials(partial) if partial else {}

    kinds: dict[Any, type[PerLeaf]] = {}
    members: dict[Any, dict[int, Tensor]] = {}
    detached = list(reduced)
    for index, leaf in enumerate(flat):
        sharding = None
        if shards.is_dtensor(leaf):
            sharding = shards.sharding_of(leaf)
            leaf = reduced[index] if index in reduced else shards.local(leaf)
        elif leaf is None:
            if not (params and shards.is_dtensor(params[index]) and params[index].requires_grad):
                continue
            sharding, leaf = shards.sharding_of(params[index]), shards.empty_shard(params[index])
        traits = (type(leaf), leaf.device, leaf.dtype, leaf.layout, is_flipped(leaf))
        if traits not in kinds:
            kinds[traits] = _kind_for(leaf, backend, index, name)
        kind = kinds[traits]
        is_sparse = leaf.layout != torch.strided
        dense = sparse.canonical(leaf).values().clone() if is_sparse else kind.prepare(leaf)
        if dense is not leaf:
            detached.append(index)
        key = (kind.name, leaf.device, None if kind.mixes_dtypes else leaf.dtype, sharding)
        members.setdefault(key, {})[index] = dense

    parts: list[Part] = []
    for (kind_name, _, _, sharding), group in members.items():
        tensors = list(group.values())
        parts.append((BACKENDS[kind_name].of(tensors) or PerLeaf(tensors), list(group), sharding))
    devices = [device for _, device, _, _ in members if device.type != "cpu"]
    plain = all(traits[0] in PLAIN_TYPES for traits in kinds)
    host = backend in ("auto", "native") and plain and not devices and is_eager()
    return Layout(parts, len(flat), tracked, host, devices[0] if devices else CPU, set(detached))


def _kind_for(leaf: Tensor, backend: str, index: int, name: Callable[[int], str]) -> type[PerLeaf]:
    if backend == "auto":
        return choose(leaf)[0]
    refusal = BACKENDS[backend].refusal(leaf, forced=True)
    if refusal:
        raise RuntimeError(
            f"backend={backend!r} cannot serve {name(index)}: {refusal}. Use backend='auto'."
        )
    return BACKENDS[backend]


def repack(leaf: Tensor, dense: Tensor) -> Tensor:
    """A leaf of the same kind as `leaf`, around a new dense tensor."""
    if shards.is_dtensor(leaf):
        return shards.with_local(leaf, dense)
    if leaf.layout != torch.strided:
        return sparse.with_values(sparse.canonical(leaf), dense)
    return dense


def overwrite(olds: list[Any], news: list[Any]) -> list[Any]:
    """Writes each new leaf into the old one where that can stand for it, and lists those to use."""
    results = []
    batches: dict[Any, list[tuple[Tensor, Tensor]]] = {}
    for old, new in zip(olds, news, strict=True):
        writable = not (old is None or new is None or old is new)
        if not writable or old.requires_grad or new.requires_grad or _form(old) != _form(new):
            results.append(new)
            continue
        results.append(old)
        target, source = shards.local(old), shards.local(new)
        if Foreach.refusal(target, forced=False):
            target.copy_(source)
        else:
            batches.setdefault((target.device, target.dtype), []).append((target, source))
    for pairs in batches.values():
        foreach("copy_")([target for target, _ in pairs], [source for _, source in pairs])
    return results


def _form(leaf: Any) -> tuple[Any, ...]:
    compressed = leaf.layout not in (torch.strided, torch.sparse_coo)
    placements = leaf.placements if shards.is_dtensor(leaf) else None
    return leaf.shape, leaf.dtype, leaf.layout, placements, compressed and count_stored(leaf)
