"""Arithmetic that reads the same for Python numbers and for tensors.

On eager CPU a norm is a Python float, a hundred times cheaper to compute with than a 0-d tensor.
Elsewhere it is a tensor that the host never looks at. Written with these functions and the usual
operators, one formula serves both. Both sides of a `where` are evaluated, so each must be safe.
"""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradrail._base.torch_internals import foreach

# A float, int or bool, or a tensor. Type checkers cannot follow operators across that union.
Number: TypeAlias = Any

INF = math.inf
CPU = torch.device("cpu")


def wide_dtype(device: torch.device) -> torch.dtype:
    """The widest float that a device has."""
    return torch.float32 if device.type == "mps" else torch.float64


def widen(value: Number) -> Number:
    """A real value in the widest float of its device."""
    if type(value) is int or type(value) is float:
        return value
    return value.to(wide_dtype(value.device))


def cast(value: Number, dtype: torch.dtype) -> Number:
    return value.to(dtype) if isinstance(value, Tensor) else value


def move(value: Number, device: torch.device) -> Number:
    """A value made usable on `device`. Only a move to the CPU waits."""
    if not isinstance(value, Tensor) or value.device == device:
        return value
    if value.dtype == torch.float64:
        value = value.to(wide_dtype(device))
    return value.to(device, non_blocking=device.type != "cpu")


def as_tensor(value: Number, device: torch.device) -> Tensor:
    """A number or tensor as a wide tensor on `device`."""
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=wide_dtype(device), device=device)
    return move(value, device).to(wide_dtype(device))


def detach(value: Number) -> Number:
    return value.detach() if isinstance(value, Tensor) else value


def where(condition: Number, yes: Number, no: Number) -> Number:
    if condition is True:
        return yes
    if condition is False:
        return no
    if type(yes) is float and type(no) is float:
        yes = as_tensor(yes, condition.device)  # torch would round both to float32
    return torch.where(condition, yes, no)


def negate(condition: Number) -> Number:
    return not condition if type(condition) is bool else ~condition


def minimum(a: Number, b: Number) -> Number:
    return where(b < a, b, a)


def maximum(a: Number, b: Number) -> Number:
    return where(b > a, b, a)


def peak(values: Tensor, dim: int) -> Tensor:
    """The maximum along an axis, or NaN if there is one, which XLA's own maximum drops."""
    return torch.where(values.isnan().any(dim), math.nan, values.amax(dim))


def times(ratio: Number, value: Number) -> Number:
    """`ratio * value`, where an infinite ratio gives inf and no NaN, in value or in slope."""
    finite = ratio < INF
    return where(finite, where(finite, ratio, 1.0) * value, INF)


def power(base: Number, exponent: float) -> Number:
    try:
        return base**exponent
    except OverflowError:
        return INF


def root(square: Number) -> Number:
    """The square root, with slope 0 in place of an infinite one at 0."""
    positive = square > 0
    return where(positive, where(positive, square, 1.0) ** 0.5, 0.0)


def constants(values: list[float], device: torch.device) -> Tensor:
    """A wide vector of known values."""
    if device.type != "cuda" or not values or torch.compiler.is_compiling():
        return torch.tensor(values, dtype=wide_dtype(device), device=device)
    # Passed as kernel arguments: a copy from the host would wait, and cannot be graph-captured.
    vector = torch.zeros(len(values), dtype=wide_dtype(device), device=device)
    foreach("add_")(vector.unbind(), [float(value) for value in values])
    return vector
