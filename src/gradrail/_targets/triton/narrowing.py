"""The text of the operations that ../narrowing.py states as torch operations."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable

import torch

from gradrail._base.hashing import FACTORS
from gradrail._program.entries import BLOCK
from gradrail._targets.narrowing import (
    FINEST_STEP,
    LARGEST,
    LEAST_LINGERING,
    LEAST_SCALE,
    LEAST_SIGNED,
    MOST_SCALE,
    OFFSETS,
    PEAK,
    REBIAS,
    SMALLEST_NORMAL,
    STEPS,
    for_each_half,
)
from gradrail._targets.triton.source import Source, Term


def _bits_of(size: float) -> int:
    """Those of a float32. They are ordered as the sizes are, with NaN last."""
    return int.from_bytes(struct.pack("<f", size), "little")


_PEAK, _LEAST_SCALE, _MOST_SCALE = map(_bits_of, (PEAK, LEAST_SCALE, MOST_SCALE))
_SMALLEST_NORMAL, _BEYOND_F16, _INFINITY = map(_bits_of, (SMALLEST_NORMAL, 2.0**16, math.inf))


def _size_bits(x: str) -> str:
    return f"({x}.to(tl.int32, bitcast=True) & 0x7FFFFFFF)"


def _from_bits(bits: str) -> str:
    return f"({bits}).to(tl.float32, bitcast=True)"


def _mixed(source: Source, bits: str) -> str:
    bits = source.let(bits)
    for shift, factor in zip((16, 15), FACTORS, strict=True):
        bits = source.let(f"({bits} ^ ({bits} >> {shift})) * {factor}")
    return source.let(f"{bits} ^ ({bits} >> 15)")


def dither(source: Source, key: str, at: str) -> str:
    """For the entries that are `at` some positions in a piece."""
    own = _mixed(source, f"({key}.to(tl.int32) + 1).to(tl.uint32)")
    own = _mixed(source, f"{own} + leaf.to(tl.uint32)")
    bits = _mixed(source, f"((start >> 1).to(tl.uint32) + ({at} >> 1).to(tl.uint32)) ^ {own}")
    return f"tl.where({at} % 2 == 0, {bits} & 0xFFFF, {bits} >> 16)"


# Half precision


def _fine(source: Source, dtype: torch.dtype, x: str) -> str:
    steps = source.let(_size_bits(x))
    if dtype == torch.float16:
        held = f"tl.minimum(tl.maximum({steps}, {_SMALLEST_NORMAL}), {_BEYOND_F16})"
        small = _from_bits(f"tl.minimum({steps}, {_SMALLEST_NORMAL})")
        subnormal = f"({small} * {1 / FINEST_STEP}).to(tl.int32)"
        normal = f"({held} - {REBIAS}) << 3"
        steps = source.let(f"tl.where({steps} < {_SMALLEST_NORMAL}, {subnormal}, {normal})")
    steps = source.let(f"tl.minimum({steps}, {LARGEST[dtype] * STEPS + STEPS // 2 - 1})")
    return source.let(f"tl.where({x} < 0, -{steps}, {steps})")


def _value(source: Source, dtype: torch.dtype, fine: str, x: str) -> str:
    """That of some fine steps, unless `x` is NaN or inf."""
    steps = source.let(f"tl.abs({fine})")
    size = _from_bits(steps)
    if dtype == torch.float16:
        normal = _from_bits(f"({steps} >> 3) + {REBIAS}")
        size = f"tl.where({steps} < {1 << 26}, {steps}.to(tl.float32) * {FINEST_STEP}, {normal})"
    size = source.let(size)
    return f"tl.where({_size_bits(x)} < {_INFINITY}, tl.where({fine} < 0, -{size}, {size}), {x})"


def _rounded(dtype: torch.dtype, source: Source, x: str, dither: str) -> str:
    moved = f"tl.abs({_fine(source, dtype, x)}) + {dither}.to(tl.int32)"
    steps = source.let(f"tl.minimum({moved}, {LARGEST[dtype] * STEPS}) & {-STEPS}")
    return _value(source, dtype, source.let(f"tl.where({x} < 0, -{steps}, {steps})"), x)


def _nearest(dtype: torch.dtype, source: Source, x: str) -> str:
    fine = source.let(f"({_fine(source, dtype, x)} + {STEPS // 2}) & {-STEPS}")
    return _value(source, dtype, fine, x)


def _byte(dtype: torch.dtype, shift: int, source: Source, x: str) -> str:
    return f"({_fine(source, dtype, x)} >> {shift}) & 255"


def _extended(dtype: torch.dtype, source: Source, half: str, high: str, low: str) -> str:
    remainder = f"(({high}.to(tl.int32) ^ 128) - 128) * 256 + {low}.to(tl.int32)"
    return _value(source, dtype, source.let(f"{_fine(source, dtype, half)} + {remainder}"), half)


# Blocks of codes


def _largest_in_block(source: Source, integers: str) -> str:
    blocks = source.let(f"tl.reshape({integers}, ({integers}.shape[0] // {BLOCK}, {BLOCK}))")
    largest = f"tl.broadcast_to(tl.max({blocks}, 1)[:, None], {blocks}.shape)"
    return source.let(f"tl.reshape({largest}, {integers}.shape)")


def _block_scale(source: Source, x: str) -> str:
    top = _largest_in_block(source, source.let(_size_bits(x)))
    has_a_negative = _largest_in_block(source, source.let(f"({x} < 0).to(tl.int32)"))
    bits = _size_bits(source.let(f"{_from_bits(top)} * {1 / PEAK}"))
    held = f"tl.maximum(tl.minimum({bits}, {_MOST_SCALE}), {_LEAST_SCALE})"
    size = source.let(_from_bits(f"tl.where({top} > {_INFINITY}, {top}, {held})"))
    return f"tl.where({has_a_negative} > 0, -{size}, {size})"


def _encoded(source: Source, x: str, scale: str, dither: str, old: str) -> str:
    inverse = source.apply("div", [Term(source.let("1.0")), Term(scale)], torch.float32)
    share = _size_bits(source.let(f"{x} * {inverse.name}"))
    share = source.let(f"tl.minimum({share}, {_PEAK})")
    roots = ", ".join(f"({share} >> {shift}) + {offset}" for shift, offset in OFFSETS.items())
    fine = source.let(f"{_from_bits(f'tl.where({scale} < 0, {roots})')}.to(tl.int32)")
    is_fading = f"({fine} < {LEAST_LINGERING * STEPS}) & (tl.abs({x}) < tl.abs({old}))"
    size = source.let(f"tl.where({is_fading}, {fine} & {-STEPS}, {fine})")
    signed = f"tl.where({fine} < {LEAST_SIGNED * STEPS}, 0, tl.where({x} < 0, -{size}, {size}))"
    code = source.let(f"(tl.where({scale} < 0, {signed}, {fine}) + {dither}.to(tl.int32)) >> 16")
    return f"tl.where({scale} < 0, {code} & 255, tl.maximum({code}, ({x} > 0).to(tl.int32)))"


def _decoded(source: Source, code: str, scale: str) -> str:
    level = source.let(f"tl.where(({scale} < 0) & ({code} > 127), {code} - 256, {code})")
    bits = source.let(_size_bits(source.let(f"{level} * {float(STEPS)}")))
    powers = ", ".join(f"({bits} - {offset}) << {shift}" for shift, offset in OFFSETS.items())
    share = source.let(_from_bits(f"tl.where({level} == 0, 0, tl.where({scale} < 0, {powers}))"))
    return f"tl.where({level} < 0, -{share}, {share}) * tl.abs({scale})"


# Each takes the source, and operands that are float32 vectors with zeros beyond the piece's end.
ON_VECTORS: dict[str, Callable[..., str]] = {
    "block_scale": _block_scale,
    "encoded": _encoded,
    "decoded": _decoded,
    **for_each_half(_rounded, _nearest, _byte, _extended),
}
