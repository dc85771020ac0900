"""Sorts the leaves into classes: those that take one way through a program, in the same dtypes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gradrail._program.axes import Axes
from gradrail._program.entries import Entry, Graph, LeafSet, Single, members, reachable
from gradrail._program.passes import Pass
from gradrail._program.program import UPDATES, Program


class Class(NamedTuple):
    """Some leaves that can share their code.

    Attributes:
        dtypes: Theirs in each slot that they may need, and None in the others.
    """

    indices: list[int]
    dtypes: list[torch.dtype | None]

    @property
    def working(self) -> torch.dtype:
        """The dtype of their arithmetic."""
        return torch.float64 if torch.float64 in self.dtypes else torch.float32


def classify(program: Program, steps: Sequence[Any], leaves: LeafSet) -> list[Class]:
    """The classes of some leaves under a program's schedule."""
    passes = [step for step in steps if isinstance(step, Pass)]
    sinks = [x for own in passes for x in [*(c.function for c in own.reductions), *own.stores]]
    sinks += program.deferred
    sets = {sink.leaves for sink in sinks}
    for entry in reachable(sink.entry for sink in sinks):
        sets.update(entry.detail if entry.operation == "either" else ())
    ways: list[list[int]] = [[] for _ in range(program.count)]
    for number, own in enumerate(sets):
        for index in members(own):
            ways[index].append(number)
    dtypes = list(zip(program.rounded_to, *program.dtypes, strict=True))
    found: dict[Any, list[int]] = {}
    for index in members(leaves):
        found.setdefault((*ways[index], dtypes[index]), []).append(index)
    return [Class(own, _dtypes_needed(program, sinks, own[0])) for own in found.values()]


def class_numbers(classes: list[Class], count: int) -> list[int]:
    """For each leaf, the position of its class, or -1 if it has none."""
    numbers = [-1] * count
    for number, own in enumerate(classes):
        for index in own.indices:
            numbers[index] = number
    return numbers


def _dtypes_needed(program: Program, sinks: list[Any], index: int) -> list[torch.dtype | None]:
    slots = {UPDATES}
    waiting: list[Entry] = []
    for sink in [sink for sink in sinks if sink.leaves >> index & 1]:
        slots.add(getattr(sink, "slot", UPDATES))
        waiting.append(sink.entry)
    seen = set()
    while waiting:
        entry = waiting.pop()
        operands = [x for x in entry.operands if isinstance(x, Entry)]
        if entry.operation == "either":
            pairs = zip(operands, entry.detail, strict=True)
            operands = [x for x, own in pairs if own >> index & 1]
        slots.add(entry.detail if entry.operation == "load" else UPDATES)
        waiting += [x for x in operands if x not in seen]
        seen.update(operands)
    return [own[index] if slot in slots else None for slot, own in enumerate(program.dtypes)]


class Sink(NamedTuple):
    """A store or a reduction.

    Attributes:
        target: Its slot, or the p of its norm, or along an axis its result as a `Single`.
    """

    operation: str
    entry: Entry
    condition: int | None
    target: Any


class Work:
    """What one pass has to compute for one class, in a graph of its own.

    That graph has no choices by leaf and no needless rounding. A `narrow` has its dtype as its
    detail, and a `kept` has become a `where`.

    Attributes:
        accumulators: For each of the pass's reductions, which sink has this class's share, or -1.
    """

    def __init__(self, program: Program, step: Pass, own: Class) -> None:
        self._program = program
        self._index = own.indices[0]
        self.working = own.working
        self.graph = Graph()
        self.sinks: list[Sink] = []
        self.accumulators: list[int] = []
        self._collect_sinks(step)

    def _collect_sinks(self, step: Pass) -> None:
        bit = 1 << self._index
        reductions = [call.function for call in step.reductions]
        own = self._specialized([x.entry for x in [*reductions, *step.stores] if x.leaves & bit])
        for call, reduction in zip(step.reductions, reductions, strict=True):
            if not reduction.leaves & bit:
                self.accumulators.append(-1)
                continue
            is_along = isinstance(reduction.per, Axes)
            target = Single(call.results[0], reduction.per) if is_along else reduction.p
            sink = Sink(reduction.operation, own[reduction.entry], call.condition, target)
            sink = next((x for x in self.sinks if x == sink._replace(condition=None)), sink)
            if sink not in self.sinks:
                self.sinks.append(sink)
            self.accumulators.append(self.sinks.index(sink))
        for store in [store for store in step.stores if store.leaves & bit]:
            entry = own[store.entry]
            if entry.operation == "narrow" and entry.detail == self.dtype(store.slot):
                entry = entry.operands[0]  # the store rounds it anyway
            if (entry.operation, entry.detail) != ("load", store.slot):
                self.sinks.append(Sink("store", entry, store.condition, store.slot))

    def dtype(self, slot: int) -> torch.dtype:
        return self._program.dtypes[slot][self._index]

    def _specialized(self, roots: list[Entry]) -> dict[Entry, Entry]:
        """The entries as they are for this class, without choices by leaf or needless rounding."""
        own: dict[Entry, Entry] = {}
        for entry in reachable(roots):
            operands = [own[x] if isinstance(x, Entry) else x for x in entry.operands]
            own[entry] = self._simplified(entry.operation, operands, entry.detail)
        return own

    def _simplified(self, operation: str, operands: list[Any], detail: Any) -> Entry:
        graph = self.graph
        if operation == "either":
            chosen = (x for x, own in zip(operands, detail, strict=True) if own >> self._index & 1)
            return next(chosen, graph.zero)
        if operation in ("detach", "listed"):
            return operands[0]
        if operation == "narrow":
            detail = self._program.rounded_to[self._index]
            source = operands[0]
            is_stored = source.operation == "load" and self.dtype(source.detail) == detail
            if is_stored or detail == self.working or source.operation in ("hold", "narrow"):
                return source
        if operation == "mul" and graph.zero in operands:
            return graph.zero
        if operation == "add" and graph.zero in operands:
            other = operands[1] if operands[0] is graph.zero else operands[0]
            return other if isinstance(other, Entry) else graph.entry("fill", other)
        if operation == "add" and getattr(operands[1], "operation", None) == "change":
            new, old = operands[1].operands
            if old is operands[0]:
                return new
        if operation == "kept":
            return graph.entry("where", operands[1], operands[0], graph.zero)
        return graph.entry(operation, *operands, detail=detail)
