"""Checks what every target assumes of a program. The tests run it on each one that they build."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from gradrail._program.axes import Axes
from gradrail._program.entries import Entry, Single, every_leaf, reachable
from gradrail._program.operations import OPERATIONS
from gradrail._program.passes import Pass, schedule
from gradrail._program.program import Program, spelt
from gradrail._program.steps import Translation
from gradrail._program.tape import Call


def faults(program: Program) -> Iterator[str]:
    """Each way in which a program is malformed."""
    translation = Translation(program)
    steps = schedule(program, translation.may_fail)
    known = {program.present.index, program.sizes.index, *program.inputs}
    known.update(program.constants.values(), (field.old for field in program.fields.values()))
    has_written = False
    for step in steps:
        if isinstance(step, Pass):
            yield from _unknown(step.needs(), known)
            yield from _of_a_pass(step, program)
            yield from ["a pass follows the one that writes"] * has_written
            has_written |= bool(step.stores)
        else:
            yield from _unknown([*step.inputs(), step.condition], known)
            if has_written and translation.may_fail(step):
                yield f"{step.function.__name__} may fail after the entries have been written"
        calls: list[Call] = step.reductions if isinstance(step, Pass) else [step]
        for index in [index for call in calls for index in call.results]:
            yield from [f"the value {index} is computed twice"] * (index in known)
            known.add(index)
    yield from _unknown(program.exports, known)
    yield from _of_the_fields(program, known)


def _unknown(values: Iterable[int | None], known: set[int]) -> Iterator[str]:
    for index in values:
        if index is not None and index not in known:
            yield f"the value {index} is used before it is computed"


def _of_a_pass(step: Pass, program: Program) -> Iterator[str]:
    sinks = [*(call.function for call in step.reductions), *step.stores]
    for entry in reachable(sink.entry for sink in sinks):
        yield from _of_an_entry(entry, program)
    if any(sink.leaves & ~every_leaf(program.count) for sink in sinks):
        yield "it names a leaf that the tree lacks"
    written: dict[tuple[int, int | None], int] = {}
    for slot, leaves, _, condition in step.stores:
        if (written.get((slot, condition), 0) | written.get((slot, None), 0)) & leaves:
            yield f"it writes {program.names[slot]} twice for some leaves"
        written[slot, condition] = written.get((slot, condition), 0) | leaves
        if condition is not None and program.tape.examples[condition].numel() != 1:
            yield f"the condition for {program.names[slot]} is no single value"


def _of_an_entry(entry: Entry, program: Program) -> Iterator[str]:
    row = OPERATIONS.get(entry.operation)
    if row and len(row.slopes) != len(entry.operands):
        yield f"{entry.operation} has {len(entry.operands)} operands"
    if entry.operation == "load" and entry.detail >= len(program.dtypes):
        yield f"there is no slot {entry.detail}"
    if entry.operation == "either":
        total = sum(own.bit_count() for own in entry.detail)
        yield from ["a leaf has two choices"] * (total != sum(entry.detail).bit_count())
    for single in [x for x in entry.operands if isinstance(x, Single)]:
        shape = program.tape.examples[single.value].shape
        if shape.numel() != torch.Size(program.length_of(single.per, single.leaves)).numel():
            yield f"{entry.operation} has an operand of shape {tuple(shape)} per {single.per}"
        if isinstance(single.per, Axes) and entry.operation != "fill":
            yield f"{entry.operation} has an operand for rows or columns"


def _of_the_fields(program: Program, known: set[int]) -> Iterator[str]:
    examples = program.tape.examples
    for field in [field for field in program.fields.values() if field.new is not None]:
        yield from _unknown([field.new, field.condition], known)
        old, new = examples[field.old], examples[field.new or 0]
        if (old.dtype, old.shape) != (new.dtype, new.shape):
            yield f"{spelt(field.path)} changes its dtype or its shape"
