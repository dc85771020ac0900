"""Applies a function to stacks of leaves that have one shape."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradrail._base.numbers import move
from gradrail._tensors import dealing, shards
from gradrail._tensors.dealing import Arguments
from gradrail._tensors.grouping import Present

# Larger stacks are no quicker, and each is a temporary.
_MOST_ENTRIES = 1 << 22


class Stacked:
    """A function of stacks, whose results are like its first arguments.

    Attributes:
        are_several: Whether it has returned a tuple.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._count = 0
        self.are_several = False

    def map(self, trees: list[Present]) -> list[Present]:
        """The results for wide leaves. Where it can be, a sharded one is the work of one rank."""
        shared = [index for index in trees[0] if all(index in tree for tree in trees[1:])]
        given = {index: [tree[index] for tree in trees] for index in shared}
        results: Arguments = {}
        for indices in dealing.sets_of(given):
            deal = dealing.Deal({index: given.pop(index) for index in indices})
            own = self._of_each(deal.collected())
            results |= deal.returned(own, self._count_for(deal))
        results |= self._of_each(given)
        return [{i: results[i][place] for i in shared} for place in range(self._count)]

    def _count_for(self, deal: dealing.Deal) -> int:
        """How many results there are. A rank that was dealt no leaf asks with empty stacks."""
        if not self._count:
            self._applied(deal.empty_stacks())
        return self._count

    def _of_each(self, given: Arguments) -> Arguments:
        alike: dict[Any, list[int]] = {}
        for index, row in given.items():
            alike.setdefault((*((x.shape, x.dtype) for x in row), row[0].device), []).append(index)
        results: Arguments = {}
        for indices in alike.values():
            size = max(_MOST_ENTRIES // max(given[indices[0]][0].numel(), 1), 1)
            for start in range(0, len(indices), size):
                own = indices[start : start + size]
                results |= dict(zip(own, self._of_one_stack([given[i] for i in own]), strict=True))
        return results

    def _of_one_stack(self, rows: list[list[Tensor]]) -> list[list[Tensor]]:
        columns = list(zip(*rows, strict=True))
        device = rows[0][0].device
        stacks = [move(torch.stack(list(map(shards.whole, x))), device) for x in columns]
        first, *others = self._applied(stacks)
        # The others may become a state, which should hold no views.
        pieces = [first.unbind(), *([x.clone() for x in own.unbind()] for own in others)]
        pairs = zip(zip(*pieces, strict=True), rows, strict=True)
        return [list(map(shards.spread_like, results, row)) for results, row in pairs]

    def _applied(self, stacks: list[Tensor]) -> list[Tensor]:
        returned = self._function(*stacks)
        self.are_several = isinstance(returned, (tuple, list))
        results = list(returned) if self.are_several else [returned]
        shapes = [tuple(stack.shape) for stack in stacks[: len(results)]]
        if [getattr(result, "shape", None) for result in results] != shapes:
            raise ValueError(
                f"with stacked=True, the function given to map_whole must return tensors of the "
                f"shapes that it got, {', '.join(map(str, shapes))}."
            )
        self._count = len(results)
        return [result.to(stack.dtype) for result, stack in zip(results, stacks, strict=False)]
