"""Tensors of any dtype, float8 and complex included, as real ones that torch can compute with."""

from __future__ import annotations

import torch
from torch import Tensor

from gradrail._base.numbers import Value, wide_dtype


def as_reals(tensor: Tensor, least: torch.dtype | None = None) -> Tensor:
    """A tensor in a real dtype no narrower than `least`, by default the widest.

    Complex entries become pairs along a new last axis.
    """
    reals = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return reals if reals.dtype == torch.float64 else reals.to(least or wide_dtype(reals.device))


def from_reals(reals: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of `as_reals`."""
    if dtype.is_complex:
        return torch.complex(*reals.unbind(-1)).to(dtype)
    return reals.to(dtype)


def along_rows(vector: Value, tensor: Tensor) -> Value | Tensor:
    """One value for each row of `tensor`, or a scalar, shaped to broadcast against it."""
    if not isinstance(vector, Tensor) or vector.dim() == 0:
        return vector
    return vector.reshape(vector.shape + (1,) * (tensor.dim() - 1) if tensor.dim() else ())
