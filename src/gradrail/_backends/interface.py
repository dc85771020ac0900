"""What backends are asked and what they answer: norms and factors that cannot leave the range."""

from __future__ import annotations

from typing import Final

import torch
from torch import Tensor

from gradrail._base.numbers import INF, Number, as_tensor, peak, power, where


class Per:
    """What one norm or one factor covers. Plain ints, which the C extension shares."""

    TREE: Final = 0
    LEAF: Final = 1
    UNIT: Final = 2  # a slice along axis 0, or a whole leaf of under two dimensions
    EXAMPLE: Final = 3  # a slice along axis 0


def count_rows(tensor: Tensor, per: int) -> int:
    """How many norms or factors a tensor has."""
    sliced = per == Per.EXAMPLE or (per == Per.UNIT and tensor.dim() > 1)
    return tensor.shape[0] if sliced else 1


def as_rows(tensor: Tensor, per: int) -> Tensor:
    """A tensor as a matrix with one row for each of its norms."""
    rows = count_rows(tensor, per)
    return tensor.reshape(rows, tensor.numel() // rows if rows else 0)


class Factor:
    """The multiplier `first * second`, applied in that order.

    A factor can underflow where the clipped entries would not, so a tiny one is split in two.
    """

    __slots__ = ("clipped", "first", "second")

    def __init__(self, first: Number, second: Number, clipped: Number) -> None:
        self.first, self.second, self.clipped = first, second, clipped

    @property
    def value(self) -> Number:
        return self.first * self.second


UNCHANGED = Factor(1.0, 1.0, False)
_SMALLEST_WHOLE_FACTOR = 2.0**-100


class Norm:
    """A p-norm, or a vector of them, held as `magnitude * total ** (1 / p)`.

    `magnitude` is NaN or inf exactly when an entry is, and 0 when all are; `total` is then 1.
    Neither overflows, even where their product does. Derivatives go through `total` alone.
    For p = inf the norm is `magnitude * total`.
    """

    __slots__ = ("magnitude", "p", "total")

    def __init__(self, magnitude: Number, total: Number, p: float) -> None:
        self.magnitude, self.total, self.p = magnitude, total, p

    @property
    def finite(self) -> Number:
        """Whether all the entries are finite."""
        return self.magnitude < INF

    @property
    def size(self) -> Number:
        """The norm, in magnitudes."""
        return self.total if self.p == INF else power(self.total, 1 / self.p)

    @property
    def value(self) -> Number:
        return self.magnitude * self.size

    def factor(self, limit: Number) -> Factor:
        """`min(1, limit / norm)`, or 1 where an entry is not finite."""
        size = self.size
        clipped = (self.magnitude < INF) & (self.magnitude * size > limit)
        if clipped is False:
            return UNCHANGED
        # The inputs are made safe, not the quotient: where() would pass a NaN slope back.
        magnitude = where(clipped, self.magnitude, 1.0)
        ratio = where(clipped, limit, size) / size
        whole = where(clipped, ratio / magnitude, 1.0)
        tiny = (whole < _SMALLEST_WHOLE_FACTOR) & (ratio > 0)
        if tiny is False:
            return Factor(whole, 1.0, clipped)
        half = where(tiny, ratio, 1.0) ** 0.5 / magnitude**0.5
        return Factor(where(tiny, half, whole), where(tiny, half, 1.0), clipped)

    def on(self, device: torch.device) -> Norm:
        """The same norm in tensors on `device`."""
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

    @staticmethod
    def exactly(value: Tensor, p: float) -> Norm:
        """Norms whose values are known to be in range."""
        return Norm(value, torch.ones_like(value), p)

    @staticmethod
    def cat(norms: list[Norm]) -> Norm:
        if len(norms) == 1:
            return norms[0]
        magnitudes, totals = [norm.magnitude for norm in norms], [norm.total for norm in norms]
        return Norm(torch.cat(magnitudes), torch.cat(totals), norms[0].p)
