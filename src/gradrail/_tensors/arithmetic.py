"""Entrywise arithmetic. It works on wide leaves: dense, reduced over ranks, float32 at least."""

from __future__ import annotations

import torch
from torch import Tensor

from gradrail._backends import choice
from gradrail._backends.per_leaf import Operation, as_reals, from_reals
from gradrail._base.numbers import Number, move
from gradrail._tensors import ranks, shards, sparse
from gradrail._tensors.grouping import Grouping, Present, repack


def wide_zeros(leaf: Tensor) -> Tensor:
    dense = leaf if leaf.layout == torch.strided else leaf.to_dense()
    return torch.zeros_like(dense, dtype=_working_dtype(leaf))


def _working_dtype(leaf: Tensor) -> torch.dtype:
    least = torch.complex64 if leaf.is_complex() else torch.float32
    return leaf.dtype if leaf.dtype.itemsize >= least.itemsize else least


def widened(leaves: Present, grouping: Grouping) -> Present:
    """A wide copy of each leaf that is not wide already."""
    copies = {}
    reduced = grouping.dense() if grouping.copied else {}
    for index, leaf in leaves.items():
        dtype = _working_dtype(leaf)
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


def compute(
    operation: Operation,
    leaves: Present,
    grouping: Grouping,
    other: Present | Number | None,
    differentiable: bool,
) -> Present:
    """An operation on wide leaves. Only a leaf that both operands have gets a result."""
    results = {}
    for backend, indices, sharding in grouping.groups:
        own = [i for i in indices if i in leaves and (not isinstance(other, dict) or i in other)]
        if not own:
            continue
        tensors = [_reals(shards.local(leaves[index])) for index in own]
        operand: list[Tensor] | Number | None = None
        if isinstance(other, dict):
            operand = [_reals(shards.local_like(other[index], leaves[index])) for index in own]
        elif other is not None:
            sharing = shards.summing_groups(sharding, "tree")
            operand = ranks.shared_by(move(other, tensors[0].device), sharing)
        if operation == "sqrt" and differentiable:
            computed = [_root(tensor) for tensor in tensors]
        else:
            kernels = choice.for_derivatives(backend, differentiable)
            computed = kernels.compute(operation, tensors, operand)
        for index, reals in zip(own, computed, strict=True):
            leaf = leaves[index]
            results[index] = repack(
                leaf, from_reals(reals, leaf.dtype) if leaf.is_complex() else reals
            )
    return {index: results[index] for index in sorted(results)}


def _root(tensor: Tensor) -> Tensor:
    # sqrt has an infinite slope at 0, and where() alone would pass the NaN back.
    zero = tensor == 0
    return torch.where(zero, 0.0, torch.where(zero, 1.0, tensor).sqrt())


def _reals(tensor: Tensor) -> Tensor:
    return as_reals(tensor, torch.float32) if tensor.is_complex() else tensor
