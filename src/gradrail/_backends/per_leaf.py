"""The reference backend: ordinary torch operations, one leaf at a time.

It never reads a value on the host, so it serves vmap, torch.compile and lazy devices, and its
operations are the ones that autograd sees. The other backends subclass it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from gradrail._backends import blocks
from gradrail._backends.norm import (
    Factor,
    Norm,
    Per,
    TensorNorm,
    as_rows,
    concatenate,
    count_rows,
    in_range,
)
from gradrail._backends.rounding import round_inward
from gradrail._base.checks import COMMON_DTYPES
from gradrail._base.numbers import INF, Flag, Number, Value, as_tensor, cast, move, peak, wide_dtype

Entrywise: TypeAlias = Callable[[Tensor], Tensor]
Operation: TypeAlias = Literal["add", "sub", "mul", "div", "reciprocal", "sign", "sqrt"]
# The norm, the factor, whether it clipped and whether all entries were finite.
Shrunk: TypeAlias = tuple[Number, Number, Flag, Flag]


class PerLeaf:
    """A group of dense tensors on one device, and the primitives over it.

    Primitives that write return the tensors themselves if `inplace`, and new ones otherwise.

    Attributes:
        name: What `backend=` calls it.
        description: Why it is chosen, for `backend_report`.
        mixes_dtypes: Whether one group may hold several dtypes.
        reads_on_host: Whether, when it is asked for by name, norms on the CPU may become floats.
    """

    __slots__ = ("tensors",)
    name = "per_leaf"
    description = "it serves any tensor"
    mixes_dtypes = False
    reads_on_host = False

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors

    @staticmethod
    def refusal(leaf: Tensor, forced: bool) -> str | None:
        """Why this backend cannot serve a leaf or, unless `forced`, should not."""
        return None

    @staticmethod
    def prepare(tensor: Tensor) -> Tensor:
        """The tensor itself, or a copy in a form that this backend can work on."""
        return tensor

    @classmethod
    def of(cls, tensors: list[Tensor]) -> PerLeaf:
        """The group of some prepared tensors."""
        return cls(tensors)

    # The primitives

    def norm(self, p: float) -> Norm:
        """The norm of all the tensors together. It carries no graph."""
        return PerLeaf.row_norms(self, p, "leaf").pooled()

    def row_norms(self, p: float, per: Per) -> TensorNorm:
        """The norms of all the rows, tensor after tensor. They carry no graph."""
        return concatenate([_row_norms(t.detach(), p, per) for t in self.tensors])

    def scale(self, factor: Factor, per: Per, inplace: bool) -> list[Tensor]:
        """Multiplies by one factor, or each row by its own."""
        device = self.tensors[0].device
        if per == "tree":
            first, second = move(factor.first, device), move(factor.second, device)
            return self.map(lambda tensor: scaled(tensor, first, second), inplace)
        counts = [count_rows(tensor, per) for tensor in self.tensors]
        firsts = as_tensor(factor.first, device)
        seconds = as_tensor(factor.second, device).expand_as(firsts)
        rows = zip(self.tensors, firsts.split(counts), seconds.split(counts), strict=True)
        return [_scale_rows(t, a, b, inplace) for t, a, b in rows]

    def clamp(
        self, low: Number, high: Number, inplace: bool, report: bool
    ) -> tuple[list[Tensor], Flag]:
        """Clamps to bounds rounded inward and, if `report`, says whether any entry was outside."""
        device = self.tensors[0].device
        dtypes = {tensor.dtype for tensor in self.tensors}
        bounds = {d: round_inward(move(low, device), move(high, device), d) for d in dtypes}
        outside = []

        def clamped(tensor: Tensor) -> Tensor:
            entries = as_reals(tensor, torch.float32)
            least, most = (cast(bound, entries.dtype) for bound in bounds[tensor.dtype])
            below, above = entries < least, entries > most
            outside.append((below | above).any())
            entries = torch.where(above, most, torch.where(below, least, entries))
            return from_reals(entries, tensor.dtype)

        results = self.map(clamped, inplace)
        return results, torch.stack(outside).any()

    def select(self, keep: Tensor, filler: float, inplace: bool) -> list[Tensor]:
        """Keeps the entries if `keep` holds, and otherwise sets them to `filler`."""

        def selected(tensor: Tensor) -> Tensor:
            return torch.where(move(keep, tensor.device), tensor, filler)

        is_common = self.tensors[0].dtype in COMMON_DTYPES
        return self.map(selected if is_common else partial(on_reals, selected), inplace)

    def zero(self, inplace: bool) -> list[Tensor]:
        return [t.zero_() if inplace else torch.zeros_like(t) for t in self.tensors]

    def map(self, function: Entrywise, inplace: bool) -> list[Tensor]:
        """Applies an entrywise function that returns a new tensor of the same dtype."""
        return [_store(tensor, function(tensor), inplace) for tensor in self.tensors]

    @staticmethod
    def copy(targets: list[Tensor], sources: list[Tensor]) -> None:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)

    @staticmethod
    def add(targets: list[Tensor], terms: list[Tensor]) -> None:
        for target, term in zip(targets, terms, strict=True):
            target.add_(term)

    @staticmethod
    def compute(
        operation: Operation, tensors: list[Tensor], other: list[Number] | Number | None
    ) -> list[Tensor]:
        """A torch operation on real tensors: alone, with a number, or each with a partner."""
        function = getattr(torch, operation)
        if other is None:
            return [function(tensor) for tensor in tensors]
        if isinstance(other, list):
            return [function(*pair) for pair in zip(tensors, other, strict=True)]
        return [function(tensor, cast(other, tensor.dtype)) for tensor in tensors]

    @classmethod
    def take_all(cls, leaves: list[Tensor], writing: bool) -> tuple[PerLeaf, bool] | None:
        """Unchecked leaves as one group, and whether autograd follows any of them.

        It gives None unless each is a gradient that it serves and, if `writing`, may overwrite.
        """
        return None


def _store(tensor: Tensor, result: Tensor, inplace: bool) -> Tensor:
    return tensor.copy_(result) if inplace else result


def _row_norms(tensor: Tensor, p: float, per: Per) -> TensorNorm:
    most, rows = blocks.size_for(tensor), count_rows(tensor, per)
    if most is None:
        return norms_of_rows(as_rows(tensor, per), p)
    each, cuts = "leaf" if rows == 1 else per, list(blocks.cut(tensor.shape, most))
    # A long row has a norm for each of its blocks. They go straight into one table, because small
    # tensors kept among the freed copies would stop the allocator from reusing those.
    table = torch.empty(
        2, max(rows, len(cuts)), dtype=wide_dtype(tensor.device), device=tensor.device
    )
    start = 0
    for block in cuts:
        part = norms_of_rows(as_rows(tensor[block], each), p)
        stop = start + len(part.magnitude)
        table[0, start:stop], table[1, start:stop], start = part.magnitude, part.total, stop
    magnitudes, totals = table.reshape(2, rows, -1)
    return TensorNorm(magnitudes.T, totals.T, p).pooled()


def _scale_rows(tensor: Tensor, firsts: Tensor, seconds: Tensor, inplace: bool) -> Tensor:
    most = blocks.size_for(tensor, firsts, seconds)
    if most is None:
        return _store(tensor, scaled(tensor, firsts, seconds), inplace)
    result = tensor if inplace else torch.empty_like(tensor)
    for block in blocks.cut(tensor.shape, most):
        rows = block[0] if len(firsts) > 1 else slice(None)
        result[block] = scaled(tensor[block], firsts[rows], seconds[rows])
    return result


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


def on_reals(function: Entrywise, tensor: Tensor, least: torch.dtype | None = None) -> Tensor:
    """Applies a real function to any dtype, float8 and complex included, and rounds once."""
    return from_reals(function(as_reals(tensor, least)), tensor.dtype)


def along_rows(vector: Value, tensor: Tensor) -> Value | Tensor:
    """One value for each row of `tensor`, or a single value, shaped to broadcast against it."""
    if not isinstance(vector, Tensor) or vector.dim() == 0:
        return vector
    return vector.reshape(vector.shape + (1,) * (tensor.dim() - 1) if tensor.dim() else ())


def scaled(tensor: Tensor, first: Number, second: Number) -> Tensor:
    return on_reals(lambda x: x * along_rows(first, x) * along_rows(second, x), tensor)


def sums_are_in_range(tensor: Tensor, p: float) -> bool:
    """Whether a plain float64 norm of the tensor can neither overflow nor underflow."""
    narrow = tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return narrow and p in (1, 2, INF) and wide_dtype(tensor.device) == torch.float64


def norms_of_rows(rows: Tensor, p: float) -> TensorNorm:
    """The norm of each row of a matrix."""
    wide = wide_dtype(rows.device)
    if rows.numel() == 0:
        return in_range(torch.zeros(rows.shape[0], dtype=wide, device=rows.device), p)
    reals = as_reals(rows)
    if sums_are_in_range(rows, p):
        value = peak(reals.abs(), 1) if p == INF else torch.linalg.vector_norm(reals, p, dim=1)
        return in_range(value, p)
    magnitude = peak(reals.abs().flatten(1), 1)
    if rows.is_complex():
        # The largest modulus, unless that overflows although both parts are finite.
        modulus = torch.hypot(*reals.unbind(-1)).amax(1).clamp(max=torch.finfo(wide).max)
        magnitude = torch.where(magnitude < INF, modulus, magnitude)
    reals = reals / along_rows(magnitude, reals)
    sizes = torch.hypot(*reals.unbind(-1)) if rows.is_complex() else reals.abs()
    total = sizes.amax(1) if p == INF else (sizes**p).sum(1)
    return TensorNorm(magnitude, torch.where((magnitude > 0) & (magnitude < INF), total, 1.0), p)
