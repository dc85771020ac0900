"""Pytrees as torchopt sees them, with `None` as a leaf.

torch.compile crashes on an optree spec that is alive at a graph break, and cannot trace optree over
a dict without tensors. So the tree itself serves as the record of its structure, and while
compiling, the built-in containers are walked here, in optree's order.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import optree
from torch import Tensor
from torch.compiler import is_compiling

Tree: TypeAlias = Any
State: TypeAlias = Any
Path: TypeAlias = tuple[Any, ...]

_QUICK_LEVELS = 8
_TOO_DEEP = (
    "the tree contains itself or is nested too deeply; remove the cycle, or flatten the tree."
)


class ReorderedError(ValueError):
    """Two trees have the same keys in different orders, which `in_order` can mend."""


def flatten(tree: Tree) -> list[Any]:
    """The leaves of a tree, in a new list."""
    if is_compiling():
        return [leaf for _, leaf in _walk(tree, ())]
    try:
        return optree.tree_leaves(tree, none_is_leaf=True)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def first_tensor(tree: Tree) -> Tensor | None:
    """One of a tree's tensors, if it has any. In most trees it is found without flattening them."""
    node = tree
    for _ in range(_QUICK_LEVELS):
        if isinstance(node, Tensor):
            return node
        if type(node) not in (list, tuple, dict) or not node:
            break
        node = next(iter(node.values())) if type(node) is dict else node[0]
    return next((leaf for leaf in flatten(tree) if isinstance(leaf, Tensor)), None)


def structure(tree: Tree) -> optree.PyTreeSpec:
    """optree's record of the containers. It must not be made while compiling."""
    try:
        return optree.tree_structure(tree, none_is_leaf=True)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def rebuild(template: Tree, leaves: list[Any]) -> Tree:
    """A tree like `template` that holds `leaves`."""
    if is_compiling():
        return _refill(template, iter(leaves))
    return structure(template).unflatten(leaves)


def paths(tree: Tree) -> list[Path]:
    """The keys that lead to each leaf."""
    if is_compiling():
        return [path for path, _ in _walk(tree, ())]
    return optree.tree_paths(tree, none_is_leaf=True)


