"""Trees that go leaf for leaf with the updates: the moments in a state, and the parameters."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from gradrail._base import checks, trees
from gradrail._base.numbers import Flag
from gradrail._base.torch_internals import is_transformed, needs_grad
from gradrail._base.trees import State, Tree
from gradrail._core.declaration import declared
from gradrail._core.stage import unless_skipped
from gradrail._tensors.grouping import Present
from gradrail._tensors.leaves import Leaves
from gradrail._tensors.writing import overwrite


def check_shapes(leaves: Leaves, partners: list[Any], whose: str, any_shape: bool = False) -> None:
    """That each leaf has a partner of its shape. `whose` introduces the partner in an error."""
    checks.leaf_count(len(leaves), len(partners))
    for index, leaf in leaves._present.items():
        shape = getattr(partners[index], "shape", None)
        if shape is None or (leaf.shape != shape and not any_shape):
            raise ValueError(
                f"{leaves.name(index)} has shape {tuple(leaf.shape)} but {whose} "
                f"{partners[index] if shape is None else tuple(shape)}; "
                f"pass trees of the same structure and shapes."
            )


def check_alike(leaves: Leaves, tree: Tree, name: str, any_shape: bool = False) -> None:
    """That arithmetic can pair the leaves with those of a tree, which errors call `name`."""
    trees.require_alike(leaves._tree, leaves._call.root, tree, name)
    others = trees.flatten(tree)
    for index, leaf in leaves._present.items():
        other = others[index]
        if not isinstance(other, Tensor):
            continue
        if other.device != leaf.device or (
            other.is_complex() != leaf.is_complex() and not any_shape
        ):
            raise ValueError(
                f"{leaves.name(index)} is {leaf.dtype} on {leaf.device}, but {other.dtype} on "
                f"{other.device} in {name}; move or convert it, or call init again."
            )


def first(value: Leaves) -> Tree:
    return value._like(value._give_away())._as_tree()


def partners(leaves: Leaves, flat: list[Any], indices: Iterable[int], constant: bool) -> Leaves:
    """Some leaves of another tree, which is never written through them."""
    own = {i: flat[i].detach() if constant and needs_grad(flat[i]) else flat[i] for i in indices}
    return leaves._like(own, fresh=False)


def opened(leaves: Leaves, state: State, constant: bool) -> dict[str, Leaves]:
    """The moments as a rule sees them: without the leaves that have no gradient."""
    found = {}
    for name, moment in state.get("moments", {}).items():
        found[name] = partners(leaves, trees.flatten(moment), leaves._present, constant)
        found[name]._is_reshaped = name in declared(state, "any_shape")
    return found


def take_out(
    changed: dict[str, Any], moments: dict[str, Tree], leaves: Leaves
) -> dict[str, Present]:
    """Removes the moments from what a rule returned, and gives their new tensors."""
    taken = {name: changed.pop(name)._give_away() for name in moments if name in changed}
    for name, news in taken.items():
        olds = trees.flatten(moments[name])
        for index in [index for index, new in news.items() if new.shape != olds[index].shape]:
            raise ValueError(
                f"apply returned {name!r} for {leaves.name(index)} with shape "
                f"{tuple(news[index].shape)}, but init gave it {tuple(olds[index].shape)}; a state "
                f"keeps its shapes."
            )
    return taken


def following(
    leaves: Leaves, moments: dict[str, Tree], changed: dict[str, Present], keep: Flag
) -> dict[str, Tree]:
    """The moments with some leaves changed, in their old tensors if the call allows that."""
    results, call = dict(moments), leaves._call
    for name, news in changed.items():
        olds = dict(enumerate(trees.flatten(moments[name])))
        news = {i: unless_skipped(keep, new.to(olds[i].dtype), olds[i]) for i, new in news.items()}
        if call.inplace and not call.holds and not is_transformed():
            news = overwrite(olds, news)
        results[name] = trees.rebuild(moments[name], list({**olds, **news}.values()))
    return results
