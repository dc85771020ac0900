"""Matches the rules in a checkpoint to those of a chain that has since gained or lost some."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from gradrail._rule.stage import FACTORIES
from gradrail._state.entries import Entries, below, may_be_unmatched

# Stands for an entry that is known to fit nothing.
MISFIT = object()

_COMBINATORS = ("chain", "masked", "partition")


class _Part(NamedTuple):
    """The state of one rule, without what it wraps. `entries` are by their path from `path`."""

    name: str
    labels: tuple[str, ...]
    path: str
    entries: dict[str, Any]


def matched(
    stored: Entries, wanted: Entries, fits: Callable[[str, Any, Any], bool]
) -> tuple[dict[str, Any], list[str]]:
    """The stored entries that can be used, under their new paths, and what became of the rest."""
    olds, news = _parts(_nested(stored), "", ()), _parts(_nested(wanted), "", ())
    pairs: dict[str, _Part] = {}
    for same_labels in (True, False):
        for new in [new for new in news if new.path not in pairs]:
            alike = [x for x in olds if x.name == new.name]
            alike = [x for x in alike if x.labels == new.labels or not same_labels]
            if alike:
                pairs[new.path] = alike[0]
                olds = [x for x in olds if x is not alike[0]]
    found: dict[str, Any] = {}
    lost = [f"{old.name} in the checkpoint has no place" for old in olds]
    for new in news:
        own = pairs[new.path].entries if new.path in pairs else {}
        # A rule may gain a field. Any other difference would leave its entries at odds.
        gained = [key for key in new.entries if key not in own and key.startswith(f"{new.name}/")]
        rest = {key: entry for key, entry in new.entries.items() if key not in gained}
        if own and all(key in own and fits(key, own[key], x) for key, x in rest.items()):
            found |= {below(new.path, key) if key else new.path: own[key] for key in rest}
            lost += [f"{key} starts afresh" for key in gained if not may_be_unmatched(key)]
        else:
            lost.append(f"{new.name} starts afresh")
    return found, lost


class _Node(dict[str, Any]):
    """A container, as far as the paths of its entries show it."""


def _nested(entries: Entries) -> _Node:
    root = _Node()
    for path, entry in entries.items():
        *parents, last = path.split("/")
        node = root
        for name in parents:
            node = node.setdefault(name, _Node())
        node[last] = entry
    return root


def _flat(node: Any, path: str = "") -> dict[str, Any]:
    if not isinstance(node, _Node):
        return {path: node}
    return {k: x for name, own in node.items() for k, x in _flat(own, below(path, name)).items()}


def _parts(node: Any, path: str, labels: tuple[str, ...]) -> list[_Part]:
    """The rules with a state, outermost first. Another library's is known by its named tuples."""
    children = node if isinstance(node, _Node) else {}
    name = next((key for key in children if key in FACTORIES), None)
    if name is None and list(children) == ["inner"] and isinstance(children["inner"], _Node):
        # An optimizer's checkpoint leaves out the empty entry that names a combinator.
        name = "chain" if all(map(str.isdigit, children["inner"])) else "partition"
    if name is None and "0" in children and any(map(_is_ours, _flat(node))):
        return [x for key, own in children.items() for x in _parts(own, below(path, key), labels)]
    if name is None:
        entries = _flat(node)
        kinds = [x.split(".")[0] for key in entries for x in key.split("/") if "." in x][:1]
        return _unless_empty(_Part(kinds[0] if kinds else "a foreign state", labels, path, entries))
    inner, inside = children.get("inner", ""), below(path, "inner")
    if name in _COMBINATORS:
        return [
            part
            for key, own in (inner.items() if isinstance(inner, _Node) else ())
            for part in _parts(
                own, below(inside, key), (*labels, key) if name != "chain" else labels
            )
        ]
    entries = _flat(_Node({key: own for key, own in children.items() if key != "inner"}))
    return _unless_empty(_Part(name, labels, path, entries)) + _parts(inner, inside, labels)


def _unless_empty(part: _Part) -> list[_Part]:
    return [] if all(isinstance(entry, str) for entry in part.entries.values()) else [part]


def _is_ours(path: str) -> bool:
    return any(name in FACTORIES for name in path.split("/"))
