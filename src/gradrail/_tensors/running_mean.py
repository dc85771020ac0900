"""A weighted mean of trees, one dense buffer for each leaf.

A mean is kept, not a sum, so that it stays in range whenever its terms are. `dtypes` holds an empty
tensor for each leaf, to give the mean of a leaf that is `None` just now its own dtype back.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.checks import leaf_fault
from gradrail._base.numbers import Number, move
from gradrail._base.protocol import Tree
from gradrail._tensors import shards, sparse
from gradrail._tensors.layout import repack
from gradrail._tensors.leaves import Leaves

Means = dict[str, list[Any]]


def start(params: Tree) -> Means:
    flat = [None if leaf_fault(param) else param for param in trees.flatten(params)]
    return {
        "means": [None if param is None else _buffer_for(param) for param in flat],
        "dtypes": [
            None if p is None else torch.empty(0, dtype=p.dtype, device=p.device) for p in flat
        ],
    }


def _buffer_for(param: Tensor) -> Tensor:
    least = torch.complex64 if param.is_complex() else torch.float32
    dtype = param.dtype if param.dtype.itemsize >= least.itemsize else least
    return torch.zeros_like(
        param if param.layout == torch.strided else param.to_dense(), dtype=dtype
    )


def check(leaves: Leaves, state: Means) -> None:
    if len(state["means"]) != len(leaves.flat):
        raise ValueError(
            f"updates has {len(leaves.flat)} leaves but init saw {len(state['means'])}; "
            f"keep the structure, with None for a leaf that has no gradient."
        )
    for index, (leaf, mean) in enumerate(zip(leaves.flat, state["means"], strict=True)):
        if leaf is not None and (mean is None or mean.shape != leaf.shape):
            raise ValueError(
                f"{leaves.name(index)} has shape {tuple(leaf.shape)} but init saw "
                f"{None if mean is None else tuple(mean.shape)}; shape them like the params."
            )


def add(leaves: Leaves, state: Means, share: Number) -> Means:
    """The means after these leaves, which make up `share` of the weight so far."""
    means = []
    for leaf, dense, mean in zip(leaves.flat, leaves.layout.dense(), state["means"], strict=True):
        if mean is not None:
            old = shards.local(mean)
            part = move(share, old.device)
            new = old * (1 - part)
            if leaf is not None and dense is not None:
                term = (dense if leaf.layout == torch.strided else leaf.to_dense()).to(old.dtype)
                # A micro-batch without weight, such as an empty one, may well be NaN.
                if isinstance(part, Tensor):
                    new = new + torch.where(part > 0, term, 0.0) * part
                elif part > 0:
                    new = new.add(term, alpha=part)
            mean = repack(mean, new)
        means.append(mean)
    return {"means": means, "dtypes": state["dtypes"]}


def hand_over(leaves: Leaves, state: Means, seen: list[bool] | None) -> None:
    """Makes the means the updates. Leaves known not to be `seen` become `None`."""
    flat: list[Tensor | None] = []
    for index, (leaf, mean) in enumerate(zip(leaves.flat, state["means"], strict=True)):
        if mean is None or (leaf is None and seen is not None and not seen[index]):
            flat.append(None)
            continue
        value = shards.local(mean).to((state["dtypes"][index] if leaf is None else leaf).dtype)
        like = leaf if shards.is_dtensor(leaf) else mean
        flat.append(sparse.in_layout_of(leaf, repack(like, value)))
    leaves.assign(flat)


def kept_if(state: Means, condition: Number) -> Means:
    """The means if `condition` holds, and zeros otherwise, whatever NaNs they held."""
    means = Leaves(state["means"])
    if isinstance(condition, Tensor):
        means.keep_if(condition, 0.0)
    elif not condition:
        means.zero()
    return {"means": means.tree(), "dtypes": state["dtypes"]}
