"""Which leaves take part in a step, as far as that depends on values.

A leaf whose gradient is `None` is simply missing from a value. A guard or `accumulate` withholds
leaves by flags instead, which may be tensors that the host never reads.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradrail._base.numbers import Flag, both, either
from gradrail._program.entries import LeafSet
from gradrail._tensors.value import Self, TreeValue


class Case(NamedTuple):
    """Some leaves, which take part if `keep` holds and any `mask` has True at their index."""

    leaves: LeafSet
    keep: Flag
    mask: Tensor | None = None


class Presence(NamedTuple):
    """It only ever narrows on its way down a chain.

    Attributes:
        keep: False only if every leaf is withheld. It is the flag of each leaf that has no case.
        exceptions: Disjoint cases, each of whose flags implies `keep`.
    """

    keep: Flag = True
    exceptions: tuple[Case, ...] = ()

    def cases(self, leaves: LeafSet) -> list[Case]:
        """Disjoint cases that cover some leaves."""
        found = [Case(x.leaves & leaves, x.keep, x.mask) for x in self.exceptions]
        rest = leaves & ~sum(case.leaves for case in found)
        return [case for case in [Case(rest, self.keep), *found] if case.leaves]

    def unless_not(self, flag: Flag) -> Presence:
        """With all the leaves withheld unless a flag holds."""
        if flag is True:
            return self
        keep = both(self.keep, flag)
        cases = [
            Case(x.leaves, keep if x.keep is self.keep else both(x.keep, flag), x.mask)
            for x in self.exceptions
        ]
        return Presence(keep, tuple(cases))

    def part(self, leaves: LeafSet, has_group: bool) -> Presence:
        """That of some leaves alone.

        Args:
            has_group: Whether ranks that hold other leaves must come to the same `keep`.
        """
        cases = self.cases(leaves)
        return _of(cases[0].keep if len(cases) == 1 and not has_group else self.keep, cases)

    def joined(self, cases: Sequence[Case], has_group: bool) -> Presence:
        """What this has become, given the cases of all its leaves after their parts have run."""
        keeps: list[Flag] = []
        for case in cases:
            keeps += [] if any(case.keep is keep for keep in keeps) else [case.keep]
        if has_group or not keeps or any(keep is self.keep for keep in keeps):
            return _of(self.keep, cases)
        return _of(functools.reduce(either, keeps), cases)

    def masked(self, value: Self, filler: float = 0.0, wholly: bool = False) -> Self:
        """A value with `filler` for the withheld leaves. Only if `wholly` does `keep` count."""
        if not self.exceptions:
            return value.kept(self.keep, filler) if wholly else value
        parts = []
        for leaves, keep, mask in self.cases(value.leaves):
            part = value.part(leaves).kept(
                keep if wholly or keep is not self.keep else True, filler
            )
            parts.append(part if mask is None else part.kept(mask, filler))
        return value.joined(parts)

    def restricted(self, vector: Tensor, value: TreeValue) -> Any:
        """Flags or numbers for a value's leaves, with 0 for the withheld. `keep` does not count."""
        for leaves, keep, mask in self.exceptions:
            flag = both(True if keep is self.keep else keep, True if mask is None else mask)
            vector = vector * value.within(leaves, flag, True)
        return vector


def _of(keep: Flag, cases: Sequence[Case]) -> Presence:
    return Presence(keep, tuple(x for x in cases if x.keep is not keep or x.mask is not None))
