"""Prints a reduction along an axis as one kernel, whose blocks each take a few rows or columns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gradrail._program.passes import Pass
from gradrail._program.program import UnfitError
from gradrail._targets.narrowing import POSITIONAL
from gradrail._targets.triton.memory import Memory
from gradrail._targets.triton.passes import PassPrinter
from gradrail._targets.triton.slices import RECORD, SIDE, Slices
from gradrail._targets.triton.source import Source, pointer


def print_along(memory: Memory, step: Pass, copies: Mapping[int, int]) -> tuple[Source, int]:
    """The kernel for a pass that has one such reduction and nothing else, and its blocks."""
    reduction = step.reductions[0].function
    blocks = Slices(reduction.per).blocks
    records = memory.plan.place(("slices", reduction.per, reduction.leaves), blocks * len(RECORD))
    source = Source("fold")
    source.line(f"record = plan + {records} + tl.program_id(0).to(tl.int64) * {len(RECORD)}")
    for position, name in enumerate(RECORD):
        source.line(f"{name} = tl.load(record + {position})")
    for number, own in enumerate(memory.classes):
        printer = _Printer(source, memory, step, own, copies)
        if printer.work.sinks:
            with source.block(f"if kind == {number}"):
                printer.print()
    return source, blocks


class _Printer(PassPrinter):
    """Its tile is a square. One side goes along the reduced axis, and the other has the results."""

    def _piece(self) -> None:
        source, memory = self._source, self._memory
        if any(entry.operation in POSITIONAL for entry in self._entries):
            raise UnfitError("it reduces elements that it has rounded at random")
        ((call, _),) = self._reductions
        terms: dict[Any, Any] = self._singles()
        pointers = {
            slot: source.let(pointer(self._address(slot), self.work.dtype(slot)))
            for slot in self._slots()
        }
        # Neighbouring threads take the tile's last side, so that has the neighbouring entries.
        axis = int(all(span.inner == 1 for span in call.function.per.spans))
        across, along = ("[:, None]", "[None, :]") if axis else ("[None, :]", "[:, None]")
        results = source.let(f"result + tl.arange(0, {SIDE})")
        firsts = source.let(f"{results} // inner * extent * inner + {results} % inner")
        fold = memory.fold(source, call.function, [SIDE, SIDE])
        with source.loop("length", SIDE) as steps:
            at = source.let(f"{firsts}{across} + (begin + {steps}{along}) * inner")
            mask = source.let(f"({results}{across} < results) & ({steps}{along} < length)")
            for entry in self._entries:
                terms[entry] = self._entry(entry, terms, pointers, at, mask)
            fold.add(mask, self._term(self.work.sinks[0], terms, False))
        place = source.let(memory.partial(call, f"(term + {results} * chunks)"))
        for position, name in enumerate(fold.across(axis)):
            source.line(f"tl.store({place} + {position}, {name}, {results} < results)")

    def _index_of(self, at: str) -> str:
        return at
