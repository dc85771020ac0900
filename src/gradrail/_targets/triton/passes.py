"""Prints a pass as one kernel, in which each block of threads takes one piece of a leaf."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import torch

from gradrail._program.axes import Axes, Span
from gradrail._program.classes import Class, Sink, Work
from gradrail._program.entries import BLOCK, Entry, Single, reachable
from gradrail._program.passes import Pass
from gradrail._targets.triton import narrowing
from gradrail._targets.triton.memory import Memory
from gradrail._targets.triton.plan import RECORD, TILE
from gradrail._targets.triton.source import NAMES, Source, Term, pointer

THREADS = 128  # on any GPU, so that each gets enough of a tile for a vector instruction
# A load is one instruction for this many bytes, which is at most this many entries.
_VECTOR_BYTES, _VECTOR_ENTRIES = 16, 8


def print_pass(memory: Memory, step: Pass, copies: Mapping[int, int]) -> Source:
    """`copies` has the value to read in place of each that may have been overwritten."""
    source = Source("write" if step.stores else "measure")
    source.line("piece = tl.program_id(0).to(tl.int64)")
    for position, name in enumerate(RECORD):
        source.line(f"{name} = tl.load(pieces + piece * {len(RECORD)} + {position})")
    for number, own in enumerate(memory.classes):
        printer = PassPrinter(source, memory, step, own, copies)
        if printer.work.sinks or step.reductions:
            with source.block(f"if kind == {number}"):
                printer.print()
    return source


class PassPrinter:
    """What a pass does to a piece of one class."""

    def __init__(
        self, source: Source, memory: Memory, step: Pass, own: Class, copies: Mapping[int, int]
    ) -> None:
        self._source = source
        self._memory = memory
        self._copies = copies
        self.work = Work(memory.program, step, own)
        self._stores = [sink for sink in self.work.sinks if sink.operation == "store"]
        self._reductions = [
            (call, self.work.sinks[number] if number >= 0 else None)
            for call, number in zip(step.reductions, self.work.accumulators, strict=True)
        ]
        self._entries = reachable(sink.entry for sink in self.work.sinks)
        self._flags: dict[int, str] = {}

    def print(self) -> None:
        source = self._source
        for call in [call for call, sink in self._reductions if sink is None]:
            for position in range(self._memory.width(call.function)):
                source.line(f"tl.store({self._memory.partial(call, 'piece')} + {position}, 0.0)")
        if not self.work.sinks:
            return
        for condition in [x.condition for x in self._stores if x.condition is not None]:
            if condition not in self._flags:
                self._flags[condition] = source.let(self._load(condition).flag)
        is_needed = self._any_holds(self.work.sinks)
        with source.block(f"if {is_needed}") if is_needed else contextlib.nullcontext():
            self._piece()

    def _any_holds(self, sinks: list[Sink]) -> str | None:
        """Whether any of some sinks is active, or None if one always is."""
        if any(sink.operation != "store" or sink.condition is None for sink in sinks):
            return None
        return " | ".join(dict.fromkeys(self._flags[sink.condition or 0] for sink in sinks))

    def _load(self, index: int, at: str = "0", mask: str | None = None) -> Term:
        return self._memory.load(self._source, self._copies.get(index, index), at, mask)

    def _singles(self) -> dict[Any, Term]:
        """The operands that are the same for a whole piece."""
        singles = [x for entry in self._entries for x in entry.operands if isinstance(x, Single)]
        return {x: self._single(x) for x in dict.fromkeys(singles) if not isinstance(x.per, Axes)}

    def _slots(self) -> list[int]:
        loaded = {entry.detail for entry in self._entries if entry.operation == "load"}
        return sorted(loaded | {store.target for store in self._stores})

    def _address(self, slot: int) -> str:
        """That of the leaf's tensor in a slot."""
        memory = self._memory
        return f"tl.load(table + {memory.addresses + slot} + leaf * {len(memory.program.dtypes)})"

    def _piece(self) -> None:
        source = self._source
        singles = self._singles()
        addresses = {}
        for slot in self._slots():
            offset = f"{self._position(slot, 'start')} * {self.work.dtype(slot).itemsize}"
            addresses[slot] = source.let(f"{self._address(slot)} + {offset}")
        # The compiler uses vector instructions only where it can prove that they fit.
        is_aligned = f"({' | '.join(addresses.values()) or 'start'}) % {_VECTOR_BYTES} == 0"
        long, short = self._tile_lengths()
        with source.block(f"if ({is_aligned}) & (length % {_VECTOR_ENTRIES} == 0)"):
            whole = f"length.to(tl.int32) // {_VECTOR_ENTRIES} * {_VECTOR_ENTRIES}"
            self._tiles(singles, addresses, f"tl.multiple_of({{}}, {_VECTOR_BYTES})", whole, long)
        with source.block("else"):
            self._tiles(singles, addresses, "{}", "length.to(tl.int32)", short)

    def _tile_lengths(self) -> tuple[int, int]:
        """With vector instructions and without. A shorter tile takes fewer registers.

        Codes need many for each entry, and so do the addresses of entries that are not aligned.
        """
        long = TILE // 2 if self._memory.program.by_block.intersection(self._slots()) else TILE
        # A sum must have the same lanes in both, or it would depend on the alignment.
        return long, long if any(sink for _, sink in self._reductions) else TILE // 4

    def _position(self, slot: int, entry: str) -> str:
        """Where a slot has the value for an entry."""
        return f"{entry} // {BLOCK}" if slot in self._memory.program.by_block else entry

    def _single(self, single: Single) -> Term:
        at = "leaf" if single.per == "leaf" else "0"
        if single.per == "unit":
            firsts = self._memory.plan.place(("units", single.leaves), self._memory.program.count)
            at = f"tl.load(plan + {firsts} + leaf) + row"
        return Term(
            self._source.let(f"{self._load(single.value, at).name}.to({NAMES[self.work.working]})")
        )

    def _tiles(
        self, singles: dict[Any, Term], addresses: dict[int, str], hint: str, length: str, tile: int
    ) -> None:
        source, memory = self._source, self._memory
        pointers = {}
        for slot, address in addresses.items():
            cast = pointer(address, self.work.dtype(slot))
            pointers[slot] = source.let(
                cast if slot in memory.program.by_block else hint.format(cast)
            )
        length = source.let(length)
        reductions = {sink: call.function for call, sink in self._reductions if sink}
        lanes = {sink: memory.fold(source, x, [tile]) for sink, x in reductions.items()}
        with source.loop(length, tile) as at:
            mask = source.let(f"{at} < {length}")
            terms = dict(singles)
            for entry in self._entries:
                terms[entry] = self._entry(entry, terms, pointers, at, mask)
            for sink, reduction in reductions.items():
                lanes[sink].add(mask, self._term(sink, terms, memory.is_a_plain_sum(reduction)))
            self._write(terms, pointers, at, mask)
        joined = {sink: fold.across(0) for sink, fold in lanes.items()}
        for call, own in self._reductions:
            for position, name in enumerate(joined[own] if own else ()):
                source.line(f"tl.store({memory.partial(call, 'piece')} + {position}, {name})")

    def _entry(
        self, entry: Entry, terms: dict[Any, Term], pointers: dict[int, str], at: str, mask: str
    ) -> Term:
        source, working = self._source, self.work.working
        if entry.operation == "fill" and isinstance(entry.operands[0].per, Axes):
            return self._spread(entry.operands[0].value, entry.operands[0].per, at, mask)
        operands = [terms[x] for x in entry.operands]
        if entry.operation == "load":
            # What only a skipped store needs is not read.
            mask = self._masked(mask, [x for x in self.work.sinks if entry in reachable([x.entry])])
            place = f"{pointers[entry.detail]} + {self._position(entry.detail, at)}"
            stored = f"tl.load({place}, {mask}, 0)"
            return Term(source.widened(stored, self.work.dtype(entry.detail), working))
        if entry.operation == "narrow":
            stored = source.narrowed(operands[0].number(working), entry.detail, working)
            return Term(source.widened(stored, entry.detail, working))
        if entry.operation == "dither":
            found = narrowing.dither(source, operands[0].name, at)
        elif entry.operation in narrowing.ON_VECTORS:
            vectors = [
                f"tl.where({mask}, {x.number(working)}.to(tl.float32), 0.0)" for x in operands
            ]
            found = narrowing.ON_VECTORS[entry.operation](source, *map(source.let, vectors))
        else:
            return source.apply(entry.operation, operands, working)
        return Term(source.let(f"({found}).to({NAMES[working]})"))

    def _spread(self, vector: int, axes: Axes, at: str, mask: str) -> Term:
        """For each entry, the value of its row or column."""
        source, memory = self._source, self._memory
        words = len(Span._fields)
        span = f"plan + {memory.plan.place(('axes', axes), words * memory.program.count)}"
        # A GPU divides narrow integers several times as fast.
        is_small = all(math.prod(shape or ()) < 2**31 for shape in axes.whole)
        dtype = "tl.int32" if is_small else "tl.int64"
        first, length, inner = (
            source.let(f"tl.load({span} + leaf * {words} + {k})" + f".to({dtype})" * (k > 0))
            for k in range(words)
        )
        index = source.let(f"({self._index_of(at)}).to({dtype})")
        place = source.let(
            f"{first} + {index} // ({length} * {inner}) * {inner} + {index} % {inner}"
        )
        return Term(
            source.let(f"{self._load(vector, place, mask).name}.to({NAMES[self.work.working]})")
        )

    def _index_of(self, at: str) -> str:
        """Where some positions of a tile are in the leaf."""
        return f"start + {at}"

    def _term(self, sink: Sink, terms: dict[Any, Term], is_a_plain_sum: bool) -> str:
        """What each entry brings to a reduction."""
        operands = [terms[x].number(self.work.working) for x in sink.entry.operands if x in terms]
        if sink.operation == "outside":
            entries, low, high = operands
            return self._source.let(f"(({entries} < {low}) | ({entries} > {high})).to(tl.float64)")
        if sink.operation == "sum" and sink.entry.operation == "mul":  # so that none overflows
            return self._source.let(" * ".join(f"{x}.to(tl.float64)" for x in operands))
        wide = self._source.let(f"{terms[sink.entry].number(torch.float64)}.to(tl.float64)")
        if sink.operation != "norm":
            return wide
        return self._source.let(
            f"{wide} * {wide}" if is_a_plain_sum and sink.target == 2 else f"tl.abs({wide})"
        )

    def _write(self, terms: dict[Any, Term], pointers: dict[int, str], at: str, mask: str) -> None:
        source, working = self._source, self.work.working
        if any(map(self._may_overtake, self._stores)):
            source.line("tl.debug_barrier()")
        for store in self._stores:
            number = terms[store.entry].number(working)
            stored = source.narrowed(number, self.work.dtype(store.target), working)
            own = self._masked(mask, [store])
            if store.target in self._memory.program.by_block:
                own = f"{own} & ({at} % {BLOCK} == 0)"
            place = f"{pointers[store.target]} + {self._position(store.target, at)}"
            source.line(f"tl.store({place}, {stored}, {own})")

    def _masked(self, mask: str, sinks: list[Sink]) -> str:
        is_needed = self._any_holds(sinks)
        return f"{mask} & ({is_needed})" if is_needed else mask

    def _may_overtake(self, store: Sink) -> bool:
        """Whether one thread could write entries that another has yet to read."""
        load = self.work.graph.entry("load", detail=store.target)
        is_shared = store.target in self._memory.program.by_block
        return load in self._entries and (is_shared or load not in reachable([store.entry]))
