"""The tree that some leaves come from, and what is known of it on other ranks."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from gradrail._base import trees
from gradrail._base.trees import Tree
from gradrail._targets.norm import Per
from gradrail._tensors import shards
from gradrail._tensors.flat_shards import FlatShards
from gradrail._tensors.ranks import Attendance


class Settings(NamedTuple):
    """The arguments of a `Rule` that say how its leaves are measured."""

    backend: str = "auto"
    norm_type: float = 2.0
    process_group: Any = None
    any_shard: bool = False


class Origin:
    """It is shared by all the values that one call derives from a tree.

    Attributes:
        root: What errors call the tree.
        names: What they call the leaves, in place of their paths.
        flat_shards: What FSDP1 or ZeRO has done to the parameters, if anything.
        has_group: Whether any stage has a `process_group`.
        attendance: Whether any rank has a gradient.
    """

    names: list[str] | None = None
    flat_shards: FlatShards | None = None
    has_group = False

    def __init__(self, tree: Tree, flat: list[Any], root: str, params: Tree = None) -> None:
        self.tree = tree
        self.count = len(flat)
        self.root = root
        self.params = params
        self.attendance = Attendance(any(leaf is not None for leaf in flat))
        self._flat_params: list[Any] | None = None
        self._sharded_params: dict[int, Tensor] | None = None if shards.any_in(params) else {}

    def name(self, index: int) -> str:
        """How an error should refer to a leaf, such as `updates['encoder'][0]`."""
        path = (self.names[index],) if self.names else trees.paths(self.tree)[index]
        return self.root + trees.spell(path)

    def flat_params(self) -> list[Any]:
        """The leaves of `params`, which must pair with the tree's."""
        if self._flat_params is None:
            trees.require_same_keys(self.tree, self.root, self.params, "params")
            flat = trees.flatten(self.params)
            if len(flat) != self.count:
                raise ValueError(
                    f"params has {len(flat)} leaves but updates has {self.count}; "
                    f"pass trees of the same structure."
                )
            self._flat_params = flat
        return self._flat_params

    def sharded_params(self) -> dict[int, Tensor]:
        """The DTensor parameters that may have a gradient on some rank, by index."""
        if self._sharded_params is None:
            flat = trees.flatten(self.params)
            pairs = enumerate(flat if len(flat) == self.count else [])
            self._sharded_params = {
                i: x for i, x in pairs if shards.is_dtensor(x) and x.requires_grad
            }
        return self._sharded_params

    def spans_ranks(self) -> bool:
        """Whether other ranks hold some of the gradients."""
        is_split = self.flat_shards is not None and self.flat_shards.is_split
        return self.has_group or is_split or len(self.sharded_params()) > 0

    def group_for(self, per: Per, settings: Settings) -> Any:
        """The other ranks that count in a norm. Flat shards refuse one that would be wrong."""
        flat = self.flat_shards
        group = settings.process_group if flat is None else flat.group_for(per, settings)
        return group if per == "tree" else None
