"""Finds the leaves that cannot be overwritten, most of them because they share memory."""

from __future__ import annotations

import itertools
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from gradrail._base.checks import leaf_fault
from gradrail._base.devices import LAZY_DEVICES
from gradrail._base.torch_internals import (
    PLAIN_TYPES,
    base_of,
    is_eager,
    is_immutable,
)
from gradrail._targets import native
from gradrail._tensors import shards

# Telling interleaved views from overlapping ones is done in pairs, so only for this many.
_MOST_INTERLEAVED = 64


def unsafe_to_overwrite(leaves: dict[int, Tensor]) -> set[int]:
    """The indices of the leaves that must not be written to."""
    followed = {index for index, leaf in leaves.items() if leaf.requires_grad}
    if native.are_writable(list(leaves.values())):
        return followed
    shared = _overlapping({index: shards.local(leaf) for index, leaf in leaves.items()})
    return {*followed, *shared, *(index for index, leaf in leaves.items() if is_immutable(leaf))}


def is_unwritable(tensor: Tensor) -> bool:
    """Whether torch would refuse to write to a tensor, whatever the others are."""
    return is_immutable(tensor) or bool(_overlapping({0: shards.local(tensor)}))


def overlapping_any(tensors: list[Any], others: list[Any]) -> list[int]:
    """The indices of the tensors that may share memory with the others, or among themselves."""
    if native.are_writable([*tensors, *others]):
        return []
    both = enumerate([*tensors, *others])
    found = _overlapping({i: shards.local(x) for i, x in both if not leaf_fault(x)})
    return [index for index in found if index < len(tensors)]


def repeats(tensors: list[Any], by_memory: bool) -> dict[int, int]:
    """For each tensor that came earlier in the list too, the index where it first did.

    With `by_memory`, another view of exactly the same entries is the same tensor, as in a
    `state_dict`. Not so one that requires grad, since autograd gives it a gradient of its own.
    """
    if not (by_memory or is_compiling()) and len(set(map(id, tensors))) == len(tensors):
        return {}
    firsts: dict[Any, int] = {}
    found = {}
    for index, tensor in enumerate(tensors):
        if isinstance(tensor, Tensor):
            key: Any = tensor
            if (
                by_memory
                and not tensor.requires_grad
                and _has_address(tensor)
                and tensor.layout == torch.strided
                and tensor.numel()
            ):
                key = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            if firsts.setdefault(key, index) != index:
                found[index] = firsts[key]
    return found


def _has_address(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.device.type not in ("meta", *LAZY_DEVICES)


def _overlapping(tensors: dict[int, Tensor]) -> list[int]:
    """The keys of the tensors that overlap another one or themselves. It errs towards yes."""
    eager = is_eager()
    found: list[int] = []
    spans: dict[Any, list[tuple[int, int, int]]] = {}
    for key, tensor in tensors.items():
        if tensor.layout != torch.strided:
            spans.setdefault(tensor, []).append((0, 1, key))
        elif tensor.numel():
            extent = tensor.numel() if tensor.is_contiguous() else _extent(tensor)
            if extent is None:
                found.append(key)
                continue
            memory, start = _address(tensor, eager)
            spans.setdefault(memory, []).append((start, start + extent * tensor.itemsize, key))
    for in_memory in spans.values():
        for cluster in _clusters(in_memory) if len(in_memory) > 1 else ():
            exact = eager and len(cluster) <= _MOST_INTERLEAVED
            found.extend(_colliding(cluster, tensors) if exact else cluster)
    return found


def _address(tensor: Tensor, eager: bool) -> tuple[Any, Any]:
    """Which memory a tensor is in, and at which byte."""
    if eager and _has_address(tensor):
        return tensor.device, tensor.data_ptr()
    # torch.compile cannot trace an offset, so there all views of one base count as overlapping.
    offset = 0 if torch.compiler.is_compiling() else tensor.storage_offset() * tensor.itemsize
    return base_of(tensor), offset


def _extent(tensor: Tensor) -> int | None:
    """The distance in entries from a tensor's start to its end, or None if it may fold over."""
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < extent:
            return None
        extent += (size - 1) * stride
    return extent


def _clusters(spans: list[tuple[int, int, int]]) -> list[list[int]]:
    """The keys of each run of two or more spans that reach into each other."""
    clusters: list[list[int]] = []
    reach = -1
    for start, end, key in sorted(spans):
        if start >= reach:
            clusters.append([])
        clusters[-1].append(key)
        reach = max(reach, end)
    return [cluster for cluster in clusters if len(cluster) > 1]


def _colliding(keys: list[int], tensors: dict[int, Tensor]) -> list[int]:
    if tensors[keys[0]].layout != torch.strided:
        return keys
    shadows = {key: _shadow(tensors[key]) for key in keys}
    found: set[int] = set()
    for a, b in itertools.combinations(keys, 2):
        if np.may_share_memory(shadows[a], shadows[b], max_work=1000):  # type: ignore[arg-type]
            found.update((a, b))
    return sorted(found)


def _shadow(tensor: Tensor) -> np.ndarray[Any, Any]:
    """An array with a tensor's addresses, for NumPy to reason about. It must never be read."""
    interface = {
        "version": 3,
        "data": (1 + _address(tensor, eager=True)[1], True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
