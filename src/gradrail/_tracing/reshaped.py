"""Traced values whose tensors have other shapes than the leaves."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from gradrail._base.devices import CPU
from gradrail._program.axes import Shapes, only
from gradrail._program.entries import Entry, LeafSet, has
from gradrail._program.program import UnfitError
from gradrail._targets.norm import Per
from gradrail._tensors.origin import Settings
from gradrail._tracing import vectors
from gradrail._tracing.inputs import DeclinedError, LeafValues
from gradrail._tracing.link import Link
from gradrail._tracing.traced import Traced
from gradrail._tracing.vectors import Vector


class Reshaped(Traced):
    """A value whose tensors have other shapes than the leaves. Its `entry` broadcasts them.

    Attributes:
        source: A vector on the tape, or the path of a moment.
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
        axes = vectors.axes_for(self.link, self._stored)
        if isinstance(self.source, tuple):
            return Vector(self.link.packed_at(self.source, axes).double(), axes)
        return Vector(self.source, axes)

    @property
    def entry(self) -> Entry:  # type: ignore[override]
        return vectors.spread(self.link, self.vector)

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
    shapes = tuple(shape and _reduced_shape(shape, axis) for shape in own)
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


def _reduced_shape(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return tuple(1 if axis in (k, k - len(shape)) else length for k, length in enumerate(shape))


@functools.lru_cache(maxsize=1024)
def _broadcast(*shapes: Any) -> tuple[int, ...] | None:
    return None if None in shapes else np.broadcast_shapes(*shapes)


def _shares(whole: Shapes, shapes: Shapes) -> Tensor:
    """For each leaf, how many of its entries share one value of a tensor of another shape."""
    pairs = zip(whole, shapes, strict=True)
    shares = [1 if y is None else math.prod(x or ()) / max(math.prod(y), 1) for x, y in pairs]
    return torch.tensor(shares, dtype=torch.float64, device=CPU)
