"""Entries with the operators that a reverse rule is written in."""

from __future__ import annotations

from typing import Any, NoReturn

from gradrail._program.axes import Axes
from gradrail._program.entries import Entry, LeafSet, Single
from gradrail._program.program import Program, Reduction
from gradrail._program.tape import Value
from gradrail._tensors.operations import Operations


class Term(Operations):
    """An entry or a single value of a program, as an operand for some leaves.

    Attributes:
        per: What each single value covers, where the term is the operand of a reduction.
    """

    def __init__(
        self, program: Program, node: Entry | Single, leaves: LeafSet = 0, per: str | Axes = "tree"
    ) -> None:
        self.program = program
        self.node = node
        self.leaves = leaves
        self.per = per

    @property
    def entry(self) -> Entry:
        is_entry = isinstance(self.node, Entry)
        return self.node if is_entry else self.program.graph.entry("fill", self.node)  # type: ignore[return-value]

    def spread(self, value: Any) -> Term:
        """A value like the result of the reduction, as an operand for each entry behind it."""
        term = self._like(self.program.single(value, self.per, self.leaves))
        return self._like(term.entry) if isinstance(self.per, Axes) else term

    def total(self, per: str | Axes) -> Value:
        return self.program.reduce(Reduction("sum", per, self.leaves, self.entry))[0]

    def scaled(self, first: Term, second: Term) -> Term:
        return self._elementwise("scale", self, first, second)

    def _like(self, node: Entry | Single) -> Term:
        return Term(self.program, node, self.leaves, self.per)

    def _elementwise(self, operation: str, *operands: Any) -> Term:
        program = self.program
        nodes = [x.node if isinstance(x, Term) else program.single(float(x)) for x in operands]
        if operation in ("add", "mul") and isinstance(nodes[1], Entry):
            nodes = nodes if isinstance(nodes[0], Entry) else nodes[::-1]
        if operation == "mul" and nodes[1] == program.single(1.0):
            return self._like(nodes[0])
        if operation == "where" and nodes[2] == program.single(0.0):
            nodes[2] = program.graph.zero
        if not any(isinstance(node, Entry) for node in nodes):
            nodes[0] = self._like(nodes[0]).entry
        return self._like(program.graph.entry(operation, *nodes))

    def _unused(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("a reverse rule reduces with `total`")

    _reduced = _along = _random = _unused
