"""Finds the states of our stages within any nesting of states."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from gradrail._base.trees import State
from gradrail._rule.declaration import DECLARED, declared, stored_name
from gradrail._rule.stage import FACTORIES


def owner_of(node: Any) -> str | None:
    """The name of the factory whose state `node` is, if it is one of ours."""
    if not isinstance(node, dict):
        return None
    if DECLARED in node:
        return declared(node, "owner")[0]
    for key, fields in node.items():
        named = key in FACTORIES and isinstance(fields, dict)
        # A single word may as well be a label, or a key in another library's state.
        named = named and ("_" in key or "_step" in fields or "inner" in node)
        if named and all(isinstance(field, Tensor) for field in fields.values()):
            return str(key)
    return None


def fields_by_leaf(state: State) -> set[tuple[str, str]]:
    """The factory's name and the key of each field with a value for each leaf."""
    return {
        (name, stored_name(x)) for name, own in states_in(state) for x in declared(own, "by_leaf")
    }


def states_in(node: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each state of ours within any nesting of states, with its factory's name."""
    for _, name, own in labelled_states(node, ""):
        yield name, own


def labelled_states(node: Any, within: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """As `states_in`, but each comes after the labels of the partitions around it."""
    owner = owner_of(node)
    if owner is None:
        children = node.values() if isinstance(node, Mapping) else node
        for child in children if isinstance(node, (Mapping, list, tuple)) else ():
            yield from labelled_states(child, within)
        return
    yield within, owner, node
    if owner == "partition":
        for label, child in node["inner"].items():
            yield from labelled_states(child, f"{within}{label}/")
    else:
        yield from labelled_states(node.get("inner"), within)
