"""How an optimizer rounds its new half-precision weights at random, so that no step is lost.

The random bits come from counts of steps that the state has anyway, so nothing is added to it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from gradrail._base.numbers import Number, widen
from gradrail._base.trees import Path
from gradrail._program.entries import HALVES, KEYS, LeafSet
from gradrail._tensors import shards, stored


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


def rounded_sum(weight: Tensor, update: Tensor, key: Tensor, index: int) -> Tensor:
    """One leaf's new weight, in its own dtype."""

    def added(dither: Tensor, weight_part: Tensor, update_part: Tensor) -> list[Tensor]:
        exact = update_part + weight_part
        return [stored.on_tensors(f"rounded_{HALVES[dtype]}", exact, dither).to(dtype)]

    dtype = weight.dtype
    given = [weight.detach(), shards.local_like(update, weight)]
    (vector,) = stored.in_stretches(added, given, key, index)
    return shards.cut_like(weight, vector, weight.shape)
