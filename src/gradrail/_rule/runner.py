"""Takes each `update` and `step`: as one program if it can be, and otherwise by segments."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from gradrail._base import trees
from gradrail._base.interrupts import uninterrupted
from gradrail._base.numbers import both
from gradrail._base.torch_internals import (
    allows_custom_backward,
    has_history,
    has_levels,
    vmap_levels,
)
from gradrail._base.trees import ReorderedError, State, Tree
from gradrail._program.entries import has, leaf_set
from gradrail._rule import pairing
from gradrail._rule.commit import commit
from gradrail._rule.context import Flow, Output, Row
from gradrail._rule.descent import PartialRates, require_guards_first
from gradrail._rule.eager import Eager
from gradrail._rule.notes import Notes
from gradrail._rule.outcome import Ending, Outcome
from gradrail._rule.placeholders import with_placeholders
from gradrail._rule.planner import Planner, declared_extent
from gradrail._rule.segments import Segments
from gradrail._rule.stage import Stage
from gradrail._rule.tracer import Mode
from gradrail._targets.choice import differentiating_target, refusal_by_name, target_for
from gradrail._tensors import shards
from gradrail._tensors.applying import Parameters
from gradrail._tensors.call import Call
from gradrail._tensors.tensors import Tensors


class Runner:
    """A stage at the top level, whose `init`, `update` and `step` take trees.

    Args:
        row: What takes its steps, if the caller has added to the stage's own.

    Attributes:
        extras: The further keyword arguments that any stage reads.
        process_group: That of the first stage which has one.
        backend: The first that a stage names, or else `"auto"`.
    """

    def __init__(self, stage: Stage, row: Row | None = None) -> None:
        self.stage = stage
        self.planner = Planner(stage)
        # Most chains are built only to become part of another, so these wait for a first step.
        self._row = row
        self._whole: Any = None
        self._records = pairing.Records(stage)
        self._guards: list[Stage] = []
        self.extras: set[str] = set()
        self.process_group: Any = None
        self.backend = "auto"
        self._needs_step = False
        self._has_lazy = False
        has_a_rate = False
        for inner in stage.walk():
            has_a_rate |= inner.has_a_rate()
            self.extras.update(inner.extras)
            self._needs_step |= inner.needs_step
            self._has_lazy |= inner.is_lazy
            self._guards += [inner] if inner.skips else []
            if self.backend == "auto":
                self.backend = inner.settings.backend
            if self.process_group is None:
                self.process_group = inner.settings.process_group
        is_in_doubt = has_a_rate and not stage.surely_descends()
        self._partial_rates = PartialRates(stage) if is_in_doubt else None

    def row(self) -> Row:
        return self.stage.row(()) if self._row is None else self._row

    # The public functions

    def init(self, params: Tree) -> State:
        return self._as_returned(self._records.added(*self.bare_init(params), params))

    def _as_returned(self, state: State) -> State:
        is_under_vmap = has_levels() and not is_compiling() and vmap_levels()
        return with_placeholders(self.stage, state) if is_under_vmap else state

    def bare_init(
        self, params: Tree, names: list[str] | None = None, weights: list[Any] | None = None
    ) -> tuple[State, list[Stage]]:
        """The first state with no record of the keys, and the stages that have a use for one."""
        leaves = Tensors.of(params, "params")
        leaves.origin.names = names
        reach = self.stage.reach(leaves) if self._has_lazy else ()
        lazy = {index for stage, own, _ in reach if stage.is_lazy for index in own.tensors}
        notes = Notes(weights, leaf_set(lazy))
        state = self.stage.init(leaves, notes)
        require_guards_first(self.stage, leaves, state)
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
        return self.by_key(Call(updates, params, state, extras, inplace), "updates")

    def step(
        self, params: Tree, grads: Tree, state: State, inplace: bool, extras: dict[str, Any]
    ) -> tuple[Tree, State]:
        if self._partial_rates:
            self._partial_rates.check(params, grads)
        return self.by_key(Call(grads, params, state, extras, inplace, "grads"), "params")

    def by_key(self, call: Call, output: Output) -> tuple[Tree, State]:
        """Takes a step with the trees in one order, and returns its tree in the caller's."""
        record = self._records.find(call.state)
        if not record:
            try:
                return self._whole_or_none(call, output)
            except ReorderedError:  # raised by the checks, so nothing has been written
                pass
        updates, params = pairing.arranged(call.updates, call.root, call.params, call.state, record)
        own = Call(updates, params, call.state, call.extras, call.inplace, call.root)
        result, state = self._whole_or_none(own, output)
        given, passed = (call.params, params) if output == "params" else (call.updates, updates)
        return result if passed is given else trees.arranged_like(given, result), state

    def _whole_or_none(self, call: Call, output: Output) -> tuple[Tree, State]:
        """If Ctrl-C comes once the tensors are written, the given state becomes the next."""
        try:
            outcome = self.take(call, output)
            return self.tree_of(outcome, call, output), self._as_returned(outcome.state)
        except KeyboardInterrupt:
            if call.inplace and call.receipt and type(call.receipt[-1]) is tuple:
                call.state.update(call.receipt[-1][0])
            raise

    @staticmethod
    def tree_of(outcome: Outcome, call: Call, output: Output) -> Tree:
        """The parameters after a step, or else its updates."""
        if outcome.has_a_tree:
            return outcome.tree
        if output == "params" or outcome.ending.is_every_leaf:
            return call.params if output == "params" else call.updates
        flat = enumerate(trees.flatten(call.updates))
        thawed = [leaf if has(outcome.ending.leaves, index) else None for index, leaf in flat]
        return trees.rebuild(call.updates, thawed)

    # One step

    def take(self, call: Call, output: Output) -> Outcome:
        return self.as_one_program(call, output) or self.by_segments(call, output)

    def as_one_program(self, call: Call, output: Output) -> Outcome | None:
        """A whole step on trees that only a kernel checks, if one takes it."""
        call.runner = self
        call.has_group = self.process_group is not None
        for name in call.extras:
            if name not in self.extras:
                raise TypeError(
                    f"update() got the argument {name!r}, which {self!r} does not take."
                )
        if is_compiling() or call.flat_shards is not None:
            return None
        if self._whole is None:
            row = self.row()
            self._whole = declared_extent(row, 0)[0] == len(row) and self.planner.programs(row)
        mode = self._whole and self._mode_for(call, output)
        outcome = mode and self._whole.run(call, mode)
        return outcome if type(outcome) is Outcome else None

    def _mode_for(self, call: Call, output: Output) -> Mode | None:
        first = trees.first_tensor(call.updates)
        if first is None:
            return None
        has_params = call.params is not None
        # Sharded parameters can call for a collective that the updates alone do not show.
        are_shards = shards.any_in(call.params if has_params else call.updates)
        if call.inplace and not (first.requires_grad or has_levels()):
            target = target_for(first.device, self.backend)
            return target and _in_place(
                output, target, has_params, are_shards, call.owns_state, call.rounding
            )
        target = differentiating_target(self.backend)
        if target is None or are_shards or call.has_group or output not in ("params", "updates"):
            return None
        if call.inplace and not _all_have_history(call.updates):
            return None
        return Mode(
            output,
            target,
            has_params,
            is_pure=True,
            overwrites_moments=False,
            overwrites_updates=False,
        )

    def by_segments(self, call: Call, output: Output) -> Outcome:
        """Any step. All its checks come first, and no stage writes while a later one may fail."""
        call.runner = self
        call.has_group = self.process_group is not None
        self.stage.check_state(call.state)
        call.tensors().check()
        parameters = Parameters(call) if output == "params" else None
        given = parameters.updates if parameters else call.tensors()
        self._require_served(given)
        row = self.row()
        has_programs = allows_custom_backward()
        context = (
            Segments(call, given, self.backend, self.planner)
            if has_programs
            else Eager(call, given, self.backend)
        )
        forms = context.checked(row, Flow(given))
        if parameters:
            parameters.check(forms)
        with uninterrupted() if call.inplace else contextlib.nullcontext():
            flow = context.run_to_the_end(row, Flow(given), output)
            applied = both(flow.is_applied(), flow.updates.is_a_step())
            tree, state = commit(context, flow, forms, output, parameters)
            call.receipt.append((state,))
        ending = Ending(flow.updates.leaves, (flow.presence, None), exports=1)
        return Outcome(state, [applied, *context.exports], ending).with_tree(tree)

    def _require_served(self, given: Tensors) -> None:
        """That each backend which a stage has asked for by name can serve the leaves."""
        if self.backend == "auto":
            return
        for stage, leaves, _ in self.stage.reach(given):
            backend = stage.settings.backend
            for index, leaf in leaves.tensors.items() if backend != "auto" else ():
                refusal = refusal_by_name(backend, shards.local(leaf))
                if refusal:
                    raise RuntimeError(
                        f"backend={backend!r} cannot serve {given.name(index)}: {refusal}. Use "
                        f"backend='auto'."
                    )

    def admit_guard(self, rule: Stage, call: Call) -> None:
        """Checks the place of a rule that has turned out to skip steps."""
        if not (is_compiling() or rule in self._guards):
            rule.skips = True
            require_guards_first(self.stage, call.tensors(), call.state)
            self._guards.append(rule)

    def __repr__(self) -> str:
        return repr(self.stage)

    def __reduce__(self) -> tuple[Any, ...]:
        recipe = self.stage.recipe
        if recipe is None:
            raise TypeError(f"only what a factory made can be copied, not {self!r}.")
        return remade, (_public_name(recipe.factory) or recipe.factory, recipe.args, recipe.kwargs)


_in_place = functools.lru_cache(maxsize=256)(Mode)


def _all_have_history(tree: Tree) -> bool:
    """Whether a call in place is as good as a functional one, since it can overwrite nothing."""
    followed = (
        x is None or (isinstance(x, Tensor) and has_history(x)) for x in trees.flatten(tree)
    )
    return torch.is_grad_enabled() and all(followed)


def _public_name(factory: Callable[..., Any]) -> str | None:
    """Its name at the top of its package, which does not change when files move."""
    package = (factory.__module__ or "").partition(".")[0]
    is_exported = getattr(sys.modules.get(package), factory.__name__, None) is factory
    return f"{package}:{factory.__name__}" if is_exported else None


def remade(maker: str | Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The runner of a transformation that is being unpickled."""
    factory = pkgutil.resolve_name(maker) if isinstance(maker, str) else maker
    return factory(*args, **kwargs).update.__self__
