"""A program as plain torch operations on the CPU, one leaf at a time. Autograd can follow them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradrail._base.devices import CPU
from gradrail._program import operations
from gradrail._program.axes import Axes
from gradrail._program.entries import BLOCK, Entry, LeafSet, Single, members, reachable
from gradrail._program.program import Program, Reduction, Store
from gradrail._program.tape import Call
from gradrail._targets import narrowing
from gradrail._targets.norm import as_rows


class Evaluation:
    """Works on matrices with a row for each unit. No value is ever branched on.

    Args:
        slots: The leaves of each slot that is read.
        given: The program's inputs and fields, by their places on the tape.

    Attributes:
        values: The values on the tape that are known so far.
    """

    def __init__(
        self,
        program: Program,
        routed: LeafSet,
        slots: Mapping[int, Sequence[Any]],
        given: Mapping[int, Any],
    ) -> None:
        self._program = program
        self._slots = slots
        self._shapes = {i: slots[0][i].shape for i in members(routed) if slots[0][i] is not None}
        self._entries: dict[int, dict[Entry, Any]] = {index: {} for index in self._shapes}
        present = [index in self._shapes for index in range(program.count)]
        sizes = [math.prod(self._shapes.get(index, [0])) for index in range(program.count)]
        given = {**given, program.present.index: present, program.sizes.index: sizes}
        examples = program.tape.examples
        self.values = {index: examples[index] for index in program.constants.values()}
        for index, value in given.items():
            tensor = value if isinstance(value, Tensor) else _doubles(value)
            self.values[index] = tensor.to(examples[index].dtype)

    def make(self, calls: Iterable[Call]) -> None:
        for call in calls:
            if isinstance(call.function, Reduction):
                results = self._reduced(call.function)
            else:
                results = call.on(self.values.__getitem__)
            self.values.update(zip(call.results, results, strict=True))

    def stored(self, store: Store) -> dict[int, Tensor]:
        """For each leaf, a new tensor with what a store would write if its condition held."""
        tensors = {}
        for index in [index for index in members(store.leaves) if index in self._shapes]:
            wide = self._rows(store.entry, index).reshape(self._shapes[index])
            if store.slot in self._program.by_block:
                wide = wide.flatten()[::BLOCK]
            tensors[index] = wide.to(self._program.dtypes[store.slot][index], copy=True)
        return tensors

    # Entries

    def _rows(self, root: Entry, index: int) -> Tensor:
        known = self._entries[index]
        tensors = [own[index] for own in self._slots.values() if own[index] is not None]
        is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
        dtype = torch.float64 if is_double else torch.float32
        for entry in [entry for entry in reachable([root]) if entry not in known]:
            operands = [
                known[x] if isinstance(x, Entry) else self._single(x, index) for x in entry.operands
            ]
            found = self._computed(
                entry, [x if x is None else x.to(dtype) for x in operands], index
            )
            known[entry] = found
        return known[root].to(dtype).expand(as_rows(self._slots[0][index], "unit").shape)

    def _computed(self, entry: Entry, operands: list[Any], index: int) -> Tensor | None:
        """None for an entry that only other leaves have."""
        operation = entry.operation
        shape = self._shapes[index]
        if operation == "either":
            chosen = (x for x, own in zip(operands, entry.detail, strict=True) if own >> index & 1)
            return next(chosen, _doubles(0.0))
        if operation == "load":
            tensor = self._slots[entry.detail][index]
            if tensor is not None and entry.detail in self._program.by_block:
                tensor = narrowing.spread(tensor, shape.numel()).view(shape)
            return as_rows(tensor, "unit") if getattr(tensor, "shape", None) == shape else None
        if any(operand is None for operand in operands):
            return None
        if operation == "narrow":
            return operands[0].to(self._program.rounded_to[index])
        if operation not in narrowing.POSITIONAL:
            return computed(operation, operands)
        rows = as_rows(self._slots[0][index], "unit")
        if operation == "dither":
            return narrowing.dithers(operands[0], [(index, 0, shape.numel())])[0].view(rows.shape)
        return narrowing.block_scale(operands[0].expand(rows.shape).flatten()).view(rows.shape)

    def _single(self, single: Single, index: int) -> Tensor | None:
        value = self.values[single.value]
        if isinstance(single.per, Axes):
            return self._spread(value, single.per, index)
        if single.per != "unit":
            return value if single.per == "tree" else value[index]
        if not single.leaves >> index & 1:
            return None
        start = sum(map(self._units, members(single.leaves & ((1 << index) - 1))))
        return value[start : start + self._units(index), None]

    def _spread(self, vector: Tensor, axes: Axes, index: int) -> Tensor | None:
        shape = axes.shapes[index]
        if shape is None:
            return None
        own = vector.narrow(0, axes.firsts[index], axes.sizes[index])
        return as_rows(own.reshape(shape).expand(self._shapes[index]), "unit")

    def _units(self, index: int) -> int:
        return (self._program.rows or [])[index] or 0

    # Reductions

    def _reduced(self, reduction: Reduction) -> list[Tensor]:
        if isinstance(reduction.per, Axes):
            return [self._along(reduction, reduction.per)]
        is_by_unit = reduction.per == "unit"
        tables = [torch.zeros(0, 0, dtype=torch.float64, device=CPU)] if is_by_unit else []
        for index in members(reduction.leaves) if is_by_unit else range(self._program.count):
            if reduction.leaves >> index & 1 and index in self._shapes:
                rows = self._rows(_operand_of(reduction, self._program), index).to(torch.float64)
            else:
                rows = torch.zeros(self._units(index) if is_by_unit else 1, 0, device=CPU).double()
            tables.append(rows if is_by_unit else rows.reshape(1, rows.numel()))
        if reduction.per == "tree":
            tables = [torch.cat(tables, 1)]
        results = zip(*(_of_rows(reduction, rows) for rows in tables), strict=True)
        shape = self._program.length_of(reduction.per, reduction.leaves)
        return [torch.cat(parts).reshape(shape) for parts in results]

    def _along(self, reduction: Reduction, axes: Axes) -> Tensor:
        parts: list[Tensor] = []
        for index, (_, length, inner) in enumerate(axes.spans or ()):
            if reduction.leaves >> index & 1 and index in self._shapes:
                entries = self._rows(reduction.entry, index).double().reshape(-1, length, inner)
                parts += _of_rows(reduction, entries.mT.reshape(-1, length))
            else:
                parts.append(torch.zeros(axes.sizes[index], dtype=torch.float64, device=CPU))
        return torch.cat(parts)


def computed(operation: str, operands: list[Tensor]) -> Tensor:
    """An elementwise operation of a program, on tensors of one dtype."""
    if operation in _OWN:
        return _OWN[operation](*operands)
    return operations.computed(operation, operands)


def _operand_of(reduction: Reduction, program: Program) -> Entry:
    """For "outside", that is the entries whose maximum it is."""
    if reduction.operation != "outside" or not reduction.leaves:
        return reduction.entry
    graph, held = program.graph, reduction.entry
    holds = (
        zip(held.detail, held.operands, strict=True) if held.operation == "either" else [(-1, held)]
    )
    choices = []
    for leaves, hold in holds:
        source, low, high = hold.operands
        tests = graph.entry("lt", source, low), graph.entry("gt", source, high)
        choices.append((leaves, graph.entry("logical_or", *tests)))
    return graph.either(choices)


def _of_rows(reduction: Reduction, rows: Tensor) -> tuple[Tensor, ...]:
    if reduction.operation == "sum":
        return (rows.sum(1),)
    if not rows.shape[1]:
        rows = torch.zeros(len(rows), 1, dtype=rows.dtype, device=CPU)
    if reduction.operation != "norm":
        return (rows.amax(1),)
    magnitude = rows.detach().abs().amax(1)
    usable = (magnitude > 0) & (magnitude < math.inf)
    ratios = torch.where(usable[:, None], rows, 1.0) / torch.where(usable, magnitude, 1.0)[:, None]
    if reduction.p == math.inf:
        total = ratios.abs().amax(1)
    elif reduction.p == 2:
        total = ratios.square().sum(1)
    else:
        powers = torch.where(ratios == 0, 1.0, ratios.abs()) ** reduction.p
        total = torch.where(ratios == 0, 0.0, powers).sum(1)
    return magnitude, torch.where(usable, total, 1.0)


def _doubles(value: Any) -> Tensor:
    return torch.tensor(value, dtype=torch.float64, device=CPU)


_OWN: dict[str, Any] = {
    "zero": lambda: _doubles(0.0),
    "listed": lambda a: a,  # a kernel is given no other rows
    "kept": lambda a, flag: torch.where(flag != 0, a, 0.0),
    **narrowing.ENTRYWISE,
}
