"""The operations of a program that put entries into narrow formats, as torch operations.

csrc/narrowing.h and triton/narrowing.py state the same for their targets, and
docs/formats.md describes the formats. An integer travels as a float, which holds it exactly.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradrail._base.hashing import mixed
from gradrail._program.entries import BLOCK, HALVES

Operation: TypeAlias = Callable[..., Any]

# A dither is below this, and so is the number of fine steps between two half-precision values.
STEPS = 1 << 16
# A block's largest entry is this many times its scale.
PEAK = 63 / 32
# A scale lies between these, so that both it and its inverse are normal numbers.
LEAST_SCALE, MOST_SCALE = 2.0**-126, 2.0**126
# A float's bits are a logarithm, made linear between the powers of two. So shifting them by 1 or 2
# takes a square or fourth root that is linear from one code to the next, and can be rounded without
# bias. A signed block takes the first. The offset makes PEAK's root 127 or 255 times STEPS.
OFFSETS = {1: 86 << 23, 2: 119 << 23}
# Below this code the root is not linear between codes, and a signed entry becomes 0.
LEAST_SIGNED = 2
# Below this one a signed entry that is shrinking is rounded toward 0. The codes there are so far
# apart that chance could keep a dying mean alive, and its row moving, for hundreds of steps.
LEAST_LINGERING = 6
# The bits of each format's largest finite value.
LARGEST = {torch.bfloat16: 0x7F7F, torch.float16: 0x7BFF}
# Of fp16: what its exponent's bias lacks, in the bits of a float32, and where its subnormals end.
REBIAS, SMALLEST_NORMAL, FINEST_STEP = (127 - 15) << 23, 2.0**-14, 2.0**-40


def dithers(key: Tensor, stretches: Sequence[tuple[int, int, int]]) -> list[Tensor]:
    """16 random bits for each entry of some stretches.

    Args:
        key: One, or a vector with one for each leaf.
        stretches: Each has the index of its leaf, an even start, and its number of entries.
    """
    count = len(key) if key.dim() else 1 + max(leaf for leaf, _, _ in stretches)
    keys = mixed(mixed(key.long() + 1) + torch.arange(count, device=key.device))
    pairs = [
        torch.arange(start // 2, (start + size + 1) // 2, device=key.device)
        for _, start, size in stretches
    ]
    spread_keys = [keys[x[0]].expand(len(own)) for x, own in zip(stretches, pairs, strict=True)]
    bits = mixed(torch.cat(pairs) ^ torch.cat(spread_keys))
    halves = torch.stack([(bits % STEPS).float(), (bits >> 16).float()], -1).flatten()
    parts = halves.split([2 * len(own) for own in pairs])
    return [part[:size] for part, (_, _, size) in zip(parts, stretches, strict=True)]


# Half precision. A value's fine steps count from 0, with STEPS from one half to the next.


def _fine(dtype: torch.dtype, x: Tensor) -> Tensor:
    size = x.float().abs().nan_to_num(torch.inf)
    steps = size.view(torch.int32)
    if dtype == torch.float16:
        normal = (size.clamp(SMALLEST_NORMAL, 2.0**16).view(torch.int32) - REBIAS) << 3
        subnormal = (size.clamp(max=SMALLEST_NORMAL) / FINEST_STEP).int()
        steps = torch.where(size < SMALLEST_NORMAL, subnormal, normal)
    steps = steps.clamp(max=LARGEST[dtype] * STEPS + STEPS // 2 - 1)
    return torch.where(x < 0, -steps, steps)


def _value(dtype: torch.dtype, fine: Tensor) -> Tensor:
    steps = fine.abs()
    size = steps.view(torch.float32)
    if dtype == torch.float16:
        subnormal = steps.float() * FINEST_STEP
        normal = ((steps >> 3) + REBIAS).view(torch.float32)
        size = torch.where(subnormal < SMALLEST_NORMAL, subnormal, normal)
    return torch.where(fine < 0, -size, size)


def _rounded(dtype: torch.dtype, x: Tensor, dither: Tensor) -> Tensor:
    steps = (_fine(dtype, x.abs()) + dither.int()).clamp(max=LARGEST[dtype] * STEPS) & -STEPS
    return torch.where(x.isfinite(), _value(dtype, steps).copysign(x), x)


def _nearest(dtype: torch.dtype, x: Tensor) -> Tensor:
    return torch.where(x.isfinite(), _value(dtype, (_fine(dtype, x) + STEPS // 2) & -STEPS), x)


def _byte(dtype: torch.dtype, shift: int, x: Tensor) -> Tensor:
    return ((_fine(dtype, x) >> shift) & 255).to(x.dtype)


def _extended(dtype: torch.dtype, half: Tensor, high: Tensor, low: Tensor) -> Tensor:
    remainder = ((high.int() ^ 128) - 128) * 256 + low.int()
    return torch.where(half.isfinite(), _value(dtype, _fine(dtype, half) + remainder), half)


# Blocks of codes


def block_scale(x: Tensor) -> Tensor:
    """For a vector that starts at a block: the scale of each entry's block."""
    blocks = torch.nn.functional.pad(x.float(), (0, -len(x) % BLOCK)).view(-1, BLOCK)
    sizes = (blocks.abs().amax(1) * (1 / PEAK)).clamp(LEAST_SCALE, MOST_SCALE)
    return spread(torch.where((blocks < 0).any(1), -sizes, sizes), len(x)).to(x.dtype)


