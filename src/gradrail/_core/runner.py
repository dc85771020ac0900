"""The route that each `update` and `step` takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradrail._base.trees import State, Tree
from gradrail._core import fusion
from gradrail._core.fused_optimizer import Ending
from gradrail._core.series import run_each
from gradrail._core.stage import FACTORIES, Stage, plan_each
from gradrail._tensors import shards
from gradrail._tensors.applying import Target
from gradrail._tensors.call import Call, Overrides
from gradrail._tensors.leaves import Leaves


class Runner:
    """A stage at the top level, whose `init`, `update` and `step` take trees.

    Args:
        attached: Whether it serves a torch optimizer, to which a skip must give `None` and leave
            the gradients as they are.
    """

    def __init__(self, stage: Stage, attached: bool = False) -> None:
        self.stage, self._attached, stages = stage, attached, stage.flatten()
        self.extras = {name for inner in stage.walk() for name in inner.extras}
        self._reshapes = any(inner.reshapes for inner in stage.walk())
        count, self._clip = fusion.match_clip([] if attached else stages)
        self._start, self._rest = stages[:count], stages[count:]
        self._optimizer = fusion.match_optimizer(stages)
        is_whole = self._optimizer and self._optimizer.covers_all and not attached
        self._whole = self._optimizer if is_whole else None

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
        if extras:
            self._check_extras(extras)
        states = self.stage.unpack(state)
        # Sharded parameters can call for a collective that the updates alone do not show.
        may_fuse = inplace and not shards.any_in(params)
        if may_fuse and self._clip and not self._rest:
            if self._clip(updates, states) is not None:
                return updates, self.stage.pack(states)
            may_fuse = False
        if may_fuse and self._whole and self._whole.on_trees(updates, params, states, False, None):
            return updates, self.stage.pack(states)

        root = "grads" if self._attached else "updates"
        leaves = Leaves(updates, Call(params, inplace, extras, root, self._attached))
        self._run(leaves, states, may_fuse, None)
        return leaves._finish(), self.stage.pack(states)

    def step(
        self,
        params: Tree,
        grads: Tree,
        state: State,
        inplace: bool,
        extras: dict[str, Any],
        overrides: Overrides | None = None,
    ) -> tuple[Tree, State]:
        if extras:
            self._check_extras(extras)
        following = self.fused_step(params, grads, state, overrides) if inplace else None
        if following is not None:
            return params, following

        states, target = self.stage.unpack(state), Target(params, grads, "grads", inplace)
        leaves = Leaves(target.updates, Call(params, inplace, extras, "grads", False, overrides))
        self._run(leaves, states, inplace and not shards.any_in(params), target)
        if leaves._keep is False and inplace:
            return params, self.stage.pack(states)
        leaves._end_skip(True)
        if leaves._factor is not None:
            leaves._wide()
        leaves._settle(narrow=False)
        return target.add(leaves), self.stage.pack(states)

    def fused_step(
        self, params: Tree, grads: Tree, state: State, overrides: Overrides | None
    ) -> State:
        """The next state if one kernel took the whole step in place, and otherwise None."""
        if self._whole is None or shards.any_in(params):
            return None
        states = self.stage.unpack(state)
        done = self._whole.on_trees(grads, params, states, True, overrides)
        return self.stage.pack(states) if done else None

    def _run(
        self, leaves: Leaves, states: list[State], may_fuse: bool, target: Target | None
    ) -> None:
        """Plans the stages, runs them, and replaces each state by the next."""
        # The rest is planned first, because a kernel writes as soon as it has accepted.
        done, planned = len(self._start), self._to_plan_on(leaves)
        runs = plan_each(self._rest, planned, states[done:])
        if target:
            planned._grouped()  # which checks them
            target.check(planned)
        clip = self._clip if may_fuse and not leaves._call.holds else None
        keep = clip(leaves._tree, states) if clip else None
        if keep is None:
            runs, done = plan_each(self._start, leaves, states[:done]) + runs, 0
        else:
            leaves._keep, leaves._grouping = keep, None
        ending: Ending = "update" if target is None else "step"
        states[done:] = run_each(runs, leaves, states[done:], self._optimizer, ending)

    def _check_extras(self, extras: dict[str, Any]) -> None:
        for name in extras:
            if name not in self.extras:
                raise TypeError(
                    f"update() got the argument {name!r}, which {self!r} does not take."
                )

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
        maker = recipe.factory.__name__ if recipe.is_built_in() else recipe.factory
        return _remake, (maker, recipe.args, recipe.kwargs)


def _remake(maker: str | Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return (FACTORIES[maker] if isinstance(maker, str) else maker)(*args, **kwargs).update.__self__
