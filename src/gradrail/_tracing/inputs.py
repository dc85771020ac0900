"""The arguments of one step, and how a program reads its inputs from them."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradrail._backends.choice import first_choice
from gradrail._backends.targets import NATIVE, Target
from gradrail._base import trees
from gradrail._base.checks import leaf_fault
from gradrail._base.devices import CPU
from gradrail._base.numbers import Flag, Number, as_tensor
from gradrail._base.torch_internals import PLAIN_TYPES, needs_grad, on_host_if_shared
from gradrail._base.trees import State, Tree
from gradrail._program.entries import LeafSet, leaf_set, members
from gradrail._tensors import aliasing, norms, shards
from gradrail._tensors.arithmetic import ByLeaf, working_dtype
from gradrail._tensors.call import FIRST_NORM, Call, Overrides, Settings
from gradrail._tensors.leaves import Leaves


class DeclinedError(Exception):
    """This step is not one for a program, although the next may be."""


@dataclasses.dataclass(slots=True, eq=False)
class Given:
    """The arguments of one step.

    Attributes:
        known: As in `Call`.
        factor: The two halves of a factor that is pending on the updates.
        keep: The flag of a skip that is pending on them.
        counts: As in `Call`, for stages whose `state` is only a part of the whole.
        stages: All those that take the step. A program may have been traced from others like them,
            so it finds each by its place here.
        numbers: The `numbers` of all those stages, in order.
        target: What is to run the program.
    """

    updates: Tree
    params: Tree
    state: State
    extras: dict[str, Any]
    overrides: Overrides | None
    known: dict[Any, Any]
    inplace: bool = True
    factor: Sequence[Any] = ()
    keep: Flag = True
    counts: Sequence[Tensor] = ()
    stages: Sequence[Any] = ()
    numbers: Sequence[float] = ()
    target: Target = NATIVE

    def leaves(self, routed: LeafSet | None = None) -> Leaves:
        """The updates, for what is said of them in Python."""
        whole = Leaves(self.updates, Call(self.params, extras=self.extras))
        is_whole = routed is None or routed == (1 << len(whole)) - 1
        return whole if is_whole else whole._part(members(routed or 0))

    def count(self, field: Tensor) -> Number:
        """A count of the state, as a number if the target lets the host look at it."""
        if not self.target.on_host:
            return field
        if not field.is_cpu:
            raise DeclinedError
        return on_host_if_shared(field)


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
        self, read: Callable[[Given], list[Any]], count: int, is_steady: bool, is_pure: bool
    ) -> None:
        self._is_pure = is_pure
        self._read = read
        self._count = count
        self._is_steady = is_steady
        self._last: tuple[Any, list[Any], list[Any], list[Any]] | None = None
        self.forms: list[Any] = []

    def now(self, given: Given) -> tuple[list[Any], list[Any]]:
        """The form of each value, and the inputs."""
        last = self._last
        if last is not None and last[0] is given.overrides:
            return last[1], last[2]
        values = self._read(given)
        forms = []
        inputs = []
        for position, value in enumerate(values):
            # While a scheduler changes the rate, the groups' decays are mostly the same object.
            if type(value) is ByLeaf and last and last[3][position : position + 1] == [value]:
                form, own = last[1][position], last[2][position]
            else:
                form, own = self._encoded(value, given)
            forms.append(form)
            inputs.append(own)
        if self._is_steady:
            self._last = given.overrides, forms, inputs, values
        return forms, inputs

    def _encoded(self, value: Any, given: Given) -> tuple[Any, Any]:
        if type(value) is float:
            return ("number" if value else "zero"), value
        if isinstance(value, (bool, int)):
            return ("flag" if type(value) is bool else "number"), float(value)
        if isinstance(value, Fixed):
            return value, 0.0
        if isinstance(value, ByLeaf):
            return self._by_leaf([value.values.get(i, 0.0) for i in range(self._count)], given)
        device = given.target.device
        if not given.target.on_host and getattr(value, "device", None) == device:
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

    def _by_leaf(self, values: list[Any], given: Given) -> tuple[Any, Any]:
        tensors = [self._checked(x) for x in values if type(x) is not float]
        zeros = leaf_set([index for index, x in enumerate(values) if type(x) is float and not x])
        if not tensors:
            return zeros, torch.tensor(values, dtype=torch.float64, device=CPU)
        if not self._is_pure:
            raise DeclinedError
        if not any(map(Tensor.dim, tensors)):
            singles = [as_tensor(x, CPU) if type(x) is float else x for x in values]
            return zeros, torch.stack(singles).to(torch.float64)
        pairs = zip(values, trees.flatten(given.updates), strict=True)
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

    def __init__(self, place: tuple[int, int], given: Given, indices: list[int]) -> None:
        self._stage, self._position = place
        self._structure = trees.structure(given.updates)
        paths = trees.paths(given.updates)
        self._paths = [paths[index] for index in indices]
        self._indices = indices
        self._answers = self._asked(given)

    def _asked(self, given: Given) -> Any:
        function = given.stages[self._stage].labels()[self._position].function
        if function is None:
            return None
        flat = trees.flatten(given.updates if given.params is None else given.params)
        absent = list(map(operator.is_, flat, itertools.repeat(None)))
        if absent != getattr(self, "_answers", [absent])[0]:
            return absent, None
        return absent, list(map(function, self._paths, map(flat.__getitem__, self._indices)))

    def holds(self, given: Given) -> bool:
        return (
            trees.structure(given.updates) == self._structure
            and self._asked(given) == self._answers
        )


class Reader:
    """All that a program checks and reads in Python at each step."""

    def __init__(self) -> None:
        self.checks: list[Any] = []
        self.feeds: list[Feed] = []

    def inputs(self, given: Given) -> list[Any] | None:
        """The program's inputs for a step, or None if the step is of another form."""
        # These go first, since a feed may make a collective that only this form of step has.
        for check in self.checks:
            if not check.holds(given):
                return None
        inputs: list[Any] = []
        for feed in self.feeds:
            forms, own = feed.now(given)
            if forms != feed.forms:
                return None
            inputs += own
        return inputs


def norm_across_ranks(given: Given, p: float) -> list[Tensor]:
    """Measures once for each step, so that the ranks make the same collectives on any route.

    If this rank's kernel then declines the step, its rules find the norm in `known`.
    """
    if (FIRST_NORM, p) not in given.known:
        leaves = given.leaves()
        present = list(leaves._present.values())
        # In these cases the rules would measure other tensors, or learn more from the collective.
        is_tied = aliasing.repeats(trees.flatten(given.params), by_memory=True)
        if is_tied or not present or any(map(leaf_fault, present)) or shards.any_partial(present):
            raise DeclinedError
        if not given.target.on_host:
            refusal = first_choice(given.target.name).refusal
            if not any(refusal(shards.local(leaf), True) for leaf in present):
                leaves._use(Settings(given.target.name))
        given.known[FIRST_NORM, p] = norms.measure(leaves._grouped(), "tree", p)
    norm = given.known[FIRST_NORM, p]
    if not isinstance(norm.magnitude, Tensor):
        return [as_tensor(norm.magnitude, CPU), as_tensor(norm.total, CPU)]
    if given.target.on_host:
        raise DeclinedError
    return [norm.magnitude, norm.total]
