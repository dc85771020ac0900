"""What a step hands back to whoever has asked for it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradrail._base.numbers import Flag
from gradrail._base.trees import State, Tree
from gradrail._program.entries import LeafSet
from gradrail._program.tape import mapped
from gradrail._tensors.grouping import Present
from gradrail._tensors.presence import Presence


@dataclasses.dataclass(frozen=True)
class Hole:
    """Stands for a value that is only known at a step, by its place in a list of them."""

    place: int
    is_a_flag: bool


def with_holes(presence: Presence, weight: Any, values: list[Any]) -> Any:
    """The form of what a flow has beside its updates. It appends the values of the holes."""

    def hole(part: Any) -> Any:
        if not isinstance(part, (Tensor, float)):
            return part
        place = next((place for place, x in enumerate(values) if x is part), len(values))
        values[place : place + 1] = [part]
        return Hole(place, part is not weight)

    return mapped(hole, (presence, weight))


def filled_in(form: Any, values: Sequence[Any]) -> tuple[Presence, Any]:
    """The inverse of `with_holes`. A kernel on the host gives a flag as a number."""

    def value(part: Any) -> Any:
        if not isinstance(part, Hole):
            return part
        own = values[part.place]
        return bool(own) if part.is_a_flag and not isinstance(own, Tensor) else own

    return mapped(value, form)


@dataclasses.dataclass(slots=True, eq=False)
class Ending:
    """What all the steps of one program have in common.

    Attributes:
        leaves: Those that are not frozen.
        form: As `with_holes` gives it.
        exports: Where the stages' own exports start among the values.
        seen: The leaves that any rule has been given.
        passing: Those that none has, and that get no new tensors although the others do.
        is_every_leaf: Whether none is frozen.
        is_unchanged: Whether the updates are the very value that the stages were given.
        is_unrounded: Whether they have ceased to be rounded to the gradients' dtypes.
    """

    leaves: LeafSet
    form: Any
    exports: int
    seen: LeafSet = 0
    passing: LeafSet = 0
    is_every_leaf: bool = False
    is_unchanged: bool = False
    is_unrounded: bool = False


class Outcome:
    """A step that has been taken.

    Attributes:
        values: Whether it was applied, then those for the holes of the `ending`, then the exports.
        news: The updates, if a program has put them in new tensors for later stages.
        tree: The parameters or else the updates, if those may be other tensors than the call's.
    """

    news: Present | None = None
    tree: Tree = None
    has_a_tree = False

    def __init__(self, state: State, values: Sequence[Any], ending: Ending) -> None:
        self.state = state
        self.values = values
        self.ending = ending

    def with_tree(self, tree: Tree) -> Outcome:
        self.tree = tree
        self.has_a_tree = True
        return self

    @property
    def applied(self) -> Flag:
        """Whether any leaf has taken part to the end."""
        return self.values[0]

    @property
    def exports(self) -> Sequence[Any]:
        return self.values[self.ending.exports :]

    @property
    def presence(self) -> Presence:
        return filled_in(self.ending.form, self.values)[0]
