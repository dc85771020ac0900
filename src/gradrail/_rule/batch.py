"""One batch of a stream's leaves, on its way from the gradients to the new weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from gradrail._base.numbers import Flag, as_tensor, constants, where
from gradrail._program.entries import Single, has
from gradrail._program.parts import Operands, Parts
from gradrail._program.program import PARAMS, UPDATES, Program
from gradrail._tensors import shards
from gradrail._tensors.dealing import Arguments
from gradrail._tensors.grouping import Present
from gradrail._tensors.wholes import Mapper, by_leaf, like_the_others


@dataclasses.dataclass
class Step:
    """What all the batches of one step share.

    Attributes:
        local, whole: As in `Stream.run`.
        values: The single values, as the kernels have exported them.
        may_read: Whether the host can look at those without waiting.
        inputs: Those of each part that runs for a batch.
        due: For each function, the leaves that it is to get, or None if the step is withheld.
        kept: By the number of a function and the index of a leaf, results that are known already.
    """

    program: Program
    parts: Parts
    kernels: dict[Program, Any]
    local: list[Any]
    whole: list[Any]
    values: dict[int, Any]
    name: Callable[[int], str]
    may_read: bool = False
    inputs: dict[Program, list[Any]] = dataclasses.field(default_factory=dict)
    due: list[set[int] | None] = dataclasses.field(default_factory=list)
    kept: dict[tuple[int, int], list[Tensor]] = dataclasses.field(default_factory=dict)
    _by_leaf: dict[int, Present] = dataclasses.field(default_factory=dict)

    def flag(self, condition: int | None, may_wait: bool = False) -> Flag:
        value = True if condition is None else self.values[condition]
        is_known = not isinstance(value, Tensor) or self.may_read or may_wait
        return bool(value) if is_known else value

    def single(self, single: Single) -> Present:
        """A value as a 0-d tensor for each leaf."""
        if single.value not in self._by_leaf:
            value, device = self.values[single.value], self.program.device
            if not isinstance(value, Tensor):
                value = (
                    constants(value, device) if type(value) is list else as_tensor(value, device)
                )
            dtype = self.program.tape.examples[single.value].dtype
            self._by_leaf[single.value] = by_leaf(value.to(dtype), self.program.count)
        return self._by_leaf[single.value]

    @staticmethod
    def taken(done: Any) -> Any:
        """What a part's kernel has returned, once the head has accepted the same tensors."""
        if type(done) is not tuple:
            raise RuntimeError(
                "a function given to map_whole has changed the parameters, the gradients or the "
                "state, or returned tensors that overlap; drop may_raise=False."
            )
        return done


