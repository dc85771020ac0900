"""Chooses between a new state and the old one by a flag that the host may not read."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.numbers import Flag, move
from gradrail._base.trees import State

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
