"""The C backend for dense CPU tensors in eager mode: one call for all the leaves."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from gradrail._backends.interface import Factor, Norm, Per
from gradrail._backends.native import loader
from gradrail._backends.per_leaf import PerLeaf
from gradrail._backends.rounding import round_inward
from gradrail._base import trees
from gradrail._base.checks import COMMON_DTYPES
from gradrail._base.numbers import CPU, Number, as_tensor
from gradrail._base.protocol import Tree
from gradrail._base.torch_internals import PLAIN_TYPES, increment_versions, is_eager

MISSING = loader.MISSING
if not MISSING:
    from gradrail._backends.native import _kernels

# What a scan found. The values match those in csrc/scan.h.
HAS_NONE, HAS_HISTORY, UNWRITABLE, SCATTERED_ROWS = 1, 2, 4, 8


class Native(PerLeaf):
    """A group of dense CPU tensors, of any of the four common dtypes."""

    __slots__ = ("batch", "flags")
    name = "native"
    description = f"dense CPU tensors in eager mode, with {loader.DESCRIPTION}"
    mixes_dtypes = True

    def __init__(self, tensors: list[Tensor], batch: _kernels.Batch, flags: int) -> None:
        self.tensors, self.batch, self.flags = tensors, batch, flags

    @staticmethod
    def refusal(leaf: Tensor, forced: bool) -> str | None:
        if not is_eager():
            return "the call is being traced or transformed"
        if type(leaf) not in PLAIN_TYPES:
            return "the leaf is a tensor subclass"
        if not leaf.is_cpu:
            return "the leaf is not on the CPU"
        if leaf.layout != torch.strided:
            return "the leaf is sparse"
        if leaf.dtype not in COMMON_DTYPES:
            return f"it has no kernels for {leaf.dtype}"
        return "the leaf's bytes are not its values" if leaf.is_neg() else MISSING

    @staticmethod
    def prepare(tensor: Tensor) -> Tensor:
        return tensor if Native.of([tensor]) else tensor.clone()

    @classmethod
    def of(cls, tensors: list[Any], writing: bool = False) -> Native | None:
        """Also takes unchecked leaves, `None` among them, if the caller knows it is eager."""
        if MISSING:
            return None
        batch, flags = _kernels.scan(tensors, writing)
        if batch is None:
            return None
        if flags & HAS_NONE:
            tensors = [tensor for tensor in tensors if tensor is not None]
        return cls(tensors, batch, flags)

    def norms(self, p: float, per: int) -> Norm:
        if per == Per.TREE:
            magnitude, total = _kernels.norm(self.batch, p)
            return Norm(magnitude, total, p)
        if not self._has_runs(per):
            return super().norms(p, per)
        rows = _kernels.count_rows(self.batch, per)
        magnitudes = torch.empty(rows, dtype=torch.float64, device=CPU)
        norms = Norm(magnitudes, torch.empty_like(magnitudes), p)
        _kernels.norms(self.batch, p, per, norms.magnitude, norms.total)
        return norms

    def scale(self, factor: Factor, per: int, inplace: bool) -> list[Tensor]:
        first, second = factor.first, factor.second
        if not inplace and self.has_negative_views():
            return super().scale(factor, per, inplace)
        if per != Per.TREE or type(first) is not float:
            if not self._has_runs(per):
                return super().scale(factor, per, inplace)
            if inplace and not factor.clipped.any():
                return self.tensors
            first, second = as_tensor(first, CPU).contiguous(), as_tensor(second, CPU).contiguous()
        outputs = None if inplace else self._blanks()
        _kernels.scale(self.batch, outputs, per, first, second)
        return self._written() if outputs is None else outputs

    def clamp(self, low: Number, high: Number, inplace: bool) -> tuple[list[Tensor], Number]:
        low, high = float(low), float(high)
        if (low != -high or not inplace) and self.has_negative_views():
            return super().clamp(low, high, inplace)
        outputs = None if inplace else self._blanks()
        clamped = _kernels.clamp(self.batch, outputs, bounds_by_dtype(low, high))
        if outputs is not None:
            return outputs, clamped
        return self._written() if clamped else self.tensors, clamped

    def zero(self, inplace: bool) -> list[Tensor]:
        outputs = None if inplace else self._blanks()
        _kernels.scale(self.batch, outputs, Per.TREE, 0.0, 1.0)
        return self._written() if outputs is None else outputs

    def project(self, other: Native, norm: float, factor: float) -> tuple[list[Tensor], float]:
        """`factor` times the part of `other` that is orthogonal to these tensors, given their
        2-norm, and the length of the part that is parallel. Both must be laid out alike."""
        outputs = self._blanks()
        return outputs, _kernels.project(self.batch, outputs, other.batch, 1 / norm, factor)

    def has_negative_views(self) -> bool:
        """Asking costs as much as the rest of the scan, so it is left until the sign matters: it
        does not for a norm, nor for scaling or a symmetric clamp in place."""
        return any(map(Tensor.is_neg, self.tensors))

    def _has_runs(self, per: int) -> bool:
        """Whether each row is one run of memory, as it is not in a transposed leaf."""
        return per in (Per.TREE, Per.LEAF) or not self.flags & SCATTERED_ROWS

    def _blanks(self) -> list[Tensor]:
        return list(map(torch.empty_like, self.tensors))

    def _written(self) -> list[Tensor]:
        # So that autograd notices if it had saved one of them.
        increment_versions(self.tensors)
        return self.tensors


def flatten(tree: Tree) -> list[Any]:
    """`trees.flatten`, several times faster on dicts, lists and tuples of plain tensors."""
    flat = None if MISSING or is_compiling() else _kernels.flatten(tree, trees.sorts_dicts)
    return trees.flatten(tree) if flat is None else flat


@functools.lru_cache(maxsize=16)
def bounds_by_dtype(low: float, high: float) -> tuple[float, ...]:
    """The bounds, rounded inward for each dtype, as the extension takes them."""
    return tuple(bound for dtype in COMMON_DTYPES for bound in round_inward(low, high, dtype))
