"""Runs a rule, or leaves its state exactly as it was: by a branch on the host or by a select."""

from __future__ import annotations

import torch
from torch import Tensor

from gradrail._backends.interface import UNCHANGED
from gradrail._base import trees
from gradrail._base.numbers import Number, move
from gradrail._base.protocol import State
from gradrail._base.torch_internals import wait_for
from gradrail._core.rule import Rule
from gradrail._tensors.leaves import Leaves

# With this among a call's extras, a step that does not run gives None leaves in place of zeros.
SKIP_AS_NONE = "skip as None"

_INEXACT = (
    "cannot skip exactly under vmap, on tensors without data or in one compiled graph: the inner "
    "transformation keeps Python values (the step of torchopt's radam and adamax, the first-call "
    "flag of dampened momentum), which torch.where cannot restore. Use one whose state is all "
    "tensors, such as adam, or sgd without dampening."
)


def skips_as_none(leaves: Leaves) -> bool:
    return leaves.extras is not None and SKIP_AS_NONE in leaves.extras


def run_if(condition: Number, inner: Rule | None, leaves: Leaves, state: State) -> State:
    """Applies `inner` if `condition` holds. Otherwise gives zeros and returns `state` itself."""
    if type(condition) is not bool:
        if not (skips_as_none(leaves) or (inner and _needs_branch(inner, state))):
            return _select(condition, inner, leaves, state)
        condition = wait_for(condition, _INEXACT)
    if condition:
        if inner:
            return inner.apply(leaves, state)
        leaves.scale(UNCHANGED)
    elif skips_as_none(leaves):
        leaves.replace([None] * len(leaves.flat))
    else:
        if inner and inner.reshapes:
            inner.reshape(leaves)
        leaves.zero()
    return state


def _needs_branch(inner: Rule, state: State) -> bool:
    return inner.has_hidden_state or any(
        isinstance(leaf, (int, float)) for leaf in trees.flatten(state)
    )


def _select(condition: Tensor, inner: Rule | None, leaves: Leaves, state: State) -> State:
    if inner is None:
        leaves.keep_if(condition, 0.0)
        return state
    draft = leaves.draft()
    # Ones, because zeros give Adam a NaN derivative, which where() would pass back.
    draft.keep_if(condition, 1.0)
    stepped = inner.apply(draft, state)
    draft.keep_if(condition, 0.0)
    news, olds = trees.flatten(stepped), trees.flatten(state)
    if len(news) != len(olds):
        raise RuntimeError(_INEXACT)
    chosen = [_choose(condition, new, old) for new, old in zip(news, olds, strict=True)]
    leaves.commit(draft)
    return trees.rebuild(stepped, chosen)


def _choose(condition: Tensor, new: object, old: object) -> object:
    # torchopt's momentum forgets the buffer of a leaf that had no gradient.
    if new is old or new is None:
        return old
    if isinstance(new, Tensor) and isinstance(old, Tensor):
        return torch.where(move(condition, new.device), new, old)
    if type(new) is not type(old) or new != old:
        raise RuntimeError(_INEXACT)
    return old
