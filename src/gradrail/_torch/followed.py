"""A transformation, and an optimizer that it was written without."""

from __future__ import annotations

from gradrail._base.trees import Path, State
from gradrail._rule.notes import Notes
from gradrail._rule.series import Series, members_below
from gradrail._rule.stage import Stage
from gradrail._tensors.tensors import Tensors


class Followed(Series):
    """Two stages in a row. Unlike in a chain, the first has the state that it has alone."""

    name = "chain"

    def __init__(self, head: Stage, rest: Stage) -> None:
        self.inners = head, rest
        self.settings = head.settings

    def init(self, params: Tensors, notes: Notes) -> State:
        head, rest = self.inners
        first = head.init(params, notes)
        return {
            self.name: {},
            "inner": (first, rest.init(head.passed_on_by_members(params), notes)),
        }

    def nested(self) -> list[tuple[Path, Stage]]:
        return [(("inner", index), stage) for index, stage in enumerate(self.inners)]

    def members(self) -> list[tuple[Path, Stage]]:
        return [member for own in self.nested() for member in members_below(*own)]

    def __repr__(self) -> str:
        return repr(self.inners[0])
