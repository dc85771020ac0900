"""DTensor leaves, seen as their local shards."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from gradrail._base.torch_internals import PLAIN_TYPES, layout_of, needs_grad, shard_of
from gradrail._base.trees import Tree, flatten
from gradrail._targets.norm import Per


def _api() -> Any:
    """DTensor's module, or None if nobody has imported it, which would take a second."""
    if is_compiling():  # dynamo would go through all of `sys.modules`
        return getattr(torch.distributed, "tensor", None)
    return sys.modules.get("torch.distributed.tensor")  # far quicker than a `getattr` that fails


def any_in(tree: Tree) -> bool:
    """Whether a tree holds a DTensor, at no cost in a program that cannot have one."""
    if tree is None or _api() is None:
        return False
    return torch.distributed.is_initialized() and any(map(is_dtensor, flatten(tree)))


def is_dtensor(leaf: object) -> bool:
    if leaf is None or type(leaf) in PLAIN_TYPES:
        return False
    return _api() is not None and isinstance(leaf, _api().DTensor)


class Sharding(NamedTuple):
    """How a leaf lies on a device mesh."""

    mesh: Any
    split: tuple[int, ...]  # the mesh dimensions along which ranks hold different entries
    by_unit: tuple[int, ...]  # those of them that give each rank whole units

    def groups(self, dims: list[int] | None = None) -> list[Any]:
        """The process groups of some mesh dimensions, by default all."""
        if self.mesh.get_coordinate() is None:
            return []
        chosen = range(self.mesh.ndim) if dims is None else dims
        return [self.mesh.get_group(dim) for dim in chosen if self.mesh.size(dim) > 1]

    def ranks(self) -> set[int]:
        return set(self.mesh.mesh.flatten().tolist())


def summing_groups(sharding: Sharding | None, per: Per) -> list[Any]:
    """The process groups whose ranks each hold a part of one norm."""
    if sharding is None:
        return []
    return sharding.groups(
        [d for d in sharding.split if per != "unit" or d not in sharding.by_unit]
    )


def sharding_of(leaf: Any) -> Sharding:
    axes = {
        dim: placement.dim
        for dim, placement in enumerate(leaf.placements)
        if not (placement.is_replicate() or placement.is_partial())
    }
    by_unit = tuple(dim for dim, axis in axes.items() if axis == 0 and leaf.dim() > 1)
    return Sharding(leaf.device_mesh, tuple(axes), by_unit)


def plain_cut(leaf: Any) -> tuple[Any, int] | None:
    """The process group and the axis of a DTensor that is cut once, as FSDP2 cuts it."""
    cuts = [(dim, own) for dim, own in enumerate(leaf.placements) if not own.is_replicate()]
    if len(cuts) != 1 or type(cuts[0][1]) is not _api().Shard:
        return None
    groups = sharding_of(leaf).groups([cuts[0][0]])
    return (groups[0], cuts[0][1].dim) if groups else None


def local(leaf: Any) -> Tensor:
    """The tensor that this rank holds for a leaf, in the leaf's own memory."""
    if not is_dtensor(leaf):
        return leaf
    direct = not (needs_grad(leaf) or torch.compiler.is_compiling())
    return shard_of(leaf) if direct else leaf.to_local()


def paired(lists: list[Any], unlike: Collection[int] = ()) -> list[Any] | None:
    """Lists of leaves as this rank's shards, if each lies as its partner in the first list does.

    A list may be None. No shard has a history, whatever its leaf has.
    The lists at the positions in `unlike` have other shapes, and are not compared.
    """
    kind = () if _api() is None else _api().DTensor
    present = [leaf is not None for leaf in lists[0]]
    if any_partial(lists[0]):
        return None
    wanted = [layout_of(x) if isinstance(x, kind) else None for x in lists[0]]
    for leaves in [x for place, x in enumerate(lists) if x and place and place not in unlike]:
        pairs = itertools.compress(zip(leaves, wanted, strict=True), present)
        for leaf, layout in pairs:
            if leaf is not None and (layout_of(leaf) if isinstance(leaf, kind) else None) != layout:
                return None
    return [own and [shard_of(x) if isinstance(x, kind) else x for x in own] for own in lists]


def any_partial(leaves: list[Any]) -> bool:
    kinds = {layout_of(leaf)[2] for leaf in leaves if is_dtensor(leaf)}
    return any(placement.is_partial() for kind in kinds for placement in kind)


