"""Finds the optimizer that really steps, inside any wrappers, or says why none can be guarded."""

from __future__ import annotations

import inspect
from typing import Any

from torch.optim import LBFGS, Optimizer

from gradrail._base.torch_internals import HOOKS_BEFORE
from gradrail._torch.groups import distinct

REEVALUATES = (
    "{} evaluates its closure several times in one step, so there is no one gradient to transform "
    "or skip. Call gradrail.clip_grad_norm_ inside the closure instead."
)
MOVES_FIRST = (
    "{} moves the weights before it has its gradient, which a skip could not undo. Attach to the "
    "optimizer that it wraps, such as optimizer.base_optimizer, which guards the second gradient."
)
DEEPSPEED = "DeepSpeed keeps gradients to itself; use its own gradient_clipping."

_TRAINERS = "accelerate", "lightning", "lightning_fabric", "pytorch_lightning"


def layers_of(optimizer: Any) -> list[Optimizer]:
    """The optimizer as it was given, and each one inside it, down to the one to hook."""
    name = type(optimizer).__name__
    if _comes_from(optimizer, "deepspeed.runtime", "accelerate.utils.deepspeed"):
        raise TypeError(DEEPSPEED)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer or a list of them, not {name}; "
            f"with torchopt, use gradrail.chain."
        )
    attributes, moves_first = vars(optimizer), hasattr(optimizer, "first_step")
    for inner in (attributes.get("optimizer"), attributes.get("_optimizer")):
        if isinstance(inner, Optimizer) and (is_a_trainers(optimizer) or not moves_first):
            return [optimizer, *layers_of(inner)]
    if isinstance(optimizer, LBFGS):
        raise TypeError(REEVALUATES.format(name))
    if moves_first:
        raise TypeError(MOVES_FIRST.format(name))
    if runs_hooks(type(optimizer)) and HOOKS_BEFORE in attributes:
        return [optimizer]
    inners = list({x for x in attributes.values() if isinstance(x, Optimizer)})
    if len(inners) == 1 and _members(inners[0]) == _members(optimizer):
        return [optimizer, *layers_of(inners[0])]
    raise TypeError(
        f"{name} does not call Optimizer.__init__, so its step runs no hooks. Attach to the "
        f"optimizer that it wraps, or to a list of them."
    )


def runs_hooks(kind: type) -> bool:
    return getattr(getattr(kind, "step", None), "hooked", False)


def has_a_step_of_its_own(optimizer: Optimizer) -> bool:
    """Such a step may call its parent's, hooks and all, and count or fail without gradients."""
    module = getattr(inspect.unwrap(type(optimizer).step), "__module__", None) or ""
    return not module.startswith(("torch.optim.", "gradrail."))


def makes_its_gradients(wrapper: Optimizer) -> bool:
    return _comes_from(wrapper, "opacus")


def is_a_trainers(wrapper: Optimizer) -> bool:
    """Whether it only passes steps on. Any other wrapper may have work and a state of its own."""
    return _comes_from(wrapper, *_TRAINERS)


def _comes_from(optimizer: Any, *packages: str) -> bool:
    prefixes = tuple(f"{package}." for package in packages)
    return any(f"{kind.__module__}.".startswith(prefixes) for kind in type(optimizer).__mro__)


def _members(optimizer: Optimizer) -> set[Any]:
    return set(distinct(getattr(optimizer, "param_groups", [])))
