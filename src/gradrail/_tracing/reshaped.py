"""Traced values whose tensors have other shapes than the leaves."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from gradrail._base.devices import CPU
from gradrail._program.axes import Shapes, only, reduced_shape
from gradrail._program.entries import Entry, LeafSet, Single, has
from gradrail._program.program import Program, UnfitError, Whole
from gradrail._targets.norm import Per
from gradrail._tensors.origin import Settings
from gradrail._tensors.value import Form
from gradrail._tensors.wholes import Job
from gradrail._tracing import probe, vectors
from gradrail._tracing.inputs import DeclinedError, LeafValues
from gradrail._tracing.link import Link
from gradrail._tracing.traced import Traced
from gradrail._tracing.vectors import Vector


class Reshaped(Traced):
    """A value whose tensors have other shapes than the leaves. Its `entry` broadcasts them.

    Attributes:
        source: A vector on the tape, the path of a moment, or the slot of a result of `map_whole`.
    """

    def __init__(self, link: Link, leaves: LeafSet, shapes: Shapes, source: Any) -> None:
        self.link = link
        self.count = link.program.count
        self.leaves = leaves
        self.source = source
        self.are_updates = self.is_rounded = False
        self.norms = {}
        self.masked_norms = {}
        self._stored = shapes

    @property
    def shapes(self) -> Shapes:
        return only(self._stored, self.leaves)

    @functools.cached_property
    def vector(self) -> Vector:
        if isinstance(self.source, int):
            raise UnfitError("it computes with a result of map_whole that has another shape")
        axes = vectors.axes_for(self.link, self._stored)
        if isinstance(self.source, tuple):
            return Vector(self.link.packed_at(self.source, axes).double(), axes)
        return Vector(self.source, axes)

    @property
    def entry(self) -> Entry:  # type: ignore[override]
        return vectors.spread(self.link, self.vector)

    def slot(self) -> int:
        """Where a function of whole leaves finds it."""
        if isinstance(self.source, Tensor):
            raise UnfitError("it gives map_whole values that it has computed for rows or columns")
        is_a_moment = isinstance(self.source, tuple)
        slot = self.link.slot_for(self.source, self.leaves) if is_a_moment else self.source
        self.link.program.reshaped.add(slot)
        return slot

    def forms(self) -> dict[int, Form]:
        forms = super().forms().items()
        return {i: x._replace(shape=own) for i, x in forms if (own := self._stored[i]) is not None}

    def follows_the_gradients(self) -> bool:
        return False

    def part(self, leaves: LeafSet) -> Any:
        return Reshaped(self.link, self.leaves & leaves, self._stored, self.source)

    def as_updates(self, gradients: Traced) -> NoReturn:
        raise DeclinedError  # so that `Tensors` say which leaf has the wrong shape

    def elementwise(
        self, operation: str, operands: Sequence[Any], scopes: Collection[str] = ()
    ) -> Any:
        link = self.link
        values = [x for x in operands if isinstance(x, Traced)]
        leaves = functools.reduce(operator.and_, (x.leaves for x in values), self.leaves)
        if values and not all(isinstance(x, Reshaped) for x in values):
            return super().elementwise(operation, operands, scopes)
        for value in values:
            vectors.axes_for(link, value.shapes)  # which they must fit, to broadcast together
        shapes = tuple(map(_broadcast, self.shapes, *(x.shapes for x in values)))
        if shapes == only(link.shapes(), leaves):
            return super().elementwise(operation, operands, scopes)
        if "unit" in scopes:
            raise UnfitError("it goes by unit, and along an axis")
        axes = vectors.axes_for(link, shapes)
        given: list[Any] = [
            x.vector if isinstance(x, Reshaped) else self._operand(x) for x in operands
        ]
        value = vectors.applied(link, operation, given, axes)
        for factor in [x for x in operands if operation == "mul" and isinstance(x, LeafValues)]:
            is_live = torch.tensor(
                [not has(factor.zeros, i) for i in range(self.count)], device=CPU
            )
            given = [self._operand(is_live), Vector(value, axes), self._operand(0.0)]
            value = vectors.applied(link, "where", given, axes)  # even an inf is masked out
        return Reshaped(link, leaves, shapes, value)

    def zeros(self) -> Any:
        axes = vectors.axes_for(self.link, self.shapes)
        value = vectors.applied(self.link, "copy", [self.link.program.single(0.0)], axes)
        return Reshaped(self.link, self.leaves, self.shapes, value)

    def sizes(self, settings: Settings) -> Tensor:
        return super().sizes(settings) / _shares(self.link.shapes(), self.shapes)

    def reduced(self, operation: str, per: Per, settings: Settings) -> Tensor:
        if per == "unit" or operation == "mean":
            return super().reduced(operation, per, settings)
        entries = self.like(self.entry)
        if operation == "max":
            return entries.reduced(operation, per, settings)
        self._require_one_rank(per, settings)
        sums = entries.reduced("sum", "leaf", settings) / _shares(self.link.shapes(), self.shapes)
        return sums.sum() if per == "tree" else sums

    def _refuse(self, *args: Any) -> NoReturn:
        raise UnfitError("it takes a norm of values for rows or columns, or clips them")

    _replaced = _reduction = joined = _refuse  # type: ignore[assignment]


def along(source: Traced, operation: str, axis: int) -> Traced:
    """A reduction along one axis of each tensor."""
    link, own = source.link, source.shapes
    if any(shape is not None and axis >= len(shape) for shape in own):
        raise DeclinedError  # so that `Tensors` say which leaf lacks it
    shapes = tuple(shape and reduced_shape(shape, axis) for shape in own)
    if shapes == own:
        return source.elementwise("copy", [source])
    link.has_arithmetic = True
    axes = vectors.axes_for(link, shapes)
    how = "max" if operation == "max" else "sum"
    value = vectors.folded(link, how, source.entry, source.leaves, axes)
    result = Reshaped(link, source.leaves, shapes, link.program.tape.as_grad_mode_says(value))
    if operation == "max" or (operation == "sum" and not isinstance(source, Reshaped)):
        return result
    # The sum is over the leaf's entries, of which several may be copies of one value.
    copies = _shares(link.shapes(), shapes if operation == "mean" else own)
    return result.elementwise("div", [result, copies])


def map_whole(job: Job, operands: list[Any]) -> tuple[list[Traced], bool]:
    """Adds a function of whole leaves to the program, and returns its results."""
    link = operands[0].link
    program = link.program
    probe.require_traceable(job)
    if link.is_pure:
        raise UnfitError("it uses map_whole in a step that makes new tensors")
    values = [x for x in [*operands, *job.otherwise] if isinstance(x, Traced)]
    leaves = functools.reduce(operator.and_, (value.leaves for value in values))
    # A rank that runs the rule on tensors must make the same collectives in the same order.
    is_simple = job.due_in is None and not any(x.leaves & leaves for x in program.wholes)
    if link.across_ranks and not is_simple:
        raise UnfitError("it uses map_whole periodically, or more than once, on sharded leaves")
    whole = only(link.shapes(), leaves)
    if job.otherwise:
        found, are_several = [only(value.shapes, leaves) for value in job.otherwise], False
    else:
        found, are_several = _result_shapes(job, operands, whole)
    link.has_arithmetic = True
    slots = [link.new_result() for _ in found]
    if any(shape is not None for shape in whole):
        due_in = None if job.due_in is None else program.index_of(job.due_in)
        given = [list(map(partial(_whole_operand, program), x)) for x in (operands, job.otherwise)]
        job = job._replace(due_in=None, otherwise=[None] * len(job.otherwise))
        program.wholes.append(
            Whole(job, leaves, given[0], given[1], slots, due_in, program.tape.condition)
        )
    results: list[Traced] = []
    for slot, shapes in zip(slots, found, strict=True):
        if shapes == whole:
            results.append(Traced(link, leaves, program.load(slot)))
        else:
            program.reshaped.add(slot)
            results.append(Reshaped(link, leaves, shapes, slot))
    return results, are_several


def _whole_operand(program: Program, operand: Any) -> Entry | Single:
    if isinstance(operand, Reshaped):
        return program.load(operand.slot())
    return operand.entry if isinstance(operand, Traced) else program.single(operand, "leaf")


def _result_shapes(job: Job, operands: list[Any], whole: Shapes) -> tuple[list[Shapes], bool]:
    """Those of each result, and whether they are a tuple. It calls the function on examples."""
    device = operands[0].link.target.device
    indices = [index for index, shape in enumerate(whole) if shape is not None]
    columns = [
        x.forms() if isinstance(x, Traced) else dict.fromkeys(indices, Form((), x.dtype, device))
        for x in operands
    ]
    rows = {index: tuple(column[index] for column in columns) for index in indices}
    if not rows:
        return [whole], False
    if job.stacked:  # whose results have the shapes of its first arguments
        smallest = min(rows.values(), key=lambda row: math.prod(row[0].shape))
        shapes, are_several = probe.results_for(job, smallest)
        found = {row: [form.shape for form in row[: len(shapes)]] for row in rows.values()}
    else:
        probed = {row: probe.results_for(job, row) for row in dict.fromkeys(rows.values())}
        found = {row: own[0] for row, own in probed.items()}
        shapes, are_several = next(iter(probed.values()))
    if any(len(own) != len(shapes) for own in found.values()):
        raise DeclinedError  # so that `Tensors` say what is wrong
    each = range(len(whole))
    places = range(len(shapes))
    return [
        tuple(found[rows[i]][k] if i in rows else None for i in each) for k in places
    ], are_several


@functools.lru_cache(maxsize=1024)
def _broadcast(*shapes: Any) -> tuple[int, ...] | None:
    return None if None in shapes else np.broadcast_shapes(*shapes)


def _shares(whole: Shapes, shapes: Shapes) -> Tensor:
    """For each leaf, how many of its entries share one value of a tensor of another shape."""
    pairs = zip(whole, shapes, strict=True)
    shares = [1 if y is None else math.prod(x or ()) / max(math.prod(y), 1) for x, y in pairs]
    return torch.tensor(shares, dtype=torch.float64, device=CPU)
