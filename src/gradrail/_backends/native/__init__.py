"""The C backend for dense CPU tensors in eager mode: one call for all the leaves."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from gradrail._backends.foreach import Foreach
from gradrail._backends.native import loader
from gradrail._backends.norm import Factor, Norm, Per, TensorNorm
from gradrail._backends.per_leaf import Operation, PerLeaf
from gradrail._backends.rounding import round_inward
from gradrail._base.checks import COMMON_DTYPES
from gradrail._base.devices import CPU, is_host
from gradrail._base.numbers import Flag, Number, as_flag, as_tensor
from gradrail._base.torch_internals import PLAIN_TYPES, increment_versions, is_eager

# Why the extension cannot be used, or None.
MISSING = loader.MISSING
NAME = "native"
if not MISSING:
    from gradrail._backends.native import _kernels as _kernels

    scalar = _kernels.scalar

# These match the enums in csrc/scan.h and csrc/batch.h.
_HAS_HISTORY, _UNWRITABLE, _SCATTERED_ROWS = 1, 2, 4
_PER = {"tree": 0, "leaf": 1, "unit": 2, "example": 3}


class Native(PerLeaf):
    """A group of dense CPU tensors, of any of the four common dtypes."""

    __slots__ = ("_batch", "_flags")
    name = NAME
    description = f"dense CPU tensors in eager mode, with {loader.DESCRIPTION}"
    mixes_dtypes = True
    reads_on_host = True

    def __init__(self, tensors: list[Tensor], batch: _kernels.Batch, flags: int) -> None:
        self.tensors, self._batch, self._flags = tensors, batch, flags

    @staticmethod
    def refusal(leaf: Tensor, forced: bool) -> str | None:
        if not is_eager():
            return "the call is being traced or transformed"
        if type(leaf) not in PLAIN_TYPES:
            return "the leaf is a tensor subclass"
        if not is_host(leaf.device):
            return "the leaf is not on the CPU"
        if leaf.layout != torch.strided:
            return "the leaf is sparse"
        if leaf.dtype not in COMMON_DTYPES:
            return f"it has no kernels for {leaf.dtype}"
        return "the leaf's bytes are not its values" if leaf.is_neg() else MISSING

    @staticmethod
    def prepare(tensor: Tensor) -> Tensor:
        return tensor if _scan([tensor]) else tensor.clone()

    @classmethod
    def of(cls, tensors: list[Tensor]) -> PerLeaf:
        return _scan(tensors) or PerLeaf(tensors)

    def norm(self, p: float) -> Norm:
        magnitude, total = _kernels.norm(self._batch, p)
        return Norm(magnitude, total, p)

    def row_norms(self, p: float, per: Per) -> TensorNorm:
        if not self._has_runs(per):
            return super().row_norms(p, per)
        rows = _kernels.count_rows(self._batch, _PER[per])
        magnitudes = torch.empty(rows, dtype=torch.float64, device=CPU)
        totals = torch.empty_like(magnitudes)
        _kernels.norms(self._batch, p, _PER[per], magnitudes, totals)
        return TensorNorm(magnitudes, totals, p)

    def scale(self, factor: Factor, per: Per, inplace: bool) -> list[Tensor]:
        first, second = factor.first, factor.second
        if not self._has_runs(per):
            return super().scale(factor, per, inplace)
        if per != "tree" or type(first) is not float:
            if inplace and not as_flag(factor.clipped, CPU).any():
                return self.tensors
            first, second = as_tensor(first, CPU).contiguous(), as_tensor(second, CPU).contiguous()
        outputs = None if inplace else self._new_outputs()
        _kernels.scale(self._batch, outputs, _PER[per], first, second)
        return self._mark_changed() if outputs is None else outputs

    def clamp(
        self, low: Number, high: Number, inplace: bool, report: bool
    ) -> tuple[list[Tensor], Flag]:
        low, high = float(low), float(high)
        outputs = None if inplace else self._new_outputs()
        clamped = _kernels.clamp(self._batch, outputs, _bounds_by_dtype(low, high))
        if outputs is not None:
            return outputs, clamped
        return self._mark_changed() if clamped else self.tensors, clamped

    def zero(self, inplace: bool) -> list[Tensor]:
        outputs = None if inplace else self._new_outputs()
        _kernels.scale(self._batch, outputs, _PER["tree"], 0.0, 1.0)
        return self._mark_changed() if outputs is None else outputs

    copy, add = staticmethod(Foreach.copy), staticmethod(Foreach.add)

    @staticmethod
    def compute(
        operation: Operation, tensors: list[Tensor], other: list[Number] | Number | None
    ) -> list[Tensor]:
        # One tensor cannot have the dtype of each of a mixed group's.
        kind = PerLeaf if isinstance(other, Tensor) else Foreach
        return kind.compute(operation, tensors, other)

    @classmethod
    def take_all(cls, leaves: list[Tensor], writing: bool) -> tuple[PerLeaf, bool] | None:
        group = None if MISSING or not is_eager() else _scan(leaves, writing)
        if group is None or group._flags & _UNWRITABLE:
            return None
        history, recording = bool(group._flags & _HAS_HISTORY), torch.is_grad_enabled()
        return None if writing and history and not recording else (group, history and recording)

    def _has_runs(self, per: Per) -> bool:
        """Whether each row is one run of memory, as it is not in a transposed leaf."""
        return per in ("tree", "leaf") or not self._flags & _SCATTERED_ROWS

    def _new_outputs(self) -> list[Tensor]:
        return list(map(torch.empty_like, self.tensors))

    def _mark_changed(self) -> list[Tensor]:
        # So that autograd notices if it had saved one of them.
        increment_versions(self.tensors)
        return self.tensors


def are_writable(tensors: list[Any]) -> bool:
    """Whether all are known to be dense CPU tensors that share no memory and may be written to."""
    group = None if MISSING or not is_eager() else _scan(tensors, writing=True)
    return group is not None and not group._flags & _UNWRITABLE


def _scan(tensors: list[Tensor], writing: bool = False) -> Native | None:
    batch, flags = _kernels.scan(tensors, writing)
    return None if batch is None else Native(tensors, batch, flags)


@functools.lru_cache(maxsize=16)
def _bounds_by_dtype(low: float, high: float) -> tuple[Number, ...]:
    """The bounds, rounded inward for each dtype, as the extension takes them."""
    return tuple(bound for dtype in COMMON_DTYPES for bound in round_inward(low, high, dtype))
