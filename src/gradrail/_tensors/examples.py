"""Leaves that carry a leading batch axis."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradrail._base.numbers import Number, as_flag, move, where
from gradrail._base.reals import along_rows, as_reals, from_reals
from gradrail._targets import blocks
from gradrail._targets.norm import Factor, Norm
from gradrail._targets.rounding import epsilon
from gradrail._tensors import norms, ranks, shards, sparse
from gradrail._tensors.grouping import Group, Grouping, repack
from gradrail._tensors.origin import Settings
from gradrail._tensors.tensors import Tensors


def count_examples(leaves: Tensors) -> int:
    """The length of the batch axis, which every leaf must have whole."""
    leaves.origin.group_for("example", Settings())  # which refuses flat shards
    first = count = None
    for index, leaf in leaves.tensors.items():
        if leaf.dim() == 0:
            raise ValueError(
                f"{leaves.name(index)} has no batch axis; pass per-example gradients, "
                f"as from vmap(grad(loss))."
            )
        if any(getattr(p, "dim", None) == 0 for p in getattr(leaf, "placements", ())):
            raise ValueError(
                f"{leaves.name(index)} is sharded along its batch axis; "
                f"clip each rank's examples as plain tensors, then reduce."
            )
        if first is None:
            first, count = index, leaf.shape[0]
        if leaf.shape[0] != count:
            raise ValueError(
                f"{leaves.name(index)} has {leaf.shape[0]} examples but {leaves.name(first)} has "
                f"{count}; every leaf needs the same leading batch axis."
            )
    return int(count or 0)


def clip_examples(
    given: Tensors, limit: Number, reduce: str | None, backend: str
) -> tuple[Tensors, Number, Tensor, Tensor]:
    """Holds each example's 2-norm to `limit`, zeroes those that are not finite, and reduces.

    Returns the updates, the smallest factor and, for each example, whether it was clipped and
    whether it was finite.
    """
    stored = given.rounded().tensors
    leaves = given.like({**stored, **sparse.made_dense(stored)})
    grouping = leaves.grouping()
    norm = _example_norms(leaves, backend)
    factor = norm.factor(limit)
    results = {}
    for tensors, indices, sharding in grouping.groups:
        own = ranks.shared_factor(factor, shards.summing_groups(sharding, "example"))
        for index, tensor in zip(indices, tensors, strict=True):
            if index in stored:
                leaf = leaves.tensors[index]
                like = _one_example(leaf) if reduce and sharding else leaf
                result = repack(like, _scaled_in_blocks(tensor, own, norm.finite, reduce))
                results[index] = sparse.in_layout_of(stored[index], result)
    ordered = {index: results[index] for index in stored}
    smallest = norms.summarize(grouping, "example", norm, factor)[0]
    updates = Tensors(given.origin, ordered, given.leaves, ordered)
    return updates, smallest, as_flag(factor.clipped, grouping.device), norm.finite


def _example_norms(leaves: Tensors, backend: str) -> Norm:
    grouping = leaves.grouping()
    examples = count_examples(leaves)
    if leaves.elsewhere():  # their empty shards need the batch axis too
        groups = []
        for tensors, indices, sharding in grouping.groups:
            pairs = zip(indices, tensors, strict=True)
            own = [x if i in leaves.tensors else x.new_empty(examples, 0) for i, x in pairs]
            groups.append(Group(own, indices, sharding))
        grouping = Grouping(groups, leaves.origin, grouping.device)
    norm = norms.measure_examples(grouping, 2.0, examples, backend)
    return norms.with_derivatives(grouping, norm, "example") if leaves.has_slopes() else norm


def _scaled_in_blocks(tensor: Tensor, factor: Factor, keep: Tensor, reduce: str | None) -> Tensor:
    most = blocks.size_for(tensor, factor.first, factor.second)
    if most is None or tensor.dim() == 1:
        return _scaled(tensor, factor, keep, reduce)
    result = torch.empty_like(tensor[0] if reduce else tensor)
    # Each block spans all the examples, so that no sum has to be kept wide.
    for block in blocks.cut(tensor.shape[1:], max(most // len(tensor), 1)):
        columns = (slice(None), *block)
        result[block if reduce else columns] = _scaled(tensor[columns], factor, keep, reduce)
    return result


def _scaled(tensor: Tensor, factor: Factor, keep: Tensor, reduce: str | None) -> Tensor:
    reals, eps = as_reals(tensor), epsilon(tensor.dtype)
    # Room for the last rounding, which may go up, and for the error of the norm itself.
    margin = 0.51 * eps + 256 * epsilon(reals.dtype)
    first = where(factor.clipped, factor.first * (1 - margin), 1.0)
    first, second = (along_rows(move(x, reals.device), reals) for x in (first, factor.second))
    reals = torch.where(along_rows(move(keep, reals.device), reals), reals, 0.0) * first * second
    if reduce:
        reals = (reals / max(len(tensor), 1) if reduce == "mean" else reals).sum(0)
    if eps > epsilon(reals.dtype):
        # No relative margin covers the subnormals, so they are cut towards zero.
        tiny, value = torch.finfo(tensor.dtype).tiny, reals.detach()
        excess = value - (value / (tiny * eps)).trunc() * (tiny * eps)
        reals = reals - torch.where(value.abs() < tiny, excess, 0.0)
    return from_reals(reals, tensor.dtype)


def without_batch_axis(leaves: Tensors) -> Tensors:
    """Zeros shaped like one example."""
    zeros = {index: _one_example(leaf) for index, leaf in leaves.items()}
    return Tensors(leaves.origin, zeros, leaves.leaves, zeros)


def _one_example(leaf: Tensor) -> Any:
    if shards.is_dtensor(leaf):
        return torch.zeros_like(leaf.detach()[:0].sum(0))
    zeros = torch.zeros(leaf.shape[1:], dtype=leaf.dtype, device=leaf.device)
    return sparse.in_layout_of(leaf, zeros)
