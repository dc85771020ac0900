"""Reduces the calls on a tape, in all their spellings, to a few primitive steps on vectors."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradrail._base.torch_internals import assert_later
from gradrail._program.operations import OPERATIONS
from gradrail._program.program import Program
from gradrail._program.tape import Call, Ref, parts_of

# What a step can give, in the order of `Type` in the extension's program.h.
TYPES = torch.float64, torch.float32, torch.int64, torch.bool

# The CPU and Triton hold single values as float64, and so take no integer of this size.
LARGEST_INTEGER = 2**48

_GROWING = {"mul", "rmul", "pow", "rpow", "square", "lshift", "rlshift", "prod", "cumprod"}
_GROWING |= {"bitwise_left_shift", "multiply"}
_ARITIES = {name: len(row.slopes) for name, row in OPERATIONS.items()}
_REFLECTED = {"rsub": "sub", "rdiv": "div", "rpow": "pow"}
_SYNONYMS = {"truediv": "div", "rtruediv": "rdiv", "mod": "remainder", "max": "amax", "min": "amin"}
_SYNONYMS |= {"selected": "where"}
_ON_FLAGS = {"and": "logical_and", "or": "logical_or", "invert": "logical_not"}
_COPIES = {"to", "float", "double", "long", "bool", "detach", "clone", "reshape", "view", "squeeze"}
_FOLDS = {"sum", "mean", "amax", "amin", "any", "all"}


class Step(NamedTuple):
    """An operation whose operands are values on the tape. It writes to its call's result.

    Attributes:
        length: Over how many entries it runs.
        offset: Where it starts in its first operand.
    """

    operation: str
    length: int
    operands: tuple[int | None, ...]
    offset: int = 0


class Translation:
    """`steps_for` the calls of one program, each of which is translated once."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._known: dict[int, list[Step] | None] = {}

    def of(self, call: Call) -> list[Step] | None:
        if id(call) not in self._known:
            self._known[id(call)] = steps_for(call, self._program)
        return self._known[id(call)]

    def may_fail(self, call: Call) -> bool:
        steps = self.of(call)
        if steps is None or any(step.operation in ("require", "gather") for step in steps):
            return True
        is_a_product = any(step.operation in ("mul", "pow") for step in steps)
        return is_a_product and self._program.tape.examples[call.results[0]].dtype == torch.int64


def may_outgrow(call: Call, program: Program) -> bool:
    """Whether a call may make an integer that float64 cannot hold from small ones."""
    examples = program.tape.examples
    if not any(examples[index].dtype == torch.int64 for index in call.results):
        return False
    name = call.function.__name__.strip("_")
    has_a_flag = any(examples[index].dtype == torch.bool for index in call.inputs())
    # A product with a power of two changes only a float's exponent.
    is_a_shift = name in ("mul", "rmul") and any(
        type(x) is int and abs(x).bit_count() <= 1 for x in call.args
    )
    return (name in _GROWING and not (has_a_flag or is_a_shift)) or _has_a_large_integer(call)


def _has_a_large_integer(call: Call) -> bool:
    parts = parts_of((call.args, call.kwargs))
    return any(type(part) is int and abs(part) >= LARGEST_INTEGER for part in parts)


def steps_for(call: Call, program: Program) -> list[Step] | None:
    """The steps that do what a call does, or None if only torch can."""
    if call.function is assert_later:
        return [Step("require", 1, (_index(call.args[0], program), call.condition))]
    examples = program.tape.examples
    if len(call.results) != 1 or examples[call.results[0]].dtype not in TYPES:
        return None
    if _has_a_large_integer(call):
        return None
    result = call.results[0]
    length = examples[result].numel()
    name = call.function.__name__.strip("_")
    name = _SYNONYMS.get(name, name)
    if examples[result].dtype == torch.bool:
        name = _ON_FLAGS.get(name.removeprefix("bitwise_").replace("not", "invert"), name)
    args = call.args
    if call.function is Tensor.where and len(args) == 3:
        args = args[1], args[0], args[2]
    if not (args and _is_an_operand(args[0])):
        return None
    first = _index(args[0], program)
    if name in _COPIES and examples[first].numel() == length:
        is_a_cast_of_bits = name == "view" and examples[first].dtype != examples[result].dtype
        return None if is_a_cast_of_bits else [Step("copy", length, (first,))]
    if name == "clamp":
        return _clamp(call, first, program)
    if call.kwargs:
        return None
    if name in _FOLDS and length == 1 and not any(map(_is_a_tensor, args[1:])):
        return _fold(name, first, result, program)
    if examples[first].dim() == 1 and name == "getitem" and type(args[1]) is int:
        return [Step("copy", 1, (first,), args[1] % examples[first].numel())]
    if examples[first].dim() == 1 and name == "gather":
        return [Step("gather", length, (first, _index(args[2], program), call.condition))]
    if not all(map(_is_an_operand, args)):
        return None
    operands = tuple(_index(x, program) for x in args)
    if name == "square":
        name, operands = "mul", operands * 2
    elif name in _REFLECTED:
        name, operands = _REFLECTED[name], operands[::-1]
    fits = _ARITIES.get(name) == len(operands) and _broadcast(operands, length, program)
    return [Step(name, length, operands)] if fits else None


def is_elementwise(call: Call, program: Program) -> bool:
    """Whether each entry of a call's result is known to depend on that entry alone."""
    steps = steps_for(call, program)
    longest = max(program.tape.examples[index].numel() for index in call.inputs())
    return steps is not None and all(
        step.operation in _ARITIES and step.length == longest for step in steps
    )


def _is_a_tensor(given: Any) -> bool:
    return isinstance(given, (Ref, Tensor))


def _is_an_operand(given: Any) -> bool:
    return _is_a_tensor(given) or isinstance(given, (int, float))


def _index(given: Any, program: Program) -> int:
    return given.index if isinstance(given, Ref) else program.index_of(given)


def _broadcast(operands: tuple[int, ...], length: int, program: Program) -> bool:
    return all(program.tape.examples[index].numel() in (1, length) for index in operands)


def _fold(name: str, first: int, result: int, program: Program) -> list[Step]:
    count = program.tape.examples[first].numel()
    if name != "mean":
        return [Step(name, count, (first,))]
    return [Step("sum", count, (first,)), Step("div", 1, (result, program.index_of(count)))]


def _clamp(call: Call, first: int, program: Program) -> list[Step] | None:
    bounds = dict(zip(("min", "max"), call.args[1:], strict=False)) | call.kwargs
    result = call.results[0]
    length = program.tape.examples[result].numel()
    steps = []
    for key, operation in [("min", "clamp_min"), ("max", "clamp_max")]:
        if bounds.get(key) is not None:
            operands = first, _index(bounds[key], program)
            if not _broadcast(operands, length, program):
                return None
            steps.append(Step(operation, length, operands))
            first = result
    return steps
