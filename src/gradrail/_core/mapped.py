"""A rule whose updates go through `map_whole`, which need not keep the rule itself from fusing.

A chain of two rules would do the same, but has another state, and checkpoints fix this one's.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from gradrail._base.trees import Path, State
from gradrail._core.rule import Rule
from gradrail._core.series import Series
from gradrail._core.stage import Recipe, Run, Stage
from gradrail._core.stretches import Stretches
from gradrail._program.program import UnfitError
from gradrail._tensors.leaves import Leaves
from gradrail._tracing.traced import Traced


class ThenMapped(Series):
    """A rule, and then a function of stacks of its updates. Its state is the rule's."""

    def __init__(self, rule: Rule, function: Callable[[Tensor], Tensor]) -> None:
        self.inners = rule, _Mapped(function)
        self.settings = self.inners[1].settings = rule.settings
        self._stretches = Stretches(self.flatten())

    def label(self, recipe: Recipe) -> None:
        super().label(recipe)
        for stage in self.inners:
            stage.label(recipe)
        self.inners[1].name = f"the end of {self.name}"

    def init(self, params: Leaves) -> State:
        return self.inners[0].init(params)

    def nested(self) -> list[tuple[Path, Stage]]:
        return [((), self.inners[0])]

    def flatten(self) -> list[Stage]:
        return list(self.inners)

    def paths(self) -> list[Path]:
        return [(), ()]

    def unpack(self, state: State) -> list[State]:
        self.fields_of(state)
        return [state, {}]

    def pack(self, states: list[State]) -> State:
        return states[0]


class _Mapped(Stage):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function = function

    def init(self, params: Leaves) -> State:
        return {}

    def plan(self, leaves: Leaves, state: State) -> Run:
        def run(leaves: Leaves) -> State:
            if leaves._keep is not False:
                leaves._use(self.settings)
                leaves._become(leaves.map_whole(self._function, stacked=True))
            return state

        return run

    def trace(self, leaves: Traced, path: Path) -> None:
        raise UnfitError("it uses map_whole")
