"""Any other `(init, update)` pair, as a stage."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradrail._base import trees
from gradrail._base.numbers import Flag, both
from gradrail._base.torch_internals import wait_for
from gradrail._base.trees import Path, State, Tree
from gradrail._program.entries import every_leaf, has, members
from gradrail._rule import narrow, torchopt_quirks
from gradrail._rule.context import Flow
from gradrail._rule.notes import Notes
from gradrail._rule.selecting import INEXACT_SKIP, entry_if, state_if
from gradrail._rule.stage import Stage
from gradrail._tensors.presence import Presence
from gradrail._tensors.tensors import Tensors


class Foreign(Stage):
    """It gets real tensors in the gradients' dtypes, and may overwrite them and its state."""

    barrier = "it is not one of gradrail's"
    rounds_its_input = True

    def __init__(self, init: Callable[..., State], update: Callable[..., Any]) -> None:
        self._init = init
        self._update = update
        self._takes_inplace = _takes_inplace(update)
        self._flags = torchopt_quirks.FirstCallFlags(update)
        self.is_torchopt_optimizer = self.may_be_positional = torchopt_quirks.is_optimizer(update)

    def init(self, params: Tensors, notes: Notes) -> State:
        state = self._init(params.tree())
        if self.may_be_positional and any(isinstance(x, Tensor) for x in trees.flatten(state)):
            notes.positional.append(self)
        if notes.storage and any(getattr(x, "ndim", 0) for x in trees.flatten(state)):
            raise TypeError(
                "low_precision cannot narrow the state of another library's transformation; use "
                "gradrail's optimizer or a Rule, or leave out moments=."
            )
        notes.changed(params.tensors, "another library's transformation")
        notes.scaled(params.tensors)
        return state

    def has_moments(self, state: State, params: Tensors) -> bool:
        """Whether its state has floats in the shape of each parameter."""
        entries = [x for x in trees.flatten(state) if isinstance(x, Tensor)]
        kept = {tuple(x.shape) for x in entries if x.is_floating_point() or x.is_complex()}
        return all(tuple(x.shape) in kept for x in params.tensors.values() if isinstance(x, Tensor))

    def has_a_rate(self) -> bool:
        return self.is_torchopt_optimizer

    def may_descend(self) -> bool:
        return True

    def torchopt_arguments(self, name: str) -> list[Any]:
        """The values that torchopt's transformations within it have for an argument."""
        return torchopt_quirks.arguments(self._update, name)

    def check_state(self, state: State) -> None:
        pass

    def check(self, context: Any, flow: Flow, path: Path) -> Flow:
        origin = flow.updates.origin
        if self.is_torchopt_optimizer and origin.params is not None:
            trees.require_same_keys(origin.tree, origin.root, origin.params, "params")
        return flow

    def apply(self, context: Any, flow: Flow, path: Path) -> Flow:
        state = context.state_at(path)
        if self._keeps_python_values(state):
            flow = context.resolved(flow, lambda flag: wait_for(flag, INEXACT_SKIP))
        presence = flow.presence
        # torchopt's optimizers count a step without gradients, and some forget their momentum.
        is_idle = self.is_torchopt_optimizer and flow.updates.is_a_step() is False
        if presence.keep is False or is_idle:
            return flow
        self._flags.agree_with(state)
        given = presence.masked(flow.updates.rounded())
        inplace = self._takes_inplace and _is_certain(presence) and context.may_write_early([])
        given = context.writable(given) if inplace else given
        mode = {"inplace": inplace} if self._takes_inplace else {}
        params = _params_for(context, flow)
        if self.is_torchopt_optimizer:
            # It flattens anyway, and would crash torch.compile by holding a dict's spec meanwhile.
            params = None if params is None else trees.flatten(params)
            flat, following = self._update(given.flat(), state, params=params, **mode)
            updates = _taken(given, flat)
        else:
            tree, following = self._update(given.tree(), state, params=params, **mode)
            updates = _taken(given, trees.flatten(tree), tree)
        context.lend(updates, given if inplace else None)
        context.replace_state(path, self._selected(presence, given, following, state))
        return flow.with_updates(updates)

    def _selected(self, presence: Presence, given: Tensors, new: State, old: State) -> State:
        """The next state, which has the old entries for what is withheld by a tensor."""
        flags: dict[Path, tuple[Flag, Any]] = {}
        paths = trees.paths(given.origin.tree) if presence.exceptions else []
        for leaves, keep, mask in presence.exceptions:
            for index in [index for index in given.tensors if has(leaves, index)]:
                key = (index,) if self.is_torchopt_optimizer else paths[index]
                flags[key] = both(keep, True if mask is None else mask[index]), given.tensors[index]
        if flags:
            # An entry belongs to a leaf if its path ends as the leaf's does.
            entries = zip(trees.paths(new), trees.flatten(new), trees.flatten(old), strict=True)
            chosen = [entry_if(self._flag_for(own, x, flags), x, y) for own, x, y in entries]
            new = trees.rebuild(new, chosen)
        return state_if(presence.keep, new, old)

    def _flag_for(self, path: Path, entry: Any, flags: dict[Path, tuple[Flag, Any]]) -> Flag:
        for start in range(len(path) + 1):
            flag, leaf = flags.get(path[start:], (True, None))
            if leaf is not None and (
                self.is_torchopt_optimizer or getattr(entry, "shape", None) == leaf.shape
            ):
                return flag
        return True

    def _keeps_python_values(self, state: State) -> bool:
        return self._flags.matter or any(isinstance(x, (int, float)) for x in trees.flatten(state))

    def __repr__(self) -> str:
        return f"<{getattr(self._update, '__qualname__', type(self._update).__name__)}>"


def _takes_inplace(update: Callable[..., Any]) -> bool:
    """An `update` in optax's style does not, and is taken to be pure."""
    try:
        parameters = inspect.signature(update).parameters.values()
    except ValueError:
        return True
    return any(each.name == "inplace" or each.kind is each.VAR_KEYWORD for each in parameters)


def _is_certain(presence: Presence) -> bool:
    return presence.keep is True and all(case.keep is False for case in presence.exceptions)


def _taken(given: Tensors, flat: list[Any], tree: Tree = None) -> Tensors:
    """What it has returned, which may be another tree than it was given."""
    origin = given.origin
    if tree is not None and trees.paths(tree) != trees.paths(origin.tree):
        return Tensors.of(tree, origin.root, origin.params)
    tensors = {i: x for i, x in enumerate(flat) if x is not None and has(given.leaves, i)}
    return Tensors(origin, tensors, given.leaves, tensors)


def _params_for(context: Any, flow: Flow) -> Tree:
    """The parameters, with `None` for those that a partition routes elsewhere."""
    updates: Tensors = flow.updates
    params = updates.origin.params
    is_constant = context.takes_as_constants(updates)
    if params is None or (
        updates.leaves == every_leaf(updates.count) and not (is_constant or flow.remainders)
    ):
        return params
    given = trees.flatten(params)
    flat: list[Any] = [None] * len(given)
    for index in members(updates.leaves) if len(given) == updates.count else range(len(given)):
        flat[index] = (
            given[index].detach()
            if is_constant and isinstance(given[index], Tensor)
            else given[index]
        )
    if flow.remainders is not None:
        for index, weight in narrow.whole_weights(context, flow).tensors.items():
            flat[index] = weight
    return trees.rebuild(params, flat)
