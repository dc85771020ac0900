"""The last few norms, in a ring, and statistics of them. `count` is the number recorded so far."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradrail.toolkit import INF, Number, where, widen


def check_length(ring: Tensor, window: int) -> None:
    if ring.shape[-1] != window:
        raise ValueError(
            f"the state holds a window of {ring.shape[-1]} norms, but window={window}; "
            f"use the state that this transformation's init returned."
        )


def _slots(ring: Tensor) -> Tensor:
    return torch.arange(ring.numel(), device=ring.device)


def record(ring: Tensor, count: Tensor, norm: Number) -> tuple[Tensor, Number]:
    """The ring and the count after one more norm. One that is 0 or not finite is left out."""
    usable = (norm > 0) & (norm < INF)
    ring = torch.where((_slots(ring) == count % ring.numel()) & usable, norm, ring)
    return ring, count + usable


def quantile_of(ring: Tensor, count: Any, quantile: float) -> Number:
    """The linearly interpolated quantile of the recorded norms, or inf if there are none."""
    length = ring.numel()
    ordered = torch.where(_slots(ring) < count, ring, INF).sort().values
    place = quantile * (widen(count).clamp(1, length) - 1)
    below, above = (ordered.gather(0, x.long().view(1))[0] for x in (place.floor(), place.ceil()))
    return where(count > 0, below + (above - below) * (place - place.floor()), INF)


def mean_and_deviation(ring: Tensor, count: Tensor) -> tuple[Number, Number]:
    """The mean and sample standard deviation of the recorded norms, given at least two.

    Taken about the first norm, so that equal norms give exactly 0, and relative to the widest
    offset, so that no square overflows.
    """
    length = ring.numel()
    filled, n = _slots(ring) < count, widen(count).clamp(2, length)
    offsets = torch.where(filled, ring - ring[0], 0.0)
    widest = offsets.abs().amax(0)
    offsets = offsets / torch.where(widest > 0, widest, 1.0)
    middle = offsets.sum() / n
    squares = torch.where(filled, offsets - middle, 0.0).square().sum()
    return ring[0] + middle * widest, (squares / (n - 1)).sqrt() * widest
