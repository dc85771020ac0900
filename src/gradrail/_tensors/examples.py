"""Leaves that carry a leading batch axis."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradrail._backends.interface import Factor, Norm, Per
from gradrail._backends.per_leaf import along_rows, as_reals, from_reals
from gradrail._backends.rounding import epsilon
from gradrail._base.numbers import move
from gradrail._tensors import norms, ranks, shards, sparse
from gradrail._tensors.layout import Layout, repack
from gradrail._tensors.leaves import Leaves


def count_examples(leaves: Leaves) -> int:
    """The length of the batch axis, which every leaf must have whole."""
    first = None
    for index, leaf in enumerate(leaves.flat):
        if leaf is None:
            continue
        if leaf.dim() == 0:
            raise ValueError(
                f"{leaves.name(index)} has no batch axis; pass per-example gradients, "
                f"as from vmap(grad(loss))."
            )
        if shards.is_dtensor(leaf) and any(getattr(p, "dim", None) == 0 for p in leaf.placements):
            raise ValueError(
                f"{leaves.name(index)} is sharded along its batch axis; "
                f"clip each rank's examples as plain tensors, then reduce."
            )
        first = index if first is None else first
        if leaf.shape[0] != leaves.flat[first].shape[0]:
            raise ValueError(
                f"{leaves.name(index)} has {leaf.shape[0]} examples but {leaves.name(first)} has "
                f"{leaves.flat[first].shape[0]}; every leaf needs the same leading batch axis."
            )
    return 0 if first is None else int(leaves.flat[first].shape[0])


def example_norms(leaves: Leaves) -> Norm:
    """The differentiable 2-norm of each example, over all the leaves."""
    layout, examples = leaves.layout, count_examples(leaves)
    if layout.is_sharded():
        layout = _with_batched_stand_ins(leaves, examples)
    norm = norms.measure_examples(layout, 2.0, examples)
    return norms.with_derivatives(layout, norm, Per.EXAMPLE) if layout.tracked else norm


def _with_batched_stand_ins(leaves: Leaves, examples: int) -> Layout:
    layout, parts = leaves.layout, []
    for group, indices, sharding in layout.parts:
        pairs = zip(indices, group.tensors, strict=True)
        tensors = [x.new_empty(examples, 0) if leaves.flat[i] is None else x for i, x in pairs]
        parts.append((group.of(tensors) or group, indices, sharding))
    return Layout(parts, layout.count, layout.tracked, layout.host, layout.device)


def scale_examples(leaves: Leaves, factor: Factor, keep: Tensor, reduce: str | None) -> None:
    """Scales each example, drops those that are not in `keep`, and reduces over them."""
    parts, flat = leaves.layout.parts, list(leaves.flat)
    for group, indices, sharding in parts:
        own = ranks.shared_factor(factor, shards.summing_groups(sharding, Per.EXAMPLE))
        for index, tensor in zip(indices, group.tensors, strict=True):
            leaf = flat[index]
            if leaf is not None:
                like = _one_example(leaf) if reduce and sharding else leaf
                flat[index] = repack(like, _scaled(tensor, own, keep, reduce))
    if reduce:
        leaves.replace(flat)
    else:
        leaves.assign(flat)


def _scaled(tensor: Tensor, factor: Factor, keep: Tensor, reduce: str | None) -> Tensor:
    reals, eps = as_reals(tensor), epsilon(tensor.dtype)
    # Room for the last rounding, which may go up, and for the error of the norm itself.
    margin = 0.51 * eps + 256 * epsilon(reals.dtype)
    first = torch.where(factor.clipped, factor.first * (1 - margin), 1.0)
    keep, first, second = (
        along_rows(move(vector, reals.device), reals) for vector in (keep, first, factor.second)
    )
    reals = torch.where(keep, reals, 0.0) * first * second
    if reduce:
        reals = (reals / max(len(tensor), 1) if reduce == "mean" else reals).sum(0)
    if eps > epsilon(reals.dtype):
        # No relative margin covers the subnormals, so they are cut towards zero.
        tiny, value = torch.finfo(tensor.dtype).tiny, reals.detach()
        excess = value - (value / (tiny * eps)).trunc() * (tiny * eps)
        reals = reals - torch.where(value.abs() < tiny, excess, 0.0)
    return from_reals(reals, tensor.dtype)


def drop_batch_axis(leaves: Leaves) -> None:
    """Replaces each leaf by zeros shaped like one example."""
    leaves.replace([None if leaf is None else _one_example(leaf) for leaf in leaves.flat])


def _one_example(leaf: Tensor) -> Any:
    if shards.is_dtensor(leaf):
        return torch.zeros_like(leaf.detach()[:0].sum(0))
    zeros = torch.zeros(leaf.shape[1:], dtype=leaf.dtype, device=leaf.device)
    return sparse.in_layout_of(leaf, zeros)
