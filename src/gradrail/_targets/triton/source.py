"""The text of one Triton kernel."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from gradrail._program.operations import OPERATIONS
from gradrail._program.program import UnfitError
from gradrail._targets.triton import compiler

ARGUMENTS = "table", "plan", "pieces", "arena", "partials"
INF = 'float("inf")'
NAMES = {torch.float32: "tl.float32", torch.float64: "tl.float64"}

# What a pointer to each dtype points at. Triton's interpreter would round a bf16 wrongly.
_STORED = NAMES | {torch.float16: "tl.float16", torch.bfloat16: "tl.int16", torch.bool: "tl.int8"}
_STORED |= {getattr(torch, x): f"tl.{x}" for x in ("int64", "int32", "int16", "int8", "uint8")}

# What a float32 operation's text has if Triton 3.5 would flush its subnormals.
_IN_THE_LIBRARY = "libdevice.", "_rn(", "tl.floor", "tl.ceil"


class Term(NamedTuple):
    """A variable of a kernel, which holds truth values or else floats."""

    name: str
    is_a_flag: bool = False

    @property
    def flag(self) -> str:
        return self.name if self.is_a_flag else truth(f"{self.name} != 0")

    def number(self, dtype: torch.dtype) -> str:
        return f"{self.name}.to({NAMES[dtype]})" if self.is_a_flag else self.name


class Source:
    """A kernel that is being written. Each variable has a name of its own, and so one type."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._lines: list[tuple[str, str | Callable[[], str | None]]] = []
        self._depth = 1
        self._numbers = itertools.count()

    def text(self) -> str:
        written = [(indent, x if isinstance(x, str) else x()) for indent, x in self._lines]
        lines = [indent + line for indent, line in written if line]
        return "\n".join([f"def {self.name}({', '.join(ARGUMENTS)}):", *lines, ""])

    def line(self, text: str | Callable[[], str | None]) -> None:
        """Adds a statement. A function is asked for it once all the kernels are written."""
        self._lines.append(("    " * self._depth, text))

    def let(self, expression: str) -> str:
        """A new variable."""
        name = f"v{next(self._numbers)}"
        self.line(f"{name} = {expression}")
        return name

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    @contextlib.contextmanager
    def loop(self, length: str | int, width: int) -> Iterator[str]:
        """Goes over some positions, of which it gives a vector at a time."""
        # Not a `for`: with NumPy 2.4, the interpreter cannot take a range's end from a variable.
        turn = self.let("0")
        with self.block(f"while {turn} * {width} < {length}"):
            yield self.let(f"{turn} * {width} + tl.arange(0, {width})")
            self.line(f"{turn} += 1")

    def apply(self, operation: str, operands: Sequence[Term], dtype: torch.dtype) -> Term:
        if operation == "zero":
            return Term(self.let(f"tl.full((), 0, {NAMES[dtype]})"))
        row = OPERATIONS[operation]
        template = (dtype == torch.float32 and row.triton_in_float32) or row.triton
        may_flush = dtype == torch.float32 and any(text in template for text in _IN_THE_LIBRARY)
        if may_flush and compiler.must_flush():
            wide = [Term(self.widened(x.number(dtype), dtype, torch.float64)) for x in operands]
            result = self.apply(operation, wide, torch.float64)
            return Term(self.narrowed(result.name, dtype, torch.float64))
        numbers = dict(zip("abc", (x.number(dtype) for x in operands), strict=False))
        flags = dict(zip("pq", (x.flag for x in operands), strict=False))
        expression = template.format(**numbers, **flags, T=NAMES[dtype])
        return Term(self.let(truth(expression) if row.is_a_test else expression), row.is_a_test)

    def widened(self, stored: str, dtype: torch.dtype, working: torch.dtype) -> str:
        """What has been loaded through a `pointer` to a dtype, as floats."""
        if dtype == torch.bfloat16:
            stored = f"({stored}.to(tl.int32) << 16).to(tl.float32, bitcast=True)"
        return self.let(stored if dtype == working else f"{stored}.to({NAMES[working]})")

    def narrowed(self, number: str, dtype: torch.dtype, working: torch.dtype) -> str:
        """The inverse of `widened`, which rounds to nearest."""
        if dtype.itemsize == 2 and working != torch.float32:
            number = self.let(f"{number}.to(tl.float32)")
        if dtype != torch.bfloat16:
            return number if dtype == working else self.let(f"{number}.to({_STORED[dtype]})")
        bits = self.let(f"{number}.to(tl.int32, bitcast=True)")
        rounded = f"({bits} + 0x7FFF + (({bits} >> 16) & 1)) >> 16"
        return self.let(f"tl.where({number} != {number}, 0x7FC0, {rounded}).to(tl.int16)")


def truth(comparison: str) -> str:
    """A comparison of single floats. As it is, the interpreter would broadcast it as a float."""
    return f"tl.where({comparison}, True, False)"


def pointer(address: str, dtype: torch.dtype) -> str:
    if dtype not in _STORED:
        raise UnfitError(f"Triton cannot read its {dtype}")
    return f"{address}.to(tl.pointer_type({_STORED[dtype]}))"
