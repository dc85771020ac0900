"""Copies of a leaf that the kernel cannot take as it is, so that the others need not wait."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradrail._base.checks import COMMON_DTYPES
from gradrail._base.torch_internals import PLAIN_TYPES, is_batched_by_autograd, is_flipped
from gradrail._program.program import Program
from gradrail._targets import bulk

_HALVES = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def dtype_in_kernel(
    tensor: Any, device: torch.device, is_narrow: bool = False
) -> torch.dtype | None:
    """The dtype in which a device's kernel would see a tensor, or None if it cannot.

    Args:
        is_narrow: Whether it is in one of a program's `narrow` slots.
    """
    if type(tensor) not in PLAIN_TYPES or tensor.device != device:
        return None
    if tensor.is_nested or tensor.is_mkldnn:
        return None
    is_known = tensor.dtype in COMMON_DTYPES or (is_narrow and tensor.dtype == torch.uint8)
    return tensor.dtype if is_known else _HALVES.get(tensor.dtype)


class Staging:
    """Lists of leaves for each slot, in which some are dense, real and laid out alike by now.

    Args:
        has_tasks: Whether axis 0 of each tensor is the tasks, which must then lie apart.

    Attributes:
        is_possible: Whether all those that were odd could be copied so.
    """

    def __init__(
        self,
        lists: list[Any],
        odd: list[int],
        program: Program,
        written: set[int],
        has_tasks: bool = False,
    ) -> None:
        self.lists = [own and list(own) for own in lists]
        self._program = program
        self._written = written
        self._needs_rows = has_tasks or program.rows is not None or program.counts_entries
        self._copies: list[tuple[Tensor, Tensor]] = []
        with torch.no_grad():
            self.is_possible = all(self._stage(index) for index in odd)

    def _stage(self, index: int) -> bool:
        tensors = {
            slot: own[index]
            for slot, own in enumerate(self.lists)
            if own and own[index] is not None and slot not in self._program.unlike()
        }
        if not all(self._may_copy(slot, tensor, tensors[0]) for slot, tensor in tensors.items()):
            return False
        # Most often it is only the gradient that lies differently.
        model = tensors[max(tensors)]
        keeps_order = not (self._needs_rows or model.is_complex()) and _is_usual(model)
        for slot, tensor in tensors.items():
            copy = tensor
            if not _is_usual(tensor) or not (
                tensor.stride() == model.stride() if keeps_order else tensor.is_contiguous()
            ):
                order = torch.preserve_format if keeps_order else torch.contiguous_format
                like = model if keeps_order else tensor.to_dense()
                copy = torch.empty_like(like, dtype=tensor.dtype, memory_format=order)
                copy.copy_(tensor.to_dense())
                self._copies += [(tensor, copy)] * (slot in self._written)
            self.lists[slot][index] = _as_reals(copy.detach()) if copy.is_complex() else copy
        return True

    def _may_copy(self, slot: int, tensor: Any, gradient: Any) -> bool:
        dtype = dtype_in_kernel(tensor, self._program.device, slot in self._program.narrow)
        if dtype is None or is_batched_by_autograd(tensor):
            return False
        if tensor.shape != gradient.shape:
            return False
        if tensor.layout != torch.strided:
            return self._program.ignores_zeros and slot == 0 and slot not in self._written
        splits = self._program.splits_complex or not tensor.is_complex()
        return splits and tensor.is_complex() == gradient.is_complex()

    def copy_back(self) -> None:
        with torch.no_grad():
            for tensor, copy in self._copies:
                tensor.copy_(copy)


def _is_usual(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not is_flipped(tensor) and bulk.is_dense(tensor)


def _as_reals(tensor: Tensor) -> Tensor:
    """Pairs of reals, with as many units as the complex tensor has."""
    reals = torch.view_as_real(tensor)
    return reals.flatten(-2) if tensor.dim() else reals
