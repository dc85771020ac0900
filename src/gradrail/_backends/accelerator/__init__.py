"""The foreach backend on an accelerator, where each operation costs a launch.

On CUDA a `_foreach_` operation is one launch only if all its tensors are dense and share a dtype,
partners share their strides, and a 0-d operand has that dtype too. docs/accelerators.md says what
is traded to stay within that.
"""

from __future__ import annotations

import torch
from torch import Tensor

from gradrail._backends import bulk
from gradrail._backends.foreach import Foreach, copies, with_number
from gradrail._backends.norm import Factor, Norm, Per, PlainNorm, TensorNorm, count_rows
from gradrail._backends.per_leaf import PerLeaf, along_rows, sums_are_in_range
from gradrail._backends.rounding import round_inward
from gradrail._base.checks import COMMON_DTYPES
from gradrail._base.devices import is_accelerator
from gradrail._base.numbers import INF, Flag, Number, as_tensor, move
from gradrail._base.torch_internals import foreach, is_eager, multiply_by_float32_

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# To measure rows in float64, torch makes a copy in it. This many entries stay in a GPU's cache.
_BLOCK = 1 << 22


def _serves(tensor: Tensor) -> bool:
    return is_eager() and tensor.dtype in COMMON_DTYPES and is_accelerator(tensor.device)


class Accelerator(Foreach):
    """A group of dense tensors of one common dtype. It leaves any other group to `Foreach`."""

    __slots__ = ()

    @staticmethod
    def prepare(tensor: Tensor) -> Tensor:
        return tensor if not _serves(tensor) or bulk.is_dense(tensor) else tensor.clone()

    @classmethod
    def of(cls, tensors: list[Tensor]) -> PerLeaf:
        return cls(tensors) if _serves(tensors[0]) else Foreach(tensors)

    def norm(self, p: float) -> Norm:
        if not sums_are_in_range(self.tensors[0], p):
            return super().norm(p)
        return self.row_norms(p, "leaf").pooled()

    def row_norms(self, p: float, per: Per) -> TensorNorm:
        if not sums_are_in_range(self.tensors[0], p):
            return super().row_norms(p, per)
        with torch.no_grad():
            if per == "leaf":
                return PlainNorm(self._fused_norms(self.tensors, p), p)
            whole = [t for t in self.tensors if count_rows(t, per) == 1]
            single = iter(self._fused_norms(whole, p).split(1) if whole else ())
            parts: list[Tensor] = []
            for tensor in self.tensors:
                parts += [next(single)] if count_rows(tensor, per) == 1 else _by_row(tensor, p)
            return PlainNorm(torch.cat(parts), p)

    def scale(self, factor: Factor, per: Per, inplace: bool) -> list[Tensor]:
        tensors, dtype = self.tensors, self.tensors[0].dtype
        if dtype == torch.float64:
            return super().scale(factor, per, inplace)
        single = as_float32(as_tensor(factor.value, tensors[0].device))
        if per != "tree":
            parts = single.split([count_rows(tensor, per) for tensor in tensors])
            # With an axis, a factor keeps its precision beside a half-precision leaf.
            rows = [along_rows(part, t) for t, part in zip(tensors, parts, strict=True)]
            if inplace:
                foreach("mul_")(tensors, rows)
                return tensors
            pairs = zip(tensors, rows, strict=True)
            return [torch.mul(t, row, out=torch.empty_like(t)) for t, row in pairs]
        if dtype == torch.float16:
            results = tensors if inplace else copies(tensors, dtype)
            multiply_by_float32_(results, single)
            return results
        # The upper half of a float32 is its bf16, rounded toward zero.
        own = single.reshape(1).view(dtype)[1] if dtype == torch.bfloat16 else single
        return with_number("mul_" if inplace else "mul", tensors, own)

    def clamp(
        self, low: Number, high: Number, inplace: bool, report: bool
    ) -> tuple[list[Tensor], Flag]:
        # These kernels take only numbers, and a leaf's peak says nothing of unequal bounds.
        if isinstance(low, Tensor) or isinstance(high, Tensor) or (report and low != -high):
            return super().clamp(low, high, inplace, report)
        least, most = round_inward(float(low), float(high), self.tensors[0].dtype)
        outside = report and (self._fused_norms(self.tensors, INF) > most).any()
        raised = with_number("clamp_min_" if inplace else "clamp_min", self.tensors, least)
        return with_number("clamp_max_", raised, most), outside

    def select(self, keep: Tensor, filler: float, inplace: bool) -> list[Tensor]:
        # NaN times 0 is NaN, but its bits times 0 are 0.
        dtype, keep = self.tensors[0].dtype, move(keep, self.tensors[0].device)
        integers = INTEGERS[dtype.itemsize]
        views = [tensor.view(integers) for tensor in self.tensors]
        bits = with_number("mul_" if inplace else "mul", views, keep)
        if filler:
            with_number("add_", bits, (~keep * filler).to(dtype).view(integers))
        return self.tensors if inplace else [tensor.view(dtype) for tensor in bits]


def as_float32(factor: Tensor) -> Tensor:
    """Rounds to nearest, but down among the subnormals, where a step up could double it."""
    return torch.sub(factor, 2.0**-150, out=torch.empty_like(factor, dtype=torch.float32))


def _by_row(tensor: Tensor, p: float) -> list[Tensor]:
    """The norm of each slice along axis 0, in several vectors."""
    if not tensor.numel():
        return [tensor.new_zeros(len(tensor), dtype=torch.float64)]
    blocks = tensor.unsqueeze(-1).split(max(_BLOCK * len(tensor) // tensor.numel(), 1))
    axes = tuple(range(1, tensor.dim() + 1))
    return [torch.linalg.vector_norm(x, p, axes, dtype=torch.float64) for x in blocks]
