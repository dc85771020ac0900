"""Trees that go leaf for leaf with the updates: the moments in a state, and the parameters."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, TypeAlias

from torch import Tensor

from gradrail._base import checks, trees
from gradrail._base.numbers import Flag
from gradrail._base.torch_internals import is_transformed, needs_grad
from gradrail._base.trees import State, Tree
from gradrail._core import narrow
from gradrail._core.declaration import declared
from gradrail._core.narrow import Moment, moments_in
from gradrail._core.stage import unless_skipped
from gradrail._tensors.call import Notes
from gradrail._tensors.constants import Constant
from gradrail._tensors.grouping import Present
from gradrail._tensors.leaves import Leaves
from gradrail._tensors.writing import overwrite

# A rule's moments by name.
Kept: TypeAlias = dict[str, Moment]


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


def first(
    values: dict[str, Leaves], precise: Collection[str], notes: Notes
) -> tuple[dict[str, Tree], dict[str, int]]:
    """The trees for the moments that `init` returned, and the fields of the narrow ones."""
    found: dict[str, Tree] = {}
    keys = {}
    for name, value in values.items():
        storage = None if name in precise else notes.storage
        if storage and isinstance(value, Constant) and value.value is not None:
            forms, seed = storage
            found |= narrow.first(name, value, forms)
            keys[narrow.dither_field(name)] = narrow.first_key(notes, seed)
        else:
            found[name] = value._like(value._give_away())._as_tree()
    return found, keys


def partners(leaves: Leaves, flat: list[Any], indices: Iterable[int], constant: bool) -> Leaves:
    """Some leaves of another tree, which is never written through them."""
    own = {i: flat[i].detach() if constant and needs_grad(flat[i]) else flat[i] for i in indices}
    return leaves._like(own, fresh=False)


def check(leaves: Leaves, state: State, owner: str) -> None:
    """That the moments of a state are those of the leaves."""
    for name, tree in state.get("moments", {}).items():
        checks.leaf_count(len(leaves), len(trees.flatten(tree)))
        check_alike(leaves, tree, "what init saw", name in declared(state, "any_shape"))
    for name, moment in moments_in(state, owner).items():
        check_shapes(leaves, moment.flat, "init saw", name in declared(state, "any_shape"))
        for index in moment.misfits():
            raise ValueError(
                f"the scales of {name!r} for {leaves.name(index)} do not fit its codes; call init "
                f"again."
            )


def opened(leaves: Leaves, state: State, kept: Kept, constant: bool) -> dict[str, Leaves]:
    """The moments as a rule sees them: without the leaves that have no gradient."""
    found = {}
    for name, moment in kept.items():
        flat = moment.widened(list(leaves._present))
        found[name] = partners(leaves, flat, leaves._present, constant)
        found[name]._is_reshaped = name in declared(state, "any_shape")
    return found


def take_out(changed: dict[str, Any], kept: Kept, leaves: Leaves) -> dict[str, Present]:
    """Removes the moments from what a rule returned, and gives the new tensors for their trees."""
    taken: dict[str, Present] = {}
    for name in [name for name in kept if name in changed]:
        news = changed.pop(name)._give_away()
        olds = kept[name].flat
        for index in [index for index, new in news.items() if new.shape != olds[index].shape]:
            raise ValueError(
                f"apply returned {name!r} for {leaves.name(index)} with shape "
                f"{tuple(news[index].shape)}, but init gave it {tuple(olds[index].shape)}; a state "
                f"keeps its shapes."
            )
        taken |= kept[name].narrowed(news)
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
