"""A pass over one part of the leaves, with one of torch's operations for each entry.

Each of those is a pass over memory, so it works in place wherever nothing else needs an operand.
torch has no multi-tensor `where`, so a skip multiplies the entries' bits by 0 or 1.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradrail._base.numbers import Flag, Number
from gradrail._base.torch_internals import foreach
from gradrail._program.classes import Sink
from gradrail._program.entries import BLOCK, Entry, Single, reachable
from gradrail._program.program import UPDATES
from gradrail._targets import narrowing
from gradrail._targets.foreach.lists import (
    INTEGERS,
    as_float32,
    copies,
    scale_,
    scale_each_,
    with_number,
)
from gradrail._targets.foreach.parts import Part
from gradrail._targets.foreach.values import Values
from gradrail._targets.reference import computed

_MULTI_TENSOR = "add", "sub", "mul", "div", "abs", "sign", "sqrt"


class Batch(NamedTuple):
    """A vector for each piece of a part.

    Attributes:
        is_spare: Whether they may be overwritten.
        joined: The one vector that they are views of, if there is one.
    """

    tensors: list[Tensor]
    is_spare: bool
    joined: Tensor | None = None


class Entries:
    """Computes some entries, each of the `roots` once, and lets go of each after its last use."""

    def __init__(self, part: Part, values: Values, roots: list[Entry]) -> None:
        self._part = part
        self._values = values
        self._sizes = list(map(Tensor.numel, part.slots[UPDATES]))
        self._order = reachable(roots)
        self._uses = Counter([*roots, *(x for entry in self._order for x in entry.operands)])
        self._known: dict[Entry, Batch] = {}

    def take(self, operand: Entry | Single) -> Batch:
        """An operand, for one of its uses."""
        if isinstance(operand, Single):
            return self._spread(operand)
        batch = self._known.pop(operand, None) or self._computed(operand)
        self._uses[operand] -= 1
        if not self._uses[operand]:
            return batch
        self._known[operand] = batch
        return batch._replace(is_spare=False)

    # Computing

    def _prepare(self, operands: Sequence[Entry | Single]) -> None:
        """Computes operands before any is taken, since a last use may overwrite another."""
        for operand in operands:
            if isinstance(operand, Entry) and operand not in self._known:
                self._known[operand] = self._computed(operand)

    def _computed(self, entry: Entry) -> Batch:
        operation, operands = entry.operation, entry.operands
        if operation == "load":
            tensors = self._part.slots[entry.detail]
            if entry.detail in self._part.program.by_block:
                spread = torch.cat(list(map(narrowing.spread, tensors, self._sizes)))
                return self._split(spread.to(self._part.working))
            is_wide = tensors[0].dtype == self._part.working
            return Batch(tensors if is_wide else copies(tensors, self._part.working), not is_wide)
        if operation == "scale":
            batch = self.take(operands[0])
            for half in [x for x in operands[1:] if not self._values.is_one(x)]:
                batch = self._with("mul", batch, half, is_a_factor=True)
            return batch
        if operation in narrowing.POSITIONAL:
            return self._piece_by_piece(entry)
        if operation not in _MULTI_TENSOR or not isinstance(operands[0], Entry):
            return self._on_one_vector(entry)
        if len(operands) == 1:
            return _applied(operation, self.take(operands[0]))
        if operation == "add" and isinstance(operands[1], Entry):
            term, weight = self._weighted(operands[1])
            self._prepare([operands[0], term])
            return _applied("add", self.take(operands[0]), self.take(term).tensors, alpha=weight)
        self._prepare(operands)
        return self._with(operation, self.take(operands[0]), operands[1])

    def _with(
        self, operation: str, batch: Batch, other: Entry | Single, is_a_factor: bool = False
    ) -> Batch:
        if isinstance(other, Entry):
            return _applied(operation, batch, self.take(other).tensors)
        if other.per != "tree":
            return _applied(operation, batch, self._spread(other, is_a_factor).tensors)
        number = self._number(other, is_a_factor)
        if batch.is_spare:
            with_number(f"{operation}_", batch.tensors, number)
            return batch
        return Batch(with_number(operation, batch.tensors, number), True)

    def _on_one_vector(self, entry: Entry) -> Batch:
        """Any other operation joins its operands, and is then an ordinary one of torch's."""
        working = self._part.working
        self._prepare(entry.operands)
        operands = [self._as_a_vector(operand) for operand in entry.operands]
        if entry.operation == "narrow":
            result = operands[0].to(entry.detail).to(working)
        elif entry.operation == "zero":
            result = self._part.slots[UPDATES][0].new_zeros((), dtype=working)
        else:
            result = computed(entry.operation, operands)
        is_new = result.dim() and all(result is not operand for operand in operands)
        return self._split(result if is_new else result.expand(sum(self._sizes)).clone())

    def _piece_by_piece(self, entry: Entry) -> Batch:
        part, (operand,) = self._part, entry.operands
        if not isinstance(operand, Single):
            return Batch(list(map(narrowing.block_scale, self.take(operand).tensors)), True)
        stretches = list(zip(part.indices, part.starts, self._sizes, strict=True))
        dithers = narrowing.dithers(self._values.tensor(operand.value), stretches)
        return Batch([dither.to(part.working) for dither in dithers], True)

    def _as_a_vector(self, operand: Entry | Single) -> Tensor:
        if isinstance(operand, Single) and operand.per == "tree":
            return self._converted(operand.value, self._part.working)
        batch = self.take(operand)
        return torch.cat(batch.tensors) if batch.joined is None else batch.joined

    def _spread(self, single: Single, is_a_factor: bool = False) -> Batch:
        """A value for each leaf, as entries. A list of 0-d tensors would cost a launch each."""
        each = self._converted(single.value, self._part.working, is_a_factor).unbind()
        pairs = zip(self._part.indices, self._sizes, strict=True)
        return self._split(torch.cat([each[index].expand(size) for index, size in pairs]))

    def _split(self, joined: Tensor) -> Batch:
        return Batch(list(joined.split(self._sizes)), True, joined)

    def _weighted(self, entry: Entry) -> tuple[Entry, float]:
        """An entry as another, times a number that the host knows."""
        term, factor = self._factored(entry)
        weight = factor and self._values.number(factor.value)
        return (entry, 1.0) if weight is None else (term, float(weight))

    def _factored(self, entry: Entry) -> tuple[Entry, Single | None]:
        """An entry as another, times a value for the tree, if nothing else needs the product."""
        if entry.operation == "mul" and self._uses[entry] == 1 and entry not in self._known:
            term, factor = entry.operands
            if isinstance(term, Entry) and isinstance(factor, Single) and factor.per == "tree":
                return term, factor
        return entry, None

    def _number(self, single: Single, is_a_factor: bool = False) -> Number:
        number = self._values.number(single.value)
        if number is not None:
            return float(number)
        return self._converted(single.value, self._part.working, is_a_factor)

    def _converted(self, index: int, dtype: torch.dtype, is_a_factor: bool = False) -> Tensor:
        converted = self._values.converted
        if (index, dtype) not in converted:
            tensor = self._values.tensor(index)
            rounds_down = is_a_factor and dtype == torch.float32
            converted[index, dtype] = as_float32(tensor) if rounds_down else tensor.to(dtype)
        return converted[index, dtype]

    # Writing

    def write(self, stores: list[Sink]) -> None:
        waiting = list(stores)
        for entry in self._order:
            # A load or a product waits for its use, which may take it in.
            if entry.operation in ("load", "mul", "zero") or entry in self._known:
                continue
            store = next((x for x in waiting if x.entry is entry and _is_alone(x, stores)), None)
            if store and self._accumulate(store):
                waiting.remove(store)
            else:
                self._known[entry] = self._computed(entry)
        # One store may need what another is about to overwrite.
        results = [self._result(store) for store in waiting]
        for store, result in zip(waiting, results, strict=True):
            self._store(store, result)

    def _accumulate(self, store: Sink) -> bool:
        """Takes `slot = slot * factor + term` in place. A skip makes those 1 and 0."""
        entry = store.entry
        if entry.operation != "add" or not all(isinstance(x, Entry) for x in entry.operands):
            return False
        for own, other in (entry.operands, entry.operands[::-1]):
            load, factor = self._factored(own)
            if (load.operation, load.detail, self._uses[load]) == ("load", store.target, 1):
                self._add_to(store, load, factor, other)
                return True
        return False

    def _add_to(self, store: Sink, load: Entry, factor: Single | None, other: Entry) -> None:
        keep = self._values.flag(store.condition)
        term, weight = self._weighted(other)
        terms = self._masked(self.take(term), store.condition)
        sums = self.take(load)
        if factor and isinstance(keep, Tensor):
            decay = self._converted(factor.value, self._part.working)
            with_number("mul_", sums.tensors, torch.where(keep, decay, 1.0))
        elif factor:
            with_number("mul_", sums.tensors, self._number(factor))
        foreach("add_")(sums.tensors, terms.tensors, alpha=weight)
        if sums.tensors is not self._part.slots[store.target]:
            foreach("copy_")(self._part.slots[store.target], sums.tensors)
        self._known[store.entry] = sums
        self.take(store.entry)

    def _result(self, store: Sink) -> Batch | None:
        """What a store writes, in its slot's dtype and in no slot's memory. None is zeros."""
        if store.entry.operation == "zero":
            return None
        batch, dtype = self.take(store.entry), self._part.slots[store.target][0].dtype
        if store.target in self._part.program.by_block:
            return Batch([x[::BLOCK].to(dtype, copy=True) for x in batch.tensors], True)
        if batch.is_spare and dtype == self._part.working:
            return batch
        return Batch(copies(batch.tensors, dtype), True)

    def _store(self, store: Sink, result: Batch | None) -> None:
        targets, keep = self._part.slots[store.target], self._values.flag(store.condition)
        if result and keep is True:
            foreach("copy_")(targets, result.tensors)
            return
        _zero_if(keep, targets)
        if result:
            terms = self._masked(result, store.condition).tensors
            foreach("add_")(_bits_of(targets), _bits_of(terms))

    def _masked(self, batch: Batch, condition: int | None) -> Batch:
        """Zeros unless a condition holds. NaN times 0 is NaN, but its bits times 0 are 0."""
        if condition is None or self._values.flag(condition) is True:
            return batch
        bits = _bits_of(batch.tensors)
        keep = self._converted(condition, bits[0].dtype)
        results = with_number("mul_" if batch.is_spare else "mul", bits, keep)
        dtype = batch.tensors[0].dtype
        return batch if batch.is_spare else Batch([x.view(dtype) for x in results], True)


