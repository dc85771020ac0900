"""Traces values for each row or column, which a program holds in vectors on its tape."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradrail._base.devices import CPU
from gradrail._program.axes import Axes, Shapes, broadcasts, gather
from gradrail._program.entries import Entry, LeafSet, Single
from gradrail._program.operations import computed
from gradrail._program.program import Reduction, UnfitError
from gradrail._tracing.link import Link

# A value of a vector costs about as much time and memory as this many entries do as tensors.
_ENTRIES_FOR_A_VALUE = 8
_ALWAYS_WORTHWHILE = 1 << 18


class Vector(NamedTuple):
    """A float64 value on the tape, and its layout. With none, it has a value for each leaf."""

    value: Any
    axes: Axes | None = None


@dataclasses.dataclass(frozen=True)
class _Operation:
    """A row of the table of operations, as a function that the tape knows by its name."""

    __name__: str

    def __call__(self, *operands: Tensor) -> Tensor:
        return computed(self.__name__, list(operands))


def axes_for(link: Link, shapes: Shapes) -> Axes:
    """The layout for values of some shapes, if this program can hold them."""
    if shapes not in link.axes:
        whole = link.shapes()
        pairs = [(x, y) for x, y in zip(shapes, whole, strict=True) if not (x is None or y is None)]
        if not all(broadcasts(*pair) for pair in pairs):
            raise UnfitError("it computes with tensors that do not broadcast to the gradients")
        if not all(math.prod(own) for _, own in pairs):
            raise UnfitError("it goes along an axis, and a leaf is empty")
        axes = Axes(shapes, whole)
        entries = sum(math.prod(own) for _, own in pairs)
        if axes.size > max(_ALWAYS_WORTHWHILE, entries // _ENTRIES_FOR_A_VALUE):
            raise UnfitError("the axes that it reduces are too short")
        link.with_axes()
        link.axes[shapes] = axes
    return link.axes[shapes]


def spread(link: Link, vector: Vector) -> Entry:
    """Each entry's own value."""
    per = "leaf" if vector.axes is None else _with_spans(vector.axes)
    return link.program.graph.entry("fill", Single(vector.value.index, per))


def folded(link: Link, operation: str, entry: Entry, leaves: LeafSet, axes: Axes) -> Any:
    """The sum or the maximum of the entries that share each value."""
    entry, factors = _before_a_clip(link, operation, entry)
    if factors:
        value = folded(link, operation, entry, leaves, axes)
        factor = math.prod(link.program.tape.value_at(x.value).double() for x in factors)
        return applied(link, "mul", [Vector(value, axes), link.program.single(factor)], axes)
    if max(axes.sizes) == 1:  # which any target does best as a reduction of each leaf
        (value,) = link.program.reduce(Reduction(operation, "leaf", leaves, entry))
        return moved(link, Vector(value), axes)
    return link.program.reduce(Reduction(operation, _with_spans(axes), leaves, entry))[0]


def _before_a_clip(link: Link, operation: str, entry: Entry) -> tuple[Entry, list[Single]]:
    """Entries that were clipped together, or the products of two such, without the clip's factors.

    Their sum can then share the pass of the norm. It stays in range, since products of float32 are
    summed in float64. A derivative by them might not.
    """
    program = link.program
    parts = entry.operands if entry.operation == "mul" else (entry,)
    if operation != "sum" or link.is_pure or torch.float64 in program.working():
        return entry, []
    if not all(isinstance(x, Entry) and x.operation == "scale" for x in parts):
        return entry, []
    factors = [factor for part in parts for factor in part.operands[1:]]
    if any(factor.per != "tree" for factor in factors):
        return entry, []
    sources = [part.operands[0] for part in parts]
    return (program.graph.entry("mul", *sources) if sources[1:] else sources[0]), factors


def _with_spans(axes: Axes) -> Axes:
    if axes.spans is None:
        raise UnfitError("it keeps an axis between two that it reduces")
    return axes


def moved(link: Link, vector: Vector, axes: Axes) -> Any:
    """A vector in a layout that it broadcasts to."""
    key = vector.axes, axes
    if vector.axes is axes:
        return vector.value
    if key not in link.places:
        link.places[key] = axes.owners() if vector.axes is None else vector.axes.places_for(axes)
    return _recorded(link, gather, (vector.value, 0, link.places[key]), axes)


def applied(link: Link, operation: str, operands: Sequence[Vector | Single], axes: Axes) -> Any:
    """An elementwise operation, with its result in a layout that its operands broadcast to."""
    tape = link.program.tape
    given = []
    for operand in operands:
        if isinstance(operand, Single):
            value = tape.value_at(operand.value).double()
            given.append(value if operand.per == "tree" else moved(link, Vector(value), axes))
        else:
            given.append(moved(link, operand, axes))
    return tape.as_grad_mode_says(_recorded(link, _Operation(operation), tuple(given), axes))


def _recorded(link: Link, function: Any, operands: tuple[Any, ...], axes: Axes) -> Any:
    """The result of a call, with an example that takes no memory however long it is."""
    tape = link.program.tape
    result = tape.new_value(torch.ones((), dtype=torch.float64, device=CPU).expand(axes.size))
    tape.record(function, operands, {}, [result])
    return result
