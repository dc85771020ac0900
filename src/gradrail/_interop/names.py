"""The names of parameters, whatever has wrapped the model."""

from __future__ import annotations

import re

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

# What torch.compile, FSDP1, activation checkpointing and Fabric put into a name.
_WRAPPERS = re.compile(
    r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\."
)


def names_in(model: nn.Module, params: list[Tensor], others: list[str] | None) -> list[str]:
    """A parameter from outside the model has its name in `others`, or else its position."""
    is_parallel = any(
        isinstance(x, (DataParallel, DistributedDataParallel)) for x in model.modules()
    )
    own: dict[Tensor, str] = {
        param: _WRAPPERS.sub("", name) for name, param in model.named_parameters()
    }
    own = {param: x.removeprefix("module." * is_parallel) for param, x in own.items()}
    taken = set(own.values())
    rest = [name if name not in taken else str(index) for index, name in enumerate(others or ())]
    return [own.get(param) or (rest[i] if rest else str(i)) for i, param in enumerate(params)]


def comparable(names: list[str]) -> list[str]:
    """Names as a checkpoint compares them, so that it loads into a model wrapped otherwise."""
    bare = [_WRAPPERS.sub("", name).removeprefix("module.") for name in names]
    return bare if len(set(bare)) == len(set(names)) else names
