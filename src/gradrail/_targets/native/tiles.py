"""Turns a pass into the extension's instructions on tiles of entries (csrc/tiles.inc)."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import torch

from gradrail._base.checks import COMMON_DTYPES
from gradrail._program.axes import Axes
from gradrail._program.classes import Class, Sink, Work
from gradrail._program.entries import Entry, Single, reachable
from gradrail._program.passes import Pass
from gradrail._program.program import UPDATES, Program
from gradrail._targets.native.operands import sources_of

# The operations that have a form which writes a slot of this dtype.
_STORING = {
    "rounded_bf16": torch.bfloat16,
    "nearest_bf16": torch.bfloat16,
    "rounded_f16": torch.float16,
}
_SPLIT = "nearest_bf16_stored", "high_bf16", "low_bf16"
# Those that have a form whose second operand is a single value.
_WITH_A_SINGLE = {"add": "a_plus_s", "mul": "a_times_s", "div": "a_over_s"}
_WITH_A_SINGLE |= dict.fromkeys(["clamp_min", "maximum"], "a_at_least_s")
_WITH_A_SINGLE |= dict.fromkeys(["clamp_max", "minimum"], "a_at_most_s")


class Slot(int):
    """Marks an operand that is one of the program's slots, which each class numbers anew."""


class Instruction(NamedTuple):
    """As in csrc/program.h, but with entries for registers.

    Attributes:
        result: The entry that it computes, or else a slot or an accumulator.
    """

    operation: str
    result: Any
    registers: tuple[Any, ...] = ()
    singles: tuple[Single, ...] = ()
    sinks: int = 0


