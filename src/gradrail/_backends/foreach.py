"""torch's multi-tensor kernels: the launches grow with the entries, not with the leaves.

Where no `_foreach_` operation is exact, leaves are joined into buckets of bounded size and each
bucket is treated as one leaf.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from gradrail._backends.interface import Factor, Norm, Per
from gradrail._backends.per_leaf import Entrywise, PerLeaf, on_reals, row_norms, sums_are_in_range
from gradrail._base.checks import COMMON_DTYPES
from gradrail._base.numbers import INF, cast, move, wide_dtype
from gradrail._base.torch_internals import (
    PLAIN_TYPES,
    foreach,
    has_foreach,
    is_eager,
    is_fake_tensor,
    is_flipped,
    is_transformed,
)

# Entries in a bucket. A CPU wants its temporaries in cache; an accelerator wants few launches.
_CPU_BUCKET, _DEVICE_BUCKET = 1 << 17, 1 << 24


class Foreach(PerLeaf):
    """A group of strided tensors of one device and dtype."""

    __slots__ = ()
    name = "foreach"
    description = "the device has multi-tensor kernels"

    @staticmethod
    def refusal(leaf: Tensor, forced: bool) -> str | None:
        if is_transformed():
            return "its operations have no rules for torch.func or forward-mode differentiation"
        if leaf.layout != torch.strided:
            return "the leaf is sparse"
        if type(leaf) not in PLAIN_TYPES and not (forced and is_fake_tensor(leaf)):
            return "the leaf is a tensor subclass"
        if is_flipped(leaf):
            return "the leaf's bytes are not its values"
        if forced:
            return None
        if not is_eager():
            return "the call is being traced"
        if leaf.dtype not in COMMON_DTYPES:
            return f"it has no fast kernels for {leaf.dtype}"
        return None if has_foreach(leaf.device) else f"{leaf.device.type} has no such kernels"

    def norms(self, p: float, per: int) -> Norm:
        first = self.tensors[0]
        fused = sums_are_in_range(first, p) or (p == INF and first.dtype in COMMON_DTYPES)
        if per not in (Per.TREE, Per.LEAF) or not (fused or per == Per.TREE):
            return super().norms(p, per)
        with torch.no_grad():
            if per == Per.LEAF:
                return self._fused_norms(self.tensors, p)
            if not fused:
                buckets = self._buckets(self.tensors)
                return Norm.cat([row_norms(_join(b).unsqueeze(0), p) for b in buckets]).pooled()
            on_cpu = first.is_cpu and p != INF
            norms = self._cpu_norms(p) if on_cpu else self._fused_norms(self.tensors, p).magnitude
            return Norm.exactly(torch.linalg.vector_norm(norms, p), p)

    def _cpu_norms(self, p: float) -> Tensor:
        """A CPU sums in float64 through a copy, so one scratch buffer is kept warm for it."""
        norms, scratch = [], None
        for bucket in self._buckets(self.tensors):
            entries = _join(bucket)
            if scratch is None or scratch.numel() < entries.numel():
                scratch = torch.empty_like(entries, dtype=torch.float64)
            wide = scratch[: entries.numel()].copy_(entries)
            norms.append(wide.dot(wide).sqrt_() if p == 2 else wide.abs_().sum())
        return torch.stack(norms)

    @staticmethod
    def _fused_norms(tensors: list[Tensor], p: float) -> Norm:
        wide = wide_dtype(tensors[0].device)
        if p == INF:  # an empty tensor has no maximum
            tensors = [t if t.numel() else t.new_zeros(1) for t in tensors]
        norms = foreach("norm")(tensors, p, dtype=None if p == INF else wide)
        return Norm.exactly(torch.stack(norms).to(wide), p)

    def scale(self, factor: Factor, per: int, inplace: bool) -> list[Tensor]:
        if per != Per.TREE:
            return super().scale(factor, per, inplace)
        device, dtype = self.tensors[0].device, self.tensors[0].dtype
        working = torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32
        first = cast(move(factor.first, device), working)
        second = cast(move(factor.second, device), working)
        if dtype != working:  # _foreach_mul would round the factor to the leaves' precision
            if (
                device.type == "cpu"
                and type(first) is float
                and second == 1
                and dtype in COMMON_DTYPES
            ):  # mul does not
                return [t.mul_(first) if inplace else t * first for t in self.tensors]
            return self.map(lambda t: on_reals(lambda x: x * first * second, t, working), inplace)
        if inplace:
            foreach("mul_")(self.tensors, first)
        results = self.tensors if inplace else list(foreach("mul")(self.tensors, first))
        if isinstance(second, Tensor) or second != 1:
            foreach("mul_")(results, second)
        return results

    def zero(self, inplace: bool) -> list[Tensor]:
        results = self.tensors if inplace else [torch.empty_like(t) for t in self.tensors]
        foreach("zero_")(results)
        return results

    def map(self, function: Entrywise, inplace: bool) -> list[Tensor]:
        results = self.tensors if inplace else [torch.empty_like(t) for t in self.tensors]
        # Only tensors that flatten to views are cut, so both lists must be laid out alike.
        cut = [a.is_contiguous() for a in self.tensors]
        pairs = zip(self._buckets(self.tensors), self._buckets(results, cut), strict=True)
        for sources, targets in pairs:
            parts = function(_join(sources)).split([source.numel() for source in sources])
            shaped = [part.view(t.shape) for part, t in zip(parts, targets, strict=True)]
            foreach("copy_")(targets, shaped)
        return results

    def _capacity(self) -> int:
        return _CPU_BUCKET if self.tensors[0].is_cpu else _DEVICE_BUCKET

    def _pieces(self, tensors: list[Tensor], cut: list[bool] | None = None) -> list[Tensor]:
        capacity, pieces = self._capacity(), []
        for index, tensor in enumerate(tensors):
            if tensor.numel() > capacity and (cut[index] if cut else tensor.is_contiguous()):
                pieces.extend(tensor.view(-1).split(capacity))
            else:
                pieces.append(tensor)
        return pieces

    def _buckets(
        self, tensors: list[Tensor], cut: list[bool] | None = None
    ) -> Iterator[list[Tensor]]:
        bucket: list[Tensor] = []
        room = self._capacity()
        for piece in self._pieces(tensors, cut):
            if bucket and piece.numel() > room:
                yield bucket
                bucket, room = [], self._capacity()
            bucket.append(piece)
            room -= piece.numel()
        yield bucket


def _join(tensors: list[Tensor]) -> Tensor:
    flat = [tensor.reshape(-1) for tensor in tensors]
    return flat[0] if len(flat) == 1 else torch.cat(flat)
