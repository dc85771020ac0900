"""Deals sharded leaves out to the ranks, so that each has some whole (Ahn et al. 2025, Dion)."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradrail._base.torch_internals import is_eager, needs_grad
from gradrail._tensors import shards
from gradrail._tensors.grouping import Present


def sets_of(leaves: Present) -> list[list[int]]:
    """The leaves that can be dealt out together: each is cut once, among the same ranks."""
    found: dict[Any, list[int]] = {}
    for index, leaf in leaves.items():
        cut = shards.plain_cut(leaf) if shards.is_dtensor(leaf) and is_eager() else None
        if cut and not needs_grad(leaf):  # no derivative would pass the collectives
            found.setdefault((cut[0], leaf.dtype), []).append(index)
    return list(found.values())


class Deal:
    """One collective there and one back, whatever the number of leaves."""

    def __init__(self, leaves: Present) -> None:
        self._leaves = leaves
        cuts: dict[int, Any] = {index: shards.plain_cut(leaf) for index, leaf in leaves.items()}
        self._axes = {index: axis for index, (_, axis) in cuts.items()}
        self._group = next(iter(cuts.values()))[0]
        self._rank = dist.get_rank(self._group)
        self._ranks = range(dist.get_world_size(self._group))
        # The largest first, each to the rank that has the fewest entries so far.
        self._hands: list[list[int]] = [[] for _ in self._ranks]
        loads = [0 for _ in self._ranks]
        for index in sorted(leaves, key=lambda index: -leaves[index].numel()):
            rank = loads.index(min(loads))
            self._hands[rank].append(index)
            loads[rank] += leaves[index].numel()

    def collected(self) -> Present:
        """This rank's leaves, whole."""
        own = self._hands[self._rank]
        sent = [[shards.local(self._leaves[index]) for index in hand] for hand in self._hands]
        shapes = [[self._shape(index, rank) for index in own] for rank in self._ranks]
        pieces = zip(own, *self._exchanged(sent, shapes), strict=True)
        return {index: torch.cat(parts, self._axes[index]) for index, *parts in pieces}

    def returned(self, wholes: Present) -> Present:
        """All the leaves, sharded as they were, from new values for those that were `collected`."""
        pieces = [self._cut(index, wholes[index]) for index in self._hands[self._rank]]
        sent = [[parts[rank] for parts in pieces] for rank in self._ranks]
        shapes = [[self._shape(index, self._rank) for index in hand] for hand in self._hands]
        indices = itertools.chain(*self._hands)
        pairs = zip(indices, itertools.chain(*self._exchanged(sent, shapes)), strict=True)
        return {index: shards.with_local(self._leaves[index], shard) for index, shard in pairs}

    def _lengths(self, index: int) -> list[int]:
        """The length of each rank's shard, as DTensor cuts a leaf."""
        length = self._leaves[index].shape[self._axes[index]]
        most = math.ceil(length / len(self._ranks))
        return [min(max(length - rank * most, 0), most) for rank in self._ranks]

    def _shape(self, index: int, rank: int) -> list[int]:
        shape = list(self._leaves[index].shape)
        shape[self._axes[index]] = self._lengths(index)[rank]
        return shape

    def _cut(self, index: int, whole: Tensor) -> tuple[Tensor, ...]:
        return whole.split(self._lengths(index), self._axes[index])

    def _exchanged(self, sent: list[list[Tensor]], shapes: list[list[Any]]) -> list[list[Tensor]]:
        """Sends each rank some tensors, and returns those of the given shapes from each."""
        empty = shards.local(next(iter(self._leaves.values()))).new_empty(0)
        outgoing = torch.cat([empty, *(x.reshape(-1) for own in sent for x in own)])
        sizes = [list(map(math.prod, own)) for own in shapes]
        totals = list(map(sum, sizes))
        incoming = empty.new_empty(sum(totals))
        sending = [sum(x.numel() for x in own) for own in sent]
        dist.all_to_all_single(incoming, outgoing, totals, sending, group=self._group)
        return [
            [flat.view(shape) for flat, shape in zip(part.split(lengths), own, strict=True)]
            if own
            else []
            for part, lengths, own in zip(incoming.split(totals), sizes, shapes, strict=True)
        ]
