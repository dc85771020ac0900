"""An optimizer's step, as the backends' kernels take it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradrail._backends.norm import Factor
from gradrail._base.numbers import Flag, Number, as_tensor, move

TRACE, RMS, ADAM, LION = 1, 2, 4, 8


class Formula(NamedTuple):
    """An optimizer's step: `rate * (direction(grad + coupled * param) + decoupled * param)`.

    Each number may be a 0-d tensor, and the last three dicts by leaf index. A kernel declines what
    it cannot take.

    Attributes:
        kind: The direction, as a sum of the constants above.
    """

    kind: int
    b1: Number = 0.0
    b2: Number = 0.0
    eps: Number = 0.0
    eps_root: Number = 0.0
    nesterov: float = 0.0
    coupled: Any = 0.0
    decoupled: Any = 0.0
    rate: Any = 1.0


# Takes the step on one group, given the pending factor and skip and, for Adam, the next count of
# every leaf of the tree.
Kernel: TypeAlias = Callable[[Factor | None, Flag, Tensor | None], None]


def for_fused_kernels(
    factor: Factor | None, keep: Flag, device: torch.device
) -> dict[str, Tensor | None]:
    """A pending factor and skip as torch's fused optimizers take them from a `GradScaler`.

    Both must be float32. They divide by the one, and skip only if the other is exactly 1.
    """
    scale = None if factor is None else as_tensor(factor.value, device).reciprocal().float()
    return {
        "grad_scale": scale,
        "found_inf": move(~keep, device).float() if isinstance(keep, Tensor) else None,
    }
