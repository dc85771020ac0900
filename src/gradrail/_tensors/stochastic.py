"""How an optimizer rounds its new half-precision weights at random, so that no step is lost.

The random bits come from counts of steps that the state has anyway, so nothing is added to it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from gradrail._base.numbers import Number, widen
from gradrail._base.trees import Path
from gradrail._program.entries import KEYS, LeafSet


class Rounding(NamedTuple):
    """Which weights are rounded at random when an update is added to them.

    Attributes:
        leaves: Those that are, if they are bf16 or fp16.
        counts: The paths in the state of some counts, of which one goes up whenever a leaf moves.
    """

    leaves: LeafSet
    counts: tuple[Path, ...]


def key_from(counts: Sequence[Tensor]) -> Number:
    """The key of a step's random bits. Like the counts, it is one value or one for each leaf."""
    return sum(map(widen, counts[1:]), widen(counts[0])) % KEYS
