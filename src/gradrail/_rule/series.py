"""Stages that run one after another. They differ only in how their states nest."""

from __future__ import annotations

import copy
from collections.abc import Iterator

from gradrail._base.trees import Path, State
from gradrail._rule.context import Context, Flow, Row
from gradrail._rule.notes import Notes
from gradrail._rule.rule import Rule
from gradrail._rule.stage import Recipe, Stage
from gradrail._tensors.tensors import Tensors

# Each guard holds the rest of its chain, and Python can follow only so many levels of states.
_MOST_GUARDS = 100


class Series(Stage):
    """It does nothing itself, so a row holds its members in its place."""

    def apply(self, context: Context, flow: Flow, path: Path) -> Flow:
        return context.run(self.row(path), flow)

    def row(self, path: Path) -> Row:
        return [own for keys, stage in self.members() for own in stage.row((*path, *keys))]


def members_below(keys: Path, stage: Stage) -> list[tuple[Path, Stage]]:
    """Those of a stage whose state is under some keys."""
    return [((*keys, *path), member) for path, member in stage.members()]


class Guarded(Series):
    """A rule that may skip, with the state of what it guards inside its own.

    Args:
        inner: What it guards. If that is None, a chain supplies all that comes after it.
        any_norm: Whether any p serves the rule, so that it can share the next stage's pass.
    """

    skips = True

    def __init__(self, rule: Rule, inner: Stage | None, any_norm: bool) -> None:
        self.rule = copy.copy(rule)
        self.rule.skips = True
        self.inner = inner
        self.any_norm = any_norm
        self.name = rule.name
        self.settings = rule.settings
        self.inners = (self.rule,) if inner is None else (self.rule, inner)
        if inner is not None:
            # A rank that skipped alone would leave the others waiting in a later collective.
            groups = [stage.settings.process_group for stage in self.walk()]
            self.settings = self.rule.settings = rule.settings._replace(
                process_group=next((group for group in groups if group is not None), None),
                norm_type=(inner if any_norm else rule).settings.norm_type,
            )

    def label(self, recipe: Recipe) -> None:
        super().label(recipe)
        self.rule.label(recipe)

    def init(self, params: Tensors, notes: Notes) -> State:
        own = self.rule.init(params, notes)
        return {**own, "inner": self.inner.init(params, notes) if self.inner else {}}

    def nested(self) -> list[tuple[Path, Stage]]:
        return [(("inner",), self.inner)] if self.inner else []

    def members(self) -> list[tuple[Path, Stage]]:
        return [((), self.rule), *(members_below(("inner",), self.inner) if self.inner else ())]

    def may_descend(self) -> bool:
        return self.rule.may_descend()


class Chain(Series):
    """Stages in a row.

    Attributes:
        stages: Those that it was given, with nested chains opened up. In `inners`, a guard without
            `inner` holds those after it.
    """

    name = "chain"
    stages: list[Stage]

    def __init__(self, given: list[Stage]) -> None:
        self._given = given
        stages = [x for each in given for x in (each.stages if isinstance(each, Chain) else [each])]
        if sum(isinstance(x, Guarded) and x.inner is None for x in stages) > _MOST_GUARDS:
            raise ValueError(
                f"a chain can hold up to {_MOST_GUARDS} guards; one guards all after it."
            )
        self.stages = stages
        self.inners = tuple(stages)
        for index, stage in enumerate(stages):
            if isinstance(stage, Guarded) and stage.inner is None:
                rest = Chain(stages[index + 1 :]) if stages[index + 1 :] else None
                self.inners = (*stages[:index], Guarded(stage.rule, rest, stage.any_norm))
                break
        if stages:
            self.settings = self.inners[0].settings

    def label(self, recipe: Recipe) -> None:
        self.recipe = recipe  # whatever it is called, its state is a chain's

    def recipes(self) -> Iterator[Recipe]:
        yield from [self.recipe] if self.recipe else []
        for stage in self._given:  # the chains among which have been opened up
            yield from stage.recipes()

    def init(self, params: Tensors, notes: Notes) -> State:
        states = []
        for stage in self.inners:
            states.append(stage.init(params, notes))
            params = stage.passed_on(params)
        return {"chain": {}, "inner": tuple(states)}

    def nested(self) -> list[tuple[Path, Stage]]:
        return [(("inner", index), stage) for index, stage in enumerate(self.inners)]

    def members(self) -> list[tuple[Path, Stage]]:
        nested = self.nested()
        return [*nested[:-1], *members_below(*nested[-1])] if nested else []

    def check_state(self, state: State) -> None:
        self.fields_of(state)
        if len(state["inner"]) != len(self.inners):
            raise TypeError(
                f"this chain has {len(self.inners)} stages, but got the state of one with "
                f"{len(state['inner'])}; use the state that its own init returned."
            )
        super().check_state(state)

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
