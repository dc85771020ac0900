"""Checks that the updates pair with other trees: the moments in a state, and the parameters."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gradrail._base import checks, trees
from gradrail._base.trees import State, Tree
from gradrail._rule.declaration import declared
from gradrail._rule.narrow import moments_in
from gradrail._tensors.tensors import Tensors


def check_shapes(leaves: Tensors, partners: list[Any], whose: str, any_shape: bool = False) -> None:
    """That each leaf has a partner of its shape. `whose` introduces the partner in an error."""
    checks.leaf_count(leaves.count, len(partners))
    for index, leaf in leaves.tensors.items():
        shape = getattr(partners[index], "shape", None)
        if shape is None or (leaf.shape != shape and not any_shape):
            raise ValueError(
                f"{leaves.name(index)} has shape {tuple(leaf.shape)} but {whose} "
                f"{partners[index] if shape is None else tuple(shape)}; "
                f"pass trees of the same structure and shapes."
            )


def check_alike(leaves: Tensors, tree: Tree, name: str, any_shape: bool = False) -> None:
    """That arithmetic can pair the leaves with those of a tree, which errors call `name`."""
    trees.require_alike(leaves.origin.tree, leaves.origin.root, tree, name)
    check_places(leaves, trees.flatten(tree), name, any_shape)


def check_places(leaves: Tensors, others: list[Any], name: str, any_shape: bool = False) -> None:
    """That each leaf is on its partner's device, and is complex if that is."""
    for index, leaf in leaves.tensors.items():
        other = others[index]
        if not isinstance(other, Tensor):
            continue
        is_as_complex = any_shape or other.is_complex() == leaf.is_complex()
        if other.device != leaf.device or not is_as_complex:
            raise ValueError(
                f"{leaves.name(index)} is {leaf.dtype} on {leaf.device}, but {other.dtype} on "
                f"{other.device} in {name}; move or convert it, or call init again."
            )


def check_moments(leaves: Tensors, state: State, owner: str) -> None:
    """That the moments of a state are those of the leaves."""
    any_shape = declared(state, "any_shape")
    for name, tree in state.get("moments", {}).items():
        checks.leaf_count(leaves.count, len(trees.flatten(tree)))
        check_alike(leaves, tree, "what init saw", name in any_shape)
    for name, moment in moments_in(state, owner).items():
        check_shapes(leaves, moment.flat, "init saw", name in any_shape)
        for index in moment.misfits():
            raise ValueError(
                f"the scales of {name!r} for {leaves.name(index)} do not fit its codes; call init "
                f"again."
            )
