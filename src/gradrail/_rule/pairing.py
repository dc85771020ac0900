"""Pairs the updates, the parameters and a state by their keys, whatever order those are in.

Moments are trees, and so have keys. A state that holds a list or a vector for the leaves gets a
record of the keys that `init` saw. The record is the one key of a dict, so it has no leaves and
vmap, `tree_map` and the like pass it on.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import optree
from torch.compiler import is_compiling

from gradrail._base import trees
from gradrail._base.trees import Path, State, Tree
from gradrail._rule.stage import Stage
from gradrail._rule.states import states_in

KEYS = "_keys"
_SEPARATOR = "\n"  # which `spell` never writes


def joined(paths: Sequence[Path]) -> str:
    """Some paths as they are recorded, or "" if they are only positions."""
    return _SEPARATOR.join([trees.spell(path) for path in paths]) if trees.is_keyed(paths) else ""


@functools.lru_cache(maxsize=32)
def _keys_of_structure(structure: optree.PyTreeSpec) -> str:
    return joined(structure.paths())


def keys_of(tree: Tree) -> str:
    if is_compiling():
        return joined(trees.paths(tree))
    return _keys_of_structure(trees.structure(tree))


def record_in(state: State) -> str:
    return next(iter(state[KEYS])) if type(state) is dict and KEYS in state else ""


class Records:
    """Where a stage's state may have records. A foreign state's is in the one that holds it."""

    def __init__(self, stage: Stage) -> None:
        self.places = _places(stage, (), None)
        self._paths = list(dict.fromkeys(path for path, _ in self.places))

    def added(self, state: State, positional: list[Stage], tree: Tree) -> State:
        """A first state with a record for each of the stages that need one."""
        paths = [path for path, stage in self.places if any(stage is x for x in positional)]
        return with_record(state, paths, keys_of(tree)) if paths else state

    def find(self, state: State) -> str:
        """The record, which is the same throughout a state, or "" if it has none."""
        for path in self._paths:
            node = state
            try:
                for key in path:
                    node = node[key]
            except (LookupError, TypeError):  # it is the wrong state, as the stage will say
                break
            if type(node) is dict and KEYS in node:
                return record_in(node)
        return ""


def _places(stage: Stage, path: Path, outer: Path | None) -> list[tuple[Path, Stage]]:
    own = path if stage.name else outer
    found = [(own, stage)] if stage.may_be_positional and own is not None else []
    for keys, inner in stage.nested():
        found += _places(inner, (*path, *keys), path)
    return found


def with_record(state: State, paths: list[Path], record: str) -> State:
    for path in paths if record else ():
        state = trees.with_entry(state, (*path, KEYS), {record: ()})
    return state


def count(record: str) -> int:
    return record.count(_SEPARATOR) + 1


def positions(wanted: str, given: str) -> list[int] | None:
    """Where each of the wanted keys is among those given, or None if they are not the same."""
    places = {key: index for index, key in enumerate(given.split(_SEPARATOR))}
    keys = wanted.split(_SEPARATOR)
    return [places[key] for key in keys] if set(keys) == set(places) else None


def difference(one: str, name: str, other: str, other_name: str) -> str:
    """Names a key that only one of two records has."""
    theirs = set(other.split(_SEPARATOR))
    alone = [key for key in one.split(_SEPARATOR) if key not in theirs]
    if not alone:
        return difference(other, other_name, one, name)
    return f"there is a leaf at {alone[0]} in {name} but not in {other_name}"


def arranged(
    updates: Tree, name: str, params: Tree, state: State, record: str
) -> tuple[Tree, Tree]:
    """Both trees in the state's order, or else in that of `params`."""
    if not record:
        nodes = (node for _, node in states_in(state) if node.get("moments"))
        order = trees.paths(next((next(iter(x["moments"].values())) for x in nodes), params))
        return trees.in_order(updates, order), trees.in_order(params, order)
    own = as_recorded(updates, name, record)
    if params is not None and keys_of(params) != record:
        if not keys_of(own) and positions(record, keys_of(params)):
            raise ValueError(
                f"params is not in the order that init saw, and {name} has no keys to go by; give "
                f"it the structure of params."
            )
        params = trees.in_order(params, trees.paths(own))
    return own, params


def as_recorded(tree: Tree, name: str, record: str) -> Tree:
    """A tree in the order of a record. One without keys, such as a list, goes by position."""
    keys = keys_of(tree)
    if keys == record or not (keys and record):
        return tree
    places = positions(record, keys)
    if places is None:
        raise ValueError(
            f"{difference(keys, name, record, 'what init saw')}; pass trees of the same "
            f"structure, with None for a leaf that has no gradient."
        )
    paths = trees.paths(tree)
    return trees.in_order(tree, [paths[place] for place in places])
