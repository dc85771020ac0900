"""The inside of a transformation, which runs in two phases so that an error writes nothing."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.numbers import Flag, move
from gradrail._base.trees import State
from gradrail._program.program import UPDATES, UnfitError
from gradrail._tensors.call import Settings
from gradrail._tensors.leaves import Leaves
from gradrail._tracing.traced import Traced

# The second phase: it changes the leaves and returns the next state.
Run: TypeAlias = Callable[[Leaves], State]

# The first factory of each name. That is also the key of its state and its metrics' prefix.
FACTORIES: dict[str, Callable[..., Any]] = {}

INEXACT_SKIP = (
    "cannot skip exactly under vmap, on tensors without data or in one compiled graph: the inner "
    "transformation keeps Python values (the step of torchopt's radam and adamax, the first-call "
    "flag of dampened momentum), which torch.where cannot restore. Use one whose state is all "
    "tensors, such as adam, or sgd without dampening."
)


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

    def is_built_in(self) -> bool:
        return (self.factory.__module__ or "").startswith("gradrail.")


class Stage(ABC):
    """One member of a chain. Its state is `{name: fields}`, and `"inner"` if it wraps others.

    Attributes:
        inners: The stages that it wraps.
        extras: The further keyword arguments of `update` that it reads.
        reshapes: Whether it changes the shapes of the leaves, in `plan` as well as when it runs.
        only_drops: Whether all that it changes so is to make some of them `None`.
        comes_last: Whether it takes the updates that it sees for those that the parameters get.
        needs_step: Whether its updates are right only if they reach the parameters unrounded.
        may_be_positional: Whether its state may hold a list or vector with an entry for each leaf.
    """

    name = ""
    recipe: Recipe | None = None
    settings = Settings()
    inners: tuple[Stage, ...] = ()
    extras: tuple[str, ...] = ()
    reshapes = only_drops = comes_last = needs_step = may_be_positional = False

    @abstractmethod
    def init(self, params: Leaves) -> State:
        """The first state."""

    @abstractmethod
    def plan(self, leaves: Leaves, state: State) -> Run:
        """The first phase: checks all that it can and evaluates its schedules, but writes nothing.

        The leaves are as the call got them, not as the stages before this one will leave them.
        """

    def trace(self, leaves: Traced, path: trees.Path) -> None:
        """Both phases, as part of a program that finds this stage's state at `path`."""
        raise UnfitError("it is not one of gradrail's")

    def passed_on(self, params: Leaves) -> Leaves:
        """The parameters that the stages after this one need a state for."""
        return params

    def flatten(self) -> list[Stage]:
        """The stages to run one after another, in place of this one, at the end of a chain."""
        return [self]

    def paths(self) -> list[trees.Path]:
        """Where the state of each stage in `flatten` is, within this one's."""
        return [()]

    def unpack(self, state: State) -> list[State]:
        """The state of each stage in `flatten`."""
        return [state]

    def pack(self, states: list[State]) -> State:
        """The inverse of `unpack`."""
        return states[0]

    def walk(self) -> Iterator[Stage]:
        """This stage and all those inside it."""
        yield self
        for inner in self.inners:
            yield from inner.walk()

    def nested(self) -> list[tuple[trees.Path, Stage]]:
        """The stages that it wraps, each with the keys that lead from its state to theirs."""
        return [(("inner",), inner) for inner in self.inners]

    def recipes(self) -> Iterator[Recipe]:
        """The calls of factories that made this stage and those inside it."""
        yield from [self.recipe] if self.recipe else []
        for inner in self.inners:
            yield from inner.recipes()

    def located(self) -> Iterator[tuple[trees.Path, Stage]]:
        """This stage and those that it wraps, however deeply, each with the path of its state."""
        yield (), self
        for outer, inner in self.nested():
            yield from (((*outer, *path), stage) for path, stage in inner.located())

    def reach(self, params: Leaves) -> Iterator[tuple[Stage, Leaves]]:
        """This stage and all those inside it, each with the parameters that it is for."""
        yield self, params
        for inner in self.inners:
            yield from inner.reach(params)
            for stage in inner.flatten():
                params = stage.passed_on(params)

    def has_a_rate(self) -> bool:
        """Whether it is known to turn the gradients downhill."""
        return False

    def may_descend(self) -> bool:
        """False if its updates are known to point uphill wherever it is given gradients."""
        return self.has_a_rate()

    def surely_descends(self) -> bool:
        """Whether every leaf that it is given meets a stage that `may_descend`."""
        return self.may_descend() or any(inner.surely_descends() for inner in self.inners)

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

    def is_built_in(self) -> bool:
        """Whether a factory of ours made it. A user's may have the same name."""
        return self.recipe is not None and self.recipe.is_built_in()

    def label(self, recipe: Recipe) -> None:
        self.name, self.recipe = recipe.factory.__name__, recipe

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


class Planned(NamedTuple):
    """A stage's second phase, and how many of the call's `holds` that will let go."""

    run: Run
    holds: int


def plan_each(stages: Sequence[Stage], leaves: Leaves, states: list[State]) -> list[Planned]:
    planned = []
    for stage, state in zip(stages, states, strict=True):
        before = leaves._call.holds
        run = stage.plan(leaves, state)
        planned.append(Planned(run, leaves._call.holds - before))
    return planned


def trace_each(stages: Sequence[Stage], paths: Sequence[trees.Path], leaves: Traced) -> None:
    link = leaves.link
    for position, (stage, path) in enumerate(zip(stages, paths, strict=True)):
        before = leaves.entry
        try:
            stage.trace(leaves, path)
            if leaves.entry is before:
                link.watchers.add(stage)
        except UnfitError as error:
            error.position = position
            if link.barriers is None:
                raise
            link.barriers[stage] = str(error)
            leaves.become(leaves.like(link.program.load(UPDATES)))


def unless_skipped(keep: Flag, new: State, old: State) -> State:
    """The new state, or the old one where a skip is pending that the host may not look at."""
    if isinstance(keep, bool):
        return new if keep else old
    news, olds = trees.flatten(new), trees.flatten(old)
    if len(news) != len(olds):
        raise RuntimeError(INEXACT_SKIP)
    return trees.rebuild(new, [_select(keep, *pair) for pair in zip(news, olds, strict=True)])


def _select(keep: Tensor, new: object, old: object) -> object:
    # An entry that has become None, as for a leaf without a gradient, cannot be selected.
    if new is old or new is None:
        return old
    if isinstance(new, Tensor) and isinstance(old, Tensor):
        return torch.where(move(keep, new.device), new, old)
    if type(new) is not type(old) or new != old:
        raise RuntimeError(INEXACT_SKIP)
    return old
