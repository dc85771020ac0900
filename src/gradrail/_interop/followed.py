"""A transformation, and an optimizer that it was written without."""

from __future__ import annotations

from gradrail._base.trees import Path, State
from gradrail._core.series import Series
from gradrail._core.stage import Stage
from gradrail._core.stretches import Stretches
from gradrail._tensors.leaves import Leaves


class Followed(Series):
    """Two stages in a row. Unlike in a chain, a guard that wraps the first reaches the second."""

    name = "chain"

    def __init__(self, head: Stage, rest: Stage) -> None:
        self.inners = head, rest
        self.settings = head.settings
        self._split = len(head.flatten())
        self._stretches = Stretches(self.flatten())

    def init(self, params: Leaves) -> State:
        head, rest = self.inners
        first = head.init(params)
        for stage in head.flatten():
            params = stage.passed_on(params)
        return {self.name: {}, "inner": (first, rest.init(params))}

    def nested(self) -> list[tuple[Path, Stage]]:
        return [(("inner", index), stage) for index, stage in enumerate(self.inners)]

    def flatten(self) -> list[Stage]:
        return [stage for own in self.inners for stage in own.flatten()]

    def paths(self) -> list[Path]:
        return [(*outer, *path) for outer, own in self.nested() for path in own.paths()]

    def unpack(self, state: State) -> list[State]:
        head, rest = self.inners
        return [*head.unpack(state["inner"][0]), *rest.unpack(state["inner"][1])]

    def pack(self, states: list[State]) -> State:
        head, rest = self.inners
        inner = head.pack(states[: self._split]), rest.pack(states[self._split :])
        return {self.name: {}, "inner": inner}

    def __repr__(self) -> str:
        return repr(self.inners[0])


def refuse_accumulation(head: Stage, name: str) -> None:
    if any(stage.is_built_in() and stage.name == "accumulate" for stage in head.walk()):
        raise ValueError(
            f"{name} holds accumulate, so the optimizer after it would step on the zeros between "
            f"two means; use gradrail.attach(optimizer, accumulate(...)), which withholds the step."
        )
