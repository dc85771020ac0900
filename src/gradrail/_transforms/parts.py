"""What the optimizers' factories share."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradrail import toolkit
from gradrail._transforms.scaling import add_decayed_weights, negate
from gradrail.toolkit import GradientTransformation, Leaves, Schedulable, Tree, checked


def checked_betas(betas: Sequence[Schedulable], high: float) -> tuple[Schedulable, Schedulable]:
    if not is_a_row(betas, 2):
        raise ValueError(f"betas must be a pair, such as (0.9, 0.999), but is {betas!r}.")
    return checked("betas[0]", betas[0], 0, high), checked("betas[1]", betas[1], 0, high)


def is_a_row(given: Sequence[object], length: int) -> bool:
    return hasattr(given, "__len__") and getattr(given, "ndim", 1) == 1 and len(given) == length


def sign(maximize: bool, backend: str) -> list[GradientTransformation]:
    return [negate(backend=backend)] if toolkit.flag("maximize", maximize) else []


def decayed(
    direction: GradientTransformation,
    weight_decay: Schedulable | Tree,
    is_decoupled: bool,
    backend: str,
) -> list[GradientTransformation]:
    """A direction, with the decay after it if that is decoupled, and otherwise before it."""
    parts = [add_decayed_weights(weight_decay, backend=backend), direction]
    return parts[::-1] if toolkit.flag("decoupled_weight_decay", is_decoupled) else parts


def real_leaves(params: Leaves, optimizer: str) -> list[Tensor]:
    """The tensors among the parameters, of which none may be complex."""
    leaves = {index: leaf for index, leaf in params.items() if isinstance(leaf, Tensor)}
    for index in [index for index, leaf in leaves.items() if leaf.is_complex()]:
        raise TypeError(
            f"{optimizer} is for real leaves, but {params.name(index)} is complex; give it another "
            f"optimizer, with partition."
        )
    return list(leaves.values())


def without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function of tensors, whose products must keep their dtype in a step."""

    @functools.wraps(function)
    def decorated(*args: Any) -> Any:
        device = next(x for x in args if isinstance(x, Tensor)).device.type
        is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if is_on else contextlib.nullcontext():
            return function(*args)

    return decorated
