"""The one transformation type, how one is made, and the route that each `update` takes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias

from gradrail._base.trees import State, Tree
from gradrail._core import fusion, torchopt_quirks
from gradrail._core.foreign import Foreign
from gradrail._core.series import Chain
from gradrail._core.stage import FACTORIES, Recipe, Stage, plan_each
from gradrail._tensors import shards
from gradrail._tensors.call import Call
from gradrail._tensors.leaves import Leaves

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

    def chain(self, next: Pair) -> GradientTransformation:  # type: ignore[override]
        """Returns `gradrail.chain(self, next)`."""
        return chain(self, next)

    def __repr__(self) -> str:
        owner = getattr(self.update, "__self__", None)
        return super().__repr__() if owner is None else repr(owner)


class Runner:
    """A stage at the top level, whose `init` and `update` take trees.

    Args:
        attached: Whether it serves a torch optimizer, to which a skip must give `None` and leave
            the gradients as they are.
    """

    def __init__(self, stage: Stage, attached: bool = False) -> None:
        self.stage, self._attached, stages = stage, attached, stage.flatten()
        self.extras = {name for inner in stage.walk() for name in inner.extras}
        self._reshapes = any(inner.reshapes for inner in stage.walk())
        count, self._fused = fusion.match([] if attached else stages)
        self._start, self._rest = stages[:count], stages[count:]

    def init(self, params: Tree) -> State:
        return self.stage.init(Leaves(params, Call(root="params")))

    def update(
        self,
        updates: Tree,
        state: State,
        params: Tree = None,
        *,
        inplace: bool = True,
        **extras: Any,
    ) -> tuple[Tree, State]:
        for name in extras:
            if name not in self.extras:
                raise TypeError(
                    f"update() got the argument {name!r}, which {self!r} does not take."
                )
        states = self.stage.unpack(state)
        # Sharded parameters can call for a collective that the updates alone do not show.
        fused = self._fused if inplace and not shards.any_in(params) else None
        if fused and not self._rest:
            if fused(updates, states) is not None:
                return updates, self.stage.pack(states)
            fused = None

        root = "grads" if self._attached else "updates"
        leaves = Leaves(updates, Call(params, inplace, extras, root, self._attached))
        # The rest is planned first, because a kernel writes as soon as it has accepted.
        done = len(self._start)
        runs = plan_each(self._rest, self._to_plan_on(leaves), states[done:])
        keep = fused(updates, states) if fused and not leaves._call.holds else None
        if keep is None:
            runs, done = plan_each(self._start, leaves, states[:done]) + runs, 0
        else:
            leaves._keep, leaves._grouping = keep, None
        states[done:] = [run(leaves) for run in runs]
        return leaves._finish(), self.stage.pack(states)

    def _to_plan_on(self, leaves: Leaves) -> Leaves:
        """The leaves, or a second object for them if planning will change their shapes."""
        if not self._reshapes:
            return leaves
        leaves._grouped()  # which checks them
        return leaves._like(leaves._present, fresh=False)

    def __repr__(self) -> str:
        return repr(self.stage)

    def __reduce__(self) -> tuple[Any, ...]:
        recipe = self.stage.recipe
        if recipe is None:
            raise TypeError(f"only what a factory made can be copied, not {self!r}.")
        # A built-in factory goes by its public name, which does not change when files move.
        maker = self.stage.name if recipe.is_built_in() else recipe.factory
        return _remake, (maker, recipe.args, recipe.kwargs)


def _remake(maker: str | Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return (FACTORIES[maker] if isinstance(maker, str) else maker)(*args, **kwargs).update.__self__


def factory(make: Callable[Arguments, Stage]) -> Callable[Arguments, GradientTransformation]:
    """Decorates a function that returns a `Rule`, so that it returns a transformation.

    The function's name becomes the key of the state and the prefix of the metrics. Its arguments
    are remembered for `repr`, pickling and deep copies.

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
        if not isinstance(stage, Stage):
            raise TypeError(
                f"{make.__name__} must return a gradrail.Rule, not {type(stage).__name__}."
            )
        stage.label(Recipe(made, args, kwargs))
        runner = Runner(stage)
        return GradientTransformation(runner.init, runner.update)

    made.__annotations__ = {**make.__annotations__, "return": "GradientTransformation"}
    FACTORIES.setdefault(make.__name__, made)
    return made


def stage_of(given: Any, name: str) -> Stage:
    """The stage for the argument `name`. torchopt's chains are opened up like ours."""
    members = torchopt_quirks.members(given)
    if members is not None:
        return _chained([stage_of(member, name) for member in members])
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
    owner = getattr(update, "__self__", None)
    if isinstance(owner, Runner) and init == owner.init:
        return owner.stage
    return Foreign(init, update)


def _chained(stages: list[Stage]) -> Chain:
    return Chain(
        [x for stage in stages for x in (stage.members if isinstance(stage, Chain) else [stage])]
    )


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
    return _chained([stage_of(given, f"argument {number} of chain") for number, given in numbered])
