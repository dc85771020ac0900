"""Deals sharded leaves out to the ranks, so that each has some whole (Ahn et al. 2025, Dion)."""

from __future__ import annotations

import itertools
import math
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from gradrail._base.torch_internals import is_eager, needs_grad
from gradrail._tensors import shards
from gradrail._tensors.ranks import sendable

# By the index of each leaf, its tensors: the leaf itself, and then any that go with it.
Arguments: TypeAlias = dict[int, list[Tensor]]
# The index of a leaf, and the place of one of its tensors.
_Key: TypeAlias = tuple[int, int]


def sets_of(given: Arguments) -> list[list[int]]:
    """The leaves that can be dealt out together: each is cut once, among the same ranks."""
    found: dict[Any, list[int]] = {}
    for index, (leaf, *others) in given.items():
        cut = shards.plain_cut(leaf) if shards.is_dtensor(leaf) and is_eager() else None
        is_followed = any(map(needs_grad, given[index]))  # no derivative would pass the collectives
        if cut and not is_followed and all(_goes_along(other, leaf, cut[0]) for other in others):
            found.setdefault((cut[0], leaf.dtype), []).append(index)
    return list(found.values())


def _goes_along(other: Any, leaf: Tensor, group: Any) -> bool:
    """Whether a tensor can travel with a leaf: every rank has it whole, or those ranks share it."""
    if not shards.is_dtensor(other):
        return not other.dim()
    cut = shards.plain_cut(other)
    is_whole = all(placement.is_replicate() for placement in other.placements)
    return other.dtype == leaf.dtype and (is_whole or (cut is not None and cut[0] is group))


class Deal:
    """One collective there and one back, whatever the number of leaves."""

    def __init__(self, given: Arguments) -> None:
        self._first = next(iter(given.values()))
        self._tensors = {(i, place): x for i, own in given.items() for place, x in enumerate(own)}
        cuts = {k: shards.plain_cut(x) for k, x in self._tensors.items() if shards.is_dtensor(x)}
        self._axes = {key: cut[1] for key, cut in cuts.items() if cut}
        self._group = next(filter(None, cuts.values()))[0]
        self._rank = dist.get_rank(self._group)
        self._ranks = range(dist.get_world_size(self._group))
        # The largest first, each to the rank that has the fewest entries so far.
        self._hands: list[list[int]] = [[] for _ in self._ranks]
        loads = [0 for _ in self._ranks]
        for index in sorted(given, key=lambda index: -given[index][0].numel()):
            rank = loads.index(min(loads))
            self._hands[rank].append(index)
            loads[rank] += given[index][0].numel()

    def empty_stacks(self) -> list[Tensor]:
        return [shards.local(x).new_empty((0, *x.shape)) for x in self._first]

    def collected(self) -> Arguments:
        """This rank's leaves, whole."""
        count = len(self._first)
        keys = [[key for key in own if key in self._axes] for own in self._keys(count)]
        own = keys[self._rank]
        found = {key: shards.local(tensor) for key, tensor in self._tensors.items()}
        sent = [[found[key] for key in hand] for hand in keys]
        shapes = [[self._shape(key, rank) for key in own] for rank in self._ranks]
        for key, *parts in zip(own, *self._exchanged(sent, shapes), strict=True):
            found[key] = torch.cat(parts, self._axes[key])
        return {i: [found[i, place] for place in range(count)] for i in self._hands[self._rank]}

    def returned(self, wholes: Arguments, count: int) -> Arguments:
        """New values for the first `count` tensors of all the leaves, from those of this rank's."""
        keys = self._keys(count)
        pieces = [self._cut(key, wholes[key[0]][key[1]]) for key in keys[self._rank]]
        sent = [[parts[rank] for parts in pieces] for rank in self._ranks]
        shapes = [[self._shape(key, self._rank) for key in hand] for hand in keys]
        received = itertools.chain(*self._exchanged(sent, shapes))
        results: Arguments = {}
        for key, shard in zip(itertools.chain(*keys), received, strict=True):
            # The others may become a state, which should not keep the whole buffer alive.
            own = shard.clone() if key[1] else shard
            results.setdefault(key[0], []).append(shards.with_local(self._tensors[key], own))
        return results

    def _keys(self, count: int) -> list[list[_Key]]:
        """For each rank, those of the first few tensors of its leaves."""
        return [list(itertools.product(hand, range(count))) for hand in self._hands]

    def _lengths(self, key: _Key) -> list[int]:
        """The length of each rank's shard, as DTensor cuts a leaf."""
        length = self._tensors[key].shape[self._axes[key]]
        most = math.ceil(length / len(self._ranks))
        return [min(max(length - rank * most, 0), most) for rank in self._ranks]

    def _shape(self, key: _Key, rank: int) -> list[int]:
        shape = list(self._tensors[key].shape)
        if key in self._axes:
            shape[self._axes[key]] = self._lengths(key)[rank]
        return shape

    def _cut(self, key: _Key, whole: Tensor) -> tuple[Tensor, ...]:
        if key not in self._axes:
            return (whole,) * len(self._ranks)
        return whole.split(self._lengths(key), self._axes[key])

    def _exchanged(self, sent: list[list[Tensor]], shapes: list[list[Any]]) -> list[list[Tensor]]:
        """Sends each rank some tensors, and returns those of the given shapes from each."""
        empty = shards.local(self._first[0]).new_empty(0)
        outgoing = torch.cat([empty, *(x.reshape(-1) for own in sent for x in own)])
        sizes = [list(map(math.prod, own)) for own in shapes]
        totals = list(map(sum, sizes))
        outgoing = sendable(outgoing, self._group)
        incoming = outgoing.new_empty(sum(totals))
        sending = [sum(x.numel() for x in own) for own in sent]
        dist.all_to_all_single(incoming, outgoing, totals, sending, group=self._group)
        incoming = incoming.to(empty.device)
        return [
            [flat.view(shape) for flat, shape in zip(part.split(lengths), own, strict=True)]
            if own
            else []
            for part, lengths, own in zip(incoming.split(totals), sizes, shapes, strict=True)
        ]