def spread(scales: Tensor, count: int) -> Tensor:
    """A value for each block, as one for each of `count` entries."""
    return scales.reshape(-1, 1).expand(-1, BLOCK).flatten()[:count]


def _encoded(x: Tensor, scale: Tensor, dither: Tensor, old: Tensor) -> Tensor:
    share = (x.float() * scale.float().reciprocal()).abs().nan_to_num(PEAK).clamp(max=PEAK)
    is_signed = scale < 0
    square, fourth = ((share.view(torch.int32) >> x) + offset for x, offset in OFFSETS.items())
    fine = torch.where(is_signed, square, fourth).view(torch.float32).int()
    is_fading = (fine < LEAST_LINGERING * STEPS) & (x.abs() < old.abs())
    size = torch.where(is_fading, fine & -STEPS, fine)
    signed = torch.where(fine < LEAST_SIGNED * STEPS, 0, torch.where(x < 0, -size, size))
    code = (torch.where(is_signed, signed, fine) + dither.int()) >> 16
    return torch.where(is_signed, code & 255, code.maximum((x > 0).int())).to(x.dtype)


def _decoded(code: Tensor, scale: Tensor) -> Tensor:
    is_signed = scale < 0
    level = torch.where(is_signed & (code > 127), code.float() - 256, code.float())
    bits = (level.abs().clamp(min=1) * STEPS).view(torch.int32)
    square, fourth = ((bits - offset) << shift for shift, offset in OFFSETS.items())
    share = torch.where(is_signed, square, fourth).view(torch.float32) * level.sign()
    return (share * scale.float().abs()).to(scale.dtype)


POSITIONAL = "dither", "block_scale"


def for_each_half(
    rounded: Operation, nearest: Operation, byte: Operation, extended: Operation
) -> dict[str, Operation]:
    """A target's functions of a dtype, under the names that they have in a program."""
    found: dict[str, Operation] = {}
    for dtype, name in HALVES.items():
        found[f"rounded_{name}"] = partial(rounded, dtype)
        found[f"nearest_{name}"] = partial(nearest, dtype)
        found[f"high_{name}"] = partial(byte, dtype, 8)
        found[f"low_{name}"] = partial(byte, dtype, 0)
        found[f"extended_{name}"] = partial(extended, dtype)
    return found


# Those that work element by element, by their names in a program.
ENTRYWISE: dict[str, Operation] = {
    "encoded": _encoded,
    "decoded": _decoded,
    **for_each_half(_rounded, _nearest, _byte, _extended),
}
