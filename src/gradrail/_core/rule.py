"""The inside of a transformation, and the decorator that makes a factory of a function."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec

from gradrail._base.protocol import GradientTransformation, State, Tree
from gradrail._tensors import shards
from gradrail._tensors.leaves import Leaves

Arguments = ParamSpec("Arguments")

# Every public factory, by name. The name is also the key of its state and its metrics' prefix.
FACTORIES: dict[str, Callable[..., GradientTransformation]] = {}


class Rule(ABC):
    """A transformation that works on `Leaves`, so that composed rules share one of them.

    Its state is `{name: fields}`, plus `"inner"` if it wraps other rules.

    Attributes:
        inners: The rules that it wraps.
        norm_type: The p of the global norm that it takes first, which a guard can share.
        process_group: The ranks that it communicates with, beyond the leaves' meshes.
        may_fail: Whether `apply` can raise on account of the data.
        reshapes: Whether it changes the shapes of the leaves.
        has_hidden_state: Whether it remembers something outside its state.
        is_bare_guard: Whether, in a chain, it takes charge of the rules after it.
        extras: The further keyword arguments of `update` that it reads.
    """

    name = ""
    recipe: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})
    inners: tuple[Rule, ...] = ()
    norm_type: float | None = None
    process_group: Any = None
    may_fail = False
    reshapes = False
    has_hidden_state = False
    is_bare_guard = False
    extras: tuple[str, ...] = ()

    @abstractmethod
    def init(self, params: Tree) -> State:
        """The first state."""

    @abstractmethod
    def apply(self, leaves: Leaves, state: State) -> State:
        """Rewrites the leaves and returns the next state."""

    def check(self, leaves: Leaves, state: State) -> None:
        """Raises on a mistake that can be seen before any rule has written anything."""
        if not self.owns(state):
            raise self._wrong_state(state)

    def owns(self, state: State) -> bool:
        return type(state) is dict and self.name in state

    def reshape(self, leaves: Leaves) -> None:  # noqa: B027
        """Gives the leaves the shapes that `apply` would, for a step that does not run it."""

    def shortcut(self, updates: Tree, state: State) -> State | None:
        """Does a whole in-place `update` more quickly, or returns None without writing.

        A rule with a `norm_type` must decline a tree that holds NaN or inf.
        """
        return None

    def update(
        self,
        updates: Tree,
        state: State,
        *,
        params: Tree = None,
        inplace: bool = True,
        **extras: Any,
    ) -> tuple[Tree, State]:
        if extras:
            self._check_extras(extras)
        # Sharded params can call for a collective that the updates alone do not show.
        elif inplace and (params is None or not shards.in_use()):
            following = self.shortcut(updates, state)
            if following is not None:
                return updates, following
        leaves = Leaves(updates, params, inplace, extras)
        self.check(leaves, state)
        state = self.apply(leaves, state)
        return leaves.tree(), state

    def wrap(self, *inners: Rule) -> None:
        """Records the rules that this one runs, and inherits what follows from them."""
        self.inners = inners
        self.may_fail = self.may_fail or any(inner.may_fail for inner in inners)
        self.reshapes = any(inner.reshapes for inner in inners)
        self.has_hidden_state = any(inner.has_hidden_state for inner in inners)

    def guarding(self, rest: list[Rule]) -> Rule:
        """For a bare guard, the same guard around the rest of a chain."""
        raise NotImplementedError

    def walk(self) -> Iterator[Rule]:
        """This rule and all those inside it."""
        yield self
        for inner in self.inners:
            yield from inner.walk()

    def transformation(self) -> GradientTransformation:
        return GradientTransformation(self.init, self.update)

    def remade(self) -> Rule:
        """Another rule from the same factory and arguments."""
        return _remake(self.name, *self.recipe)

    def _wrong_state(self, state: State) -> Exception:
        owners = [key for key in FACTORIES if isinstance(state, dict) and key in state]
        found = f"that of another {owners[0]}" if owners else f"some other {type(state).__name__}"
        return TypeError(
            f"{self.name} needs the state that its own init returned, but got {found}. "
            f"The order of the arguments is update(updates, state)."
        )

    def _check_extras(self, extras: dict[str, Any]) -> None:
        for key in extras:
            if not any(key in rule.extras for rule in self.walk()):
                raise TypeError(f"update() got the argument {key!r}, which {self!r} does not take.")

    def __repr__(self) -> str:
        args, kwargs = self.recipe
        shown = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
        return f"{self.name}({', '.join(shown)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _remake, (self.name, *self.recipe)


def rule_of(transformation: Any) -> Rule:
    """The rule inside a transformation that one of our factories made."""
    return transformation.update.__self__


def _remake(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Rule:
    return rule_of(FACTORIES[name](*args, **kwargs))


def factory(
    make: Callable[Arguments, GradientTransformation],
) -> Callable[Arguments, GradientTransformation]:
    """Names a factory's rules after it and records their arguments, for `repr` and pickling."""
    name = make.__name__

    @functools.wraps(make)
    def named(*args: Arguments.args, **kwargs: Arguments.kwargs) -> GradientTransformation:
        transformation = make(*args, **kwargs)
        rule = rule_of(transformation)
        rule.name, rule.recipe = name, (args, kwargs)
        return transformation

    FACTORIES[name] = named
    return named