class Code(Work):
    """The instructions for what one pass does to one class.

    Attributes:
        homes: The entries that live in a slot's own memory, and not in scratch.
        places: The number that each slot has for this class.
    """

    def __init__(self, program: Program, step: Pass, own: Class) -> None:
        super().__init__(program, step, own)
        self._one = program.single(1.0)
        self.homes: dict[Entry, int] = {}
        self.places = {slot: place for place, slot in enumerate(sources_of(own))}
        self.quiet_sinks: set[int] = set()  # the stores that say for themselves if they wrote
        self.instructions = self._instructions()

    def word(self, operand: Any) -> Any:
        return self.places[operand] if type(operand) is Slot else operand

    def _simplified(self, operation: str, operands: list[Any], detail: Any) -> Entry:
        if operation != "sigmoid":
            return super()._simplified(operation, operands, detail)
        # SLEEF has no such function, but it has the exponential.
        node = self.graph.entry
        return node(
            "reciprocal",
            node("add", node("exp", node("neg", *operands)), self._program.single(1.0)),
        )

    # Choosing instructions

    def _instructions(self) -> list[Instruction]:
        before: list[Instruction] = []
        after: list[Instruction] = []
        on_tiles = dict(enumerate(self.sinks))
        for number, sink in enumerate(self.sinks):
            whole = self._on_a_whole_piece(number, sink, on_tiles) if number in on_tiles else None
            if whole:
                del on_tiles[number]
                (before if whole.operation == "piece_norm" else after).append(whole)
        return before + self._on_tiles(on_tiles) + after

    def _on_a_whole_piece(
        self, number: int, sink: Sink, rest: dict[int, Sink]
    ) -> Instruction | None:
        """One instruction on the slots' own memory needs no tiles, and streams faster without."""
        entry, bit = sink.entry, 1 << number
        if sink.operation == "norm" and entry.operation == "load":
            p = self._program.single(sink.target)
            return Instruction("piece_norm", number, (Slot(entry.detail),), (p,), bit)
        if sink.operation != "store":
            return None
        if entry is self.graph.zero:
            return Instruction("piece_zero", -1, (Slot(sink.target),), (), bit)
        source = next(iter(entry.operands), None)
        if not (isinstance(source, Entry) and source.operation == "load"):
            return None
        slots = Slot(sink.target), Slot(source.detail)
        is_in_place = source.detail == sink.target
        is_overwritten = any(
            x.operation == "store" and x.target == source.detail for x in self.sinks
        )
        is_alike = self.dtype(source.detail) == self.dtype(sink.target)
        if entry.operation == "scale" and (is_in_place or (is_alike and not is_overwritten)):
            return Instruction("piece_scale", -1, slots, entry.operands[1:], bit)
        if entry.operation != "hold" or slots != (UPDATES, UPDATES):
            return None
        report = Sink("outside", entry, sink.condition, 2.0)
        accumulator = next((key for key, other in rest.items() if other == report), -1)
        rest.pop(accumulator, None)
        self.quiet_sinks.add(number)
        return Instruction("piece_hold", accumulator, slots[:1], entry.operands[1:], bit)

    def _on_tiles(self, sinks: dict[int, Sink]) -> list[Instruction]:
        last = [self._for_a_sink(number, sink) for number, sink in sinks.items()]
        entries = sorted(reachable(x for op in last for x in op.registers), key=_turn)
        self._uses = Counter(x for entry in entries for x in entry.operands)
        self._uses.update(x for op in last for x in op.registers)
        masks: Counter[Entry] = Counter()
        for op in last:
            for entry in op.registers:
                masks[entry] |= op.sinks
        found = []
        for entry in reversed(entries):
            if entry.operation == "load" and self._is_a_register(entry.detail):
                self.homes[entry] = entry.detail
            elif masks[entry]:
                found += self._with_fills(self._chosen(entry)._replace(sinks=masks[entry]), masks)
        return self._with_stores(found[::-1], last)

    def _is_a_register(self, slot: int) -> bool:
        """Whether instructions can work on a slot's own memory."""
        return self.dtype(slot) in (self.working, torch.uint8) or slot in self._program.by_block

    def _for_a_sink(self, number: int, sink: Sink) -> Instruction:
        if sink.operation == "outside":
            source, *bounds = sink.entry.operands
            return Instruction("outside", number, (source,), tuple(bounds), 1 << number)
        if sink.operation == "store":
            return Instruction("store", Slot(sink.target), (sink.entry,), (), 1 << number)
        is_along = isinstance(sink.target, Single)
        single = sink.target if is_along else self._program.single(sink.target)
        factors = sink.entry.operands if sink.entry.operation == "mul" else ()
        # The products are taken in float64, so that none overflows.
        is_a_dot = sink.operation == "sum" and set(map(type, factors)) == {Entry}
        operation, operands = ("dot", factors) if is_a_dot else (sink.operation, (sink.entry,))
        return Instruction(
            operation + "_along" * is_along, number, operands, (single,), 1 << number
        )

    def _with_fills(self, op: Instruction, masks: Counter[Entry]) -> list[Instruction]:
        """An instruction and, after it, those that spread its single values over registers."""
        fills = []
        registers = []
        for operand in op.registers:
            if isinstance(operand, Single):
                fills.append(
                    Instruction("fill", Entry("fill", (), None, 0), (), (operand,), op.sinks)
                )
                operand = fills[-1].result
            elif isinstance(operand, Entry):
                masks[operand] |= op.sinks
            registers.append(operand)
        return [op._replace(registers=tuple(registers)), *fills]

    def _chosen(self, entry: Entry) -> Instruction:
        """The instruction for an entry, which may take in operands that nothing else uses."""
        operation, operands = entry.operation, entry.operands
        if operation == "zero":
            return Instruction("fill", entry, (), (self._program.single(0.0),))
        if operation == "load":
            return Instruction("load", entry, (Slot(entry.detail),))
        if operation == "narrow":
            return Instruction("narrow", entry, (operands[0], COMMON_DTYPES.index(entry.detail)))
        if operation in ("scale", "hold"):
            return Instruction(operation, entry, operands[:1], operands[1:])
        if operation == "fill" and isinstance(operands[0].per, Axes):
            return Instruction("spread", entry, (), operands)
        if operation in ("fill", "dither"):
            return Instruction(operation, entry, (), operands)
        is_masked = operation == "where" and operands[2] is self.graph.zero
        if is_masked and tuple(map(type, operands[:2])) == (Single, Entry):
            return Instruction("a_if_s", entry, operands[1:2], operands[:1])
        with_single = _WITH_A_SINGLE.get(operation)
        if with_single and isinstance(operands[0], Entry) and isinstance(operands[1], Single):
            return Instruction(with_single, entry, operands[:1], operands[1:])
        if operation == "add":
            return self._sum(entry)
        if operation == "div":
            root, outer = self._split(operands[1], "add", 0.0)
            if self._is_private(root, "sqrt"):
                square, inner = self._split(root.operands[0], "add", 0.0)
                return Instruction("a_over_root", entry, (operands[0], square), (inner, outer))
        return Instruction(operation, entry, operands)

    def _sum(self, entry: Entry) -> Instruction:
        terms = [self._split(x, "mul", 1.0) for x in entry.operands]
        for (a, s), (b, t) in (terms, terms[::-1]):
            # The divider is so slow that other arithmetic in the same loop is free.
            quotient = self._chosen(b) if self._is_private(b, "div") else None
            if quotient and quotient.operation == "a_over_root":
                registers = *quotient.registers, a
                return Instruction(
                    "a_over_root_plus_c", entry, registers, (*quotient.singles, t, s)
                )
            if self._is_private(b, "mul") and all(isinstance(x, Entry) for x in b.operands):
                first, second = b.operands
                if t == self._one:
                    first, t = self._split(first, "mul", 1.0)
                return Instruction("as_plus_btc", entry, (a, first, second), (s, t))
        (a, s), (b, t) = terms
        return Instruction("as_plus_bt", entry, (a, b), (s, t))

    def _is_private(self, entry: Any, operation: str) -> bool:
        if self._program.repeats_exactly:  # a compound instruction may round less often
            return False
        return isinstance(entry, Entry) and entry.operation == operation and self._uses[entry] == 1

    def _split(self, entry: Any, operation: str, neutral: float) -> tuple[Any, Single]:
        """An entry as another one, and a single value that `operation` puts on that."""
        if self._is_private(entry, operation) and isinstance(entry.operands[1], Single):
            return entry.operands[0], entry.operands[1]
        return entry, self._program.single(neutral)

    # Stores

    def _with_stores(self, found: list[Instruction], last: list[Instruction]) -> list[Instruction]:
        """Lets an instruction write straight to its slot, where nothing needs what was there."""
        places = {op.result: place for place, op in enumerate(found)}
        ending = []
        for op in last:
            entry, slot = op.registers[0], op.result
            is_direct = (
                op.operation == "store"
                and entry in places
                and entry not in self.homes
                and (self._is_a_register(slot) or self._may_store_itself(entry, slot))
                and len(self._conditions(found[places[entry]].sinks)) == 1
                and not any(self._reads(x, slot) for x in [*found[places[entry] + 1 :], *last])
            )
            if is_direct:
                self.homes[entry] = slot
                if not self._is_a_register(slot):
                    direct = f"{entry.operation}_stored"
                    found[places[entry]] = found[places[entry]]._replace(operation=direct)
            else:
                ending.append(op)
        # A store may need what another is about to overwrite. The reductions come before them all.
        stored = [op.result for op in ending if op.operation == "store"]
        for place, op in enumerate(ending):
            if op.operation == "store" and any(self._reads(op, slot) for slot in stored):
                copy = Entry("copy", (), None, 0)
                found.append(Instruction("copy", copy, op.registers, (), op.sinks))
                ending[place] = op._replace(registers=(copy,))
        return self._with_one_split(found) + ending

    def _with_one_split(self, found: list[Instruction]) -> list[Instruction]:
        """A bf16 weight and the two bytes of its remainder are mostly the same work."""
        parts = [next((op for op in found if op.operation == name), None) for name in _SPLIT]
        ops = [op for op in parts if op and op.result in self.homes and self._uses[op.result] == 1]
        sinks = sum(op.sinks for op in ops)
        if (
            len(ops) < 3
            or len({op.registers for op in ops}) > 1
            or len(self._conditions(sinks)) > 1
        ):
            return found
        weight, high, low = ops
        slots = (Slot(self.homes[op.result]) for op in (high, low))
        split = Instruction("split_bf16", weight.result, (*weight.registers, *slots), (), sinks)
        last = max(map(found.index, ops))
        return [
            split if place == last else op
            for place, op in enumerate(found)
            if place == last or op not in ops
        ]

    def _may_store_itself(self, entry: Entry, slot: int) -> bool:
        """Whether an instruction has a form that writes its result in a slot's narrow dtype."""
        return _STORING.get(entry.operation) == self.dtype(slot) and self._uses[entry] == 1

    def _conditions(self, sinks: int) -> set[int | None]:
        return {x.condition for number, x in enumerate(self.sinks) if sinks >> number & 1}

    def _reads(self, op: Instruction, slot: int) -> bool:
        return self.graph.entry("load", detail=slot) in op.registers


def _turn(entry: Entry) -> float:
    """A block's scale takes long to arrive, so other work goes between it and its use."""
    if entry.operation == "block_scale":
        return entry.operands[0].order + 0.5
    return entry.order
