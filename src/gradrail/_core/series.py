"""Stages that run one after another: a chain, and a guard with what it guards.

Both run as one flat list. They differ only in how their states nest, which checkpoints fix.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator

from gradrail._base.trees import Path, State
from gradrail._core.rule import Rule
from gradrail._core.stage import Recipe, Run, Stage, plan_each, trace_each
from gradrail._core.stretches import Stretches
from gradrail._tensors.leaves import Leaves
from gradrail._tracing.traced import Traced

# Each guard holds the rest of its chain, and Python can follow only so many levels of states.
_MOST_GUARDS = 100


class Series(Stage):
    """A skip reaches to its end, and turns into zeros there."""

    _stretches: Stretches

    def plan(self, leaves: Leaves, state: State) -> Run:
        olds = self.unpack(state)
        planned = plan_each(self.flatten(), leaves, olds)

        def run(leaves: Leaves) -> State:
            outer = leaves._keep
            states = self._stretches.run(planned, leaves, olds, "inner")
            leaves._end_skip(outer)
            return self.pack(states)

        return run

    def trace(self, leaves: Traced, path: Path) -> None:
        outer = leaves.keep
        self.unpack(leaves.link.state_at(path))  # which checks it
        trace_each(self.flatten(), [(*path, *own) for own in self.paths()], leaves)
        leaves.end_skip(outer)


class Guarded(Series):
    """A rule that may skip, and what it guards. Without `inner`, a chain supplies that.

    Args:
        any_norm: Whether any p serves the rule, so that it can share the next stage's pass.
    """

    def __init__(self, rule: Rule, inner: Stage | None, any_norm: bool) -> None:
        self.rule, self.inner, self.any_norm = copy.copy(rule), inner, any_norm
        self.name, self.settings = rule.name, rule.settings
        self.inners = (self.rule,) if inner is None else (self.rule, inner)
        if inner is not None:
            # A rank that skipped alone would leave the others waiting in a later collective.
            groups = [stage.settings.process_group for stage in self.walk()]
            self.settings = self.rule.settings = rule.settings._replace(
                process_group=next((group for group in groups if group is not None), None),
                norm_type=(inner if any_norm else rule).settings.norm_type,
            )
        self._stretches = Stretches(self.flatten())

    def label(self, recipe: Recipe) -> None:
        super().label(recipe)
        self.rule.label(recipe)

    def init(self, params: Leaves) -> State:
        return {**self.rule.init(params), "inner": self.inner.init(params) if self.inner else {}}

    def nested(self) -> list[tuple[Path, Stage]]:
        return [(("inner",), self.inner)] if self.inner else []

    def flatten(self) -> list[Stage]:
        return [self.rule, *(self.inner.flatten() if self.inner else ())]

    def paths(self) -> list[Path]:
        return [(), *(("inner", *path) for path in (self.inner.paths() if self.inner else ()))]

    def unpack(self, state: State) -> list[State]:
        self.fields_of(state)
        return [state, *(self.inner.unpack(state["inner"]) if self.inner else ())]

    def pack(self, states: list[State]) -> State:
        return {**states[0], "inner": self.inner.pack(states[1:]) if self.inner else {}}


class Chain(Series):
    """Stages in a row.

    Attributes:
        members: The stages, with nested chains opened up. In `inners`, a guard without `inner`
            holds those after it.
    """

    name = "chain"
    members: list[Stage]

    def __init__(self, given: list[Stage]) -> None:
        self._given = given
        members = [
            x for each in given for x in (each.members if isinstance(each, Chain) else [each])
        ]
        if sum(isinstance(x, Guarded) and x.inner is None for x in members) > _MOST_GUARDS:
            raise ValueError(
                f"a chain can hold up to {_MOST_GUARDS} guards; one guards all after it."
            )
        self.members = members
        self.inners = tuple(members)
        for index, member in enumerate(members):
            if isinstance(member, Guarded) and member.inner is None:
                rest = Chain(members[index + 1 :]) if members[index + 1 :] else None
                self.inners = (*members[:index], Guarded(member.rule, rest, member.any_norm))
                break
        if members:
            self.settings = self.inners[0].settings
        self._stretches = Stretches(self.flatten())

    def label(self, recipe: Recipe) -> None:
        self.recipe = recipe  # whatever it is called, its state is a chain's

    def recipes(self) -> Iterator[Recipe]:
        yield from [self.recipe] if self.recipe else []
        for stage in self._given:  # the chains among which have been opened up
            yield from stage.recipes()

    def init(self, params: Leaves) -> State:
        states = []
        for stage in self.inners:
            states.append(stage.init(params))
            params = stage.passed_on(params)
        return {"chain": {}, "inner": tuple(states)}

    def nested(self) -> list[tuple[Path, Stage]]:
        return [(("inner", index), stage) for index, stage in enumerate(self.inners)]

    def flatten(self) -> list[Stage]:
        return [*self.inners[:-1], *self.inners[-1].flatten()] if self.inners else []

    def paths(self) -> list[Path]:
        paths: list[Path] = [("inner", index) for index in range(len(self.inners))]
        return [*paths[:-1], *((*paths[-1], *x) for x in self.inners[-1].paths())] if paths else []

    def unpack(self, state: State) -> list[State]:
        self.fields_of(state)
        states = state["inner"]
        if len(states) != len(self.inners):
            raise TypeError(
                f"this chain has {len(self.inners)} stages, but got the state of one with "
                f"{len(states)}; use the state that its own init returned."
            )
        return [*states[:-1], *self.inners[-1].unpack(states[-1])] if states else []

    def pack(self, states: list[State]) -> State:
        last = len(self.inners) - 1
        inner = (*states[:last], self.inners[last].pack(states[last:])) if self.inners else ()
        return {"chain": {}, "inner": inner}

    def __repr__(self) -> str:
        return super().__repr__() if self._is_named() else f"chain({', '.join(self._shown())})"

    def _is_named(self) -> bool:
        return self.recipe is not None and self.recipe.factory.__name__ != "chain"

    def _shown(self) -> list[str]:
        shown = []
        for stage in self._given:
            opened = isinstance(stage, Chain) and not stage._is_named()
            shown += stage._shown() if isinstance(stage, Chain) and opened else [repr(stage)]
        return shown
