"""The one transformation type, and how one is made."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias

from gradrail._base.trees import State, Tree
from gradrail._rule import torchopt_quirks
from gradrail._rule.foreign import Foreign
from gradrail._rule.rule import Rule
from gradrail._rule.runner import Runner
from gradrail._rule.series import Chain, Guarded
from gradrail._rule.stage import FACTORIES, Recipe, Stage
from gradrail._tensors.call import Call

Arguments = ParamSpec("Arguments")
Pair: TypeAlias = tuple[Callable[..., State], Callable[..., tuple[Tree, State]]]


class GradientTransformation(torchopt_quirks.TorchoptTransformation):
    """A pair of pure functions, accepted wherever torchopt accepts its own.

    `init(params)` returns a state, and `update(updates, state, params=None, *, inplace=True)`
    returns the new updates and the new state. Both take any optree pytree; `None` leaves pass
    through.

    With `inplace=False` nothing that was passed in is written to. With `inplace=True` the updates
    are overwritten, except for leaves where that is unsafe (autograd history, shared memory,
    inference tensors, anything under `torch.func`), which come back as new tensors.

    Examples:
        >>> init, update = gradrail.clip_by_value(1.0)
        >>> update([torch.tensor([0.5, 3.0])], init([torch.zeros(2)]))[0]
        [tensor([0.5000, 1.0000])]
    """

    __slots__ = ()

    def step(
        self, params: Tree, grads: Tree, state: State, *, inplace: bool = True, **extras: Any
    ) -> tuple[Tree, State]:
        """`update` and then `apply_updates`, fused where it can be. Returns `(params, state)`.

        In place it may overwrite `grads`. The updates are not rounded to the gradients' dtypes on
        the way, and a parameter that is listed twice counts and steps once.
        """
        runner = _runner_behind(self.update) or Runner(stage_of(self, "tx"))
        return runner.step(params, grads, state, inplace, extras)

    def chain(self, next: Pair) -> GradientTransformation:  # type: ignore[override]
        """Returns `gradrail.chain(self, next)`."""
        return chain(self, next)

    def __repr__(self) -> str:
        owner = getattr(self.update, "__self__", None)
        return super().__repr__() if owner is None else repr(owner)


def factory(
    make: Callable[Arguments, Stage | GradientTransformation],
) -> Callable[Arguments, GradientTransformation]:
    """Decorates a function that returns a `Rule`, so that it returns a transformation.

    The function's name becomes the key of the state and the prefix of the metrics. Its arguments
    are remembered for `repr`, pickling and deep copies. It may also return a `gradrail.chain`,
    whose state and metrics stay a chain's.

    Examples:
        >>> @gradrail.factory
        ... def halve():
        ...     return gradrail.Rule(lambda params: {}, lambda grads, state: (grads / 2, {}))
        >>> tx, grads = halve(), [torch.tensor([3.0])]
        >>> tx, tx.update(grads, tx.init(grads))[0]
        (halve(), [tensor([1.5000])])
    """

    @functools.wraps(make)
    def made(*args: Arguments.args, **kwargs: Arguments.kwargs) -> GradientTransformation:
        stage = make(*args, **kwargs)
        if isinstance(stage, GradientTransformation):
            stage = Chain([stage_of(stage, make.__name__)])
        if not isinstance(stage, Stage):
            raise TypeError(
                f"{make.__name__} must return a gradrail.Rule, not {type(stage).__name__}; "
                f"put any other transformation in a gradrail.chain."
            )
        if isinstance(stage, Rule) and stage.wrapped is not None:
            stage.inners = (stage_of(stage.wrapped, "inner"),)
        stage.label(Recipe(made, args, kwargs))
        return transformation_of(stage)

    made.__annotations__ = {**make.__annotations__, "return": "GradientTransformation"}
    FACTORIES.setdefault(make.__name__, made)
    return made


def transformation_of(stage: Stage) -> GradientTransformation:
    runner = Runner(stage)
    return GradientTransformation(runner.init, runner.update)


def stage_of(given: Any, name: str) -> Stage:
    """The stage for the argument `name`. torchopt's chains are opened up like ours."""
    members = torchopt_quirks.members(given)
    if members is not None:
        return Chain([stage_of(member, name) for member in members])
    if not (isinstance(given, (tuple, list)) and len(given) == 2 and all(map(callable, given))):
        if inspect.isfunction(given):
            raise TypeError(
                f"{name} is the function {given.__name__}, not a transformation; "
                f"call it, as in {given.__name__}(...)."
            )
        raise TypeError(
            f"{name} must be a transformation, an (init, update) pair, not {type(given).__name__}."
        )
    init, update = given
    runner = _runner_behind(update)
    return runner.stage if runner and _runner_behind(init) is runner else Foreign(init, update)


def _runner_behind(method: Any) -> Runner | None:
    try:  # torch.compile cannot see this attribute through getattr
        owner = method.__self__
    except AttributeError:
        return None
    return owner if isinstance(owner, Runner) else None


@factory
def chain(*transformations: Pair) -> Stage:
    """Composes gradrail's transformations, torchopt's and any `(init, update)` pair, in order.

    Nested chains are flattened, so grouping does not matter. A guard without `inner` guards
    everything after it, and shares its pass over the gradients with a clip that follows.

    Examples:
        >>> tx = gradrail.chain(
        ...     gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(1.0), torchopt.sgd(0.1)
        ... )
        >>> grads = [torch.tensor([3.0, 4.0])]
        >>> tx.update(grads, tx.init(grads))[0]
        [tensor([-0.0600, -0.0800])]
    """
    numbered = enumerate(transformations, start=1)
    return Chain([stage_of(given, f"argument {number} of chain") for number, given in numbered])


def guarding(rule: Rule, inner: Pair | None = None, *, any_norm: bool = False) -> Guarded:
    """A rule that may skip, together with what it guards, for a `factory` to return.

    Unlike a rule with `inner=`, it can also stand alone in a chain, and it takes over the
    `process_group` of what it guards.

    Args:
        rule: Its `apply` calls `keep_if_`, and is not given `inner`.
        inner: What to guard. By default that is the rest of the chain.
        any_norm: Whether any p serves the rule, so that it can share the next stage's pass.
    """
    return Guarded(rule, None if inner is None else stage_of(inner, "inner"), any_norm)


_ADDING = Runner(Chain([]))


def apply_updates(params: Tree, updates: Tree, *, inplace: bool = True) -> Tree:
    """Adds the updates to the parameters, and returns them. The sum is rounded once.

    A `None` update leaves its parameter alone, and a parameter that is listed twice moves once.

    Args:
        inplace: Overwrite the parameters, unless that would cut a graph. If an update or a
            parameter has autograd history, or under `torch.func`, the sums are new tensors.

    Examples:
        >>> gradrail.apply_updates({"w": torch.ones(2)}, {"w": torch.tensor([0.5, -1.0])})
        {'w': tensor([1.5000, 0.0000])}
    """
    call = Call(updates, params, {"chain": {}, "inner": ()}, {}, inplace)
    return _ADDING.by_key(call, "params")[0]
