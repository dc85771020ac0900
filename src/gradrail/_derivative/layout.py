"""The inputs or the outputs of a function, as one flat list."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

# A set of the inputs or of the outputs, with the bit of each one's position.
Ports: TypeAlias = int

MOST_PATTERNS = 64


class Port(NamedTuple):
    """An input or an output: a slot, or a value on the tape. Without a `number` it is not used.

    Attributes:
        is_a_float: Whether it is given as a Python float, and not as a tensor.
    """

    is_slot: bool
    number: int | None = None
    is_a_float: bool = False


class Places:
    """Some places in a list of a given length."""

    def __init__(self, indices: list[int], length: int) -> None:
        self.indices = indices
        self.taken = _getter(indices)
        positions = {index: position for position, index in enumerate(indices)}
        self._spread = _getter([positions.get(index, -1) for index in range(length)])

    def spread(self, values: Sequence[Any]) -> list[Any]:
        """The inverse of `taken`, with None at the other places."""
        return list(self._spread([*values, None]))


def _getter(indices: list[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    if len(indices) > 1:  # for fewer, it would not give a tuple
        return operator.itemgetter(*indices)
    return lambda values: tuple(values[index] for index in indices)


class Layout:
    """Where some ports lie in a list. A value has one place, and a slot has one for each leaf.

    The places of a port that is not used, or of a leaf that it lacks, hold None.
    """

    def __init__(self, ports: Sequence[Port], count: int) -> None:
        self.ports = list(ports)
        self.spans: list[slice] = []
        self.length = 0
        for port in ports:
            self.spans.append(slice(self.length, self.length + (count if port.is_slot else 1)))
            self.length = self.spans[-1].stop
        used = [pair for pair in zip(ports, self.spans, strict=True) if pair[0].number is not None]
        self.slots = {port.number or 0: span for port, span in used if port.is_slot}
        self.values = {span.start: port.number or 0 for port, span in used if not port.is_slot}
        self.having = functools.lru_cache(MOST_PATTERNS)(self._having)
        self.places = functools.lru_cache(MOST_PATTERNS)(self._places)

    def _having(self, marks: tuple[Any, ...]) -> Ports:
        """The ports that have any marked place."""
        return sum(1 << position for position, span in enumerate(self.spans) if any(marks[span]))

    def _places(self, ports: Ports) -> Places:
        spans = [span for position, span in enumerate(self.spans) if ports >> position & 1]
        return Places([i for span in spans for i in range(span.start, span.stop)], self.length)
