"""Copies new leaves into old ones."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradrail._base.torch_internals import (
    PLAIN_TYPES,
    foreach,
    has_foreach,
    is_eager,
    is_flipped,
    is_immutable,
)
from gradrail._tensors import shards
from gradrail._tensors.grouping import Present, form_of


def overwrite(olds: Present, news: Present) -> Present:
    """Writes each new leaf into the old one where that can stand for it. Returns those to use."""
    results = dict(news)
    pairs = []
    for index, new in news.items():
        old = olds.get(index)
        if old is None or old is new or old.requires_grad or new.requires_grad:
            continue
        if form_of(old) == form_of(new) and not is_immutable(old):
            results[index] = old
            pairs.append((shards.local(old), shards.local(new)))
    copy_all(pairs)
    return results


def copy_all(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Copies the second of each pair into the first, in few launches."""
    batches: dict[Any, list[tuple[Tensor, Tensor]]] = {}
    for target, source in pairs:
        if is_eager() and _suits_foreach(target) and _suits_foreach(source):
            batches.setdefault((target.device, target.dtype), []).append((target, source))
        else:
            target.copy_(source)
    for batch in batches.values():
        foreach("copy_")(*map(list, zip(*batch, strict=True)))


def _suits_foreach(tensor: Tensor) -> bool:
    is_plain = type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided
    return is_plain and has_foreach(tensor.device) and not is_flipped(tensor)
