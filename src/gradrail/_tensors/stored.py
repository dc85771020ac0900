"""One leaf's tensor in a narrow format, and the way there and back as torch operations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from gradrail._backends import narrowing
from gradrail._backends.reference import computed
from gradrail._base.devices import CPU
from gradrail._base.numbers import move
from gradrail._program.entries import BLOCK, blocks_in
from gradrail._tensors import shards

# How a moment is kept.
Format: TypeAlias = Literal["8bit", "bf16", "wide"]
# Applies an operation of a program, by name, to entries or to tensors.
Operate: TypeAlias = Callable[..., Any]

# With this dither, rounding is to nearest.
_NEAREST = narrowing.STEPS // 2
# A smaller leaf is not worth codes.
_LEAST_CODED = 4096
# A conversion takes so many entries at a time, which bounds its temporaries.
_STRETCH = 1 << 20


def format_for(leaf: Tensor, wanted: Format) -> Format:
    """That of a parameter's moment. Blocks must not depend on how many ranks share the leaf."""
    if leaf.is_complex() or leaf.dtype == torch.float64:
        return "wide"
    if wanted != "8bit":
        return wanted
    if leaf.numel() < _LEAST_CODED:
        return "wide"
    rests = [math.prod(leaf.shape[axis + 1 :]) for axis in shards.cut_axes(leaf)]
    return "bf16" if any(rest % BLOCK for rest in rests) else "8bit"


def scales_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """It has as many of a leaf's first axes as hold whole blocks, so that it is cut alike."""
    whole = [axis for axis in range(1, len(shape)) if math.prod(shape[axis:]) % BLOCK == 0]
    axis = max(whole, default=0)
    return *shape[:axis], blocks_in(math.prod(shape[axis:]))


def narrowed(operate: Operate, form: Format, x: Any, dither: Any, old: Any) -> list[Any]:
    """What is stored of some entries: their codes and scales, or else they themselves."""
    if form != "8bit":
        return [operate("rounded_bf16", x, dither) if form == "bf16" else x]
    scale = operate("block_scale", x)
    return [operate("encoded", x, scale, dither, old), scale]


def on_tensors(operation: str, *operands: Tensor) -> Tensor:
    if operation == "block_scale":
        return narrowing.block_scale(*operands)
    return computed(operation, list(operands))


def in_stretches(
    function: Callable[..., list[Tensor]], leaves: list[Tensor], key: Tensor | None, index: int
) -> list[Tensor]:
    """The joined results of a function of a dither and of some leaves' entries on this rank.

    Args:
        key: As for `dithers`, or None if the function needs no dither.
        index: The leaves' own.
    """
    vectors = [shards.local(leaf).reshape(-1) for leaf in leaves]
    device = vectors[0].device
    results = []
    for start in range(0, max(len(vectors[0]), 1), _STRETCH):
        own = [vector[start : start + _STRETCH].float() for vector in vectors]
        dither = None
        if key is not None:
            (dither,) = narrowing.dithers(move(key, device), [(index, start, len(own[0]))])
        results.append(function(dither, *own))
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def encoded(form: Format, wide: Tensor, old: Tensor, key: Tensor, index: int) -> list[Tensor]:
    """A leaf's moment in a narrow format, given what it was before this step."""

    def convert(dither: Tensor, x: Tensor, before: Tensor) -> list[Tensor]:
        return _as_stored(narrowed(on_tensors, form, x, dither, before))

    return _shaped_like(wide, in_stretches(convert, [wide, old], key, index))


def as_codes(wide: Tensor, index: int) -> list[Tensor]:
    """Codes and scales for a moment from elsewhere. Every replica gets the same."""
    with torch.no_grad():
        return encoded("8bit", wide, wide, torch.zeros((), device=CPU), index)


def filled(form: Format, leaf: Tensor, value: float) -> list[Tensor]:
    """`encoded` for entries that all have one value. It takes no more memory than its result."""
    shard = shards.local(leaf)
    entry = torch.full((1,), value, dtype=torch.float32, device=shard.device)
    firsts = _as_stored(narrowed(on_tensors, form, entry, torch.full_like(entry, _NEAREST), entry))
    counts = shard.numel(), blocks_in(shard.numel())
    return _shaped_like(leaf, [x.repeat(count) for x, count in zip(firsts, counts, strict=False)])


def decoded(codes: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    own_codes = shards.local(codes).reshape(-1).split(_STRETCH)
    own_scales = shards.local(scales).reshape(-1).split(_STRETCH // BLOCK)
    parts = [
        on_tensors("decoded", x, narrowing.spread(own, len(x))).to(dtype)
        for x, own in zip(own_codes, own_scales, strict=True)
    ]
    return shards.cut_like(codes, torch.cat(parts), codes.shape)


def extended(half: str, weight: Tensor, remainder: list[Tensor]) -> Tensor:
    """In float32, a weight of some half-precision dtype together with its remainder's bytes."""

    def convert(dither: None, *given: Tensor) -> list[Tensor]:
        return [on_tensors(f"extended_{half}", *given)]

    (vector,) = in_stretches(convert, [weight, *remainder], None, 0)
    return shards.cut_like(weight, vector, weight.shape)


def scales_fit(codes: Tensor, scales: Any) -> bool:
    count = blocks_in(shards.local(codes).numel())
    return isinstance(scales, Tensor) and shards.local(scales).numel() == count


def _as_stored(vectors: list[Tensor]) -> list[Tensor]:
    if len(vectors) == 1:
        return [vectors[0].bfloat16()]
    return [vectors[0].to(torch.uint8), vectors[1][::BLOCK].clone()]


def _shaped_like(leaf: Tensor, vectors: list[Tensor]) -> list[Tensor]:
    shapes = leaf.shape, scales_shape(leaf.shape)
    return [shards.cut_like(leaf, x, shape) for x, shape in zip(vectors, shapes, strict=False)]
