"""Checks of arguments and leaves. Each returns the value in the form that the code uses."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradrail._base.devices import is_host
from gradrail._base.torch_internals import PLAIN_TYPES, is_eager

# The ends of the ranges that leave out inf and 1.
LARGEST, BELOW_ONE = math.nextafter(math.inf, 0), math.nextafter(1, 0)

COMMON_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_GRADIENT_DTYPES = (
    *COMMON_DTYPES,
    torch.complex32,
    torch.complex64,
    torch.complex128,
    torch.float8_e4m3fn,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2,
    torch.float8_e5m2fnuz,
)


def real(name: str, value: Any, low: float = 0.0, high: float = math.inf) -> float:
    """A number in `[low, high]`."""
    if type(value) is float and low <= value <= high:  # the drop-ins come here at every step
        return value
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}.")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be {describe_range(low, high)}, but is {value}.")
    return float(value)


def describe_range(low: float, high: float) -> str:
    if high == LARGEST:
        return "finite" if low == -LARGEST else f"finite and at least {low:g}"
    return f"at least {low:g} and below 1" if high == BELOW_ONE else f"between {low:g} and {high:g}"


def integer(name: str, value: Any, low: int) -> int:
    """An int of at least `low`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}.")
    if int(value) < low:
        raise ValueError(f"{name} must be at least {low}, but is {value}.")
    return int(value)


def flag(name: str, value: Any) -> bool:
    """Python's bool or NumPy's."""
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be a bool, not {type(value).__name__}.")
    return bool(value)


def known_now(value: Any) -> Any:
    """A number or 0-d tensor as a number, or None if the host cannot tell at no cost."""
    if isinstance(value, Tensor):
        is_free = type(value) in PLAIN_TYPES and is_host(value.device) and is_eager()
        return value.item() if is_free else None
    return None if callable(value) else value


def leaf_count(found: int, expected: int) -> None:
    """That the updates have as many leaves as a state was made for."""
    if found != expected:
        raise ValueError(
            f"updates has {found} leaves but init saw {expected}; "
            f"keep the structure, with None for a leaf that has no gradient."
        )


def norm_order(norm_type: Any) -> float:
    """The p of a p-norm."""
    if type(norm_type) is float and norm_type > 0:
        return norm_type
    if isinstance(norm_type, str) and norm_type != "inf":
        raise ValueError(f"norm_type must be a positive number or 'inf', but is {norm_type!r}.")
    p = math.inf if norm_type == "inf" else real("norm_type", norm_type, -math.inf)
    if p <= 0:
        raise ValueError(f"norm_type must be a positive number or 'inf', but is {norm_type}.")
    return p


def process_group(group: Any) -> Any:
    """A `torch.distributed` group, or None."""
    if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(
            f"process_group must be a ProcessGroup that this rank belongs to, not "
            f"{type(group).__name__}; for a device mesh, pass mesh.get_group(name)."
        )
    return group


def leaf_fault(leaf: object) -> str | None:
    """Why a leaf cannot be a gradient, if it cannot."""
    if not isinstance(leaf, Tensor):
        return f"is {type(leaf).__name__}, not a tensor; pass a tensor or None for this leaf."
    if leaf.dtype not in _GRADIENT_DTYPES:
        return f"is {leaf.dtype}, which has no gradient; pass None for this leaf."
    if leaf.is_nested or leaf.is_mkldnn:
        return "is a nested or MKL-DNN tensor; pass its values as ordinary tensors."
    return None
