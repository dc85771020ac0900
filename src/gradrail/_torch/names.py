"""The names of parameters, whatever has wrapped the model."""

from __future__ import annotations

import re
from collections.abc import Mapping

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

# What torch.compile, FSDP1, activation checkpointing and Fabric put into a name.
_WRAPPERS = re.compile(
    r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\."
)


def names_of(model: nn.Module) -> dict[Tensor, str]:
    """The name of each of a model's parameters."""
    is_parallel = any(
        isinstance(x, (DataParallel, DistributedDataParallel)) for x in model.modules()
    )
    own: dict[Tensor, str] = {
        param: _WRAPPERS.sub("", name) for name, param in model.named_parameters()
    }
    return {param: x.removeprefix("module." * is_parallel) for param, x in own.items()}


def names_in(
    own: Mapping[Tensor, str], params: list[Tensor], others: list[str] | None
) -> list[str]:
    """A parameter without a name of its `own` has the one in `others`, or else its position."""
    taken = set(own.values())
    rest = [name if name not in taken else str(index) for index, name in enumerate(others or ())]
    return [own.get(param) or (rest[i] if rest else str(i)) for i, param in enumerate(params)]


def comparable(names: list[str]) -> list[str]:
    """Names as a checkpoint compares them, so that it loads into a model wrapped otherwise."""
    bare = [_WRAPPERS.sub("", name).removeprefix("module.") for name in names]
    return bare if len(set(bare)) == len(set(names)) else names
