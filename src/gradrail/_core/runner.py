"""The route that each `update` and `step` takes."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from gradrail._base import trees
from gradrail._base.numbers import Flag
from gradrail._base.torch_internals import is_transformed
from gradrail._base.trees import ReorderedError, State, Tree
from gradrail._core import fusion, pairing
from gradrail._core.fused_optimizer import Ending
from gradrail._core.series import run_each
from gradrail._core.stage import FACTORIES, Stage, plan_each
from gradrail._tensors import shards
from gradrail._tensors.applying import Target
from gradrail._tensors.call import Call, Notes, Overrides
from gradrail._tensors.leaves import Leaves


class Runner:
    """A stage at the top level, whose `init`, `update` and `step` take trees."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self._matcher = stage, fusion.Matcher(stage.flatten())
        self._records = pairing.Records(stage)
        every = list(stage.walk())
        self.extras = {name for inner in every for name in inner.extras}
        groups = (inner.settings.process_group for inner in every)
        self.process_group = next((group for group in groups if group is not None), None)
        self._reshapes = any(inner.reshapes for inner in every)

    def init(self, params: Tree) -> State:
        return self._records.added(*self.bare_init(params), params)

    def bare_init(self, params: Tree, names: list[str] | None = None) -> tuple[State, list[Stage]]:
        """The first state with no record of the keys, and the stages that have a use for one."""
        leaves = Leaves(params, Call(root="params"))
        notes = leaves._call.notes = Notes()
        leaves._call.names = names
        state = self.stage.init(leaves)
        rest = [i for i in leaves._present if i not in notes.rated and i not in notes.handled]
        if notes.rated and rest:
            warnings.warn(
                f"some leaves, such as {leaves.name(rest[0])}, pass no optimizer, so a step adds "
                f"their gradients and they ascend. To keep them still use "
                f"gradrail.freeze, and to give them an optimizer of their own gradrail.partition.",
                stacklevel=3,
            )
        return state, notes.positional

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
        return self._by_key(self._update, "updates", updates, state, params, inplace, extras)

    def step(
        self, params: Tree, grads: Tree, state: State, inplace: bool, extras: dict[str, Any]
    ) -> tuple[Tree, State]:
        return self._by_key(self._step, "grads", grads, state, params, inplace, extras)

    def _by_key(
        self,
        route: Callable[..., tuple[Tree, State]],
        name: str,
        updates: Tree,
        state: State,
        params: Tree,
        *options: Any,
    ) -> tuple[Tree, State]:
        """Takes a route with the trees in one order, and returns its tree in the caller's."""
        record, places = self._records.find(state) if self._records.places else ("", [])
        if not record:
            try:
                return route(updates, state, params, *options)
            except ReorderedError:  # raised while planning, so nothing has been written
                pass
        own, partners = pairing.arranged(updates, name, params, state, record)
        result, following = route(own, state, partners, *options)
        given, passed = (updates, own) if name == "updates" else (params, partners)
        result = result if passed is given else trees.arranged_like(given, result)
        return result, pairing.with_record(following, places, record)

    def _update(
        self, updates: Tree, state: State, params: Tree, inplace: bool, extras: dict[str, Any]
    ) -> tuple[Tree, State]:
        states = self.stage.unpack(state)
        # Sharded parameters can call for a collective that the updates alone do not show.
        may_fuse = inplace and not shards.any_in(params)
        covered, clip, _, whole = self._matcher.matches()
        if may_fuse and clip and covered == len(states):
            if clip(updates, states) is not None:
                return updates, self.stage.pack(states)
            may_fuse = False
        if may_fuse and whole and whole.on_trees(updates, params, states, False, None) is not None:
            return updates, self.stage.pack(states)
        result = self._functionally(updates, params, states, inplace, apply=False)
        if result:
            return result[0], self.stage.pack(states)

        leaves = Leaves(updates, Call(params, inplace, extras))
        self._run(leaves, states, may_fuse, None)
        return leaves._finish(), self.stage.pack(states)

    def _step(
        self, grads: Tree, state: State, params: Tree, inplace: bool, extras: dict[str, Any]
    ) -> tuple[Tree, State]:
        states = self.stage.unpack(state)
        if inplace and not extras and self.fused_step(params, grads, states, None) is not None:
            return params, self.stage.pack(states)
        result = None if extras else self._functionally(grads, params, states, inplace, apply=True)
        if result:
            return result[0], self.stage.pack(states)
        return self.checked_step(grads, states, Call(params, inplace, extras, "grads"))

    def fused_step(
        self, params: Tree, grads: Tree, states: list[State], overrides: Overrides | None
    ) -> Flag | None:
        """Offers a kernel the whole step in place, as in `FusedOptimizer.on_trees`."""
        whole = self._matcher.matches().whole
        if whole is None or shards.any_in(params):
            return None
        return whole.on_trees(grads, params, states, True, overrides)

    def checked_step(self, grads: Tree, states: list[State], call: Call) -> tuple[Tree, State]:
        """Any step, from the unpacked states."""
        self._check_extras(call.extras)
        params, inplace = call.params, call.inplace
        target = Target(params, grads, "grads", inplace, call.is_an_optimizers)
        leaves = Leaves(target.updates, call)
        leaves._positions = target.positions()
        self._run(
            leaves, states, inplace and not (shards.any_in(params) or call.flat_shards), target
        )
        call.keeps += [leaves._keep, leaves._is_a_step()]
        if leaves._keep is False and inplace:
            return params, self.stage.pack(states)
        leaves._end_skip(True)
        if leaves._factor is not None:
            leaves._wide()
        leaves._settle(narrow=False)
        return target.add(leaves), self.stage.pack(states)

    def plan(self, leaves: Leaves, state: State) -> Callable[[Flag], State]:
        """`update` in two phases, for a caller that takes over what is still pending at the end.

        The second is told whether to keep the step. Monitors at the start see it either way.
        """
        stages, states = self._matcher.stages, self.stage.unpack(state)
        runs = plan_each(stages, self._to_plan_on(leaves), states)
        optimizer, first = self._matcher.matches().optimizer, 0
        while first < len(stages) and stages[first].name in fusion.MONITOR:
            first += 1

        def run(keep: Flag) -> State:
            watched = [each(leaves) for each in runs[:first]]
            leaves.keep_if_(keep)
            rest = run_each(runs[first:], leaves, states[first:], optimizer, "update")
            return self.stage.pack(watched + rest)

        return run

    def _functionally(
        self, grads: Tree, params: Tree, states: list[State], inplace: bool, apply: bool
    ) -> tuple[Tree] | None:
        """Under `torch.func` nothing is overwritten in either mode."""
        whole = self._matcher.matches().whole
        if whole is None or (inplace and not is_transformed()):
            return None
        return whole.functionally(grads, params, states, apply)

    def _run(
        self, leaves: Leaves, states: list[State], may_fuse: bool, target: Target | None
    ) -> None:
        """Plans the stages, runs them, and replaces each state by the next."""
        # The rest is planned first, because a kernel writes as soon as it has accepted.
        done, clip, optimizer, _ = self._matcher.matches()
        stages, planned = self._matcher.stages, self._to_plan_on(leaves)
        runs = plan_each(stages[done:], planned, states[done:])
        if target:
            planned._grouped()  # which checks them
            target.check(planned)
        keep = clip(leaves._tree, states) if clip and may_fuse and not leaves._call.holds else None
        if keep is None:
            runs, done = plan_each(stages[:done], leaves, states[:done]) + runs, 0
        else:
            leaves._keep, leaves._grouping = keep, None
        ending: Ending = "update" if target is None else "step"
        states[done:] = run_each(runs, leaves, states[done:], optimizer, ending)

    def _check_extras(self, extras: dict[str, Any]) -> None:
        for name in extras:
            if name not in self.extras:
                raise TypeError(
                    f"update() got the argument {name!r}, which {self!r} does not take."
                )

    def _to_plan_on(self, leaves: Leaves) -> Leaves:
        """The leaves, or a second object for them if planning will change their shapes."""
        leaves._call.has_group = self.process_group is not None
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
