"""Prints the work on single values between two passes as one kernel of one block, in float64.

A single number lives in a variable. Operations on vectors of one length share a loop, until one
needs all of a vector: a sum, say, or one of its entries. That starts the next *phase*.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import torch

from gradrail._program.steps import Step
from gradrail._program.tape import Call
from gradrail._targets.triton import folds
from gradrail._targets.triton.memory import Memory
from gradrail._targets.triton.source import Source, Term, truth

WARPS = 8
_DOUBLE = torch.float64
_LANES = 512
# How many results, and how many pieces of each, are joined at a time.
_JOINED = {"tree": (1, 1024), "leaf": (32, 32)}
# For each fold: its kind, and what is done to the entries before it and to the result after it.
_FOLDS = {
    "sum": (folds.Total, "{}", "{}"),
    "amax": (folds.Peak, "{}", "{}"),
    "amin": (folds.Peak, "{} * -1.0", "{} * -1.0"),
    "any": (folds.Peak, "({} != 0).to(tl.float64)", "{}"),
    "all": (folds.Peak, "({} == 0).to(tl.float64)", "1.0 - {}"),
}
# The operations that may give a fraction although the result is an integer.
_INEXACT = "copy", "div", "pow"


class Node(NamedTuple):
    """A step, and the value that it gives. A requirement gives none, and has a message."""

    step: Step
    result: int | None
    message: str = "an index is out of range"


class Values:
    """The work for one such kernel.

    Attributes:
        joins: The reductions whose pieces it joins first.
        outputs: The values that it writes last, each by the table's key for its tensor.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._examples = memory.program.tape.examples
        self.joins: list[Call] = []
        self.nodes: list[Node] = []
        self.outputs: dict[Hashable, int] = {}
        self._source = Source("decide")
        self._singles: dict[int, Term] = {}

    def gives(self) -> set[int | None]:
        joined = [index for call in self.joins for index in call.results]
        return {*joined, *(node.result for node in self.nodes)}

    def may_fail(self) -> bool:
        return any(node.step.operation in ("require", "gather") for node in self.nodes)

    def print(self) -> Source:
        source = self._source
        for call in self.joins:
            self._join(call)
        for phase in self._phases():
            source.line("tl.debug_barrier()")
            for node in phase.pop(1, ()):
                self._on_singles(node)
            for length, nodes in phase.items():
                self._on_vectors(length, nodes)
        # Every thread must have read the fields before any is overwritten.
        source.line("tl.debug_barrier()")
        for key, index in self.outputs.items():
            self._output(key, index)
        return source

    def _phases(self) -> list[dict[int, list[Node]]]:
        """The nodes of each phase, by the length of their loop."""
        made_in: dict[int | None, int] = {}
        phases: defaultdict[int, dict[int, list[Node]]] = defaultdict(dict)
        for node in self.nodes:
            step, phase = node.step, 0
            for position, index in enumerate(step.operands):
                if index is not None and index in made_in:
                    is_gathered = (step.operation, position) == ("gather", 0)
                    is_picked = is_gathered or (step.length == 1 and self._is_a_vector(index))
                    phase = max(phase, made_in[index] + is_picked)
            phases[phase].setdefault(step.length, []).append(node)
            made_in[node.result] = phase + (step.operation in _FOLDS and step.length != 1)
        return [phases[phase] for phase in sorted(phases)]

    def _is_a_vector(self, index: int) -> bool:
        return self._memory.length(index) != 1

    # Reductions

    def _join(self, call: Call) -> None:
        source, memory, reduction = self._source, self._memory, call.function
        count = memory.length(call.results[0])
        rows, columns = _JOINED.get(reduction.per, (_LANES, 1))
        spans = memory.plan.place(("spans", reduction.per, reduction.leaves), 2 * count)
        with source.loop(count, rows) as at:
            begin = source.let(f"tl.load(plan + {spans} + {at}, {at} < {count}, 0)")
            length = source.let(f"tl.load(plan + {spans + count} + {at}, {at} < {count}, 0)")
            fold = memory.fold(source, reduction, [rows, columns])
            with source.loop(source.let(f"tl.max({length}, 0)"), columns) as offsets:
                mask = source.let(f"{offsets}[None, :] < {length}[:, None]")
                piece = f"({begin}[:, None] + {offsets}[None, :])"
                term = source.let(memory.partial(call, piece))
                positions = range(memory.width(reduction))
                fold.add(
                    mask, *(source.let(f"tl.load({term} + {k}, {mask}, 0)") for k in positions)
                )
            for index, result in zip(call.results, fold.finished(fold.across(1)), strict=False):
                source.line(
                    f"tl.store(arena + {memory.in_arena(index)} + {at}, {result}, {at} < {count})"
                )

    # Steps

    def _single(self, index: int) -> Term:
        if index not in self._singles:
            self._singles[index] = self._memory.load(self._source, index)
        return self._singles[index]

    def _on_singles(self, node: Node) -> None:
        step, first = node.step, node.step.operands[0] or 0
        if node.result is None:
            self._require(self._single(first).flag, step.operands[1], node.message)
            return
        if step.operation == "gather":
            term = self._gathered(node, self._single(step.operands[1] or 0), None)
        elif self._is_a_vector(first):
            term = self._memory.load(self._source, first, str(step.offset))
        elif step.operation in _FOLDS:
            term = self._single(first)
        else:
            term = self._applied(step, [self._single(index or 0) for index in step.operands])
        self._singles[node.result] = self._kept(node, term, "0", None)

    def _on_vectors(self, length: int, nodes: list[Node]) -> None:
        source = self._source
        # What is loaded inside the loop would be unknown after it.
        for index in [i for node in nodes for i in node.step.operands if i is not None]:
            if not self._is_a_vector(index):
                self._single(index)
        width = _width_for(length)
        folding = [node for node in nodes if node.step.operation in _FOLDS]
        lanes = {node: _FOLDS[node.step.operation][0](source, [width]) for node in folding}
        with source.loop(length, width) as at:
            mask = source.let(f"{at} < {length}")
            terms = dict(self._singles)
            for node in nodes:
                step = node.step
                read = step.operands[1:2] if step.operation == "gather" else step.operands
                for index in [index or 0 for index in read if index not in terms]:
                    terms[index] = self._memory.load(source, index, at, mask)
                operands = [terms[index or 0] for index in read]
                if node in lanes:
                    before = _FOLDS[step.operation][1]
                    lanes[node].add(mask, source.let(before.format(operands[0].number(_DOUBLE))))
                    continue
                is_a_gather = step.operation == "gather"
                term = (
                    self._gathered(node, operands[0], mask)
                    if is_a_gather
                    else self._applied(step, operands)
                )
                terms[node.result or 0] = self._kept(node, term, at, mask)
        for node, fold in lanes.items():
            (result,) = fold.finished(fold.across(0))
            term = Term(source.let(_FOLDS[node.step.operation][2].format(result)))
            self._singles[node.result or 0] = self._kept(node, term, "0", None)

    def _applied(self, step: Step, operands: list[Term]) -> Term:
        if step.operation == "copy":
            return operands[0]
        if step.operation == "pow" and step.operands[1] == self._memory.program.constants.get(
            "0.5"
        ):
            return self._source.apply("sqrt", operands, _DOUBLE)
        return self._source.apply(step.operation, operands, _DOUBLE)

    def _gathered(self, node: Node, places: Term, mask: str | None) -> Term:
        vector, _, condition = node.step.operands
        at = self._source.let(f"{places.number(_DOUBLE)}.to(tl.int64)")
        fits = self._source.let(f"({at} >= 0) & ({at} < {self._memory.length(vector or 0)})")
        all_fit = f"(tl.max(tl.where({fits}, 0, {mask}.to(tl.int32)), 0) == 0)" if mask else fits
        self._require(all_fit, condition, node.message)
        return self._memory.load(self._source, vector or 0, at, fits)

    def _require(self, flag: str, condition: int | None, message: str) -> None:
        excuses = [f"(tl.load(table + {self._memory.table.places['is_a_trial']}) != 0)"]
        if condition is not None:
            excuses.append(truth(f"{self._single(condition).number(_DOUBLE)} == 0"))
        # The interpreter would pass over `tl.device_assert`, which this compiles to.
        self._source.line(f"assert {' | '.join([flag, *excuses])}, {message!r}")

    def _kept(self, node: Node, term: Term, at: str, mask: str | None) -> Term:
        """A result as its dtype would hold it. It goes to the arena if anything reads it there."""
        source, memory, index = self._source, self._memory, node.result or 0
        dtype = self._examples[index].dtype
        if dtype == torch.bool and not term.is_a_flag:
            term = Term(source.let(term.flag), True)
        elif dtype == torch.float32 and not term.is_a_flag:
            term = Term(source.let(f"{term.name}.to(tl.float32).to(tl.float64)"))
        elif dtype == torch.int64 and node.step.operation in _INEXACT:
            term = source.apply("trunc", [term], _DOUBLE)
        rest = ", ".join(filter(None, [at, term.number(_DOUBLE), mask]))

        def store() -> str | None:
            is_read = index in memory.loaded
            return f"tl.store(arena + {memory.in_arena(index)} + {rest})" if is_read else None

        source.line(store)
        return term

    def _output(self, key: Hashable, index: int) -> None:
        source, memory = self._source, self._memory
        dtype, length = self._examples[index].dtype, memory.length(index)
        target = source.let(memory.pointer(key, dtype))
        if length == 1:
            stored = source.narrowed(self._single(index).number(_DOUBLE), dtype, _DOUBLE)
            source.line(f"tl.store({target}, {stored})")
            return
        with source.loop(length, _width_for(length)) as at:
            term = memory.load(source, index, at, f"{at} < {length}")
            stored = source.narrowed(term.name, dtype, _DOUBLE)
            source.line(f"tl.store({target} + {at}, {stored}, {at} < {length})")


def _width_for(length: int) -> int:
    return min(1 << max(length - 1, 1).bit_length(), _LANES)
