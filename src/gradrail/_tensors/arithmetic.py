"""Entrywise arithmetic. It works on wide leaves: dense, reduced over ranks, float32 at least."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradrail._base.numbers import Number, as_tensor, is_zero, move
from gradrail._base.reals import as_reals, from_reals
from gradrail._base.torch_internals import PLAIN_TYPES, foreach, has_foreach, is_eager, needs_grad
from gradrail._program import operations
from gradrail._program.entries import HALVES
from gradrail._targets import bulk
from gradrail._tensors import ranks, shards, sparse
from gradrail._tensors.grouping import Present, repack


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

# The operations that have a multi-tensor form, and that take a Python number as it is.
_IN_BULK = "add", "sub", "mul", "div", "sign", "sqrt", "abs"
_TAKE_NUMBERS = "add", "sub", "mul", "div"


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


def working_dtype(leaf: Tensor) -> torch.dtype:
    least = torch.complex64 if leaf.is_complex() else torch.float32
    return leaf.dtype if leaf.dtype.itemsize >= least.itemsize else least


def widened(leaves: Present, reduced: Present) -> Present:
    """A wide copy of each leaf that is not wide already, given the sums of the partial ones."""
    copies = {}
    for index, leaf in leaves.items():
        dtype = working_dtype(leaf)
        if shards.is_partial(leaf):
            shard = reduced[index].to(dtype)
            copies[index] = shards.with_local(leaf, shard, shards.whole_placements(leaf))
        elif leaf.dtype != dtype or leaf.layout != torch.strided:
            dense = leaf if leaf.layout == torch.strided else sparse.canonical(leaf).to_dense()
            copies[index] = dense.to(dtype)
    return copies


def widened_sparse(leaves: Present) -> Present:
    """The sparse ones among some leaves, in float32 at least and still sparse."""
    return {i: leaves[i].to(working_dtype(leaves[i])) for i in sparse.indices_in(leaves)}


def plain_halves(leaves: Present) -> Present:
    """The ordinary half-precision tensors among some leaves."""
    plain = {
        i: x for i, x in leaves.items() if type(x) in PLAIN_TYPES and x.layout == torch.strided
    }
    return {index: leaf for index, leaf in plain.items() if leaf.dtype in HALVES}


def widened_in_turn(halves: Present) -> Iterator[tuple[int, Tensor]]:
    """Wide copies, each of which overwrites the last.

    Were each freed while a small result stays, glibc could reuse the memory of none of them.
    """
    memory = torch.empty(0, dtype=torch.float32)
    for index, leaf in halves.items():
        if memory.numel() < leaf.numel() or memory.device != leaf.device:
            memory = torch.empty(leaf.numel(), dtype=torch.float32, device=leaf.device)
        yield index, memory[: leaf.numel()].view(leaf.shape).copy_(leaf)


def narrowed_like(wide: Tensor, original: Tensor) -> Tensor:
    dense = shards.local_like(wide, original).to(original.dtype)
    if shards.is_dtensor(original):
        return repack(original, dense)
    if dense.layout == torch.strided:
        return sparse.in_layout_of(original, dense)
    return sparse.compressed_like(original, dense)


def elementwise(operation: str, operands: list[Any], models: Present, broadcasts: bool) -> Present:
    """An operation of the table, on wide leaves and other operands.

    Only a leaf that `models` and all the operands have gets a result.

    Args:
        broadcasts: Whether the leaves may differ in shape.
    """
    trees = [x for x in operands if isinstance(x, dict)]
    indices = [index for index in models if all(index in tree for tree in trees)]
    found = None if broadcasts else _in_bulk(operation, operands, indices)
    if found is not None:
        return dict(zip(indices, found, strict=True))
    scalars: dict[Any, Any] = {}
    return {
        index: _of_one_leaf(operation, operands, index, models[index], broadcasts, scalars)
        for index in indices
    }


def _in_bulk(operation: str, operands: list[Any], indices: list[int]) -> list[Tensor] | None:
    """One multi-tensor operation, if the leaves are plain and alike and need no derivative."""
    if operation in ("add", "mul") and not isinstance(operands[0], dict):
        operands = operands[::-1]
    first, *others = operands
    if operation not in _IN_BULK or not (isinstance(first, dict) and indices and is_eager()):
        return None
    model = first[indices[0]]
    given = [[x[index] for index in indices] if isinstance(x, dict) else x for x in operands]
    for own in given:
        if isinstance(own, ByLeaf) or needs_grad(own):
            return None
        if isinstance(own, list) and not bulk.are_plain(own, model.dtype, model.device):
            return None
        if isinstance(own, list) and torch.is_grad_enabled() and bulk.any_requires_grad(own):
            return None
    if model.is_complex() or not has_foreach(model.device):
        return None
    if not (others and isinstance(given[1], Tensor)):
        return list(foreach(operation)(*given))
    scalar = move(given[1], model.device).to(model.dtype)
    if operation in ("mul", "div"):
        return list(foreach(operation)(given[0], scalar))
    # Without alpha, torch picks the overload that reads the tensor on the host.
    return list(foreach("add")(given[0], scalar, alpha=1 if operation == "add" else -1))


def _of_one_leaf(
    operation: str,
    operands: list[Any],
    index: int,
    model: Tensor,
    broadcasts: bool,
    scalars: dict[Any, Any],
) -> Tensor:
    """`scalars` keeps each scalar operand as it has been converted for earlier leaves."""
    # Shards of different shapes do not pair up, so those are left to DTensor's own rules.
    is_sharded = shards.is_dtensor(model) and not broadcasts
    sharing = shards.summing_groups(shards.sharding_of(model), "tree") if is_sharded else []
    given: list[Any] = []
    for position, operand in enumerate(operands):
        if isinstance(operand, dict):
            leaf = shards.local_like(operand[index], model) if is_sharded else operand[index]
            given.append(_reals(leaf.to(model.dtype) if model.is_complex() else leaf))
        elif isinstance(operand, ByLeaf):
            value = operand.values[index]
            if operation == "mul" and is_zero(value):  # a leaf that is masked out may hold inf
                return torch.zeros_like(model)
            is_whole = broadcasts and shards.is_dtensor(value)
            given.append(value if is_whole else _operand_for(model, value, sharing))
        elif type(operand) is float and operation in _TAKE_NUMBERS and position:
            given.append(operand)
        else:
            key = position, model.device, model.dtype, tuple(sharing)
            if key not in scalars:
                scalars[key] = _operand_for(model, operand, sharing)
            given.append(scalars[key])
    reals = operations.computed(operation, given)
    if not any(isinstance(operand, dict) for operand in operands):
        reals = reals.expand_as(_reals(shards.local(model) if is_sharded else model)).clone()
    result = from_reals(reals, model.dtype) if model.is_complex() else reals
    return repack(model, result) if is_sharded else result


def _operand_for(leaf: Tensor, value: Number, sharing: list[Any]) -> Number:
    dtype = torch.float64 if leaf.dtype in (torch.float64, torch.complex128) else torch.float32
    if not isinstance(value, Tensor):
        return as_tensor(value, leaf.device).to(dtype)
    if not value.dim():
        return ranks.shared_by(move(value, leaf.device).to(dtype), sharing)
    own = move(shards.local_like(value, leaf), leaf.device).to(dtype)
    return own.unsqueeze(-1) if leaf.is_complex() else own


def along(operation: str, leaf: Tensor, axis: int) -> Tensor:
    """The sum, mean or max of a wide leaf along an axis, which is kept with a length of 1."""
    if axis < -leaf.dim():
        return leaf.clone()
    axis %= leaf.dim()
    # DTensor's own maximum fails on a rank whose shard is empty, and its collective drops a NaN.
    reals = _reals(shards.whole_along(leaf, axis) if operation == "max" else leaf)
    if operation == "max" and leaf.shape[axis]:
        reduced = reals.amax(axis, keepdim=True)
    else:
        reduced = reals.sum(axis, keepdim=True)
    if shards.is_partial(reduced):
        reduced = reduced.redistribute(placements=shards.whole_placements(reduced))  # type: ignore[attr-defined]
    if operation == "mean":
        reduced = reduced / max(leaf.shape[axis], 1)
    return from_reals(reduced, leaf.dtype) if leaf.is_complex() else reduced


def _reals(tensor: Tensor) -> Tensor:
    return as_reals(tensor, torch.float32) if tensor.is_complex() else tensor
