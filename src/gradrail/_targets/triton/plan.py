"""Cuts the leaves into pieces, by their sizes alone, so that no result depends on the device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gradrail._program.axes import Axes
from gradrail._program.classes import class_numbers
from gradrail._program.entries import LeafSet, members
from gradrail._targets.triton.memory import Memory
from gradrail._targets.triton.slices import Slices, starts

# How many entries a block of threads takes at a time, and as a rule in all.
TILE = 1024
PIECE = 8 * TILE
# A longer row has longer pieces, since one block has to join them all.
_MOST_PIECES_OF_A_ROW = 1024
# The words for each piece. `kind` is its class, and `start` and `length` count entries.
RECORD = "leaf", "kind", "row", "start", "length"


class Plan(NamedTuple):
    """The `plan` and then the `pieces` that the kernels get, and how many of those there are."""

    words: bytes
    pieces: int


def plan_for(memory: Memory, sizes: np.ndarray, known: Mapping[int, Tensor]) -> Plan:
    """A leaf is one row, unless the program goes by unit. An absent one has a size of -1."""
    cut = _Cut(memory, np.maximum(sizes, 0))
    parts = []
    for key in memory.plan.places:
        if isinstance(key, int):
            parts.append(known[key].double().reshape(-1).numpy().view(np.int64))
        else:
            name, *arguments = key
            parts.append(getattr(cut, name)(*arguments))
    return Plan(
        np.concatenate([*parts, cut.records.ravel()], dtype=np.int64).tobytes(), len(cut.records)
    )


class _Cut:
    def __init__(self, memory: Memory, sizes: np.ndarray) -> None:
        program = memory.program
        self._rows = np.array([count or 0 for count in program.rows or [1] * program.count])
        widths = sizes // np.maximum(self._rows, 1)
        wanted = np.clip(_ceiling(widths, PIECE), 1, _MOST_PIECES_OF_A_ROW)
        longest = np.maximum(_ceiling(widths, wanted * TILE), 1) * TILE
        self._in_a_row = _ceiling(widths, longest)

        counts = self._rows * self._in_a_row
        leaf = np.repeat(np.arange(program.count), counts)
        row, position = np.divmod(np.arange(len(leaf)) - starts(counts)[leaf], self._in_a_row[leaf])
        offset = position * longest[leaf]
        kinds = np.array(class_numbers(memory.classes, program.count))
        self._kinds = np.where(sizes > 0, kinds, -1)
        kind = kinds[leaf]
        length = np.minimum(longest[leaf], widths[leaf] - offset)
        self.records = np.stack([leaf, kind, row, row * widths[leaf] + offset, length], axis=1)

    def slices(self, axes: Axes, leaves: LeafSet) -> np.ndarray:
        """The records of the blocks that reduce some leaves along an axis."""
        return Slices(axes).records(np.where(self._mask(leaves), self._kinds, -1))

    def axes(self, axes: Axes) -> np.ndarray:
        """Each leaf's `Span`."""
        return np.array(axes.spans).ravel()

    def spans(self, per: str | Axes, leaves: LeafSet) -> np.ndarray:
        """For each result of a reduction its first piece, and then for each how many it has."""
        if isinstance(per, Axes):
            return Slices(per).spans(np.where(self._mask(leaves), self._kinds, -1))
        counts = self._rows * self._in_a_row
        if per == "tree":
            return np.array([0, counts.sum()])
        if per == "leaf":
            return np.concatenate([starts(counts), counts])
        counts = np.repeat(self._in_a_row, self._rows)
        chosen = np.repeat(self._mask(leaves), self._rows)
        return np.concatenate([starts(counts)[chosen], counts[chosen]])

    def units(self, leaves: LeafSet) -> np.ndarray:
        """Where each leaf starts in a vector for the units of some."""
        return starts(self._rows * self._mask(leaves))

    def _mask(self, leaves: LeafSet) -> np.ndarray:
        return np.isin(np.arange(len(self._rows)), members(leaves))


def _ceiling(dividends: np.ndarray, divisors: Any) -> np.ndarray:
    return -(-dividends // divisors)
