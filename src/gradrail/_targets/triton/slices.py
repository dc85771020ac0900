"""Cuts a reduction along an axis into blocks, by the shapes alone."""

from __future__ import annotations

import numpy as np

from gradrail._program.axes import Axes

# How many results a block of threads takes, and how many entries of each at a time.
SIDE = 32
# A long axis is cut into chunks, each of which gives a term. One block has to join them all.
_CHUNK, _MOST_CHUNKS = 1024, 64
# The words for each block. Of its leaf's `results`, it takes those from `result`. Of the `extent`
# entries behind each, it takes `length` from `begin`. Its term for result 0 would be at `term`.
RECORD = "leaf", "kind", "result", "results", "begin", "length", "extent", "inner", "term", "chunks"


class Slices:
    """The terms lie by leaf, then by result, then by chunk.

    Attributes:
        terms, blocks: How many there are.
    """

    def __init__(self, axes: Axes) -> None:
        _, self._extents, self._inners = np.array(axes.spans).T
        self._results = np.array(axes.sizes)
        self._longest = -(-self._extents // np.clip(self._extents // _CHUNK, 1, _MOST_CHUNKS))
        self._chunks = -(-self._extents // self._longest)
        self._blocks = -(-self._results // SIDE) * self._chunks
        self.terms = int((self._results * self._chunks).sum())
        self.blocks = int(self._blocks.sum())

    def records(self, kinds: np.ndarray) -> np.ndarray:
        """Given each leaf's class, or -1 for one that takes no part."""
        leaf = np.repeat(np.arange(len(kinds)), self._blocks)
        chunks, longest, extent = self._chunks[leaf], self._longest[leaf], self._extents[leaf]
        group, chunk = np.divmod(np.arange(len(leaf)) - starts(self._blocks)[leaf], chunks)
        begin = chunk * longest
        term = starts(self._results * self._chunks)[leaf] + chunk
        where = [leaf, kinds[leaf], group * SIDE, self._results[leaf], begin]
        rest = [np.minimum(longest, extent - begin), extent, self._inners[leaf], term, chunks]
        return np.stack([*where, *rest], axis=1).ravel()

    def spans(self, kinds: np.ndarray) -> np.ndarray:
        """For each result its first term, and then for each how many of its terms are written."""
        counts = np.repeat(self._chunks, self._results)
        return np.concatenate([starts(counts), counts * np.repeat(kinds >= 0, self._results)])


def starts(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths) - lengths
