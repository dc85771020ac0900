"""Arithmetic that reads the same for Python numbers and for tensors.

A hyperparameter may be a Python float, or a tensor that the host never looks at. Written with these
functions and the usual operators, one formula serves both.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor

from gradrail._base import devices
from gradrail._base.torch_internals import foreach

Number: TypeAlias = float | Tensor
Flag: TypeAlias = bool | Tensor
Value = TypeVar("Value")

INF = math.inf


def wide_dtype(device: torch.device) -> torch.dtype:
    """The widest float that a device has."""
    return torch.float64 if devices.has_float64(device) else torch.float32


def widen(value: Value) -> Value | Tensor:
    """A real value in the widest float of its device."""
    return value.to(wide_dtype(value.device)) if isinstance(value, Tensor) else value


def cast(value: Value, dtype: torch.dtype) -> Value | Tensor:
    return value.to(dtype) if isinstance(value, Tensor) else value


def move(value: Value, device: torch.device) -> Value | Tensor:
    """A value made usable on `device`. A move to a CUDA device does not wait."""
    if not isinstance(value, Tensor) or value.device == device:
        return value
    fitting = value.to(wide_dtype(device)) if value.dtype == torch.float64 else value
    # CUDA stages the source before it returns. MPS would read it later, when it may be gone.
    return fitting.to(device, non_blocking=device.type == "cuda")


def as_tensor(value: Number, device: torch.device) -> Tensor:
    """A number or tensor as a wide tensor on `device`."""
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=wide_dtype(device), device=device)
    return move(value, device).to(wide_dtype(device))


def as_flag(value: Flag, device: torch.device) -> Tensor:
    """A bool as a tensor on `device`. A tensor stays where it is."""
    return value if isinstance(value, Tensor) else torch.full((), value, device=device)


def detached(value: Value) -> Value | Tensor:
    return value.detach() if isinstance(value, Tensor) else value


def where(condition: Flag, yes: Number, no: Number) -> Number:
    """`torch.where`, in float64 for two floats. Both sides are evaluated, so each must be safe."""
    if condition is True:
        return yes
    if condition is False:
        return no
    if type(yes) is float and type(no) is float:
        yes = as_tensor(yes, condition.device)  # torch would round both to float32
    return torch.where(condition, yes, no)


def is_zero(value: object) -> bool:
    """Whether a value is known to be 0. A tensor never is, so that it keeps its derivative."""
    return isinstance(value, float) and value == 0


def negate(condition: Flag) -> Flag:
    """The opposite flag."""
    return not condition if isinstance(condition, bool) else ~condition


def both(first: Flag, second: Flag) -> Flag:
    """`first & second`, which is one of the two wherever that is known."""
    if first is True or second is False or first is second:
        return second
    return first if second is True or first is False else first & second


def either(first: Flag, second: Flag) -> Flag:
    """`first | second`, likewise."""
    if first is False or second is True or first is second:
        return second
    return first if second is False or first is True else first | second


def minimum(a: Number, b: Number) -> Number:
    """The smaller, or `a` if either is NaN."""
    return where(b < a, b, a)


def maximum(a: Number, b: Number) -> Number:
    """The larger, or `a` if either is NaN."""
    return where(b > a, b, a)


def peak(values: Tensor, dim: int) -> Tensor:
    """The maximum along an axis, or NaN if there is one, which XLA's own maximum drops."""
    return torch.where(values.isnan().any(dim), math.nan, values.amax(dim))


def times(ratio: Number, value: Number) -> Number:
    """`ratio * value`, where an infinite ratio gives inf and no NaN, in value or in slope."""
    finite = ratio < INF
    return where(finite, where(finite, ratio, 1.0) * value, INF)


def root(square: Number) -> Number:
    """The square root, with slope 0 in place of an infinite one at 0."""
    positive = square > 0
    return where(positive, where(positive, square, 1.0) ** 0.5, 0.0)


def constants(values: Sequence[float], device: torch.device) -> Tensor:
    """A wide vector of known values."""
    if torch.compiler.is_compiling() or not (values and devices.is_accelerator(device)):
        return torch.tensor(values, dtype=wide_dtype(device), device=device)
    # Passed as kernel arguments: a copy from the host would wait, and cannot be graph-captured.
    vector = torch.zeros(len(values), dtype=wide_dtype(device), device=device)
    foreach("add_")(vector.unbind(), [float(value) for value in values])
    return vector
