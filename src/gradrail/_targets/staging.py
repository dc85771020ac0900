"""Copies of a leaf that the kernel cannot take as it is, so that the others need not wait."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradrail._base.checks import COMMON_DTYPES
from gradrail._base.torch_internals import (
    PLAIN_TYPES,
    is_batched_by_autograd,
    is_flipped,
    is_immutable,
)
from gradrail._program.program import UPDATES, Program
from gradrail._program.unlisted import Sparse
from gradrail._targets import bulk
from gradrail._targets.listing import Listing, has_rows, stray_index, summed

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

    Where a gradient is sparse and the program allows it, the copies have only the listed rows.

    Args:
        way_for: Says how the program can take the leaf at an index, if its gradient is sparse.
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
        way_for: Callable[[int], Sparse] = lambda index: Sparse.NOT_AT_ALL,
    ) -> None:
        self.lists = [own and list(own) for own in lists]
        self._program = program
        self._written = written
        self._needs_rows = has_tasks or program.rows is not None or program.counts_entries
        self._way_for = way_for
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._rows: list[tuple[Tensor, Listing, Tensor]] = []
        with torch.no_grad():
            self.is_possible = all(self._stage(index) for index in odd)

    def _stage(self, index: int) -> bool:
        tensors = {
            slot: own[index]
            for slot, own in enumerate(self.lists)
            if own and own[index] is not None and slot not in self._program.unlike()
        }
        gradient = tensors[UPDATES]
        if not all(self._may_copy(slot, tensor, gradient) for slot, tensor in tensors.items()):
            return False
        if gradient.layout != torch.strided:
            return self._stage_sparse(index, tensors)
        self._lay_alike(index, tensors)
        return True

    def _lay_alike(self, index: int, tensors: dict[int, Tensor]) -> None:
        # Most often it is only the gradient that lies differently.
        model = tensors[max(tensors)]
        keeps_order = not (self._needs_rows or model.is_complex()) and _is_usual(model)
        for slot, tensor in tensors.items():
            copy = tensor
            if not _is_usual(tensor) or not (
                tensor.stride() == model.stride() if keeps_order else tensor.is_contiguous()
            ):
                order = torch.preserve_format if keeps_order else torch.contiguous_format
                like = model if keeps_order else tensor
                copy = torch.empty_like(like, dtype=tensor.dtype, memory_format=order)
                copy.copy_(tensor)
                self._copies += [(tensor, copy)] * (slot in self._written)
            self.lists[slot][index] = _as_reals(copy.detach()) if copy.is_complex() else copy

    def _stage_sparse(self, index: int, tensors: dict[int, Tensor]) -> bool:
        gradient = tensors[UPDATES]
        way = self._way_for(index)
        if way is Sparse.NOT_AT_ALL or not has_rows(gradient) or stray_index(gradient):
            return False
        # Updates are to keep the layout of their gradient, and rows are written only as COO.
        writes_updates = not self._written.isdisjoint(self._program.update_slots)
        if way is Sparse.BY_ROWS and writes_updates and not gradient.is_sparse:
            return False
        if way is Sparse.MADE_DENSE and UPDATES in self._written:
            return False
        listing, values = summed(gradient)
        if way is Sparse.BY_ROWS:
            return self._stage_rows(index, tensors, listing, values)
        self._lay_alike(index, tensors | {UPDATES: listing.as_sparse(values).to_dense()})
        return True

    def _stage_rows(
        self, index: int, tensors: dict[int, Tensor], listing: Listing, values: Tensor
    ) -> bool:
        program = self._program
        scales = {slot: self.lists[slot][index] for slot in program.by_block}
        for slot, table in (tensors | scales).items():
            if table is None:
                continue
            if not listing.fits(table) or (slot in self._written and is_immutable(table)):
                return False
            if slot == UPDATES:
                rows = values
            elif slot in program.update_slots:
                rows = torch.empty_like(values, dtype=table.dtype)
            else:
                rows = listing.gathered(table)
            rows = rows.contiguous()
            self._rows += [(table, listing, rows)] * (slot in self._written)
            self.lists[slot][index] = _as_reals(rows) if rows.is_complex() else rows
        return True

    def _may_copy(self, slot: int, tensor: Any, gradient: Any) -> bool:
        dtype = dtype_in_kernel(tensor, self._program.device, slot in self._program.narrow)
        if dtype is None or is_batched_by_autograd(tensor):
            return False
        if tensor.shape != gradient.shape:
            return False
        if tensor.layout != torch.strided and slot not in self._program.update_slots:
            return False
        splits = self._program.splits_complex or not tensor.is_complex()
        return splits and tensor.is_complex() == gradient.is_complex()

    def copy_back(self) -> None:
        with torch.no_grad():
            for tensor, copy in self._copies:
                tensor.copy_(copy)
            for table, listing, rows in self._rows:
                if table.is_sparse:
                    table.copy_(listing.as_sparse(rows))
                else:
                    listing.write(table, rows)


def _is_usual(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not is_flipped(tensor) and bulk.is_dense(tensor)


def _as_reals(tensor: Tensor) -> Tensor:
    """Pairs of reals, with as many units as the complex tensor has."""
    reals = torch.view_as_real(tensor)
    return reals.flatten(-2) if tensor.dim() else reals
