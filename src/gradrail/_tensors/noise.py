"""Random entries that are a function of the seed, the step, the leaf and the entry."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from gradrail._base.hashing import LOW_32, key_of, mixed
from gradrail._base.numbers import move
from gradrail._tensors import shards


def _uniform(count: int, numbers: list[Any], like: Tensor) -> Tensor:
    """Strictly between 0 and 1, in steps that float32 holds exactly."""
    entries = torch.arange(count, device=like.device)
    first = mixed((entries & LOW_32) ^ key_of([*numbers, 0]))
    bits = mixed(first + (entries >> 32) + key_of([*numbers, 1]))
    return ((bits >> 9).to(like.dtype) + 0.5) * 2.0**-23


def like(distribution: str, leaf: Tensor, seed: Any, step: Any, index: int) -> Tensor:
    """Random entries in the form of a wide leaf. Every rank of a sharded one makes them all."""
    given = [x.long() if isinstance(x, Tensor) else x for x in (seed, step, index)]
    numbers = [move(x, leaf.device) for x in given]
    is_double = leaf.dtype in (torch.float64, torch.complex128)
    model = torch.empty(0, dtype=torch.float64 if is_double else torch.float32, device=leaf.device)
    shape = (*leaf.shape, 2) if leaf.is_complex() else leaf.shape
    entries = _uniform(math.prod(shape), numbers, model)
    if distribution == "normal":  # Box and Muller's transform
        angles = _uniform(len(entries), [*numbers, 2], model) * (2 * math.pi)
        entries = (-2 * entries.log()).sqrt() * angles.cos()
    entries = entries.view(shape)
    return shards.spread_like(
        torch.view_as_complex(entries) if leaf.is_complex() else entries, leaf
    )
