"""A step's tensors, checked in bulk and cut into parts of bounded size."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.trees import Tree
from gradrail._program.classes import Class
from gradrail._program.entries import BLOCK, blocks_in
from gradrail._program.program import PARAMS, UPDATES, Program
from gradrail._targets import bulk
from gradrail._targets.device_kernel import DeviceKernel
from gradrail._targets.staging import dtype_in_kernel

# The most entries of a temporary, and of one among the many that half precision needs.
MOST_ENTRIES = 1 << 27
MOST_WIDENED = 1 << 24
# Random bits and codes need several times as many.
MOST_NARROWED = 1 << 21


class Part(NamedTuple):
    """Some leaves of one class, or pieces of them. None is empty.

    Attributes:
        indices: The leaf that each tensor of a slot belongs to.
        starts: Where in its leaf each piece starts, once it is cut.
    """

    indices: list[int]
    slots: dict[int, list[Tensor]]
    working: torch.dtype
    program: Program
    starts: Sequence[int] = ()

    def cut(self, may_cut_leaves: bool) -> Iterator[Part]:
        """Parts whose tensors are vectors, with their entries in the order of memory."""
        is_wide = all(own[0].dtype == self.working for own in self.slots.values() if own)
        most = MOST_ENTRIES if is_wide else MOST_WIDENED
        most = MOST_NARROWED if self.program.counts_entries else most
        pieces: list[tuple[int, int, int]] = []
        filled = 0
        for position, size in enumerate(map(Tensor.numel, self.slots[UPDATES])):
            longest = most if may_cut_leaves else size
            for start in range(0, size, longest):
                length = min(longest, size - start)
                if pieces and filled + length > most:
                    yield self._of(pieces)
                    pieces = []
                    filled = 0
                pieces.append((position, start, length))
                filled += length
        if pieces:
            yield self._of(pieces)

    def _of(self, pieces: list[tuple[int, int, int]]) -> Part:
        blocks = [(position, start // BLOCK, blocks_in(size)) for position, start, size in pieces]
        slots = {
            slot: [
                _stretch(own[position], start, length)
                for position, start, length in (blocks if slot in self.program.by_block else pieces)
            ]
            for slot, own in self.slots.items()
        }
        indices = [self.indices[piece[0]] for piece in pieces]
        return self._replace(indices=indices, slots=slots, starts=[piece[1] for piece in pieces])


def _stretch(dense: Tensor, start: int, length: int) -> Tensor:
    if dense.shape == (length,):
        return dense
    return dense.as_strided((length,), (1,), dense.storage_offset() + start)


def gather(kernel: DeviceKernel, given: list[Tree]) -> Any:
    """Each leaf's size or -1, and a part for each class; or else what `run` is to return."""
    program = kernel.program
    lists = trees.flatten_alike(given[UPDATES], given[1:])
    if lists is None:
        return NotImplemented
    if len(lists[UPDATES]) != program.count:
        return False
    sizes = [-1] * program.count
    parts = []
    odd: list[int] = []
    for own in kernel.classes:
        indices = [index for index in own.indices if lists[UPDATES][index] is not None]
        used = [slot for slot, dtype in enumerate(own.dtypes) if dtype]
        if any(lists[slot] is None for slot in used):
            return False
        slots = {slot: [lists[slot][index] for index in indices] for slot in used}
        are_usual = _are_usual(slots, own, program)
        if not (are_usual or _have_the_dtypes(slots, own, program)):
            return False
        if _have_history(slots, kernel.params_are_constant):
            return None
        if not are_usual:
            odd += _odd_among(indices, slots, own, program)
            continue
        if not _scales_fit(slots, program):
            return None
        filled = list(map(Tensor.numel, slots[UPDATES]))
        for index, size in zip(indices, filled, strict=True):
            sizes[index] = size
        slots = {slot: list(itertools.compress(x, filled)) for slot, x in slots.items()}
        parts.append(Part(list(itertools.compress(indices, filled)), slots, own.working, program))
    if odd:
        return sorted(odd)
    every = [tensor for part in parts for own in part.slots.values() for tensor in own]
    if max(sizes) < 0 or (every and not bulk.are_writable(every)):
        return None
    is_misplaced = PARAMS in kernel.written and _follows_its_twin(lists[PARAMS], sizes)
    return None if is_misplaced else (tuple(sizes), parts)


def _are_usual(slots: dict[int, list[Any]], own: Class, program: Program) -> bool:
    grads, *partners = (x for slot, x in slots.items() if slot not in program.by_block)
    device = program.device
    return (
        all(bulk.are_plain(x, own.dtypes[slot] or own.working, device) for slot, x in slots.items())
        and (
            all(map(Tensor.is_contiguous, grads))
            if program.counts_entries
            else bulk.are_dense(grads)
        )
        and bulk.lie_alike(grads, partners)
    )


def _scales_fit(slots: dict[int, list[Tensor]], program: Program) -> bool:
    return all(
        scales.is_contiguous() and scales.numel() == blocks_in(gradient.numel())
        for slot in program.by_block & slots.keys()
        for scales, gradient in zip(slots[slot], slots[UPDATES], strict=True)
    )


def _have_the_dtypes(slots: dict[int, list[Any]], own: Class, program: Program) -> bool:
    return all(
        dtype_in_kernel(x, program.device, k in program.narrow) == own.dtypes[k]
        for k, each in slots.items()
        for x in each
    )


def _odd_among(
    indices: list[int], slots: dict[int, list[Any]], own: Class, program: Program
) -> list[int]:
    return [
        index
        for position, index in enumerate(indices)
        if not _are_usual({slot: [x[position]] for slot, x in slots.items()}, own, program)
    ]


def _have_history(slots: dict[int, list[Tensor]], params_are_constant: bool) -> bool:
    return any(
        not bulk.are_leaves(own)
        if slot == PARAMS and params_are_constant
        else bulk.any_requires_grad(own)
        for slot, own in slots.items()
    )


def _follows_its_twin(params: list[Any], sizes: list[int]) -> bool:
    """Whether a parameter that is listed twice would step at a place that lacks its state."""
    idle = set()
    for param, size in zip(params, sizes, strict=True) if -1 in sizes else ():
        if isinstance(param, Tensor) and param.layout == torch.strided and param.numel():
            memory = id(param) if param.is_meta else param.data_ptr()
            if size < 0:
                idle.add(memory)
            elif memory in idle:
                return True
    return False
