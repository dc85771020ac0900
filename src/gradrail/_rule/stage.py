"""One member of a chain."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from gradrail._base.trees import Path, State
from gradrail._rule.context import Context, Flow, Row
from gradrail._rule.notes import Notes
from gradrail._tensors.origin import Settings
from gradrail._tensors.tensors import Tensors

# The first factory of each name. That is also the key of its state and its metrics' prefix.
FACTORIES: dict[str, Callable[..., Any]] = {}


class Recipe(NamedTuple):
    """The call of a factory that made a stage."""

    factory: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def arguments(self) -> dict[str, Any]:
        """Each argument by name, with the defaults."""
        bound = inspect.signature(self.factory).bind(*self.args, **self.kwargs)
        bound.apply_defaults()
        return bound.arguments


class Stage(ABC):
    """Its state is `{name: fields}`, and has an `"inner"` too if it wraps others.

    Attributes:
        inners: The stages that it wraps.
        extras: The further keyword arguments of `update` that it reads.
        barrier: Why no program can hold it, whatever the tensors are, or else None.
        skips: Whether it is known to skip bad steps.
        watches: Whether it changes nothing, and is to see the steps that a `GradScaler` skips.
        waits: Whether it reads a tensor where it can, which no program on a device can do.
        is_lazy: Whether the stages inside see only the rows that a sparse gradient lists.
        needs_all_rows: Whether it is known to be wrong on only those.
        reshapes: Whether it changes the shapes of the leaves.
        comes_last: Whether it takes the updates that it sees for those that the parameters get.
        needs_step: Whether its updates are right only if they reach the parameters unrounded.
        rounds_its_input: Whether it gains nothing from updates that are wider than the gradients.
        may_be_positional: Whether its state may hold a list or vector with an entry for each leaf.
    """

    name = ""
    recipe: Recipe | None = None
    settings = Settings()
    inners: tuple[Stage, ...] = ()
    extras: tuple[str, ...] = ()
    barrier: str | None = None
    skips = False
    watches = False
    waits = False
    is_lazy = False
    needs_all_rows = False
    reshapes = False
    comes_last = False
    needs_step = False
    rounds_its_input = False
    may_be_positional = False

    @abstractmethod
    def init(self, params: Tensors, notes: Notes) -> State:
        """The first state."""

    @abstractmethod
    def apply(self, context: Context, flow: Flow, path: Path) -> Flow:
        """Takes a step, on tensors or on stand-ins. Its state is at `path`."""

    def check(self, context: Any, flow: Flow, path: Path) -> Flow:
        """Raises on a mistake before any stage has run. It passes on the forms of its updates.

        A stage that only routes leaves can do that by its `apply`, since the `context` then checks
        the stages inside in place of running them.
        """
        return self.apply(context, flow, path)

    def check_state(self, state: State) -> None:
        """That a state was made by this stage's `init`, as far as its containers show."""
        self.fields_of(state)
        for path, inner in self.nested():
            own = state
            for key in path:
                own = own[key]
            inner.check_state(own)

    # The stages inside

    def row(self, path: Path) -> Row:
        """The stages that take its step one after another, given the path of its state."""
        return [(self, path)]

    def members(self) -> list[tuple[Path, Stage]]:
        """Those that it would add to a chain, with the keys that lead to their states."""
        return [((), self)]

    def walk(self) -> Iterator[Stage]:
        """This stage and all those inside it."""
        yield self
        for inner in self.inners:
            yield from inner.walk()

    def nested(self) -> list[tuple[Path, Stage]]:
        """The stages that it wraps, each with the keys that lead from its state to theirs."""
        return [(("inner",), inner) for inner in self.inners]

    def recipes(self) -> Iterator[Recipe]:
        """The calls of factories that made this stage and those inside it."""
        yield from [self.recipe] if self.recipe else []
        for inner in self.inners:
            yield from inner.recipes()

    def located(self) -> Iterator[tuple[Path, Stage]]:
        """This stage and those that it wraps, however deeply, each with the path of its state."""
        yield (), self
        for outer, inner in self.nested():
            yield from (((*outer, *path), stage) for path, stage in inner.located())

    def reach(self, params: Tensors, path: Path = ()) -> Iterator[tuple[Stage, Tensors, Path]]:
        """As `located`, with the parameters that each stage is for."""
        yield self, params, path
        for keys, inner in self.nested():
            yield from inner.reach(params, (*path, *keys))
            params = inner.passed_on_by_members(params)

    def passed_on(self, params: Tensors) -> Tensors:
        """The parameters that the stages after this one need a state for."""
        return params

    def passed_on_by_members(self, params: Tensors) -> Tensors:
        for _, stage in self.members():
            params = stage.passed_on(params)
        return params

    # What is known of it before any step

    def has_a_rate(self) -> bool:
        """Whether it is known to turn the gradients downhill."""
        return False

    def may_descend(self) -> bool:
        """False if its updates are known to point uphill wherever it is given gradients."""
        return self.has_a_rate()

    def surely_descends(self) -> bool:
        """Whether every leaf that it is given meets a stage that `may_descend`."""
        return self.may_descend() or any(inner.surely_descends() for inner in self.inners)

    def has_moments(self, state: State, params: Tensors) -> bool:
        """Whether a bad gradient would spoil its state."""
        return False

    def tensors(self) -> list[Tensor]:
        """Those that it was given as hyperparameters."""
        return []

    def labels(self) -> list[Any]:
        """Its masks and other `Labels`."""
        return []

    def numbers(self) -> dict[str, float]:
        """Its constant hyperparameters that are no part of its `signature`."""
        return {}

    def signature(self) -> tuple[Hashable, ...]:
        """Equal for two stages if a program that was traced from one can serve the other.

        It leaves out the stages inside, and whatever a program reads or checks at each step.
        """
        labels = [own.signature() for own in self.labels()]
        return type(self), self.name, self.settings, len(self.inners), *labels

    def label(self, recipe: Recipe) -> None:
        self.name = recipe.factory.__name__
        self.recipe = recipe

    def fields_of(self, state: State) -> Any:
        """This stage's own part of a state, once that is known to be its state."""
        if type(state) is not dict or self.name not in state:
            raise self.wrong_state(state)
        return state[self.name]

    def wrong_state(self, state: State) -> Exception:
        owners = [key for key in FACTORIES if isinstance(state, dict) and key in state]
        found = f"that of another {owners[0]}" if owners else f"some other {type(state).__name__}"
        return TypeError(
            f"{self.name} needs the state that its own init returned, but got {found}. "
            f"The order of the arguments is update(updates, state) or step(params, grads, state)."
        )

    def __repr__(self) -> str:
        if self.recipe is None:
            return super().__repr__()
        factory, args, kwargs = self.recipe
        shown = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
        return f"{factory.__name__}({', '.join(shown)})"


class Stateless(Stage):
    """One that the engine adds to a row. It has no state, and nothing to check."""

    def init(self, params: Tensors, notes: Notes) -> State:
        return {}

    def check_state(self, state: State) -> None:
        pass

    def check(self, context: Any, flow: Flow, path: Path) -> Flow:
        return flow
