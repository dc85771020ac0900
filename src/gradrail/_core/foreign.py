"""Any other `(init, update)` pair, as a stage."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradrail._base import trees
from gradrail._base.numbers import detached
from gradrail._base.torch_internals import needs_grad, wait_for
from gradrail._base.trees import State, Tree
from gradrail._core import torchopt_quirks
from gradrail._core.rule import treats_as_constants
from gradrail._core.stage import INEXACT_SKIP, Run, Stage, unless_skipped
from gradrail._tensors.leaves import Leaves


class Foreign(Stage):
    """It gets real tensors, with nothing pending, and may overwrite them and its state."""

    def __init__(self, init: Callable[..., State], update: Callable[..., Any]) -> None:
        self._init, self._update = init, update
        self._takes_inplace = _takes_inplace(update)
        self._flags = torchopt_quirks.FirstCallFlags(update)
        self.is_torchopt_optimizer = self.may_be_positional = torchopt_quirks.is_optimizer(update)

    def init(self, params: Leaves) -> State:
        state, notes = self._init(params._as_tree()), params._call.notes
        if self.may_be_positional and any(isinstance(x, Tensor) for x in trees.flatten(state)):
            notes.positional.append(self)
        if notes.storage and any(getattr(x, "ndim", 0) for x in trees.flatten(state)):
            raise TypeError(
                "low_precision cannot narrow the state of another library's transformation; use "
                "gradrail's optimizer or a Rule, or leave out moments=."
            )
        notes.changed(params._present, "another library's transformation")
        notes.scaled(params._present)
        if _has_moments(state, params):
            notes.keep_moments(params._present, "another library's transformation")
        return state

    def has_a_rate(self) -> bool:
        return self.is_torchopt_optimizer

    def may_descend(self) -> bool:
        return True

    def torchopt_arguments(self, name: str) -> list[Any]:
        """The values that torchopt's transformations within it have for an argument."""
        return torchopt_quirks.arguments(self._update, name)

    def plan(self, leaves: Leaves, state: State) -> Run:
        call = leaves._call
        if self.is_torchopt_optimizer and call.params is not None:
            trees.require_same_keys(leaves._tree, call.root, call.params, "params")
        return lambda leaves: self._run(leaves, state)

    def _run(self, leaves: Leaves, state: State) -> State:
        if isinstance(leaves._keep, Tensor) and self._keeps_python_values(state):
            leaves._keep = wait_for(leaves._keep, INEXACT_SKIP)
        keep, call = leaves._keep, leaves._call
        # torchopt's optimizers count a step without gradients, and some forget their momentum.
        if keep is False or (self.is_torchopt_optimizer and leaves._is_a_step() is False):
            return state
        self._flags.agree_with(state)
        leaves._release()
        if self._takes_inplace:
            leaves._spare()
        inputs = leaves._present
        allowed = call.inplace and leaves._is_writable and keep is True and not call.holds
        inplace = allowed and self._takes_inplace and not any(map(needs_grad, inputs.values()))
        mode = {"inplace": inplace} if self._takes_inplace else {}
        params = _params_of(leaves, call.inplace and not inplace and treats_as_constants(leaves))
        if self.is_torchopt_optimizer:
            # It flattens anyway, and would crash torch.compile by holding a dict's spec meanwhile.
            params = None if params is None else trees.flatten(params)
            flat, following = self._update(leaves._flat(), state, params=params, **mode)
            leaves._swap({index: leaf for index, leaf in enumerate(flat) if leaf is not None})
        else:
            tree, following = self._update(leaves._as_tree(), state, params=params, **mode)
            leaves._swap(leaves._load(tree))
        # Its results may be parts of its state, unless it was free to overwrite that.
        leaves._is_fresh, leaves._is_writable = False, inplace
        for index, leaf in inputs.items() if inplace else ():
            if call.overwritable.get(index) is leaf:  # what it did with them stands
                del call.overwritable[index]
        return unless_skipped(keep, following, state)

    def _keeps_python_values(self, state: State) -> bool:
        return self._flags.matter or any(isinstance(x, (int, float)) for x in trees.flatten(state))

    def __repr__(self) -> str:
        return f"<{getattr(self._update, '__qualname__', type(self._update).__name__)}>"


def _has_moments(state: State, params: Leaves) -> bool:
    """Whether another library's state has floats in the shape of each parameter."""
    entries = [x for x in trees.flatten(state) if isinstance(x, Tensor)]
    kept = {tuple(x.shape) for x in entries if x.is_floating_point() or x.is_complex()}
    return all(tuple(x.shape) in kept for _, x in params.items() if isinstance(x, Tensor))


def _takes_inplace(update: Callable[..., Any]) -> bool:
    """An `update` in optax's style does not, and is taken to be pure."""
    try:
        parameters = inspect.signature(update).parameters.values()
    except ValueError:
        return True
    return any(each.name == "inplace" or each.kind is each.VAR_KEYWORD for each in parameters)


def _params_of(leaves: Leaves, constant: bool) -> Tree:
    """The parameters, with `None` for those that a partition routes elsewhere."""
    params, positions = leaves._call.params, leaves._positions
    if params is None or (positions is None and not constant):
        return params
    given = trees.flatten(params)
    flat: list[Any] = [None] * len(given)
    for index in range(len(given)) if positions is None else positions:
        flat[index] = detached(given[index]) if constant else given[index]
    return trees.rebuild(params, flat)