class Batch:
    """It holds the tensors of the slots that only the step has, as the functions take them."""

    def __init__(self, step: Step, indices: list[int]) -> None:
        self._step = step
        self._indices = indices
        self._made: dict[int, Present] = {}

    def results(self, numbers: Collection[int]) -> dict[tuple[int, int], list[Tensor]]:
        """Those of some functions, as `kept` has them."""
        step = self._step
        for number in range(max(numbers) + 1):
            self._apply(number)
        return {
            (number, index): [self._made[x][index] for x in step.program.wholes[number].results]
            for number in numbers
            for index in self._indices
            if index in (step.due[number] or ())
        }

    def write(self) -> Any:
        """Applies all the functions and makes all the stores. It returns the body's exports."""
        step = self._step
        for number in range(len(step.program.wholes)):
            self._apply(number)
        copies = self._copies()
        exports = self._run(step.parts.body, self._indices, {})
        for old, new in copies:
            old.copy_(new)
        return exports

    def _apply(self, number: int) -> None:
        step = self._step
        whole, due = step.program.wholes[number], step.due[number]
        own = [index for index in self._indices if has(whole.leaves, index)]
        if due is None:  # nothing that is computed from them will be written
            for slot in set(whole.results) - step.program.reshaped:
                self._made[slot] = {i: self._like(i, self._empty(slot, i)) for i in own}
            return
        results = {i: step.kept.pop((number, i)) for i in own if (number, i) in step.kept}
        called = [index for index in own if index in due and index not in results]
        given = self._operands(step.parts.arguments[number], whole.arguments, called)
        results |= Mapper(whole.job, step.name).results(given)
        others = self._operands(step.parts.otherwise[number], whole.otherwise, own)
        for index, tensors in others.items() if whole.otherwise else ():
            is_due = index in due
            results[index] = (
                like_the_others(results[index], tensors, index, step.name) if is_due else tensors
            )
        for place, slot in enumerate(whole.results):
            self._made[slot] = {index: tensors[place] for index, tensors in results.items()}

    def _operands(self, how: Operands, operands: list[Any], indices: list[int]) -> Arguments:
        step = self._step
        news: dict[int, Present] = {}
        if how.program and indices:
            for store in how.program.stores:
                news[store.slot] = {index: self._empty(store.slot, index) for index in indices}
            self._run(how.program, indices, news)
        columns = []
        for slot, operand in zip(how.slots, operands, strict=True) if indices else ():
            if slot is None:
                columns.append(step.single(operand))
            elif slot in news:
                columns.append({index: self._like(index, x) for index, x in news[slot].items()})
            else:
                columns.append({index: self._tensor(slot, index) for index in indices})
        return {index: [column[index] for column in columns] for index in indices}

    def _tensor(self, slot: int, index: int) -> Tensor:
        step = self._step
        if slot in self._made:
            return self._made[slot][index]
        if slot in step.program.reshaped:
            return step.whole[slot][index]
        leaf = step.local[slot][index]
        return self._like(index, leaf.detach() if leaf.requires_grad else leaf)

    def _empty(self, slot: int, index: int) -> Tensor:
        step = self._step
        return torch.empty_like(step.local[UPDATES][index], dtype=step.program.dtypes[slot][index])

    def _like(self, index: int, shard: Tensor) -> Tensor:
        """A DTensor, if the leaf's gradient is one."""
        gradient = self._step.whole[UPDATES][index]
        return shards.with_local(gradient, shard) if shards.is_dtensor(gradient) else shard

    def _run(self, part: Program, indices: list[int], news: dict[int, Present]) -> Any:
        """Runs a part's kernel on some leaves, and returns its exports."""
        step = self._step
        lists = list(step.local)
        slots = {
            slot: {i: lists[slot][i] for i in indices} for slot in (UPDATES, PARAMS) if lists[slot]
        }
        used = {x.data_ptr() for own in lists if own for i in indices if (x := own[i]) is not None}
        for slot in step.parts.loaded[part] & self._made.keys():
            made = self._made[slot]
            slots[slot] = {i: self._for_a_kernel(slot, i, used) for i in indices if i in made}
        for slot, tensors in (slots | news).items():
            lists[slot] = list(map(tensors.get, range(step.program.count)))
        return step.taken(step.kernels[part].run(lists, {}, step.inputs[part], False, []))[1]

    def _for_a_kernel(self, slot: int, index: int, used: set[int]) -> Tensor:
        """A result that lies as its gradient does, and in none of the memory that is `used`."""
        step = self._step
        result = shards.local_like(self._made[slot][index], step.whole[UPDATES][index])
        gradient = step.local[UPDATES][index]
        if result.shape != gradient.shape:
            raise ValueError(
                f"the function given to map_whole returned another shape for {step.name(index)} "
                f"than it did for an example of the same shape."
            )
        form = result.dtype, result.stride(), result.device
        is_alike = form == (step.program.dtypes[slot][index], gradient.stride(), gradient.device)
        if not is_alike or result.requires_grad or result.data_ptr() in used:
            result = self._empty(slot, index).copy_(result)
        used.add(result.data_ptr())
        return result

    def _copies(self) -> list[tuple[Tensor, Any]]:
        """Each moment of another shape that changes, with its next value."""
        step = self._step
        pairs = []
        for slot, leaves, entry, condition in step.parts.copies:
            keep = step.flag(condition)
            made = {} if keep is False else self._made.get(entry.detail, {})
            for index in [index for index in made if has(leaves, index)]:
                old, new = step.whole[slot][index], made[index]
                if new is old:
                    continue
                old, new = shards.local(old), shards.local_like(new, old)
                # What `otherwise` has passed on may be about to be overwritten.
                is_held = any(made[index] is own[index] for own in step.whole if own)
                new = new.clone() if is_held else new
                pairs.append((old, where(keep, new, old)))
        return pairs
