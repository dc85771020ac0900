"""Operations on lists of dense tensors of one dtype."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from gradrail._base.devices import is_host
from gradrail._base.numbers import INF, Number, cast
from gradrail._base.torch_internals import foreach, multiply_by_float32_
from gradrail._targets.norm import Norm, PlainNorm
from gradrail._targets.row_norms import row_norms, sums_are_in_range

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The CPU sums in float64 through a copy. This many entries of one stay in its cache.
_CACHED = 1 << 18
# Up to this many, its multi-tensor norm is quicker than that.
_QUICK = 1 << 15


def with_number(operation: str, tensors: list[Tensor], number: Number) -> list[Tensor]:
    """An operation between each tensor and one number. If its name ends in `_`, it is in place."""
    # Without alpha, torch picks the overload that reads the tensor on the host.
    options = {"alpha": 1} if isinstance(number, Tensor) and operation.startswith("add") else {}
    results = foreach(operation)(tensors, cast(number, tensors[0].dtype), **options)
    return tensors if operation.endswith("_") else list(results)


def copies(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    results = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    foreach("copy_")(results, tensors)
    return results


def as_float32(factor: Tensor) -> Tensor:
    """Rounds to nearest, but down among the subnormals, where a step up could double it."""
    return torch.sub(factor, 2.0**-150, out=torch.empty_like(factor, dtype=torch.float32))


def scale_(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiplies in place by a float64 factor, in one pass whatever their dtype."""
    dtype = tensors[0].dtype
    factor = factor if dtype == torch.float64 else as_float32(factor)
    if dtype.itemsize > 2:
        with_number("mul_", tensors, factor)
    elif is_host(factor.device):  # where `mul_`, unlike its multi-tensor form, does not round it
        for tensor in tensors:
            tensor.mul_(factor)
    elif dtype == torch.float16:
        multiply_by_float32_(tensors, factor)
    else:
        # The upper half of a float32 is its bf16, rounded toward zero.
        with_number("mul_", tensors, factor.reshape(1).view(dtype)[1])


def scale_each_(tensors: list[Tensor], factors: Tensor, indices: list[int]) -> None:
    """Multiplies each in place by its own of some float64 factors, with a launch for each."""
    each = (factors if tensors[0].dtype == torch.float64 else as_float32(factors)).split(1)
    for tensor, index in zip(tensors, indices, strict=True):
        (tensor if tensor.dim() else tensor.view(1)).mul_(each[index])


def leaf_norms(tensors: list[Tensor], p: float) -> Norm:
    """The norm of each tensor. None is empty."""
    if p == INF:
        return PlainNorm(torch.stack(foreach("norm")(tensors, p)).double(), p)
    if not sums_are_in_range(tensors[0], p):
        return row_norms(tensors, p, "leaf")
    most = _QUICK if is_host(tensors[0].device) else INF
    small = [tensor for tensor in tensors if tensor.numel() <= most]
    norms = iter(foreach("norm")(small, p, dtype=torch.float64) if small else ())
    if len(small) == len(tensors):
        return PlainNorm(torch.stack(list(norms)), p)
    scratch = tensors[0].new_empty(_CACHED, dtype=torch.float64)
    each = [next(norms) if x.numel() <= most else _through(scratch, x, p) for x in tensors]
    return PlainNorm(torch.stack(each), p)


def _through(scratch: Tensor, dense: Tensor, p: float) -> Tensor:
    """The norm of a large tensor, piece by piece."""
    sums = []
    for piece in dense.as_strided((dense.numel(),), (1,)).split(_CACHED):
        wide = scratch[: len(piece)].copy_(piece)
        sums.append(wide.dot(wide) if p == 2 else wide.abs_().sum())
    return functools.reduce(torch.add, sums) ** (1 / p)
