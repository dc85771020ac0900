"""The elementwise operations, with all that the engine knows of each.

To add one, add a row here and a line to csrc/elementwise.h. The operations that convert to and from
the narrow formats work on bits, and are in each target's `narrowing`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradrail._base.torch_internals import is_transformed

# Given the derivative of the loss by the result (`on`), the result (`out`) and the operands, it
# returns the derivative of the loss by one operand. At ties the conventions are torch 2.13's.
Slope: TypeAlias = Callable[..., Any]


class Operation(NamedTuple):
    """One row of the table.

    Attributes:
        function: What computes it on tensors.
        triton: Its text in a kernel. `a`, `b` and `c` are the operands as numbers of the dtype `T`,
            and `p` and `q` are the first two as flags.
        slopes: One for each operand, or None where the slope is 0.
        method: The docstring of the method of `Leaves` that has its name, if there is to be one.
        is_a_test: Whether its result is a truth value.
        has_history: Whether autograd follows its result.
        triton_in_float32: Its text there, if Triton's usual one is approximate.
    """

    function: Callable[..., Tensor]
    triton: str
    slopes: tuple[Slope | None, ...]
    method: str = ""
    is_a_test: bool = False
    has_history: bool = True
    triton_in_float32: str = ""


def _test(function: Callable[..., Tensor], triton: str, arity: int, method: str = "") -> Operation:
    return Operation(function, triton, (None,) * arity, method, is_a_test=True, has_history=False)


where: Callable[..., Any] = torch.where  # which also takes the terms of a backward pass


def _root(x: Tensor) -> Tensor:
    # sqrt has an infinite slope at 0, and where() alone would pass the NaN back.
    zero = x == 0
    return torch.where(zero, 0.0, torch.where(zero, 1.0, x).sqrt())


def _clamping(clamp: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """At a tie the operand gets the whole slope. torch 2.14 would halve it or drop it."""

    def function(a: Tensor, bound: Any) -> Tensor:
        result = clamp(a, bound)
        return torch.where(a == bound, a, result) if _may_be_followed(result) else result

    return function


def _angle(a: Tensor, b: Tensor) -> Tensor:
    """At the origin its slopes are 0, where those of torch 2.9 are NaN."""
    result = torch.atan2(a, b)
    if not _may_be_followed(result):
        return result
    origin = (a == 0) & (b == 0)
    return torch.where(origin, result.detach(), torch.atan2(torch.where(origin, 1.0, a), b))


def _may_be_followed(result: Tensor) -> bool:
    return result.requires_grad or is_transformed()


def _passed(on: Any, *_: Any) -> Any:
    return on


def _through_a_root(on: Any, out: Any, a: Any) -> Any:
    # The divisor is made safe too, for the next derivative.
    return where(out == 0, 0.0, on) / where(out == 0, 1.0, out) * 0.5


def _share(on: Any, wins: Any, ties: Any) -> Any:
    return where(wins, on, where(ties, on * 0.5, 0.0))


def _by_base(on: Any, out: Any, a: Any, b: Any) -> Any:
    return on * b * a ** where(b == 0, 0.0, b - 1)


def _by_exponent(on: Any, out: Any, a: Any, b: Any) -> Any:
    return on * out * where((a == 0) & (b >= 0), 1.0, a).log()


def _over_the_radius(term: Any, a: Any, b: Any) -> Any:
    """The term over `a * a + b * b`. At the origin it is 0, as torch's slope of `atan2` is."""
    square = a * a + b * b
    return where(square == 0, 0.0, term) / where(square == 0, 1.0, square)


_LARGER = "tl.where({a} != {a}, {a}, tl.where({a} > {b}, {a}, {b}))"
_SMALLER = "tl.where({a} != {a}, {a}, tl.where({a} < {b}, {a}, {b}))"
_REST = "libdevice.fmod({a}, {b})"

