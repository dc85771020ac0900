"""A value for each leaf, from a prefix tree or a function: masks, labels and rates."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, TypeAlias

from gradrail._base import checks, trees
from gradrail._base.numbers import Value
from gradrail._base.trees import Tree
from gradrail._program.entries import members
from gradrail._tensors.tensors import Tensors

Mask: TypeAlias = Tree | Callable[[trees.Path, Any], bool]

SELECTING = {True: "selects no leaf"}
_MOST_SHOWN = 6


class Labels(Generic[Value]):
    """A tree whose entries stand for the subtrees at their places, or a function `(path, leaf)`.

    Args:
        argument: What errors call `given`.
        convert: Checks a label, given where it came from, and returns the value for it.
    """

    def __init__(self, given: Any, argument: str, convert: Callable[[Any, str], Value]) -> None:
        self._argument, self._convert = argument, convert
        # torch.compile cannot ask a container whether it is callable.
        is_function = type(given) not in (dict, list, tuple, OrderedDict) and callable(given)
        self.function = given if is_function else None
        self.prefixes: dict[trees.Path, Value] = {}
        if not is_function:
            for path, label in zip(trees.paths(given), trees.flatten(given), strict=True):
                if label is not None or not path:
                    self.prefixes[path] = convert(label, argument + trees.spell(path))

    def signature(self) -> Hashable:
        """As in `Stage`. A function is asked at each step."""
        return None if self.function else tuple(self.prefixes.items())

    def of(self, leaves: Tensors, known: dict[int, Value] | None = None) -> dict[int, Value]:
        """The value of each leaf that has an update or a parameter. Those `known` are not asked."""
        judged = self.judged(leaves)
        if known and all(index in known for index in judged):
            return known
        paths = trees.paths(leaves.origin.tree)
        if self.function is None:
            return self._by_prefix(paths, judged)
        values = dict(known or {})
        for index in [index for index in judged if index not in values]:
            label = self.function(paths[index], judged[index])
            values[index] = self._convert(label, f"{self._argument}({paths[index]}, leaf)")
        return values

    def judged(self, leaves: Tensors) -> dict[int, Any]:
        """What the function is shown of each leaf: its parameter, or else its update."""
        if leaves.origin.params is None:
            return leaves.as_passed()
        flat = leaves.origin.flat_params()
        return {index: flat[index] for index in members(leaves.leaves) if flat[index] is not None}

    def warn_of_unused(self, leaves: Tensors, wanted: Mapping[Value, str]) -> dict[int, Value]:
        """`of`, with a warning if a function gives no leaf some value, which `wanted` describes."""
        values = self.of(leaves)
        given = list(values.values())
        for what in [what for value, what in wanted.items() if value not in given]:
            if self.function and values:
                warnings.warn(self._unused(leaves, what, list(values)), stacklevel=2)
        return values

    def _unused(self, leaves: Tensors, what: str, indices: list[int]) -> str:
        paths = trees.paths(leaves.origin.tree)
        shown = ", ".join(repr(paths[index]) for index in indices[:_MOST_SHOWN])
        more = f" and {len(indices) - _MOST_SHOWN} more" if len(indices) > _MOST_SHOWN else ""
        hint = (
            "For names, pass a dict or named_parameters(), or model= to attach, or by_name=True to "
            "a trainer integration."
        )
        return (
            f"the function given as {self._argument} {what}. The paths that it saw are "
            f"{shown}{more}.{'' if trees.is_keyed(paths) else ' ' + hint}"
        )

    def _prefixes_of(self, path: trees.Path) -> list[trees.Path]:
        return [path[:n] for n in range(len(path)) if path[:n] in self.prefixes]

    def _by_prefix(self, paths: list[trees.Path], judged: dict[int, Any]) -> dict[int, Value]:
        values, used = {}, set()
        for index, path in enumerate(paths):
            found = [path] if path in self.prefixes else self._prefixes_of(path)
            if found:
                values[index] = self.prefixes[found[0]]
            elif index in judged:
                raise ValueError(
                    f"{self._argument} has no entry for the leaf at "
                    f"{trees.spell(path) or 'the root'}; make it a prefix of the tree."
                )
            used.update(found)
        for prefix in self.prefixes:
            if prefix and prefix not in used:
                raise ValueError(
                    f"{self._argument}{trees.spell(prefix)} matches no leaf of the tree; remove it."
                )
        return values


def as_bool(label: Any, where: str) -> bool:
    """An entry of a mask."""
    return checks.flag(where, label)
