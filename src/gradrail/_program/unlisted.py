"""Finds out whether a program can leave out the rows that a sparse gradient does not list."""

from __future__ import annotations

import enum
from typing import Any

import torch

from gradrail._program.axes import Axes
from gradrail._program.classes import Class, Work
from gradrail._program.entries import HALVES, Entry, Single, has, reachable
from gradrail._program.operations import OPERATIONS, computed
from gradrail._program.passes import Pass
from gradrail._program.program import UPDATES, Program, Reduction

# Their result is taken to be 0 if their first operand is. Otherwise it could only be NaN.
_SCALING = "mul", "div", "scale", "kept", "narrow"
# The reductions to which a 0 makes no difference.
_ADDING = "norm", "sum"


class Sparse(enum.Enum):
    """How a program can take a leaf whose gradient is sparse."""

    BY_ROWS = enum.auto()
    MADE_DENSE = enum.auto()
    NOT_AT_ALL = enum.auto()


def way_for(program: Program, index: int) -> Sparse:
    if not program.takes_sparse:
        return Sparse.NOT_AT_ALL
    if not _needs_positions(program, index) and _changes_no_other_row(program, index):
        # A kernel would take the listed rows for all, when it tells the size of the leaf.
        return Sparse.NOT_AT_ALL if has(program.sized, index) else Sparse.BY_ROWS
    return Sparse.NOT_AT_ALL if has(program.stays_sparse, index) else Sparse.MADE_DENSE


def _needs_positions(program: Program, index: int) -> bool:
    """Whether it matters in which row of a leaf an entry lies."""
    if program.rows is not None or any(has(whole.leaves, index) for whole in program.wholes):
        return True
    reductions = [x.function for x in program.tape.calls if isinstance(x.function, Reduction)]
    entries = reachable([x.entry for x in reductions] + [x.entry for x in program.stores])
    singles = [x for entry in entries for x in entry.operands if isinstance(x, Single)]
    scopes = [x.per for x in reductions] + [x.per for x in singles]
    return any(isinstance(per, Axes) and per.sizes[index] for per in scopes)


def _changes_no_other_row(program: Program, index: int) -> bool:
    """Whether a row that is not listed keeps what it has, and adds nothing to any reduction."""
    calls = [x for x in program.tape.calls if isinstance(x.function, Reduction)]
    reductions = [call for call in calls if not call.function.is_lazy]
    stores = [store for store in program.stores if store.slot not in program.lazy_slots]
    own = Class([index], [dtypes[index] for dtypes in program.dtypes])
    work = _OnAnUnlistedRow(program, Pass(reductions, stores), own)
    for sink in work.sinks:
        is_an_update = sink.operation == "store" and sink.target in program.update_slots
        if sink.entry is not work.graph.zero or not (is_an_update or sink.operation in _ADDING):
            return False
    return True


class _OnAnUnlistedRow(Work):
    """What is left of a pass where the gradient is 0. A store that changes nothing drops out."""

    def _simplified(self, operation: str, operands: list[Any], detail: Any) -> Entry:
        zero = self.graph.zero
        if operation == "listed" or (operation, detail) == ("load", UPDATES):
            return zero
        if operation in _SCALING and operands[0] is zero:
            return zero
        if operation == "sub" and operands[1] is zero and isinstance(operands[0], Entry):
            return operands[0]
        if operation == "change" and operands[0] is operands[1]:
            return zero
        is_a_choice = operation == "where" and isinstance(operands[2], Entry)
        if is_a_choice and (operands[0] is zero or operands[1] is operands[2]):
            return operands[2]
        if operation in OPERATIONS and self._gives_zero(operation, operands):
            return zero
        stored = self._stored_already(operation, operands)
        return stored or super()._simplified(operation, operands, detail)

    def _gives_zero(self, operation: str, operands: list[Any]) -> bool:
        """Whether the operands are all constants, and the result is 0."""
        program = self._program
        constants = {Single(i): program.tape.examples[i] for i in program.constants.values()}
        known: dict[Any, Any] = constants | {self.graph.zero: torch.zeros((), device="cpu")}
        if not all(operand in known for operand in operands):
            return False
        return bool(computed(operation, [known[x].double() for x in operands]) == 0)

    def _stored_already(self, operation: str, operands: list[Any]) -> Entry | None:
        """For a conversion to a narrow format of what has come from it, what was there."""
        name, _, half = operation.partition("_")
        if half not in HALVES.values():
            return None
        source = operands[0]
        if name == "rounded" and source.operation == "load":
            return source if HALVES.get(self.dtype(source.detail)) == half else None
        if source.operation != f"extended_{half}":
            return None
        return dict(zip(("nearest", "high", "low"), source.operands, strict=True)).get(name)
