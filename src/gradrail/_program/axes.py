"""Values for the rows, the columns or the like of all the leaves, as one vector on the tape."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradrail._base.devices import CPU

# The shape of a tensor for each leaf, or None for a leaf that has none.
Shapes: TypeAlias = tuple[tuple[int, ...] | None, ...]


class Span(NamedTuple):
    """Where one leaf's values are in a vector, and which entries share each of them.

    The leaf is taken as an array of shape `(-1, length, inner)`, whose middle axis is reduced. So
    entry `e` has the value at `first + e // (length * inner) * inner + e % inner`.
    """

    first: int
    length: int
    inner: int


class Axes:
    """The layout of such a vector: each leaf's values in their order, one leaf after another.

    A program has one of these for each `shapes`, so they compare by identity.

    Attributes:
        shapes: Those of the values, which broadcast to `whole`.
        whole: Those of the leaves.
        sizes, firsts: How many values each leaf has, and where they start.
    """

    def __init__(self, shapes: Shapes, whole: Shapes) -> None:
        self.shapes = shapes
        self.whole = whole
        self.sizes = [0 if shape is None else math.prod(shape) for shape in shapes]
        *self.firsts, self.size = itertools.accumulate(self.sizes, initial=0)

    @functools.cached_property
    def spans(self) -> list[Span] | None:
        """None if some leaf has an axis that is kept between two that are reduced."""
        spans = []
        for first, shape, whole in zip(self.firsts, self.shapes, self.whole, strict=True):
            lengths = (1, 1) if shape is None or whole is None else _lengths(shape, whole)
            if lengths is None:
                return None
            spans.append(Span(first, *lengths))
        return spans

    def owners(self) -> Tensor:
        """For each value, the index of its leaf."""
        return torch.repeat_interleave(torch.tensor(self.sizes, device=CPU))

    def places_for(self, wider: Axes) -> Tensor:
        """For each value of a vector that this one broadcasts to, where it is in this one."""
        parts = [
            torch.arange(first, first + size, device=CPU).view(own).expand(shape).reshape(-1)
            for first, size, own, shape in zip(
                self.firsts, self.sizes, self.shapes, wider.shapes, strict=True
            )
            if own is not None and shape is not None
        ]
        return torch.cat(parts)

    def __repr__(self) -> str:
        return f"slice ({self.size} in all)"


def gather(vector: Tensor, axis: int, places: Tensor) -> Tensor:
    """`torch.gather`, where each place is known to be among the values of the same leaf."""
    return vector.gather(axis, places)


def broadcasts(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], whole[::-1], strict=False)
    return len(shape) <= len(whole) and all(own in (1, length) for own, length in pairs)


def _lengths(shape: tuple[int, ...], whole: tuple[int, ...]) -> tuple[int, int] | None:
    padded = (1,) * (len(whole) - len(shape)) + shape
    reduced = [axis for axis, length in enumerate(whole) if padded[axis] != length]
    if not reduced:
        return 1, math.prod(whole)
    start, stop = reduced[0], reduced[-1] + 1
    if math.prod(padded[start:stop]) > 1:
        return None
    return math.prod(whole[start:stop]), math.prod(whole[stop:])


def only(shapes: Shapes, leaves: int) -> Shapes:
    """With None for all but a set of leaves."""
    return tuple(shape if leaves >> index & 1 else None for index, shape in enumerate(shapes))


def reduced_shape(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return tuple(1 if axis in (k, k - len(shape)) else length for k, length in enumerate(shape))
