"""Entrywise arithmetic. It works on wide leaves: dense, reduced over ranks, float32 at least."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradrail._backends import choice
from gradrail._backends.per_leaf import as_reals, from_reals
from gradrail._base.numbers import Number, as_tensor, is_zero, move
from gradrail._base.torch_internals import base_of, needs_grad
from gradrail._program import operations
from gradrail._tensors import ranks, shards, sparse
from gradrail._tensors.grouping import Grouping, Present, repack


class ByLeaf:
    """An operand that differs by leaf: a number, a 0-d tensor or a tensor of the leaf's shape."""

    def __init__(self, values: dict[int, Number]) -> None:
        self.values = values

    def __neg__(self) -> ByLeaf:
        return _by_leaf_product(self, -1.0)


class ByUnit:
    """A vector with a value for each unit, where its length alone would not say so."""

    def __init__(self, vector: Tensor) -> None:
        self.vector = vector


Operand: TypeAlias = Number | ByLeaf


def product(a: Operand, b: Operand) -> Operand:
    if isinstance(a, ByLeaf):
        return _by_leaf_product(a, b)
    return _by_leaf_product(b, a) if isinstance(b, ByLeaf) else a * b


def _by_leaf_product(a: ByLeaf, b: Operand) -> ByLeaf:
    """Leaves that shared their factors share the product, so that a kernel can batch them."""
    others = b.values if isinstance(b, ByLeaf) else dict.fromkeys(a.values, b)
    pairs = {i: (value, others[i]) for i, value in a.values.items() if i in others}
    products = {(x, y): x * y for x, y in dict.fromkeys(pairs.values())}
    return ByLeaf({index: products[pair] for index, pair in pairs.items()})


def carries_grad(operand: object) -> bool:
    values = operand.values.values() if isinstance(operand, ByLeaf) else [operand]
    return any(needs_grad(value) for value in values)


def wide_zeros(leaf: Tensor) -> Tensor:
    dense = leaf if leaf.layout == torch.strided else leaf.to_dense()
    return torch.zeros_like(dense, dtype=working_dtype(leaf))


def wide_empty(leaf: Tensor) -> Tensor:
    if leaf.layout != torch.strided:
        return torch.empty(leaf.shape, dtype=working_dtype(leaf), device=leaf.device)
    return torch.empty_like(leaf, dtype=working_dtype(leaf))


def working_dtype(leaf: Tensor) -> torch.dtype:
    least = torch.complex64 if leaf.is_complex() else torch.float32
    return leaf.dtype if leaf.dtype.itemsize >= least.itemsize else least


def widened(leaves: Present, grouping: Grouping) -> Present:
    """A wide copy of each leaf that is not wide already."""
    copies = {}
    reduced = grouping.dense() if grouping.copied else {}
    for index, leaf in leaves.items():
        dtype = working_dtype(leaf)
        if shards.is_partial(leaf):
            shard = reduced[index].to(dtype)
            copies[index] = shards.with_local(leaf, shard, shards.whole_placements(leaf))
        elif leaf.dtype != dtype or leaf.layout != torch.strided:
            copies[index] = (leaf if leaf.layout == torch.strided else leaf.to_dense()).to(dtype)
    return copies


def narrowed(leaves: Present, originals: Present) -> Present:
    """The leaves, each in the dtype, layout and placements of its original if it has one."""
    return {i: narrowed_like(x, originals[i]) if i in originals else x for i, x in leaves.items()}


def narrowed_like(wide: Tensor, original: Tensor) -> Tensor:
    dense = shards.local_like(wide, original).to(original.dtype)
    if shards.is_dtensor(original):
        return repack(original, dense)
    return sparse.in_layout_of(original, dense)


def in_bulk(
    operation: Any, operands: list[Any], grouping: Grouping, differentiable: bool
) -> Present:
    """An operation that the backends have, on the grouping of the first leaves among `operands`."""
    first = operands[0]
    second: Any = operands[1] if len(operands) > 1 else None
    if not isinstance(first, dict):
        if operation == "div":
            inverses = _compute("reciprocal", second, grouping, None, differentiable)
            return _compute("mul", inverses, grouping, first, differentiable)
        negated = _compute("mul", second, grouping, -1.0, differentiable)
        return _compute("add", negated, grouping, first, differentiable)
    if operation == "sub" and not isinstance(second, dict):
        return _compute("add", first, grouping, -second, differentiable)
    return _compute(operation, first, grouping, second, differentiable)


