"""The reverse rules of the reductions. Those of the elementwise operations are in their table."""

from __future__ import annotations

import math
from typing import Any

from gradrail._derivative.terms import Term
from gradrail._program.operations import OPERATIONS, Slope, where


def _among_ties(on: Any, out: Any, a: Any) -> Any:
    return where(a == out, on / (a == out).sum(), 0.0)


def slopes_of(operation: str) -> tuple[Slope | None, ...]:
    """For an operation on entries or on scalars, the reverse rule of each operand."""
    if operation in ("amax", "amin"):
        return (_among_ties,)
    return OPERATIONS["copy" if operation in ("sum", "narrow") else operation].slopes


def through_a_reduction(operation: str, p: float, entries: Term, on: Any, results: Any) -> Term:
    """The derivative by the entries, given that by the last result of a reduction."""
    if operation == "sum":
        return entries.spread(on)
    if operation == "max":
        return _among_largest(entries, results[0], on)
    # The magnitude of a norm is a constant, and its total is the sum of `|entry / magnitude| ** p`.
    # A norm of 0, NaN or inf passes nothing back.
    usable = (results[0] > 0) & (results[0] < math.inf)
    entries = where(entries.spread(usable), entries, 0.0)
    # In two halves, since one over the magnitude may be out of range.
    half = where(usable, results[0], 1.0) ** -0.5
    if p == math.inf:
        slopes = entries.sign() * _among_largest(entries.abs(), results[0], 1.0)
    elif p == 1:
        slopes = entries.sign()
    else:
        slopes = entries.scaled(entries.spread(half), entries.spread(half))
        if p != 2:
            slopes = slopes.sign() * where(slopes == 0, 1.0, slopes.abs()) ** (p - 1)
    weight = where(usable, on, 0.0) * (half if p == math.inf else half * p)
    return slopes.scaled(entries.spread(weight), entries.spread(half))


def _among_largest(entries: Term, largest: Any, on: Any) -> Term:
    entries.program.repeats_exactly = True
    ties = entries == entries.spread(largest)
    return ties * entries.spread(on / ties.total(entries.per).clamp(min=1))
