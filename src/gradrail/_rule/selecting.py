"""Chooses between a new state and the old one by a flag that the host may not read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.numbers import Flag, move
from gradrail._base.trees import State
from gradrail._program.entries import LeafSet, has, leaf_set
from gradrail._tensors.grouping import Present
from gradrail._tensors.presence import Case, Presence

INEXACT_SKIP = (
    "cannot skip exactly under vmap, on tensors without data or in one compiled graph: the inner "
    "transformation keeps Python values (the step of torchopt's radam and adamax, the first-call "
    "flag of dampened momentum), which torch.where cannot restore. Use one whose state is all "
    "tensors, such as adam, or sgd without dampening."
)


def state_if(keep: Flag, new: State, old: State) -> State:
    """The new state if a flag holds, and otherwise the old one."""
    if isinstance(keep, bool):
        return new if keep else old
    news = trees.flatten(new)
    olds = trees.flatten(old)
    if len(news) != len(olds):
        raise RuntimeError(INEXACT_SKIP)
    return trees.rebuild(new, [entry_if(keep, *pair) for pair in zip(news, olds, strict=True)])


def entry_if(keep: Flag, new: Any, old: Any) -> Any:
    """Likewise for one entry of a state."""
    if isinstance(keep, bool):
        return new if keep else old
    # An entry that has become None, as for a leaf without a gradient, cannot be selected.
    if new is old or new is None:
        return old
    if isinstance(new, Tensor) and isinstance(old, Tensor):
        return torch.where(move(keep, new.device), new, old)
    if type(new) is not type(old) or new != old:
        raise RuntimeError(INEXACT_SKIP)
    return old


def resolved(presence: Presence, read: Callable[[Tensor], Any]) -> Presence:
    """With what `read` makes of each tensor: itself, a bool, or for a vector a list of them."""
    keep = read(presence.keep) if isinstance(presence.keep, Tensor) else presence.keep
    cases = []
    for leaves, own, mask in presence.exceptions:
        own = keep if own is presence.keep else read(own) if isinstance(own, Tensor) else own
        flags = None if mask is None else read(mask)
        if isinstance(flags, list):
            unseen = leaves & leaf_set(index for index, flag in enumerate(flags) if not flag)
            cases += [Case(unseen, False), Case(leaves & ~unseen, own)]
        else:
            cases.append(Case(leaves, own, mask))
    kept = [x for x in cases if x.leaves and (x.keep is not keep or x.mask is not None)]
    return Presence(keep, tuple(kept))


def selected(news: Present, olds: Any, presence: Presence, leaves: LeafSet) -> Present:
    """The new tensors of the leaves that may take part, in the old ones' dtypes."""
    found = {}
    for own, keep, mask in presence.cases(leaves):
        for index in [index for index in news if keep is not False and has(own, index)]:
            old = olds[index]
            new = news[index] if news[index].dtype == old.dtype else news[index].to(old.dtype)
            if keep is not True and new is not old:
                new = entry_if(keep, new, old)
            found[index] = new if mask is None else entry_if(mask[index], new, old)
    return found