def _compute(
    operation: Any,
    leaves: Present,
    grouping: Grouping,
    other: Present | Operand | None,
    differentiable: bool,
) -> Present:
    """An operation on wide leaves. Only a leaf that both operands have gets a result."""
    results = {}
    for backend, indices, sharding in grouping.groups:
        own = [i for i in indices if i in leaves and (not isinstance(other, dict) or i in other)]
        if not own:
            continue
        tensors = [_reals(shards.local(leaves[index])) for index in own]
        operand: list[Number] | Number | None = None
        sharing = shards.summing_groups(sharding, "tree")
        if isinstance(other, dict):
            operand = [_reals(shards.local_like(other[index], leaves[index])) for index in own]
        elif isinstance(other, ByLeaf):
            operand = [_operand_for(leaves[i], other.values[i], sharing) for i in own]
            if operation == "mul":  # a leaf that is masked out may hold inf
                pairs = zip(tensors, operand, strict=True)
                tensors = [torch.zeros_like(t) if is_zero(x) else t for t, x in pairs]
        elif other is not None:
            operand = ranks.shared_by(move(other, tensors[0].device), sharing)
        if operation == "sqrt" and differentiable:
            computed = [operations.computed("sqrt", [tensor]) for tensor in tensors]
        else:
            kernels = choice.for_derivatives(backend, differentiable)
            computed = kernels.compute(operation, tensors, operand)
        for index, reals in zip(own, computed, strict=True):
            leaf = leaves[index]
            results[index] = repack(
                leaf, from_reals(reals, leaf.dtype) if leaf.is_complex() else reals
            )
    return {index: results[index] for index in sorted(results)}


def _operand_for(leaf: Tensor, value: Number, sharing: list[Any]) -> Number:
    if not isinstance(value, Tensor):
        return value
    dtype = torch.float64 if leaf.dtype in (torch.float64, torch.complex128) else torch.float32
    if not value.dim():
        return ranks.shared_by(move(value, leaf.device).to(dtype), sharing)
    own = move(shards.local_like(value, leaf), leaf.device).to(dtype)
    return own.unsqueeze(-1) if leaf.is_complex() else own


def compute_each(operation: str, operands: list[Any], broadcasts: bool) -> Present:
    """Any torch function, leaf by leaf, of wide leaves and operands. A truth value is 1 or 0.

    Args:
        broadcasts: Whether the leaves may differ in shape.
    """
    trees = [x for x in operands if isinstance(x, dict)]
    results = {}
    for index in [index for index in trees[0] if all(index in tree for tree in trees)]:
        model = trees[0][index]
        # Shards of different shapes do not pair up, so those are left to DTensor's own rules.
        is_sharded = shards.is_dtensor(model) and not broadcasts
        sharing = shards.summing_groups(shards.sharding_of(model), "tree") if is_sharded else []
        tensors = []
        for operand in operands:
            if isinstance(operand, dict):
                leaf = operand[index]
                tensors.append(_reals(shards.local_like(leaf, model) if is_sharded else leaf))
            else:
                value = operand.values[index] if isinstance(operand, ByLeaf) else operand
                tensors.append(_as_operand(model, value, sharing, broadcasts))
        reals = operations.computed(operation, tensors)
        result = from_reals(reals, model.dtype) if model.is_complex() else reals
        results[index] = repack(model, result) if is_sharded else result
    return results


def _as_operand(leaf: Tensor, value: Number, sharing: list[Any], broadcasts: bool) -> Tensor:
    if not isinstance(value, Tensor):
        value = as_tensor(value, leaf.device)
    if broadcasts and shards.is_dtensor(value):
        return value
    return _operand_for(leaf, value, sharing)  # type: ignore[return-value]


def along(operation: str, leaf: Tensor, axis: int) -> Tensor:
    """The sum, mean or max of a wide leaf along an axis, which is kept with a length of 1."""
    if axis < -leaf.dim():
        return leaf.clone()
    reals = _reals(leaf)
    axis %= leaf.dim()
    if operation == "max" and leaf.shape[axis]:
        reduced = reals.amax(axis, keepdim=True)
    else:
        reduced = reals.sum(axis, keepdim=True)
    if shards.is_partial(reduced):
        reduced = reduced.redistribute(placements=shards.whole_placements(reduced))  # type: ignore[attr-defined]
    if operation == "mean":
        reduced = reduced / max(leaf.shape[axis], 1)
    return from_reals(reduced, leaf.dtype) if leaf.is_complex() else reduced


def map_whole(function: Callable[..., Any], trees: list[Present]) -> tuple[list[Present], bool]:
    """Applies a function to the wide leaves of each index. Every rank does all the work.

    Returns leaves for each of its results, and whether it returned several.
    """
    results: list[Present] = []
    are_several = False
    for index in [index for index in trees[0] if all(index in tree for tree in trees)]:
        leaves = [tree[index] for tree in trees]
        wholes = [shards.whole(leaf) for leaf in leaves]
        returned = function(*wholes)
        are_several = isinstance(returned, (tuple, list))
        tensors = list(returned) if are_several else [returned]
        results = results or [{} for _ in tensors]
        if len(tensors) != len(results) or not all(isinstance(x, Tensor) for x in tensors):
            raise TypeError(
                "the function given to map_whole must return a tensor, or as many tensors for "
                "one leaf as for another."
            )
        for position, (own, tensor) in enumerate(zip(results, tensors, strict=True)):
            is_held = any(base_of(tensor) is base_of(x) for x in [*wholes, *tensors[:position]])
            wide = tensor.to(working_dtype(tensor), copy=is_held)
            own[index] = shards.spread_like(wide, leaves[0])
    return results, are_several


def _reals(tensor: Tensor) -> Tensor:
    return as_reals(tensor, torch.float32) if tensor.is_complex() else tensor
