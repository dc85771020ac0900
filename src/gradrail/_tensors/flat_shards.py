"""Parameters that FSDP1 has flattened, or ZeRO has dealt out among the ranks.

Unlike DTensors, they look complete and name no group.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradrail._base.torch_internals import is_flat_parameter, is_flat_shard, is_flattened

_MODULE = "torch.distributed.fsdp"


class FlatShards(NamedTuple):
    """What FSDP1 or ZeRO has done to some parameters.

    Attributes:
        is_split: Whether the ranks hold different pieces.
        group: Those ranks, if that is known.
        are_whole: Whether each piece is a whole parameter, as under ZeRO.
    """

    is_split: bool
    group: Any
    are_whole: bool = False

    def group_for(self, per: str, settings: Any) -> Any:
        """The process group of a rule's norm, which is refused if it would come out wrong."""
        group = self.group if settings.process_group is None else settings.process_group
        if settings.any_shard:
            return group
        if self.are_whole:
            if per == "tree" and group is None:
                raise RuntimeError(
                    "this optimizer has only its rank's share of the parameters, so each rank "
                    "would clip and skip alone; pass process_group= to each rule."
                )
            return group
        if per != "tree":
            raise RuntimeError(
                "a rule needs whole leaves, but FSDP1 has flattened the parameters; use a rule "
                "that goes by the global norm, or shard with fully_shard (FSDP2)."
            )
        if group is None and self.is_split:
            raise RuntimeError(
                "under FSDP1 each rank would clip and skip alone. Shard every trained parameter "
                "over one group and pass model= to attach, or pass process_group= to each rule."
            )
        return group


def are_split(params: list[Tensor]) -> bool:
    """Whether FSDP1 has left this rank only pieces of some parameters."""
    if _MODULE not in sys.modules or not torch.distributed.is_initialized():
        return False
    managed = [param for param in params if is_flattened(param)]
    is_alone = torch.distributed.get_world_size() == 1
    return bool(managed) and not is_alone and all(map(is_flat_shard, managed))


def find(params: list[Tensor], model: Any) -> FlatShards | None:
    """None if the parameters are as their modules made them."""
    if _MODULE not in sys.modules:
        return None
    managed, is_split = [param for param in params if is_flattened(param)], are_split(params)
    if not (is_split or any(map(is_flat_parameter, managed)) or _are_vectors(managed)):
        return None
    wrapper = sys.modules[_MODULE].FullyShardedDataParallel
    groups = {x.process_group for x in wrapper.fsdp_modules(model)} if model is not None else set()
    # A parameter that FSDP ignores is whole on every rank, and would count once for each.
    is_plain = all(is_flattened(param) or not param.requires_grad for param in params)
    group = groups.pop() if is_split and is_plain and len(groups) == 1 else None
    return FlatShards(is_split, group)


def _are_vectors(managed: list[Tensor]) -> bool:
    return bool(managed) and all(param.dim() == 1 for param in managed)
