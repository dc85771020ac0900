"""A rule's own part of the state: a flat dict of tensors that are never written to.

A field whose name starts with `_` is working memory and keeps its autograd history, as Adam's
moments do. The others are metrics: 0-d and detached.
"""

from __future__ import annotations

import torch
from torch import Tensor

from gradrail._backends import native
from gradrail._base import trees
from gradrail._base.numbers import CPU, Number, as_tensor, wide_dtype
from gradrail._base.protocol import Tree
from gradrail._tensors.inspection import norm_dtype

if not native.MISSING:
    from gradrail._backends.native import _kernels

Fields = dict[str, Tensor]
Values = dict[str, Number]


class Blanks:
    """Makes first fields, on the device where the parameters' norms will be."""

    def __init__(self, params: Tree) -> None:
        flat = trees.flatten(params)
        devices = [leaf.device for leaf in flat if isinstance(leaf, Tensor) and not leaf.is_cpu]
        self.leaf_count = len(flat)
        self._device, self._dtype = devices[0] if devices else CPU, norm_dtype(flat)

    def flag(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.bool, device=self._device)

    def count(self) -> Tensor:
        return torch.zeros((), dtype=torch.int64, device=self._device)

    def metric(self, value: float = 0.0) -> Tensor:
        return torch.full((), value, dtype=self._dtype, device=self._device)

    def statistic(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=wide_dtype(self._device), device=self._device)


def read(fields: Fields, host: bool) -> Values:
    """The fields, with each 0-d one as a Python number if `host` allows and no graph is lost."""
    if not host:
        return fields
    if not native.MISSING:
        return _kernels.read_fields(fields)
    return {
        key: field.item() if field.is_cpu and not (field.dim() or field.requires_grad) else field
        for key, field in fields.items()
    }


def written(fields: Fields, values: Values, host: bool) -> Fields:
    """The fields with some replaced by new values, each in its old dtype."""
    if host and not native.MISSING:
        return _kernels.write_fields(fields, values, _field)
    return {**fields, **{key: _field(key, fields[key], value) for key, value in values.items()}}


def _field(key: str, old: Tensor, value: Number) -> Tensor:
    if value is old:
        return old
    if not isinstance(value, Tensor):
        # Through the widest float, where a norm beyond the range of float32 is no error.
        return as_tensor(value, old.device).to(old.dtype)
    value = value if key[0] == "_" else value.detach()
    return value if value.dim() and value.dtype == old.dtype else value.to(old.dtype, copy=True)
