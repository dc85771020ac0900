"""How a program reads its inputs from the arguments of a step."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.checks import leaf_fault
from gradrail._base.devices import CPU
from gradrail._base.numbers import Number, as_tensor
from gradrail._base.torch_internals import PLAIN_TYPES, needs_grad, on_host_if_shared
from gradrail._base.trees import Path, Tree
from gradrail._program.axes import Shapes
from gradrail._program.entries import LeafSet, leaf_set
from gradrail._tensors import aliasing, shards
from gradrail._tensors.arithmetic import ByLeaf, working_dtype
from gradrail._tensors.call import Call
from gradrail._tensors.origin import Settings
from gradrail._tensors.tensors import Tensors


class DeclinedError(Exception):
    """This step is not one for a program, although the next may be."""


def count_in(call: Call, field: Tensor) -> Number:
    """A count of the state, as a number if the target lets the host look at it."""
    if not call.target.on_host:
        return field
    if not field.is_cpu:
        raise DeclinedError
    return on_host_if_shared(field)


def routed_tensors(call: Call, leaves: LeafSet) -> Tensors:
    """The real updates for some leaves, for what is said of them in Python."""
    whole = call.tensors()
    return whole if whole.leaves == leaves else whole.part(leaves)


class LeafValues:
    """Stands in for a hyperparameter that differs by leaf. It is exactly 0 for the `zeros`."""

    def __init__(self, vector: Any, zeros: LeafSet) -> None:
        self.vector = vector
        self.zeros = zeros

    def __neg__(self) -> LeafValues:
        return LeafValues(-self.vector, self.zeros)


class ByEntry(NamedTuple):
    """The form of a hyperparameter with a tensor for each leaf. It is exactly 0 for the `zeros`."""

    zeros: LeafSet


class OnDevice(NamedTuple):
    """The form of a tensor that only the device reads."""

    shape: torch.Size
    dtype: torch.dtype


class Fixed(NamedTuple):
    """What a feed may read in place of a value: anything that a program holds for, as it is."""

    value: Any


class Feed:
    """Reads some of a program's inputs at each step.

    A program holds for the forms that they had when it was traced. Whether a number is 0 is part
    of its form, so that a term with no weight costs nothing, and cannot meet an inf.

    Args:
        is_steady: Whether the values change only with the `overrides`.
        is_pure: Whether the program takes tensors that have a history, or that differ by task.
    """

    def __init__(
        self, read: Callable[[Call], list[Any]], count: int, is_steady: bool, is_pure: bool
    ) -> None:
        self._is_pure = is_pure
        self._read = read
        self._count = count
        self._is_steady = is_steady
        self.forms: list[Any] = []

    def now(self, call: Call) -> tuple[list[Any], list[Any]]:
        """The form of each value, and the inputs."""
        last = call.steady.get(self) if self._is_steady else None
        if last is not None and last[0] is call.overrides:
            return last[1], last[2]
        values = self._read(call)
        forms = []
        inputs = []
        for position, value in enumerate(values):
            # While a scheduler changes the rate, the groups' decays are mostly the same object.
            if type(value) is ByLeaf and last and last[3][position : position + 1] == [value]:
                form, own = last[1][position], last[2][position]
            else:
                form, own = self._encoded(value, call)
            forms.append(form)
            inputs.append(own)
        if self._is_steady:
            call.steady[self] = call.overrides, forms, inputs, values
        return forms, inputs

    def _encoded(self, value: Any, call: Call) -> tuple[Any, Any]:
        if type(value) is float:
            return ("number" if value else "zero"), value
        if isinstance(value, (bool, int)):
            return ("flag" if type(value) is bool else "number"), float(value)
        if isinstance(value, Fixed):
            return value, 0.0
        if isinstance(value, ByLeaf):
            return self._by_leaf([value.values.get(i, 0.0) for i in range(self._count)], call)
        device = call.target.device
        if not call.target.on_host and getattr(value, "device", None) == device:
            own = self._checked(value, device).resolve_neg().contiguous()
            return OnDevice(own.shape, own.dtype), own
        own = self._checked(value).to(torch.float64, memory_format=torch.contiguous_format)
        return (value.shape, value.dtype), own

    def _checked(self, value: Any, device: torch.device = CPU) -> Tensor:
        if type(value) not in PLAIN_TYPES or value.device != device:
            raise DeclinedError
        if value.is_complex() or value.layout != torch.strided:
            raise DeclinedError
        if not self._is_pure and needs_grad(value):
            raise DeclinedError
        return value

    def _by_leaf(self, values: list[Any], call: Call) -> tuple[Any, Any]:
        tensors = [self._checked(x) for x in values if type(x) is not float]
        zeros = leaf_set([index for index, x in enumerate(values) if type(x) is float and not x])
        if not tensors:
            return zeros, torch.tensor(values, dtype=torch.float64, device=CPU)
        if not self._is_pure:
            raise DeclinedError
        if not any(map(Tensor.dim, tensors)):
            singles = [as_tensor(x, CPU) if type(x) is float else x for x in values]
            return zeros, torch.stack(singles).to(torch.float64)
        pairs = zip(values, trees.flatten(call.updates), strict=True)
        return ByEntry(zeros), [
            None if leaf is None else _shaped_like(leaf, x) for x, leaf in pairs
        ]


def _shaped_like(leaf: Tensor, value: Number) -> Tensor:
    if isinstance(value, Tensor) and value.dim():
        return value
    return as_tensor(value, CPU).to(working_dtype(leaf)).expand(leaf.shape).contiguous()


class LabelCheck:
    """Whether a mask or a partition would route the leaves as it did.

    Args:
        place: That of its stage, and its own among that stage's `labels`.
    """

    def __init__(self, place: tuple[int, int], call: Call, indices: list[int]) -> None:
        self._stage, self._position = place
        self._structure = trees.structure(call.updates)
        paths = trees.paths(call.updates)
        self._paths = [paths[index] for index in indices]
        self._indices = indices
        self._answers = self._asked(call)

    def _asked(self, call: Call) -> Any:
        function = call.stages[self._stage].labels()[self._position].function
        if function is None:
            return None
        judged = call.updates if call.shown is None else call.shown
        flat = trees.flatten(judged if call.params is None else call.params)
        absent = list(map(operator.is_, flat, itertools.repeat(None)))
        if absent != getattr(self, "_answers", [absent])[0]:
            return absent, None
        return absent, list(map(function, self._paths, map(flat.__getitem__, self._indices)))

    def holds(self, call: Call) -> bool:
        return (
            trees.structure(call.updates) == self._structure and self._asked(call) == self._answers
        )


class ShapeCheck:
    """Whether a tree has the shapes that a program was traced for.

    Args:
        path: That of the tree in the state, or None for the updates.
        shapes: For a tree of the state, None stands for a leaf that is not looked at.
        allows_none: Whether any of the updates may be None.
    """

    def __init__(self, path: Path | None, shapes: Shapes, allows_none: bool = False) -> None:
        self._path = path
        self._shapes = shapes
        self._allows_none = allows_none

    def holds(self, call: Call) -> bool:
        found = shapes_in(call.updates if self._path is None else trees.at(call.state, self._path))
        if found == self._shapes or len(found) != len(self._shapes):
            return found == self._shapes
        pairs = zip(found, self._shapes, strict=True)
        if self._path is not None:
            return all(wanted is None or own == wanted for own, wanted in pairs)
        return self._allows_none and all(own is None or own == wanted for own, wanted in pairs)


def shapes_in(tree: Tree) -> Shapes:
    flat = trees.flatten(tree)
    return tuple(map(getattr, flat, itertools.repeat("shape"), itertools.repeat(None)))


class Reader:
    """All that a program checks and reads in Python at each step."""

    def __init__(self) -> None:
        self.checks: list[Any] = []
        self.feeds: list[Feed] = []

    def inputs(self, call: Call) -> list[Any] | None:
        """The program's inputs for a step, or None if the step is of another form."""
        # These go first, since a feed may make a collective that only this form of step has.
        for check in self.checks:
            if not check.holds(call):
                return None
        inputs: list[Any] = []
        for feed in self.feeds:
            forms, own = feed.now(call)
            if forms != feed.forms:
                return None
            inputs += own
        return inputs


def norm_across_ranks(settings: Settings, is_whole: bool, call: Call) -> list[Tensor]:
    """The two parts of the norm of the given updates, for which the ranks meet.

    If this rank's kernel then declines the step, the rules find that norm already measured. So all
    ranks make the same collectives, whichever route each takes.
    """
    if call.is_a_survey:
        return [as_tensor(1.0, call.target.device)] * 2
    leaves = call.tensors()
    present = list(leaves.tensors.values())
    # In these cases the rules would measure other tensors, or learn more from the collective.
    is_tied = is_whole and aliasing.repeats(trees.flatten(call.params), by_memory=True)
    if is_tied or not present or any(map(leaf_fault, present)) or shards.any_partial(present):
        raise DeclinedError
    norm = leaves.rounded().measured("tree", settings, with_slope=False).on(call.target.device)
    return [norm.magnitude, norm.total]
