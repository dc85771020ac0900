"""What a state says of itself, so that nothing need be guessed from a field's name or length.

The record is dicts with no leaves, so vmap, `tree_map` and the like pass it on. It is not saved in
a checkpoint, since the fresh state that one is loaded into has it. A state with nothing to say,
whose owner `metrics.owner_of` can tell anyway, has none.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gradrail._base.trees import State

DECLARED = "_declared"


def record(owner: str, by_leaf: Iterable[str], any_shape: Iterable[str] = ()) -> dict[str, Any]:
    """The entry for a state.

    Args:
        owner: The name of the factory, under which the state has its fields.
        by_leaf: The fields with a value for each leaf, by the names that the rule knows.
        any_shape: The moments whose tensors need not have the shapes of the parameters.
    """
    kinds = {"owner": [owner], "by_leaf": by_leaf, "any_shape": any_shape}
    return {DECLARED: {kind: dict.fromkeys(names, ()) for kind, names in kinds.items()}}


def declared(state: State, kind: str) -> list[str]:
    return list(state[DECLARED][kind]) if DECLARED in state else []


def stored_name(name: str) -> str:
    """The key of a field by leaf. It is working memory, so that starts with `_`."""
    return name if name[0] == "_" else "_" + name


def as_known(state: State, fields: dict[str, Any]) -> dict[str, Any]:
    """Some fields of a state, under the names that its rule knows."""
    names = {stored_name(name): name for name in declared(state, "by_leaf")}
    return {names.get(key, key): value for key, value in fields.items()}


def as_stored(state: State, values: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `as_known`."""
    keys = {name: stored_name(name) for name in declared(state, "by_leaf")}
    return {keys.get(name, name): value for name, value in values.items()}
