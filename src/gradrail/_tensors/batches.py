"""Applies a function to stacks of leaves that have one shape."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradrail._tensors import dealing, shards
from gradrail._tensors.grouping import Present

# Larger stacks are no quicker, and each is a temporary.
_MOST_ENTRIES = 1 << 22


def map_stacked(function: Callable[[Tensor], Tensor], leaves: Present) -> Present:
    """The results for some wide leaves. Where it can be, a sharded one is the work of one rank."""
    results: Present = {}
    for indices in dealing.sets_of(leaves):
        deal = dealing.Deal({index: leaves[index] for index in indices})
        results |= deal.returned(_of_wholes(function, deal.collected()))
    rest = {index: shards.whole(leaf) for index, leaf in leaves.items() if index not in results}
    results |= {i: shards.spread_like(x, leaves[i]) for i, x in _of_wholes(function, rest).items()}
    return {index: results[index] for index in leaves}


def _of_wholes(function: Callable[[Tensor], Tensor], leaves: Present) -> Present:
    alike: dict[Any, list[int]] = {}
    for index, leaf in leaves.items():
        alike.setdefault((tuple(leaf.shape), leaf.dtype, leaf.device), []).append(index)
    results: Present = {}
    for indices in alike.values():
        size = max(_MOST_ENTRIES // max(leaves[indices[0]].numel(), 1), 1)
        for start in range(0, len(indices), size):
            own = indices[start : start + size]
            stack = torch.stack([leaves[index] for index in own])
            results |= dict(zip(own, _checked(function(stack), stack).unbind(), strict=True))
    return results


def _checked(result: Any, stack: Tensor) -> Tensor:
    if not isinstance(result, Tensor) or result.shape != stack.shape:
        raise ValueError(
            f"with stacked=True, the function given to map_whole must return a tensor of the shape "
            f"that it got, {tuple(stack.shape)}."
        )
    return result.to(stack.dtype)
