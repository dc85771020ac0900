"""One reverse rule for each operation, which serves entries and single values alike.

A rule has a function for each operand. Given the derivative of the loss by the result (`on`), the
result (`out`) and the operands, that returns the derivative of the loss by its operand. At ties the
conventions are torch's.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from gradrail._derivative.terms import Term

where: Callable[..., Any] = torch.where  # which takes terms too


def _passed(on: Any, *_: Any) -> Any:
    return on


def _through_a_root(on: Any, out: Any, a: Any) -> Any:
    # The slope at 0 is taken to be 0. The divisor is made safe too, for the next derivative.
    return where(out == 0, 0.0, on) / where(out == 0, 1.0, out) * 0.5


def _share(on: Any, wins: Any, ties: Any) -> Any:
    return where(wins, on, where(ties, on * 0.5, 0.0))


def _among_ties(on: Any, out: Any, a: Any) -> Any:
    return where(a == out, on / (a == out).sum(), 0.0)


def _by_base(on: Any, out: Any, a: Any, b: Any) -> Any:
    return on * b * a ** where(b == 0, 0.0, b - 1)


def _by_exponent(on: Any, out: Any, a: Any, b: Any) -> Any:
    return on * out * where((a == 0) & (b >= 0), 1.0, a).log()


RULES: dict[str, tuple[Callable[..., Any] | None, ...]] = {
    "copy": (_passed,),
    "fill": (_passed,),
    "narrow": (_passed,),
    "sum": (_passed,),
    "amax": (_among_ties,),
    "amin": (_among_ties,),
    "neg": (lambda on, out, a: -on,),
    "abs": (lambda on, out, a: on * a.sign(),),
    "sqrt": (_through_a_root,),
    "exp": (lambda on, out, a: on * out,),
    "log": (lambda on, out, a: on / a,),
    "log2": (lambda on, out, a: on / a / math.log(2),),
    "cos": (lambda on, out, a: -on * a.sin(),),
    "tanh": (lambda on, out, a: on * (1 - out * out),),
    "add": (_passed, _passed),
    "sub": (_passed, lambda on, out, a, b: -on),
    "mul": (lambda on, out, a, b: on * b, lambda on, out, a, b: on * a),
    "div": (lambda on, out, a, b: on / b, lambda on, out, a, b: -(on / b * out)),
    "pow": (_by_base, _by_exponent),
    "remainder": (_passed, lambda on, out, a, b: -on * (a / b).floor()),
    "atan2": (
        lambda on, out, a, b: on * b / (a * a + b * b),
        lambda on, out, a, b: -on * a / (a * a + b * b),
    ),
    "maximum": (
        lambda on, out, a, b: _share(on, a > b, a == b),
        lambda on, out, a, b: _share(on, b > a, a == b),
    ),
    "minimum": (
        lambda on, out, a, b: _share(on, a < b, a == b),
        lambda on, out, a, b: _share(on, b < a, a == b),
    ),
    "clamp_min": (
        lambda on, out, a, low: where(a >= low, on, 0.0),
        lambda on, out, a, low: where(a < low, on, 0.0),
    ),
    "clamp_max": (
        lambda on, out, a, high: where(a <= high, on, 0.0),
        lambda on, out, a, high: where(a > high, on, 0.0),
    ),
    "where": (
        None,
        lambda on, out, flag, a, b: where(flag != 0, on, 0.0),
        lambda on, out, flag, a, b: where(flag != 0, 0.0, on),
    ),
    "hold": (
        lambda on, out, a, low, high: where((a < low) | (a > high), 0.0, on),
        lambda on, out, a, low, high: where(a < low, on, 0.0),
        lambda on, out, a, low, high: where(a > high, on, 0.0),
    ),
    "scale": (
        lambda on, out, a, s, t: on.scaled(s, t),
        lambda on, out, a, s, t: on * (a * t),
        lambda on, out, a, s, t: on * (a * s),
    ),
}
# These have a slope of 0 wherever they have one.
RULES |= dict.fromkeys(["sign", "floor", "ceil", "trunc"], (None,))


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