def is_partial(leaf: Any) -> bool:
    return is_dtensor(leaf) and any(placement.is_partial() for placement in leaf.placements)


def whole_placements(leaf: Any) -> tuple[Any, ...]:
    """A DTensor's placements once its partial sums are reduced."""
    replicated = _api().Replicate()
    return tuple(replicated if p.is_partial() else p for p in leaf.placements)


def local_like(leaf: Any, other: Tensor) -> Tensor:
    """This rank's part of a leaf, cut as `other` is."""
    if is_dtensor(leaf) and is_dtensor(other) and leaf.placements != whole_placements(other):
        leaf = leaf.redistribute(placements=whole_placements(other))
    return local(leaf)


def whole(leaf: Any) -> Tensor:
    """All the entries of a leaf, on every rank."""
    return leaf.full_tensor() if is_dtensor(leaf) else leaf


def whole_along(leaf: Any, axis: int) -> Tensor:
    """The same leaf, no longer cut along one axis."""
    if axis not in cut_axes(leaf):
        return leaf
    replicated = _api().Replicate()
    placements = [replicated if getattr(x, "dim", None) == axis else x for x in leaf.placements]
    return leaf.redistribute(placements=placements)


def spread_like(tensor: Tensor, leaf: Any) -> Tensor:
    """The inverse of `whole`, which needs no collective. Another shape is replicated."""
    if not is_dtensor(leaf):
        return tensor
    mesh = leaf.device_mesh
    replicated = [_api().Replicate()] * mesh.ndim
    copies = type(leaf).from_local(tensor, mesh, replicated, run_check=False)
    return copies.redistribute(placements=leaf.placements) if tensor.shape == leaf.shape else copies


def empty_shard(param: Any) -> Tensor:
    """An empty shard with the rows of `param`'s, for a rank that lacks a gradient others have."""
    shard = local(param.detach())
    return shard.new_empty((shard.shape[0], 0) if shard.dim() > 1 else (0,))


def reduce_partials(leaves: dict[int, Any]) -> dict[int, Tensor]:
    """The local values of partial leaves, with one collective for each kind, not each leaf."""
    api = _api()
    kinds: dict[Any, list[int]] = {}
    for index, leaf in leaves.items():
        pending = tuple(p if p.is_partial() else api.Replicate() for p in leaf.placements)
        kinds.setdefault((leaf.device_mesh, pending, leaf.dtype), []).append(index)
    reduced = {}
    for (mesh, pending, _), indices in kinds.items():
        shards = [local(leaves[index]).detach() for index in indices]
        joined = torch.cat([shard.reshape(-1) for shard in shards])
        whole = api.DTensor.from_local(joined, mesh, pending, run_check=False).full_tensor()
        parts = whole.split([shard.numel() for shard in shards])
        for index, shard, part in zip(indices, shards, parts, strict=True):
            reduced[index] = part.view(shard.shape).clone()
    return reduced


def with_local(leaf: Any, shard: Tensor, placements: tuple[Any, ...] | None = None) -> Tensor:
    """A DTensor like `leaf` whose local value, partial sums included, is `shard`."""
    placements = placements or leaf.placements
    coordinate = leaf.device_mesh.get_coordinate() or ()
    for placement, position in zip(placements, coordinate, strict=False):
        # The first rank carries a sum or a product alone. A mean or max of equals is right as is.
        if placement.is_partial() and position > 0 and placement.reduce_op in ("sum", "product"):
            shard = torch.full_like(shard, 0 if placement.reduce_op == "sum" else 1)
    return type(leaf).from_local(
        shard, leaf.device_mesh, placements, run_check=False, shape=leaf.shape, stride=leaf.stride()
    )


def cut_axes(leaf: Any) -> list[int]:
    """The axes along which ranks hold different entries of a leaf."""
    return [leaf.placements[dim].dim for dim in sharding_of(leaf).split] if is_dtensor(leaf) else []


def cut_like(leaf: Any, shard: Tensor, shape: Sequence[int]) -> Tensor:
    """A contiguous tensor of any shape that is cut as a leaf is, from this rank's entries."""
    if not is_dtensor(leaf):
        return shard.view(shape)
    own = list(shape)
    for axis in cut_axes(leaf):
        own[axis] = local(leaf).shape[axis]
    whole = torch.empty(shape, device="meta")
    return type(leaf).from_local(
        shard.view(own),
        leaf.device_mesh,
        whole_placements(leaf),
        run_check=False,
        shape=whole.shape,
        stride=whole.stride(),
    )
