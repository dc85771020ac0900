"""What in a program depends on what."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from gradrail._derivative.layout import Port, Ports
from gradrail._program.entries import Entry, LeafSet, reachable
from gradrail._program.operations import OPERATIONS
from gradrail._program.passes import Pass, needed
from gradrail._program.program import Program, Reduction, Store
from gradrail._program.tape import Call


def in_order(program: Program) -> list[Entry | Call]:
    """The entries and calls that the stores and exports need, each after its operands."""
    wanted = [*Pass([], program.stores).needs(), *program.exports]
    calls = needed(program.tape.calls, wanted, lambda call: False)
    entries = reachable(sink.entry for sink in _sinks(program, calls))

    def place(node: Entry | Call) -> tuple[int, int]:
        if isinstance(node, Entry):
            return max(node.needs, default=-1), node.order
        return node.results[0], -1

    return sorted([*entries, *calls], key=place)


def _sinks(program: Program, calls: list[Call]) -> list[Store | Reduction]:
    return [*program.stores, *(x.function for x in calls if isinstance(x.function, Reduction))]


class Sources:
    """The inputs that each entry and each value depends on.

    Args:
        for_slopes: Whether only those count that a derivative can reach.
    """

    def __init__(
        self,
        program: Program,
        nodes: list[Entry | Call],
        inputs: Sequence[Port],
        for_slopes: bool,
    ) -> None:
        self._program = program
        self._for_slopes = for_slopes
        self._slots = {x.number: 1 << k for k, x in enumerate(inputs) if x.is_slot}
        self._found: defaultdict[Entry | int | None, Ports] = defaultdict(int)
        for position, port in enumerate(inputs):
            if not port.is_slot and port.number is not None and self._counts(port.number):
                self._found[port.number] = 1 << position
        for node in nodes:
            if isinstance(node, Entry):
                self._found[node] = self._of_entry(node)
            else:
                self._add_call(node)

    def of(self, *nodes: Entry | int | None) -> Ports:
        ports = 0
        for node in nodes:
            ports |= self._found[node]
        return ports

    def of_output(self, port: Port) -> Ports:
        if not port.is_slot:
            return self.of(port.number)
        stores = [store for store in self._program.stores if store.slot == port.number]
        return self.of(*(node for store in stores for node in (store.entry, store.condition)))

    def _counts(self, value: int) -> bool:
        return not self._for_slopes or self._program.tape.examples[value].is_floating_point()

    def _of_entry(self, entry: Entry) -> Ports:
        if entry.operation == "load":
            return self._slots[entry.detail]
        row = OPERATIONS.get(entry.operation)
        if self._for_slopes and row and not row.has_history:
            return 0
        return self.of(*(x if isinstance(x, Entry) else x.value for x in entry.operands))

    def _add_call(self, call: Call) -> None:
        function, results = call.function, call.results
        if isinstance(function, Reduction):
            ports = self.of(function.entry)
            with_slopes = [] if function.operation == "outside" else results[-1:]
        else:
            ports = self.of(*call.inputs())
            with_slopes = [x for x in results if self._counts(x) and function.__name__ != "detach"]
        if not self._for_slopes:
            ports |= self.of(call.condition)
        self._found |= dict.fromkeys(with_slopes if self._for_slopes else results, ports)


def loaded(program: Program, nodes: list[Entry | Call]) -> dict[int, LeafSet]:
    """The leaves for which each slot is read."""
    reached: defaultdict[Entry, LeafSet] = defaultdict(int)
    for sink in _sinks(program, [node for node in nodes if isinstance(node, Call)]):
        reached[sink.entry] |= sink.leaves
    for entry in [node for node in reversed(nodes) if isinstance(node, Entry)]:
        for position, operand in enumerate(entry.operands):
            if isinstance(operand, Entry):
                chosen = entry.detail[position] if entry.operation == "either" else -1
                reached[operand] |= reached[entry] & chosen
    return {entry.detail: own for entry, own in reached.items() if entry.operation == "load"}