OPERATIONS: dict[str, Operation] = {
    # Arithmetic
    "add": Operation(torch.add, "{a} + {b}", (_passed, _passed)),
    "sub": Operation(torch.sub, "{a} - {b}", (_passed, lambda on, out, a, b: -on)),
    "mul": Operation(
        torch.mul, "{a} * {b}", (lambda on, out, a, b: on * b, lambda on, out, a, b: on * a)
    ),
    "div": Operation(
        torch.div,
        "{a} / {b}",
        (lambda on, out, a, b: on / b, lambda on, out, a, b: -(on / b * out)),
        triton_in_float32="tl.div_rn({a}, {b})",
    ),
    "pow": Operation(torch.pow, "libdevice.pow({a}, {b})", (_by_base, _by_exponent)),
    "remainder": Operation(
        torch.remainder,
        f"{_REST} + tl.where({_REST} * {{b}} < 0, {{b}}, 0.0)",
        (_passed, lambda on, out, a, b: -on * (a / b).floor()),
    ),
    "neg": Operation(torch.neg, "{a} * -1.0", (lambda on, out, a: -on,)),
    # Functions of one operand
    "abs": Operation(
        torch.abs, "tl.abs({a})", (lambda on, out, a: on * a.sign(),), "The absolute value."
    ),
    "sign": Operation(torch.sign, "({a} > 0).to({T}) - ({a} < 0).to({T})", (None,), "-1, 0 or 1."),
    "sqrt": Operation(
        _root,
        "tl.sqrt({a})",
        (_through_a_root,),
        "The square root, whose slope at 0 is taken to be 0.",
        triton_in_float32="tl.sqrt_rn({a})",
    ),
    "exp": Operation(
        torch.exp, "libdevice.exp({a})", (lambda on, out, a: on * out,), "The exponential."
    ),
    "log": Operation(
        torch.log, "libdevice.log({a})", (lambda on, out, a: on / a,), "The natural logarithm."
    ),
    "log1p": Operation(
        torch.log1p,
        "libdevice.log1p({a})",
        (lambda on, out, a: on / (a + 1),),
        "`log(1 + self)`, which is accurate near 0.",
    ),
    "expm1": Operation(
        torch.expm1,
        "libdevice.expm1({a})",
        (lambda on, out, a: on * (out + 1),),
        "`exp(self) - 1`, which is accurate near 0.",
    ),
    "sigmoid": Operation(
        torch.sigmoid,
        "1.0 / (1.0 + libdevice.exp({a} * -1.0))",
        (lambda on, out, a: on * out * (1 - out),),
        "The logistic function.",
    ),
    "relu": Operation(
        torch.relu,
        "tl.where({a} < 0, 0.0, {a})",
        (lambda on, out, a: where(out <= 0, 0.0, on),),
        "The positive entries, and 0 for the others.",
    ),
    "reciprocal": Operation(
        torch.reciprocal,
        "1.0 / {a}",
        (lambda on, out, a: -on * out * out,),
        "One over each entry.",
        triton_in_float32="tl.div_rn(1.0, {a})",
    ),
    "log2": Operation(
        torch.log2, "libdevice.log2({a})", (lambda on, out, a: on / a / math.log(2),)
    ),
    "cos": Operation(torch.cos, "libdevice.cos({a})", (lambda on, out, a: -on * a.sin(),)),
    "tanh": Operation(
        torch.tanh,
        "libdevice.tanh({a})",
        (lambda on, out, a: on * (1 - out * out),),
        "The hyperbolic tangent.",
    ),
    "floor": Operation(torch.floor, "tl.floor({a})", (None,)),
    "ceil": Operation(torch.ceil, "tl.ceil({a})", (None,)),
    "trunc": Operation(torch.trunc, "libdevice.trunc({a})", (None,)),
    "detach": Operation(
        lambda a: a.detach().clone(),
        "{a}",
        (None,),
        "The same entries, as constants for any derivative.",
        has_history=False,
    ),
    # Functions of two
    "atan2": Operation(
        _angle,
        "libdevice.atan2({a}, {b})",
        (
            lambda on, out, a, b: _over_the_radius(on * b, a, b),
            lambda on, out, a, b: _over_the_radius(-on * a, a, b),
        ),
        "The angle whose tangent is `self / other`.",
    ),
    "maximum": Operation(
        torch.maximum,
        _LARGER,
        (
            lambda on, out, a, b: _share(on, a > b, a == b),
            lambda on, out, a, b: _share(on, b > a, a == b),
        ),
        "The larger of the two, or NaN if either is.",
    ),
    "minimum": Operation(
        torch.minimum,
        _SMALLER,
        (
            lambda on, out, a, b: _share(on, a < b, a == b),
            lambda on, out, a, b: _share(on, b < a, a == b),
        ),
        "The smaller of the two, or NaN if either is.",
    ),
    "clamp_min": Operation(
        _clamping(torch.clamp_min),
        _LARGER,
        (
            lambda on, out, a, low: where(a >= low, on, 0.0),
            lambda on, out, a, low: where(a < low, on, 0.0),
        ),
    ),
    "clamp_max": Operation(
        _clamping(torch.clamp_max),
        _SMALLER,
        (
            lambda on, out, a, high: where(a <= high, on, 0.0),
            lambda on, out, a, high: where(a > high, on, 0.0),
        ),
    ),
    # Truth values
    "lt": _test(torch.lt, "{a} < {b}", 2),
    "le": _test(torch.le, "{a} <= {b}", 2),
    "gt": _test(torch.gt, "{a} > {b}", 2),
    "ge": _test(torch.ge, "{a} >= {b}", 2),
    "eq": _test(torch.eq, "{a} == {b}", 2),
    "ne": _test(torch.ne, "{a} != {b}", 2),
    "logical_and": _test(torch.logical_and, "{p} & {q}", 2),
    "logical_or": _test(torch.logical_or, "{p} | {q}", 2),
    "logical_not": _test(torch.logical_not, "{a} == 0", 1),
    "isnan": _test(torch.isnan, "{a} != {a}", 1),
    "isfinite": _test(
        torch.isfinite,
        'tl.abs({a}) < float("inf")',
        1,
        "1 for each finite entry, and 0 for NaN and inf. `is_finite` judges them together.",
    ),
    "where": Operation(
        lambda flag, a, b: torch.where(flag != 0, a, b),
        "tl.where({p}, {b}, {c})",
        (
            None,
            lambda on, out, flag, a, b: where(flag != 0, on, 0.0),
            lambda on, out, flag, a, b: where(flag != 0, 0.0, on),
        ),
    ),
    # The engine's own
    "copy": Operation(lambda a: a, "{a}", (_passed,)),
    # A scalar, as the value of every entry.
    "fill": Operation(lambda a: a, "{a}", (_passed,)),
    # The operand times both halves of a clip's factor.
    "scale": Operation(
        lambda a, s, t: a * s * t,
        "{a} * {b} * {c}",
        (
            lambda on, out, a, s, t: on.scaled(s, t),
            lambda on, out, a, s, t: on * (a * t),
            lambda on, out, a, s, t: on * (a * s),
        ),
    ),
    # The operand between two scalar bounds. Unlike a clamp, it leaves a tie's slope to the operand.
    "hold": Operation(
        lambda a, low, high: torch.where(a > high, high, torch.where(a < low, low, a)),
        "tl.where({a} > {c}, {c}, tl.where({a} < {b}, {b}, {a}))",
        (
            lambda on, out, a, low, high: where((a < low) | (a > high), 0.0, on),
            lambda on, out, a, low, high: where(a < low, on, 0.0),
            lambda on, out, a, low, high: where(a > high, on, 0.0),
        ),
    ),
    # A difference that is 0 even between equal infinities.
    "change": Operation(
        lambda a, b: torch.where(a == b, 0.0, a - b),
        "tl.where({a} == {b}, 0.0, {a} - {b})",
        (_passed, lambda on, out, a, b: -on),
    ),
}


def computed(operation: str, operands: list[Any]) -> Tensor:
    """An operation on tensors. A truth value is 1 or 0, in the dtype of the arithmetic."""
    row = OPERATIONS[operation]
    result = row.function(*operands)
    if not row.is_a_test:
        return result
    is_double = any(getattr(x, "dtype", None) == torch.float64 for x in operands)
    return result.to(torch.float64 if is_double else torch.float32)