def write_in_place(whole: Part, values: Values, store: Sink) -> bool:
    """Takes a store that only scales, clamps or zeroes its own slot, with no temporary.

    It returns False for any other.
    """
    tensors = whole.slots[store.target]
    keep: Any = values.flag(store.condition)
    if store.entry.operation == "zero":
        _zero_if(keep, tensors)
        return True
    operands: tuple[Any, ...] = store.entry.operands or (None,)
    source, *scalars = operands
    if not (
        isinstance(source, Entry) and (source.operation, source.detail) == ("load", store.target)
    ):
        return False
    if store.entry.operation == "scale":
        for half in [x for x in scalars if not values.is_one(x)]:
            factor = values.tensor(half.value)
            factor = factor if keep is True else torch.where(keep, factor, 1.0)
            if half.per == "tree":
                scale_(tensors, factor)
            else:
                scale_each_(tensors, factor, whole.indices)
        return True
    if store.entry.operation != "hold" or keep is not True:
        return False
    low, high = (values.number(bound.value) for bound in scalars)
    if low is None or high is None:  # these kernels take only numbers
        return False
    with_number("clamp_max_", with_number("clamp_min_", tensors, low), high)
    return True


def _zero_if(keep: Flag, tensors: list[Tensor]) -> None:
    if isinstance(keep, Tensor):
        with_number("mul_", _bits_of(tensors), ~keep)
    else:
        foreach("zero_")(tensors)


def _applied(operation: str, batch: Batch, *others: Any, **options: Any) -> Batch:
    if not batch.is_spare:
        return Batch(list(foreach(operation)(batch.tensors, *others, **options)), True)
    foreach(f"{operation}_")(batch.tensors, *others, **options)
    return batch


def _is_alone(store: Sink, stores: list[Sink]) -> bool:
    """Whether no other store has its slot, or could need its entry on a step that it skips."""
    others = [x for x in stores if x is not store]
    unlike = [x.entry for x in others if store.condition not in (None, x.condition)]
    return all(x.target != store.target for x in others) and store.entry not in reachable(unlike)


def _bits_of(tensors: list[Tensor]) -> list[Tensor]:
    integers = INTEGERS[tensors[0].itemsize]
    return [tensor.view(integers) for tensor in tensors]
