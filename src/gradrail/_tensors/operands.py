"""What an operand of `Leaves` stands for, if it is not `Leaves` or a single value."""

from __future__ import annotations

from collections.abc import Callable, Collection
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.trees import Tree
from gradrail._tensors import ranks, shards
from gradrail._tensors.arithmetic import ByLeaf
from gradrail._tensors.grouping import Grouping, Present


def of_vector(
    vector: Tensor,
    leaves: Present,
    count: int,
    grouped: Callable[[], Grouping],
    seen: Collection[str],
) -> ByLeaf:
    """A vector with a value for each leaf, or for each unit.

    Args:
        seen: Which of `"leaf"` and `"unit"` the rule has been given vectors for. That decides
            where the length fits both. With `"marked"`, one for the units never comes here.
    """
    if all(leaf.dtype == torch.float32 for leaf in leaves.values()):
        vector = vector.float()  # once, and not for each leaf
    units = grouped().stretches("unit") if "unit" in seen and "marked" not in seen else None
    fits_units = units is not None and vector.shape == (sum(units.values()),)
    fits_leaves = vector.shape == (count,)
    if not (fits_units or fits_leaves):
        raise ValueError(
            f"Leaves take only a 0-d tensor, or a vector with a value for each of the "
            f"{count} leaves or for each unit, not one of shape {tuple(vector.shape)}."
        )
    if not fits_units or (fits_leaves and units and set(units.values()) == {1}):
        return ByLeaf(dict(enumerate(vector.unbind())))
    if fits_leaves and "leaf" in seen:
        raise ValueError(
            f"there are {count} leaves and as many units, so a vector could be for "
            f"either; give the rule fuse=True, under which that is known."
        )
    return of_units(vector, leaves, grouped())


def of_units(vector: Tensor, leaves: Present, grouping: Grouping) -> ByLeaf:
    """Each leaf's stretch of a vector, shaped to broadcast along its units."""
    lengths = grouping.stretches("unit")
    values = {}
    for index, part in zip(lengths, vector.split(list(lengths.values())), strict=True):
        leaf = leaves.get(index)
        if leaf is not None and leaf.dim() < 2:
            values[index] = part[0]
        elif leaf is not None:
            sharding = shards.sharding_of(leaf) if shards.is_dtensor(leaf) else None
            shaped = part.reshape(-1, *[1] * (leaf.dim() - 1))
            values[index] = ranks.shared_by(shaped, shards.summing_groups(sharding, "unit"))
    return ByLeaf(values)


def of_tree(given: Tree, tree: Tree, leaves: Present, root: str) -> ByLeaf:
    """A tree of numbers and tensors, paired by key with the `tree` that holds the leaves."""
    paths = trees.paths(tree)
    if trees.paths(given) == [()] and paths != [()]:
        raise TypeError(
            f"an operand of Leaves must be Leaves, a number, a tensor or a tree like theirs, not "
            f"{type(given).__name__}."
        )
    given = trees.in_order(given, paths)
    trees.require_alike(tree, root, given, "the operand")
    values: list[Any] = trees.flatten(given)
    for index, leaf in leaves.items():
        value = values[index]
        fits = isinstance(value, Tensor) and value.shape in ((), leaf.shape)
        if not (fits or isinstance(value, Real)):
            raise ValueError(
                f"the operand for {root}{trees.spell(paths[index])} must be a scalar or "
                f"have the shape {tuple(leaf.shape)}."
            )
    return ByLeaf(
        {i: values[i] if isinstance(values[i], Tensor) else float(values[i]) for i in leaves}
    )
