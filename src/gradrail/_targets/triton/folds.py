"""Reductions in a kernel. None uses an atomic, whose order would differ from run to run.

Each lane of a tile takes in terms one after another, and then the lanes are joined. What that
gives is a term again, so one piece of a leaf is reduced as the pieces then are.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from gradrail._targets.triton.source import INF, Source

# How many numbers a term may have. A term of zeros stands for no entries.
WIDTH = 2


class Fold(ABC):
    """The lanes of one reduction, in float64."""

    def __init__(self, source: Source, shape: Sequence[int], *firsts: str) -> None:
        self._source = source
        self._lanes = [source.let(f"tl.full({list(shape)}, {x}, tl.float64)") for x in firsts]

    @abstractmethod
    def add(self, mask: str, value: str, weight: str | None = None) -> None:
        """Takes in a term for each lane where a mask holds. A single entry needs no weight."""

    @abstractmethod
    def across(self, axis: int) -> list[str]:
        """The term for all the lanes along an axis."""

    @abstractmethod
    def finished(self, term: list[str]) -> list[str]:
        """The results, from the term for everything."""

    def _peak(self, lanes: str, axis: int) -> str:
        """The largest, or NaN if there is one, which `tl.max` would drop."""
        largest = f"tl.max(tl.where({lanes} != {lanes}, -{INF}, {lanes}), {axis})"
        return self._source.let(
            f"{largest} + tl.sum(tl.where({lanes} != {lanes}, {lanes}, 0.0), {axis})"
        )


class Total(Fold):
    """A sum, or else its square root."""

    def __init__(self, source: Source, shape: Sequence[int], takes_a_root: bool = False) -> None:
        super().__init__(source, shape, "0")
        self._takes_a_root = takes_a_root

    def add(self, mask: str, value: str, weight: str | None = None) -> None:
        self._source.line(f"{self._lanes[0]} += tl.where({mask}, {value}, 0.0)")

    def across(self, axis: int) -> list[str]:
        return [self._source.let(f"tl.sum({self._lanes[0]}, {axis})")]

    def finished(self, term: list[str]) -> list[str]:
        return [f"tl.sqrt({term[0]})"] if self._takes_a_root else term


class Peak(Fold):
    """A maximum, whose weight says whether there is any entry. That of none is 0."""

    def __init__(self, source: Source, shape: Sequence[int]) -> None:
        super().__init__(source, shape, f"-{INF}", "0")

    def add(self, mask: str, value: str, weight: str | None = None) -> None:
        top, met = self._lanes
        counts = self._source.let(f"{mask} & ({weight} != 0)") if weight else mask
        is_higher = f"{counts} & (({value} != {value}) | ({value} > {top}))"
        self._source.line(f"{top} = tl.where({is_higher}, {value}, {top})")
        self._source.line(f"{met} = tl.where({counts}, 1.0, {met})")

    def across(self, axis: int) -> list[str]:
        top, met = self._lanes
        return [self._peak(top, axis), self._source.let(f"tl.max({met}, {axis})")]

    def finished(self, term: list[str]) -> list[str]:
        return [f"tl.where({term[1]} != 0, {term[0]}, 0.0)"]


class Powers(Fold):
    """A norm that cannot leave the range, as the magnitude and the total of `Norm`.

    Args:
        power: A template that raises its one argument to the power p.
    """

    def __init__(self, source: Source, shape: Sequence[int], power: str) -> None:
        super().__init__(source, shape, "0", "0")
        self._power = power

    def add(self, mask: str, value: str, weight: str | None = None) -> None:
        source, (top, total) = self._source, self._lanes
        size = source.let(f"tl.where({mask}, {value}, 0.0)")
        leads = source.let(f"({size} != {size}) | ({size} > {top})")
        smaller = source.let(f"tl.where({leads}, {top}, {size})")
        source.line(f"{top} = tl.where({leads}, {size}, {top})")
        share, weight = self._share(smaller, top), weight or "1.0"
        led, following = f"{total} * {share} + {weight}", f"{total} + {weight} * {share}"
        source.line(f"{total} = tl.where({leads}, {led}, {following})")

    def across(self, axis: int) -> list[str]:
        top, total = self._lanes
        magnitude = self._peak(top, axis)
        share = self._share(top, f"{magnitude}[:, None]" if axis else magnitude)
        return [magnitude, self._source.let(f"tl.sum({total} * {share}, {axis})")]

    def finished(self, term: list[str]) -> list[str]:
        return [term[0], f"tl.where({_is_usable(term[0])}, {term[1]}, 1.0)"]

    def _share(self, smaller: str, larger: str) -> str:
        ratio = self._source.let(f"tl.where({_is_usable(larger)}, {smaller} / {larger}, 0.0)")
        return self._source.let(self._power.format(ratio))


def _is_usable(magnitude: str) -> str:
    return f"({magnitude} > 0) & ({magnitude} < {INF})"
