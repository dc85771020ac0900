"""A weighted mean of trees, one dense buffer for each leaf.

A mean is kept, not a sum, so that it stays in range whenever its terms are.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradrail._base.checks import leaf_fault
from gradrail._base.numbers import Flag, Number, move
from gradrail._tensors import shards
from gradrail._tensors.arithmetic import narrowed_like
from gradrail._tensors.call import Call
from gradrail._tensors.grouping import repack
from gradrail._tensors.leaves import Leaves

Buffers = list[Any]


def start(params: Leaves) -> dict[str, Buffers]:
    """`dtypes` holds empty tensors, to give a leaf that is `None` just now its own dtype back."""
    flat = params._flat()
    dtypes = [
        None if leaf_fault(x) else torch.empty(0, dtype=x.dtype, device=x.device) for x in flat
    ]
    return {"means": params.zeros()._flat(), "dtypes": dtypes}


def add(leaves: Leaves, means: Buffers, share: Number) -> Buffers:
    """The means after these leaves, which make up `share` of the weight so far."""
    present, dense, following = dict(leaves.items()), leaves._grouped().dense(), list(means)
    for index, mean in enumerate(means):
        if mean is None:
            continue
        old, leaf = shards.local(mean), present.get(index)
        part = move(share, old.device)
        new = old * (1 - part)
        if leaf is not None:
            term = (dense[index] if leaf.layout == torch.strided else leaf.to_dense()).to(old.dtype)
            # A micro-batch without weight, such as an empty one, may well be NaN.
            if isinstance(part, Tensor):
                new = new + torch.where(part > 0, term, 0.0) * part
            elif part > 0:
                new = new.add(term, alpha=part)
        following[index] = repack(mean, new.to(old.dtype))  # a 0-d one would take the share's
    return following


def hand_over(leaves: Leaves, means: Buffers, dtypes: Buffers, seen: list[bool] | None) -> None:
    """Makes the means the updates. Leaves known not to be `seen` stay `None`."""
    present, updates = leaves._present, {}
    for index in leaves._routed():
        mean = means[index]
        if index in present:
            updates[index] = narrowed_like(mean, present[index])
        elif mean is not None and (seen is None or seen[index]):
            updates[index] = mean.to(dtypes[index].dtype)
    leaves._replace(updates)


def kept_if(means: Buffers, condition: Flag) -> Buffers:
    """The means if `condition` holds, and zeros otherwise, whatever NaNs they held."""
    leaves = Leaves(means, Call())
    leaves._keep = condition
    return leaves._finish()
