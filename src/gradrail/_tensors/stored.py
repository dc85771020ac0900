"""One leaf's tensor in a narrow format, and the way there and back as torch operations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from gradrail._base.devices import CPU
from gradrail._base.numbers import move
from gradrail._program.entries import BLOCK, blocks_in
from gradrail._targets import narrowing
from gradrail._targets.reference import computed
from gradrail._tensors import shards

# How a moment is kept.
Format: TypeAlias = Literal["8bit", "bf16", "wide"]
# Applies an operation of a program, by name, to entries or to tensors.
Operate: TypeAlias = Callable[..., Any]
# Takes an `Operate`, a dither or None, and some operands, and returns a list of results.
Formula: TypeAlias = Callable[..., list[Any]]
# How a result is stored: in a dtype, or as one float32 for each block.
Kind: TypeAlias = Any
SCALES = "scales"
KINDS: dict[Format, list[Kind]] = {"bf16": [torch.bfloat16], "8bit": [torch.uint8, SCALES]}

# With this dither, rounding is to nearest.
_NEAREST = narrowing.STEPS // 2
# A smaller leaf is not worth codes.
_LEAST_CODED = 4096
# A conversion takes so many entries at a time, which bounds its temporaries.
_STRETCH = 1 << 20


def format_for(leaf: Tensor, wanted: Format, is_lazy: bool) -> Format:
    """That of a parameter's moment.

    Blocks must not depend on how many ranks share the leaf. Under `lazy` none may span two rows,
    since a new scale for one would round the other again.
    """
    if leaf.is_complex() or leaf.dtype == torch.float64:
        return "wide"
    if wanted != "8bit":
        return wanted
    if leaf.numel() < _LEAST_CODED:
        return "wide"
    split_axes = list(shards.cut_axes(leaf))
    if is_lazy:
        split_axes.append(0)
    rests = [math.prod(leaf.shape[axis + 1 :]) for axis in split_axes]
    return "bf16" if any(rest % BLOCK for rest in rests) else "8bit"


def scales_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """It has as many of a leaf's first axes as hold whole blocks, so that it is cut alike."""
    whole = [axis for axis in range(1, len(shape)) if math.prod(shape[axis:]) % BLOCK == 0]
    axis = max(whole, default=0)
    return *shape[:axis], blocks_in(math.prod(shape[axis:]))


def narrowed(form: Format, operate: Operate, dither: Any, x: Any, old: Any) -> list[Any]:
    """The formula for what is stored of some entries: their codes and scales, or else bf16."""
    if form == "bf16":
        return [operate("rounded_bf16", x, dither)]
    scale = operate("block_scale", x)
    return [operate("encoded", x, scale, dither, old), scale]


def decoding(operate: Operate, dither: None, codes: Any, scales: Any) -> list[Any]:
    return [operate("decoded", codes, scales)]


def extending(half: str, operate: Operate, dither: None, weight: Any, *remainder: Any) -> list[Any]:
    return [operate(f"extended_{half}", weight, *remainder)]


def on_tensors(operation: str, *operands: Tensor) -> Tensor:
    if operation == "block_scale":
        return narrowing.block_scale(*operands)
    return computed(operation, list(operands))


def converted(
    formula: Formula, leaves: list[Any], key: Tensor | None, index: int, kinds: Sequence[Kind]
) -> list[Tensor]:
    """A formula on one leaf's tensors, a stretch at a time. The results are cut as the first is.

    Args:
        leaves: The tensors. One that has a value for each block comes in a list of its own.
        key: As for `dithers`, or None if the formula needs no dither.
        index: The leaf's own.
        kinds: How each result is stored.
    """
    model = leaves[0]
    vectors = [
        (shards.local(x[0]) if isinstance(x, list) else shards.local_like(x, model)).reshape(-1)
        for x in leaves
    ]
    size = len(vectors[0])
    stretches = []
    for start in range(0, max(size, 1), _STRETCH):
        length = min(_STRETCH, size - start)
        operands = [
            narrowing.spread(vector[start // BLOCK : blocks_in(start + length)], length)
            if isinstance(leaf, list)
            else vector[start : start + length].float()
            for leaf, vector in zip(leaves, vectors, strict=True)
        ]
        dither = None
        if key is not None:
            (dither,) = narrowing.dithers(move(key, vectors[0].device), [(index, start, length)])
        results = formula(on_tensors, dither, *operands)
        stretches.append([_as_stored(x, kind) for x, kind in zip(results, kinds, strict=True)])
    joined = [torch.cat(parts) for parts in zip(*stretches, strict=True)]
    return [_shaped_like(model, x, kind) for x, kind in zip(joined, kinds, strict=True)]


def as_codes(wide: Tensor, index: int) -> list[Tensor]:
    """Codes and scales for a moment from elsewhere. Every replica gets the same."""
    key = torch.zeros((), device=CPU)
    with torch.no_grad():
        return converted(partial(narrowed, "8bit"), [wide, wide], key, index, KINDS["8bit"])


def filled(form: Format, leaf: Tensor, value: float) -> list[Tensor]:
    """A moment whose entries all have one value. It takes no more memory than its result."""
    shard = shards.local(leaf)
    entry = torch.full((1,), value, dtype=torch.float32, device=shard.device)
    results = narrowed(form, on_tensors, torch.full_like(entry, _NEAREST), entry, entry)
    counts = shard.numel(), blocks_in(shard.numel())
    return [
        _shaped_like(leaf, _as_stored(x, kind).repeat(count), kind)
        for x, kind, count in zip(results, KINDS[form], counts, strict=False)
    ]


def decoded(codes: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return converted(decoding, [codes, [scales]], None, 0, [dtype])[0]


def extended(half: str, weight: Tensor, remainder: list[Tensor]) -> Tensor:
    """In float32, a weight of some half-precision dtype together with its remainder's bytes."""
    return converted(partial(extending, half), [weight, *remainder], None, 0, [torch.float32])[0]


def scales_fit(codes: Tensor, scales: Any) -> bool:
    count = blocks_in(shards.local(codes).numel())
    return isinstance(scales, Tensor) and shards.local(scales).numel() == count


def _as_stored(vector: Tensor, kind: Kind) -> Tensor:
    return vector[::BLOCK].clone() if kind == SCALES else vector.to(kind)


def _shaped_like(leaf: Tensor, vector: Tensor, kind: Kind) -> Tensor:
    return shards.cut_like(leaf, vector, scales_shape(leaf.shape) if kind == SCALES else leaf.shape)
