"""Everything that gradrail knows about the inside of torchopt."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

import optree
from torchopt.base import ChainedGradientTransformation
from torchopt.base import GradientTransformation as TorchoptTransformation
from torchopt.transform.trace import TraceState

from gradrail._base import trees
from gradrail._base.trees import State

__all__ = [
    "FirstCallFlags",
    "TorchoptTransformation",
    "arguments",
    "forgets",
    "holds_momentum",
    "is_optimizer",
    "members",
]


def members(transformation: object) -> tuple[Any, ...] | None:
    """The members of a `torchopt.chain`, or None for anything else."""
    if isinstance(transformation, ChainedGradientTransformation):
        return transformation.transformations
    return None


def is_optimizer(update: object) -> bool:
    """Whether `update` is that of one of torchopt's optimizers, which all take flat lists too."""
    return getattr(update, "__module__", None) == "torchopt.combine"


def arguments(update: object, name: str) -> list[Any]:
    """The values of an argument, such as `weight_decay`, in the transformations behind `update`."""
    return [cells[name].cell_contents for cells in _closures(update, set()) if name in cells]


def forgets(path: str) -> bool:
    """Whether an entry of a checkpoint is one that becomes None when its leaf has no gradient."""
    return "TraceState.trace" in path or "ScaleByAdamaxState.nu" in path


class FirstCallFlags:
    """The flags that torchopt's momentum keeps in a closure, outside its state.

    Neither a skip nor a checkpoint can restore one. Without dampening, the first step on a zero
    buffer equals any other bit for bit, so the flag is cleared at once. With dampening it matters.
    """

    def __init__(self, update: object) -> None:
        self._cells: list[CellType] = []
        for cells in _closures(update, set()):
            if "first_call" in cells and "dampening" in cells:
                if cells["dampening"].cell_contents:
                    self._cells.append(cells["first_call"])
                else:
                    cells["first_call"].cell_contents = False
        self.matter = bool(self._cells)

    def agree_with(self, state: State) -> None:
        """Clears them if the state was restored from a checkpoint."""
        for cell in self._cells:
            if cell.cell_contents and holds_momentum(state):
                cell.cell_contents = False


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
