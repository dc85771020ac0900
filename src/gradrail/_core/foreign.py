"""Transformations from elsewhere, as rules."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

import optree
from torchopt.transform.trace import TraceState

from gradrail._base import trees
from gradrail._base.protocol import State, Tree
from gradrail._core.rule import Rule
from gradrail._tensors.leaves import Leaves


class Foreign(Rule):
    """Any `(init, update)` pair.

    torchopt's momentum keeps a first-call flag in a closure, outside its state, where neither a
    skip nor a checkpoint can restore it. Without dampening, the first step on a zero buffer equals
    any other bit for bit, so the flag is cleared at once. With dampening it matters, and is kept.
    """

    def __init__(self, init: Any, update: Any) -> None:
        self._init, self._update = init, update
        self._first_call_flags: list[CellType] = []
        self._is_torchopt_optimizer = getattr(update, "__module__", None) == "torchopt.combine"
        for cells in _closures(update, set()):
            if "first_call" in cells and "dampening" in cells:
                if cells["dampening"].cell_contents:
                    self._first_call_flags.append(cells["first_call"])
                else:
                    cells["first_call"].cell_contents = False
        self.has_hidden_state = bool(self._first_call_flags)

    def init(self, params: Tree) -> State:
        return self._init(params)

    def check(self, leaves: Leaves, state: State) -> None:
        pass

    def apply(self, leaves: Leaves, state: State) -> State:
        for flag in self._first_call_flags:
            if flag.cell_contents and holds_momentum(state):  # restored from a checkpoint
                flag.cell_contents = False
        params, inplace = leaves.params, leaves.inplace
        if self._is_torchopt_optimizer:
            # It flattens anyway, and would crash torch.compile by holding a dict's spec meanwhile.
            params = None if params is None else trees.flatten(params)
            flat, state = self._update(leaves.flat, state, params=params, inplace=inplace)
            leaves.replace(flat)
        else:
            tree, state = self._update(leaves.tree(), state, params=params, inplace=inplace)
            leaves.replace_tree(tree)
        return state

    def is_optimizer(self, params: Tree) -> bool:
        """A guess: it is one of torchopt's optimizers, or it remembers something."""
        return self._is_torchopt_optimizer or any(
            leaf is not None for leaf in trees.flatten(self.init(params))
        )

    def __repr__(self) -> str:
        return f"<{getattr(self._update, '__qualname__', type(self._update).__name__)}>"


def holds_momentum(state: State) -> bool:
    """Whether a state has a buffer of torchopt's momentum that is no longer zero."""
    nodes = optree.tree_leaves(state, is_leaf=lambda node: isinstance(node, TraceState))
    buffers = trees.flatten([node for node in nodes if isinstance(node, TraceState)])
    return any(x is not None and not x.is_meta and bool(x.any()) for x in buffers)


def _closures(item: Any, seen: set[int]) -> Iterator[dict[str, CellType]]:
    """The closure variables of each of torchopt's functions that `item` can reach."""
    if id(item) in seen:
        return
    seen.add(id(item))
    reachable: list[Any] = []
    if isinstance(item, FunctionType):
        cells = dict(zip(item.__code__.co_freevars, item.__closure__ or (), strict=True))
        if (item.__module__ or "").startswith("torchopt."):
            yield cells
        for cell in cells.values():
            with contextlib.suppress(ValueError):  # a variable that has no value yet
                reachable.append(cell.cell_contents)
        named = (item.__globals__.get(name) for name in item.__code__.co_names)
        reachable.extend(value for value in named if isinstance(value, tuple))
    elif isinstance(item, MethodType):
        reachable = [item.__func__, *getattr(item.__self__, "__dict__", {}).values()]
    elif isinstance(item, functools.partial):
        reachable = [item.func, *item.args, *item.keywords.values()]
    elif isinstance(item, tuple):
        reachable = list(item)
    for other in reachable:
        yield from _closures(other, seen)


def as_rule(given: Any, name: str) -> Rule:
    """The rule for an argument that should be a transformation."""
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
    ours = isinstance(owner, Rule) and getattr(init, "__self__", None) is owner
    return owner if ours else Foreign(init, update)  # type: ignore[return-value]
