"""Norms and clipping factors, in forms that cannot leave the floating-point range."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from gradrail._base.numbers import INF, Flag, Number, as_flag, as_tensor, detached, peak, where

# What one norm or one factor covers, which is called a row. An example is a slice along axis 0. So
# is a unit, except that a leaf of under two dimensions is one unit.
Per: TypeAlias = Literal["tree", "leaf", "unit", "example"]

# A smaller factor could underflow in float32.
_SMALLEST_WHOLE_FACTOR = 2.0**-100


def count_rows(tensor: Tensor, per: Per) -> int:
    """How many norms or factors a tensor has."""
    sliced = per == "example" or (per == "unit" and tensor.dim() > 1)
    return tensor.shape[0] if sliced else 1


def as_rows(tensor: Tensor, per: Per) -> Tensor:
    """A tensor as a matrix with one row for each of its norms."""
    rows = count_rows(tensor, per)
    return tensor.reshape(rows, tensor.numel() // rows if rows else 0)


class Factor:
    """The multiplier `first * second`, applied in that order.

    A factor can underflow where the clipped entries would not, so a tiny one is split in two.
    """

    __slots__ = ("clipped", "first", "second")

    def __init__(self, first: Number, second: Number, clipped: Flag) -> None:
        self.first, self.second, self.clipped = first, second, clipped

    @property
    def value(self) -> Number:
        return self.first if self.is_whole else self.first * self.second

    @property
    def is_whole(self) -> bool:
        """Whether `second` is known to be 1."""
        return type(self.second) is float and self.second == 1

    def detach(self) -> Factor:
        return Factor(detached(self.first), detached(self.second), self.clipped)

    def where(self, condition: Flag, other: Factor) -> Factor:
        """This factor where `condition` holds, and `other` elsewhere."""
        first = where(condition, self.first, other.first)
        whole = self.is_whole and other.is_whole
        second = 1.0 if whole else where(condition, self.second, other.second)
        return Factor(first, second, condition | other.clipped)


class Norm:
    """A p-norm, or a vector of them, held as `magnitude * total ** (1 / p)`.

    `total` is the sum of `(|entry| / magnitude) ** p`, so neither part overflows, even where the
    norm does. `magnitude` is NaN or inf exactly when an entry is, and 0 when all entries are;
    `total` is then 1. Derivatives go through `total` alone. For p = inf, there is no root.
    """

    __slots__ = ("magnitude", "p", "total")

    def __init__(self, magnitude: Tensor, total: Tensor, p: float) -> None:
        self.magnitude = magnitude
        self.total = total
        self.p = p

    @property
    def finite(self) -> Tensor:
        """Whether all the entries are finite."""
        return self.magnitude < INF

    @property
    def multiple(self) -> Tensor:
        """The norm over its magnitude."""
        return self.total if self.p == INF else self.total ** (1 / self.p)

    @property
    def value(self) -> Tensor:
        return self.magnitude * self.multiple

    def factor(self, limit: Number) -> Factor:
        """`min(1, limit / norm)`, or 1 where an entry is not finite."""
        multiple = self.multiple
        clipped = self.finite & (self.magnitude * multiple > limit)
        # The inputs are made safe, not the quotient: where() would pass a NaN slope back.
        magnitude = torch.where(clipped, self.magnitude, 1.0)
        ratio = torch.where(clipped, limit, multiple) / multiple
        ratio_now = ratio.detach()
        tiny = (ratio_now / magnitude < _SMALLEST_WHOLE_FACTOR) & (ratio_now > 0)
        # The second half is a constant, so that the derivative needs no sum for it.
        second = torch.where(tiny, ratio_now**0.5 / magnitude**0.5, 1.0)
        return Factor(ratio / (magnitude * second), second, clipped)

    def after(self, factor: Factor) -> Norm:
        """The norm that the entries have once they are multiplied by `factor`."""
        return Norm(self.magnitude * factor.first * factor.second, self.total, self.p)

    def or_one(self, keep: Tensor) -> Norm:
        """This norm if `keep` holds, and otherwise 1."""
        magnitude = torch.where(keep, self.magnitude, 1.0)
        return Norm(magnitude, torch.where(keep, self.total, 1.0), self.p)

    def detach(self) -> Norm:
        return Norm(self.magnitude.detach(), self.total.detach(), self.p)

    def on(self, device: torch.device) -> Norm:
        return Norm(as_tensor(self.magnitude, device), as_tensor(self.total, device), self.p)

    def reshape(self, *shape: int) -> Norm:
        return Norm(self.magnitude.reshape(shape), self.total.reshape(shape), self.p)

    def split(self, sizes: list[int]) -> list[Norm]:
        pairs = zip(self.magnitude.split(sizes), self.total.split(sizes), strict=True)
        return [Norm(magnitude, total, self.p) for magnitude, total in pairs]

    def pooled(self, *, replicas: bool = False) -> Norm:
        """The norm of the norms along axis 0, or their largest if they measure `replicas`."""
        magnitude = peak(self.magnitude, 0)
        usable = (magnitude > 0) & (magnitude < INF)
        ratio = self.magnitude / magnitude
        terms = self.total * (ratio if self.p == INF else ratio**self.p)
        total = terms.amax(0) if replicas or self.p == INF else terms.sum(0)
        return Norm(magnitude, torch.where(usable, total, 1.0), self.p)


class PlainNorm(Norm):
    """A float64 norm of narrower leaves, which needs no `total` to stay in range.

    It is for where each operation is a launch, so it takes the shortest way. Its factor is never
    split.
    """

    def __init__(self, value: Tensor, p: float) -> None:
        self.magnitude = value
        self.p = p

    @functools.cached_property
    def finite(self) -> Tensor:
        return self.magnitude < INF

    @property
    def total(self) -> Tensor:  # type: ignore[override]
        return torch.ones_like(self.magnitude)

    @property
    def value(self) -> Tensor:
        return self.magnitude

    def factor(self, limit: Number) -> Factor:
        clipped = self.finite & (self.magnitude > limit)
        return Factor(torch.where(clipped, torch.div(limit, self.magnitude), 1.0), 1.0, clipped)

    def after(self, factor: Factor) -> Norm:
        return PlainNorm(self.magnitude * factor.value, self.p)

    def or_one(self, keep: Tensor) -> Norm:
        return PlainNorm(torch.where(keep, self.magnitude, 1.0), self.p)

    def detach(self) -> Norm:
        return self

    def pooled(self, *, replicas: bool = False) -> Norm:
        order = INF if replicas else self.p
        return PlainNorm(torch.linalg.vector_norm(self.magnitude, order, dim=0), self.p)


def summary(norm: Norm, factor: Factor, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Of some rows: the smallest factor, whether any clips, and whether all are finite."""
    factors = as_tensor(factor.value, device).detach()
    smallest = factors.amin(0) if factors.numel() else factors.new_ones(())
    return smallest, as_flag(factor.clipped, device).any(), as_flag(norm.finite, device).all()


def in_range(value: Tensor, p: float) -> Norm:
    """Norms whose values are known not to have overflowed."""
    return Norm(value, torch.ones_like(value), p)


def concatenate(norms: list[Norm]) -> Norm:
    return (
        norms[0]
        if len(norms) == 1
        else joined(norms, lambda parts, _: torch.cat(parts), norms[0].p)
    )


def joined(norms: list[Norm], join: Callable[[list[Tensor], float], Tensor], p: float) -> Norm:
    """Vectors of norms as one. `join` gets one part of each, and that part of a norm of 0."""
    magnitudes = join([norm.magnitude for norm in norms], 0.0)
    if norms and all(type(norm) is PlainNorm for norm in norms):
        return PlainNorm(magnitudes, p)
    return Norm(magnitudes, join([norm.total for norm in norms], 1.0), p)
