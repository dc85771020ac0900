"""Directed rounding to a dtype, in arithmetic alone: compilers drop a cast there and back."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gradrail._base.numbers import INF, Number, minimum, where


def epsilon(dtype: torch.dtype) -> float:
    """The distance from 1 to the next value of `dtype`. For one dtype torch reports half of it."""
    return 0.25 if dtype == torch.float8_e5m2fnuz else torch.finfo(dtype).eps


def round_down(value: Number, dtype: torch.dtype) -> Number:
    """The largest value of `dtype` at or below a wide `value`, with slope 1.

    Infinities stay, and a finite value beyond the dtype's range becomes its nearest finite value.
    """
    if dtype in (torch.float64, torch.complex128):
        return value
    info = torch.finfo(dtype)
    eps = epsilon(dtype)
    if not isinstance(value, Tensor):
        if math.isinf(value):
            return value
        value = max(-info.max, min(value, info.max))
        spacing = math.ldexp(eps, math.frexp(max(abs(value), info.tiny))[1] - 1)
        return math.floor(value / spacing) * spacing
    held = value.detach().clamp(-info.max, info.max)
    size = held.abs().clamp(min=info.tiny)
    # log2 may be off by one at a power of two, and float32 absorbs the error of the power.
    binade = (2.0 ** size.log2().floor().clamp(max=127)).float().to(value.dtype)
    binade = torch.where(binade * 2 <= size, binade * 2, binade)
    binade = torch.where(binade > size, binade / 2, binade)
    rounded = (held / binade / eps).floor() * eps * binade
    finite = value.detach().abs() < INF
    slope = torch.where(finite, value, 0.0)
    return where(finite, rounded + (slope - slope.detach()), value)


def round_inward(low: Number, high: Number, dtype: torch.dtype) -> tuple[Number, Number]:
    """Bounds that `dtype` holds exactly. If it has no value between them, `high` wins."""
    high = round_down(high, dtype)
    return minimum(0.0 - round_down(-low, dtype), high), high
