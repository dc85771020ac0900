"""Questions about a whole list of tensors, with no Python loop over it.

A device runs its kernels while the host prepares the next, so checks leaf by leaf would be most of
a step. Each answer errs towards no, and the caller then looks more closely.
"""

from __future__ import annotations

import itertools
import operator
from typing import Any

import torch
from torch import Tensor

from gradrail._base.torch_internals import PLAIN_TYPES

_SHAPE = operator.attrgetter("shape")


def _all(tensors: list[Tensor], attribute: str, value: object) -> bool:
    return set(map(operator.attrgetter(attribute), tensors)) <= {value}


def are_plain(tensors: list[Any], dtype: torch.dtype, device: torch.device) -> bool:
    """Whether all are ordinary strided tensors of this dtype and device."""
    return (
        set(map(type, tensors)).issubset(PLAIN_TYPES)
        and _all(tensors, "dtype", dtype)
        and _all(tensors, "device", device)
        and _all(tensors, "layout", torch.strided)
        and _all(tensors, "is_nested", False)
        and not any(map(Tensor.is_neg, tensors))
    )


def is_dense(tensor: Tensor) -> bool:
    """Whether the entries fill one run of memory, in any order of the axes."""
    if tensor.is_contiguous():
        return True
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride)[::-1]).is_contiguous()


def are_dense(tensors: list[Tensor]) -> bool:
    return all(map(Tensor.is_contiguous, tensors)) or all(map(is_dense, tensors))


def have_shapes_of(tensors: list[Tensor], partners: list[list[Tensor]]) -> bool:
    shapes = list(map(_SHAPE, tensors))
    return all(list(map(_SHAPE, others)) == shapes for others in partners)


def lie_alike(dense: list[Tensor], partners: list[list[Tensor]]) -> bool:
    """Whether each tensor's entries are in the same order in memory as those of its partners."""
    if not have_shapes_of(dense, partners):
        return False
    if all(map(Tensor.is_contiguous, itertools.chain(dense, *partners))):
        return True
    pairs = (pair for others in partners for pair in zip(dense, others, strict=True))
    return all(
        a.stride() == b.stride() or (a.is_contiguous() and b.is_contiguous()) for a, b in pairs
    )


def any_requires_grad(tensors: list[Tensor]) -> bool:
    return not _all(tensors, "requires_grad", False)


def are_leaves(tensors: list[Tensor]) -> bool:
    return _all(tensors, "is_leaf", True)


def are_writable(dense: list[Tensor]) -> bool:
    """Whether each of some tensors on one device has memory of its own, and may be written to."""
    if any(map(Tensor.is_inference, dense)):
        return False
    if dense[0].is_meta:
        return len(set(map(id, dense))) == len(dense)
    starts = list(map(Tensor.data_ptr, dense))
    ends = sorted(map(operator.add, starts, map(operator.attrgetter("nbytes"), dense)))
    starts.sort()
    # Autograd's symbolic zeros are at address 0.
    return all(map(operator.le, ends, starts[1:])) and not any(ends[: starts.count(0)])


def may_take_copies(tensors: list[Tensor]) -> bool:
    """Whether each is contiguous, and can be overwritten without harm to the others."""
    return all(map(Tensor.is_contiguous, tensors)) and (not tensors or are_writable(tensors))