def at(tree: Tree, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def with_entry(tree: Tree, path: Path, entry: Any) -> Tree:
    """A copy of nested dicts, lists and tuples, with another entry at a path."""
    key = path[0]
    child = with_entry(tree[key], path[1:], entry) if path[1:] else entry
    if isinstance(tree, dict):
        return {**tree, key: child}
    return type(tree)([*tree[:key], child, *tree[key + 1 :]])


def taken_apart(tree: Tree) -> tuple[list[Any], optree.PyTreeSpec]:
    """`flatten` and `structure` at once."""
    return optree.tree_flatten(tree, none_is_leaf=True)


def are_alike(one: optree.PyTreeSpec, other: optree.PyTreeSpec) -> bool:
    return one == other or one.paths() == other.paths()


def flatten_alike(tree: Tree, others: Sequence[Tree]) -> list[Any] | None:
    """The leaves of a tree and of each other that is not None, if `require_alike` accepts them."""
    leaves, common = taken_apart(tree)
    found: list[Any] = [leaves]
    for other in others:
        if other is not None:
            other, own = taken_apart(other)
            if not are_alike(own, common):
                return None
        found.append(other)
    return found


def require_alike(tree: Tree, name: str, other: Tree, other_name: str) -> None:
    """That two trees have the same keys in the same order. A list is as good as a tuple."""
    if other is not None and not is_compiling() and flatten_alike(tree, [other]):
        return
    own, theirs = paths(tree), paths(other)
    if own == theirs:
        return
    remedy = "pass trees of the same structure, with None for a leaf that has no gradient."
    for a, b, first, second in [(own, theirs, name, other_name), (theirs, own, other_name, name)]:
        known = set(b)
        for path in a:
            if path not in known:
                where = spell(path) or "the root"
                raise ValueError(
                    f"there is a leaf at {where} in {first} but not in {second}; {remedy}"
                )
    raise ReorderedError(f"the keys of {name} and {other_name} are in different orders; {remedy}")


def is_keyed(found: Sequence[Path]) -> bool:
    """Whether some paths say more than the leaves' positions, which is all that a list's do."""
    has_names = any(type(key) is not int for path in found for key in path)
    return has_names or list(found) != sorted(found)


def require_same_keys(tree: Tree, name: str, other: Tree, other_name: str) -> None:
    """`require_alike`, unless one of the trees has no keys and so can only go by position."""
    if not is_compiling() and flatten_alike(tree, [other]):
        return
    if is_keyed(paths(tree)) and is_keyed(paths(other)):
        require_alike(tree, name, other, other_name)


def in_order(tree: Tree, order: Sequence[Path]) -> Tree:
    """A tree whose dicts are rearranged so that its leaves come in that order, if it has those."""
    own = paths(tree)
    if own == list(order) or set(own) != set(order):
        return tree
    ranks: dict[Path, int] = {}
    for rank, path in enumerate(order):
        for length in range(len(path)):
            ranks.setdefault(path[: length + 1], rank)

    def arranged(node: Any, path: Path) -> Any:
        if isinstance(node, dict):
            keys = sorted(node, key=lambda key: ranks.get((*path, key), 0))
            return OrderedDict((key, arranged(node[key], (*path, key))) for key in keys)
        if node is None or optree.tree_is_leaf(node):
            return node
        children, metadata, entries, unflatten = optree.tree_flatten_one_level(node)[:4]
        pairs = zip(children, entries, strict=True)
        return unflatten(metadata, [arranged(child, (*path, key)) for child, key in pairs])

    return arranged(tree, ())


def arranged_like(template: Tree, tree: Tree) -> Tree:
    """The leaves of a tree in the containers of `template`, which is returned if it holds them."""
    by_path = dict(zip(paths(tree), flatten(tree), strict=True))
    leaves = [by_path[path] for path in paths(template)]
    same = all(new is old for new, old in zip(leaves, flatten(template), strict=True))
    return template if same else rebuild(template, leaves)


def spell(path: Path) -> str:
    """A path as subscripts, such as `['encoder'][0]`."""
    return "".join(f"[{key!r}]" for key in path)


def dotted(path: Path) -> str:
    """A path as torch names a parameter, such as `encoder.0`."""
    return ".".join(map(str, path))


def _sorted_keys(node: Any) -> list[Any] | None:
    if type(node) is dict and (
        all(type(key) is str for key in node) or all(type(key) is int for key in node)
    ):
        return sorted(node)
    return None


def _is_leaf(node: Any) -> bool:
    return node is None or isinstance(node, (Tensor, int, float, str))


def _walk(node: Any, path: Path) -> list[tuple[Path, Any]]:
    if _is_leaf(node):
        return [(path, node)]
    keys = range(len(node)) if isinstance(node, tuple) or type(node) is list else _sorted_keys(node)
    if keys is not None:
        return [pair for key in keys for pair in _walk(node[key], (*path, key))]
    below, leaves, _ = optree.tree_flatten_with_path(node, none_is_leaf=True)
    return [((*path, *rest), leaf) for rest, leaf in zip(below, leaves, strict=True)]


def _refill(node: Any, leaves: Iterator[Any]) -> Any:
    if _is_leaf(node):
        return next(leaves)
    if isinstance(node, tuple) or type(node) is list:
        children = [_refill(child, leaves) for child in node]
        return type(node)(*children) if hasattr(node, "_fields") else type(node)(children)
    keys = _sorted_keys(node)
    if keys is None:
        return optree.tree_map(lambda _: next(leaves), node, none_is_leaf=True)
    filled = {key: _refill(node[key], leaves) for key in keys}
    return {key: filled[key] for key in node}
