"""A state as a flat dict from path to entry. docs/formats.md says how paths are written."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import optree
from torch import Tensor

from gradrail._base.trees import State
from gradrail._rule import pairing
from gradrail._rule.declaration import DECLARED
from gradrail._rule.narrow import DITHER, REMAINDERS
from gradrail._rule.states import owner_of
from gradrail._state.migrations import is_optional, was_added

Entries: TypeAlias = Mapping[str, Any]

EMPTY = "<empty>"
_COUNT = re.compile(r"((^|gradrail/|rounding/)step|/_step|/_counts?|\.count(/\d+)?)$")


def map_entries(
    function: Callable[[str, Any], Any],
    node: Any,
    path: str = "",
    visit: Callable[[str, Any], None] | None = None,
) -> Any:
    """Rebuilds a state from `function(path, entry)`. A container without children is an entry.

    `visit` sees each container before its children. A state's records are no entries, and are kept.
    """
    if node is None or isinstance(node, Tensor) or optree.tree_is_leaf(node):
        return function(path, node)
    if visit:
        visit(path, node)
    names, children, rebuild = _opened(node)
    if not children:
        function(path, EMPTY)
        return node
    records = {pairing.KEYS, DECLARED}.intersection(names)
    records = records if records and owner_of(node) else set()
    return rebuild(
        [
            child if name in records else map_entries(function, child, below(path, name), visit)
            for child, name in zip(children, names, strict=True)
        ]
    )


def _opened(node: Any) -> tuple[list[str], Sequence[Any], Callable[[list[Any]], Any]]:
    """The names of a container's children, those, and what makes another container like it."""
    if type(node) in (list, tuple):
        return list(map(str, range(len(node)))), node, type(node)
    if type(node) is dict and all(type(key) is str for key in node):  # optree is slow at this
        own = sorted(node)

        def rebuild(children: list[Any]) -> Any:
            return node | dict(zip(own, children, strict=True))

        return list(map(escaped, own)), [node[key] for key in own], rebuild
    children, metadata, keys, unflatten = optree.tree_flatten_one_level(node)[:4]
    if optree.is_namedtuple(node):
        keys = tuple(f"{type(node).__name__}.{field}" for field in node._fields)
    return list(map(escaped, keys)), children, functools.partial(unflatten, metadata)


def escaped(key: object) -> str:
    """A key as it stands in a path."""
    return str(key).replace("%", "%25").replace("/", "%2F")


def below(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name


def is_within(path: str, outer: str) -> bool:
    return not outer or path == outer or path.startswith(outer + "/")


def is_a_count(path: Any) -> bool:
    """Whether an entry is a number of steps: one of ours, of torch's or of torchopt's."""
    return "moments/" not in str(path) and bool(_COUNT.search(str(path)))


def may_be_unmatched(path: Any) -> bool:
    """Whether an entry may be absent or extra, as some are with the setting of `low_precision`."""
    return is_optional(path) or was_added(path) or DITHER in str(path) or REMAINDERS in str(path)


def entries_of(state: State) -> dict[str, Any]:
    entries: dict[str, Any] = {}

    def note(path: str, entry: Any) -> Any:
        if path in entries:
            raise ValueError(f"two entries of the state have the path {path!r}; rename a key.")
        entries[path] = entry
        return entry

    map_entries(note, state)
    return entries


def keys_in(state: State) -> dict[str, str]:
    """By the path of each state in which some entries go by position, the keys of the leaves."""
    found: dict[str, str] = {}

    def visit(path: str, node: Any) -> None:
        owner = owner_of(node)
        if owner is None or any(is_within(path, outer) for outer in found):
            return
        keys = pairing.record_in(node)
        if not keys and "moments" in node and any(x.dim() for x in node[owner].values()):
            keys = pairing.keys_of(next(iter(node["moments"].values())))
        if keys:
            found[path] = keys

    map_entries(lambda path, entry: entry, state, visit=visit)
    return found


def by_leaf(
    entries: Entries, names: Sequence[str], vectors: set[tuple[str, str]]
) -> dict[str, list[str] | None]:
    """The path of each list or tree with an entry for each leaf, and the paths of those entries.

    The leaves go by these names or by their indices. One of the declared `vectors` has None.
    """
    children: dict[str, list[str]] = defaultdict(list)
    found: dict[str, list[str] | None] = {}
    for path, entry in entries.items():
        parent, _, last = path.rpartition("/")
        if (parent.rpartition("/")[2], last) in vectors and getattr(entry, "shape", 0) == (
            len(names),
        ):
            found[path] = None
        if not (isinstance(entry, str) and entry == EMPTY):
            children[parent].append(last)
    kinds = [escaped(name) for name in names], [str(index) for index in range(len(names))]
    for parent, lasts in children.items():
        if lasts in kinds:
            found[parent] = [below(parent, last) for last in lasts]
    return {path: x for path, x in found.items() if x or not found.get(path.rpartition("/")[0])}
