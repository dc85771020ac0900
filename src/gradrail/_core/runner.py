"""The route that each `update` and `step` takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.compiler import is_compiling

from gradrail._backends.choice import runs_pure_programs
from gradrail._backends.targets import NATIVE, target_for
from gradrail._base import trees
from gradrail._base.numbers import Flag
from gradrail._base.torch_internals import is_eager
from gradrail._base.trees import ReorderedError, State, Tree
from gradrail._core import pairing
from gradrail._core.descent import PartialRates
from gradrail._core.fused import Fused, Mode, Result
from gradrail._core.pure import Pure, all_have_history
from gradrail._core.stage import FACTORIES, Stage, plan_each
from gradrail._core.stretches import Stretches
from gradrail._program.entries import LeafSet
from gradrail._tensors import shards
from gradrail._tensors.applying import Target
from gradrail._tensors.call import Call, Notes
from gradrail._tensors.leaves import Leaves
from gradrail._tracing.inputs import Given

_UPDATE = Mode("updates")
_STEP = Mode("params")
_PURE_UPDATE = Mode("updates", overwrites=False, is_pure=True)
_PURE_STEP = Mode("params", overwrites=False, is_pure=True)


class Runner:
    """A stage at the top level, whose `init`, `update` and `step` take trees."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self._stretches = Stretches(stage.flatten())
        # Most chains are built only to become part of another, so these wait for a first step.
        self._fused: Fused | None = None
        self._pure: Pure | None = None
        self._records = pairing.Records(stage)
        self.extras: set[str] = set()
        self.process_group: Any = None
        self._reshapes = False
        self._needs_step = False
        self.backend = "auto"  # or else the first that a stage names
        has_a_rate = False
        for inner in stage.walk():
            has_a_rate |= inner.has_a_rate()
            self.extras.update(inner.extras)
            self._reshapes |= inner.reshapes
            self._needs_step |= inner.needs_step
            if self.backend == "auto":
                self.backend = inner.settings.backend
            if self.process_group is None:
                self.process_group = inner.settings.process_group
        is_in_doubt = has_a_rate and not stage.surely_descends()
        self._partial_rates = PartialRates(stage) if is_in_doubt else None

    def init(self, params: Tree) -> State:
        return self._records.added(*self.bare_init(params), params)

    def bare_init(
        self, params: Tree, names: list[str] | None = None, weights: list[Any] | None = None
    ) -> tuple[State, list[Stage]]:
        """The first state with no record of the keys, and the stages that have a use for one."""
        leaves = Leaves(params, Call(root="params"))
        notes = leaves._call.notes = Notes()
        notes.weights = weights
        leaves._call.names = names
        state = self.stage.init(leaves)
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
        if self._needs_step:
            raise TypeError(
                "low_precision with weights= must add the updates itself, so it has no update; "
                "call tx.step(params, grads, state), or use gradrail.Optimizer."
            )
        if extras:
            self._check_extras(extras)
        return self._by_key(self._update, "updates", updates, state, params, inplace, extras)

    def step(
        self, params: Tree, grads: Tree, state: State, inplace: bool, extras: dict[str, Any]
    ) -> tuple[Tree, State]:
        if self._partial_rates:
            self._partial_rates.check(params, grads)
        return self._by_key(self._step, "grads", grads, state, params, inplace, extras)

    def _by_key(
        self,
        route: Callable[..., tuple[Tree, State]],
        name: str,
        updates: Tree,
        state: State,
        params: Tree,
        inplace: bool,
        extras: dict[str, Any],
    ) -> tuple[Tree, State]:
        """Takes a route with the trees in one order, and returns its tree in the caller's."""
        record, places = self._records.find(state) if self._records.places else ("", [])
        if not record:
            try:
                return route(updates, state, params, inplace, extras)
            except ReorderedError:  # raised while planning, so nothing has been written
                pass
        own, partners = pairing.arranged(updates, name, params, state, record)
        result, following = route(own, state, partners, inplace, extras)
        given, passed = (updates, own) if name == "updates" else (params, partners)
        result = result if passed is given else trees.arranged_like(given, result)
        return result, pairing.with_record(following, places, record)

    def _update(
        self, updates: Tree, state: State, params: Tree, inplace: bool, extras: dict[str, Any]
    ) -> tuple[Tree, State]:
        given = Given(updates, params, state, extras, None, {}, inplace)
        done = self._in_one_program(given, _UPDATE) if inplace else None
        if done:
            return _without_frozen(updates, done.leaves) if self._reshapes else updates, done.state
        done = self._purely(given, _PURE_UPDATE)
        if done:
            return done.tree, done.state
        states = self.stage.unpack(state)
        call = Call(params, inplace, extras)
        call.known = given.known if is_eager() else None
        leaves = Leaves(updates, call)
        self._run(leaves, states, None)
        return leaves._finish(), self.stage.pack(states)

    def _step(
        self, grads: Tree, state: State, params: Tree, inplace: bool, extras: dict[str, Any]
    ) -> tuple[Tree, State]:
        given = Given(grads, params, state, extras, None, {}, inplace)
        done = self.quick_step(given, _STEP) if inplace else None
        if done:
            return params, done[0]
        if extras:
            self._check_extras(extras)
        result = self._purely(given, _PURE_STEP)
        if result:
            return result.tree, result.state
        states = self.stage.unpack(state)
        call = Call(params, inplace, extras, "grads")
        call.known = given.known if is_eager() else None
        return self.checked_step(grads, states, call)

    def quick_step(self, given: Given, mode: Mode) -> tuple[State, Sequence[Flag]] | None:
        """A whole step in place, on trees that only a kernel checks, if one takes it.

        Returns the next state, and flags that all hold if the step was applied. If the mode
        `owns_state`, that state may be the given one, with new values.
        """
        if given.extras:
            self._check_extras(given.extras)
        done = self._in_one_program(given, mode)
        return (done.state, done.exports[:2]) if done else None

    def _in_one_program(self, given: Given, mode: Mode) -> Result | None:
        if is_compiling() or self.process_group is not None:
            return None
        first = trees.first_tensor(given.updates)
        target = None if first is None else target_for(first.device, self.backend)
        if target is None:
            return None
        if target is not NATIVE:
            mode = mode._replace(target=target)
        # Sharded parameters can call for a collective that the updates alone do not show.
        if shards.any_in(given.params):
            mode = mode._replace(across_ranks=True)
        if self._fused is None:
            self._fused = Fused(self._stretches.stages, self.stage.paths(), self.stage.unpack)
        return self._fused.run(given, mode)

    def _purely(self, given: Given, mode: Mode) -> Result | None:
        """A whole step into new tensors, as one autograd node."""
        if (
            not runs_pure_programs()
            or self.process_group is not None
            or shards.any_in(given.params)
        ):
            return None
        if given.inplace and not all_have_history(trees.flatten(given.updates)):
            return None
        if self._pure is None:
            self._pure = Pure(self._stretches.stages, self.stage.paths(), self.stage.unpack)
        return self._pure.run(given, mode)

    def checked_step(self, grads: Tree, states: list[State], call: Call) -> tuple[Tree, State]:
        """Any step, from the unpacked states."""
        self._check_extras(call.extras)
        params, inplace = call.params, call.inplace
        target = Target(params, grads, "grads", inplace, call.is_an_optimizers)
        leaves = Leaves(target.updates, call)
        leaves._positions = target.positions()
        self._run(leaves, states, target)
        call.keeps += [leaves._keep, leaves._is_a_step()]
        if leaves._keep is False and inplace:
            return params, self.stage.pack(states)
        leaves._end_skip(True)
        if leaves._factor is not None:
            leaves._wide()
        leaves._settle(narrow=False)
        return target.add(leaves), self.stage.pack(states)

    def plan(self, leaves: Leaves, state: State, watchers: int) -> Callable[[Flag], State]:
        """`update` in two phases, for a caller that takes over what is still pending at the end.

        The second is told whether to keep the step. The first few stages, the `watchers`, see it
        either way.
        """
        states = self.stage.unpack(state)
        planned = plan_each(self._stretches.stages, self._to_plan_on(leaves), states)

        def run(keep: Flag) -> State:
            watched = [each.run(leaves) for each in planned[:watchers]]
            leaves.keep_if_(keep)
            rest = self._stretches.run(planned, leaves, states, "update", watchers)
            return self.stage.pack(watched + rest)

        return run

    def _run(self, leaves: Leaves, states: list[State], target: Target | None) -> None:
        """Plans the stages, runs them, and replaces each state by the next."""
        shown = self._to_plan_on(leaves)
        planned = plan_each(self._stretches.stages, shown, states)
        if target:
            shown._grouped()  # which checks them
            target.check(shown)
        states[:] = self._stretches.run(planned, leaves, states, "step" if target else "update")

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


def _without_frozen(updates: Tree, thawed: LeafSet) -> Tree:
    flat = enumerate(trees.flatten(updates))
    return trees.rebuild(updates, [leaf if thawed >> index & 1 else None for index, leaf in flat])


def _remake(maker: str | Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return (FACTORIES[maker] if isinstance(maker, str) else maker)(*args, **kwargs).update.__self__
