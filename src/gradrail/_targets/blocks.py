"""Cuts a large tensor into blocks, so that the float64 copies made of it stay small."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from torch import Tensor

from gradrail._base.devices import LAZY_DEVICES, is_host
from gradrail._base.torch_internals import PLAIN_TYPES, is_eager, needs_grad

Block: TypeAlias = tuple[slice, ...]

# The most entries in a block: on the CPU few enough for the cache, on a device enough for a launch.
_ON_HOST, _ON_DEVICE = 1 << 16, 1 << 21


def most_for(tensor: Tensor) -> int:
    """The size of a block on a tensor's device, or 0 if nothing is gained by blocks there."""
    if not is_eager() or type(tensor) not in PLAIN_TYPES or tensor.device.type in LAZY_DEVICES:
        return 0
    return _ON_HOST if is_host(tensor.device) else _ON_DEVICE


def size_for(tensor: Tensor, *operands: object) -> int | None:
    """The size of the blocks to work on a tensor in, or None if it is to be taken whole."""
    most = most_for(tensor)
    is_followed = any(map(needs_grad, (tensor, *operands)))
    return most if 0 < most < tensor.numel() and not (is_followed or tensor.is_sparse) else None


def cut(shape: Sequence[int], most: int) -> Iterator[Block]:
    """Blocks of at most `most` entries that cover a shape. The last axes are the last to be cut."""
    width = math.prod(shape[1:])
    if width > most:
        for row in range(shape[0]):
            yield from ((slice(row, row + 1), *rest) for rest in cut(shape[1:], most))
    else:
        rows = most // width
        yield from ((slice(row, row + rows),) for row in range(0, shape[0], rows))
