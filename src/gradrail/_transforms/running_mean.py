"""A weighted mean of trees, one dense buffer for each leaf.

A mean is kept, not a sum, so that it stays in range whenever its terms are.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.checks import leaf_fault
from gradrail._base.numbers import Flag, Number, move
from gradrail._base.torch_internals import require
from gradrail._base.trees import Path
from gradrail._program.entries import leaf_set, members
from gradrail._tensors import shards
from gradrail._tensors.arithmetic import narrowed_like
from gradrail._tensors.call import Call
from gradrail._tensors.grouping import repack
from gradrail._tensors.leaves import Leaves
from gradrail._tracing.inputs import Fixed, Given
from gradrail._tracing.traced import Traced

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
        term = None
        if leaf is not None:
            term = (dense[index] if leaf.layout == torch.strided else leaf.to_dense()).to(old.dtype)
        new = _weighted(old, term, move(share, old.device))
        following[index] = repack(mean, new.to(old.dtype))  # a 0-d one would take the share's
    return following


def _weighted(old: Any, term: Any, share: Number) -> Any:
    new = old * (1 - share)
    if term is None:
        return new
    # A micro-batch without weight, such as an empty one, may well be NaN.
    if isinstance(share, Tensor):
        return new + torch.where(share > 0, term, 0.0) * share
    return new.add(term, alpha=share) if share > 0 else new


def trace(leaves: Traced, path: Path, share: Number, staying: Flag) -> None:
    """`add`, `hand_over` and `kept_if` in a program, for a micro-batch that lacks no leaf."""
    link, graph = leaves.link, leaves.link.program.graph
    slot = link.slot_at(path, leaves.leaves)
    link.flat_slots.add(slot)
    routed = leaves.leaves

    def with_buffers(given: Given) -> list[Fixed]:
        buffers = trees.at(given.state, path)
        return [Fixed(leaf_set(index for index in members(routed) if buffers[index] is not None))]

    held = with_buffers(link.given)[0].value
    if held != routed:  # another state may have a buffer for the others, which this would not write
        link.feed(with_buffers)
    require(link.within(held, link.program.present, True).all(), "a leaf is None")
    mean = _weighted(leaves.like(link.program.load(slot)), leaves, share)
    kept = graph.entry("kept", mean.entry, link.program.single(staying))
    # A caller may count on an old state keeping its means, since only moments may be overwritten.
    link.write_slot(slot, held, kept, leaves.keep, link.owns_state)
    leaves.become(mean)
    leaves.settle()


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
