"""Cuts a program at its functions of whole leaves, into parts that any target can run.

A value is *late* if it depends on a result of such a function. It is then computed for one batch of
leaves at a time, which is right only if each leaf's share of it depends on no other leaf.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from gradrail._base.devices import CPU
from gradrail._program.axes import Axes, gather
from gradrail._program.entries import Entry, LeafSet, Single, reachable
from gradrail._program.passes import Pass, needed, needs_of
from gradrail._program.program import Program, Reduction, Store, UnfitError
from gradrail._program.steps import TYPES, is_elementwise
from gradrail._program.tape import Call


class Operands(NamedTuple):
    """How some entries become tensors.

    Attributes:
        slots: Where each of them is then, or None for a single value.
        program: What fills the new slots among those, if there are any.
    """

    slots: list[int | None]
    program: Program | None


class Parts:
    """The `inputs` of each part are values that the `head` or the `body` exports.

    Attributes:
        made: The slots of the functions' results.
        head: Checks all the tensors, computes all that is not late, and writes nothing.
        arguments, otherwise: Those of each function.
        body: Writes the entries of a batch.
        copies: The stores of tensors that have other shapes than the leaves, which no kernel makes.
        tail: Writes the fields, and has the exports of the whole program.
        loaded: Which of the `made` slots each part reads.
        owners: For each late value that can be computed by batches, the leaf of each entry.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self.made = {slot for whole in program.wholes for slot in whole.results}
        self._late: set[int] = set()
        self.owners: dict[int, Tensor] = {}
        for call in program.tape.calls:
            self._note(call)

        wholes = program.wholes
        self.arguments = [self._operands(x.arguments, x.leaves) for x in wholes]
        self.otherwise = [self._operands(x.otherwise, x.leaves) for x in wholes]
        self.copies = [store for store in program.stores if store.slot in program.reshaped]
        self.tail = self._tail()
        stores = [store for store in program.stores if store.slot not in program.reshaped]
        self.body = self._for_a_batch(stores, [i for i in self.tail.inputs if i in self._late])
        self.head = self._head()
        self.loaded = {part: self._loaded_by(part) for part in self.programs()}

    def _loaded_by(self, part: Program) -> set[int]:
        reduced = [x.function.entry for x in part.tape.calls if isinstance(x.function, Reduction)]
        entries = reachable([*reduced, *(store.entry for store in part.stores)])
        return {entry.detail for entry in entries if entry.operation == "load"} & self.made

    def programs(self) -> list[Program]:
        """All but the head."""
        return [*self._fillers(), self.body, self.tail]

    def _fillers(self) -> list[Program]:
        return [own.program for own in [*self.arguments, *self.otherwise] if own.program]

    # What is late

    def _note(self, call: Call) -> None:
        function = call.function
        if isinstance(function, Reduction):
            is_late = is_made(self._program, function.entry) or bool(
                function.entry.needs & self._late
            )
        else:
            is_late = not self._late.isdisjoint(call.inputs())
        if is_late and not call.results:
            raise UnfitError("it checks a value that comes from map_whole")
        if is_late or call.condition in self._late:
            self._late.update(call.results)
            owners = self._owners_for(call)
            self.owners |= {} if owners is None else dict.fromkeys(call.results, owners)

    def _owners_for(self, call: Call) -> Tensor | None:
        if isinstance(call.function, Reduction):
            per, needs = call.function.per, call.function.entry.needs
            if per in ("tree", "unit") or not needs & self._late <= self.owners.keys():
                raise UnfitError("it waits for map_whole to finish on every leaf")
            return per.owners() if isinstance(per, Axes) else self._each_leaf()
        late = {index for index in [*call.inputs(), call.condition] if index in self._late}
        if not late <= self.owners.keys():
            return None
        owners = self.owners[min(late)]
        if call.function is gather:
            return owners[call.args[2]]
        is_alike = self._program.tape.examples[call.results[0]].shape == owners.shape
        is_a_cast = call.function.__name__ in ("to", "double", "float", "detach", "copy")
        return owners if is_alike and (is_a_cast or is_elementwise(call, self._program)) else None

    def _each_leaf(self) -> Tensor:
        return torch.arange(self._program.count, device=CPU)

    # The parts

    def _operands(self, operands: list[Entry | Single], leaves: LeafSet) -> Operands:
        program = self._program
        working = program.working()
        slots: list[int | None] = []
        stores = []
        for operand in operands:
            if isinstance(operand, Single):
                slots.append(None)
            elif operand.operation == "load" and (
                operand.detail in program.reshaped or program.dtypes[operand.detail] == working
            ):
                slots.append(operand.detail)
            else:
                slots.append(slot := program.new_slot(working))
                stores.append(Store(slot, leaves, operand, None))
        return Operands(slots, self._for_a_batch(stores, []) if stores else None)

    def _for_a_batch(self, stores: list[Store], exports: list[int]) -> Program:
        part = self._part([*Pass([], stores).needs(), *exports], self._late)
        if any(i not in self.owners for call in part.tape.calls for i in call.results):
            raise UnfitError("it waits for map_whole to finish on every leaf")
        part.stores = stores
        part.exports = exports
        part.in_batches = True
        return part

    def _tail(self) -> Program:
        program = self._program
        fields = program.fields.values()
        news = [i for field in fields for i in (field.new, field.condition) if i is not None]
        part = self._part([*news, *program.exports], self._late - self.owners.keys())
        part.inputs = [i for i in part.inputs if all(i != field.old for field in fields)]
        part.fields, part.containers = program.fields, program.containers
        part.exports = program.exports
        return part

    def _part(self, wanted: Iterable[int], own: set[int]) -> Program:
        """A program that computes those values which are its `own`, and is given the rest."""
        program = self._program
        part = program.continued()
        part.fields, part.containers, part.wholes = {}, {(): 0}, []
        part.tape.calls = needed(
            [call for call in part.tape.calls if not own.isdisjoint(call.results)],
            wanted,
            lambda call: False,
        )
        used = {*wanted, *(index for call in part.tape.calls for index in needs_of(call))}
        part.constants = {key: index for key, index in part.constants.items() if index in used}
        known = {*part.constants.values(), program.present.index, program.sizes.index}
        part.inputs = sorted(used - own - known)
        if any(part.tape.examples[index].dtype not in TYPES for index in part.inputs):
            raise UnfitError("it has a scalar of an unusual dtype beside map_whole")
        return part

    def _head(self) -> Program:
        program = self._program
        head = program.continued()
        head.wholes = []
        head.tape.calls = [x for x in program.tape.calls if self._late.isdisjoint(x.results)]
        head.inputs = program.inputs
        head.fields = {
            path: x._replace(new=None, condition=None) for path, x in program.fields.items()
        }
        head.deferred = [store for part in self.programs() for store in part.stores]
        for whole in program.wholes:  # whose operands may be the caller's own tensors
            loads = [x for x in [*whole.arguments, *whole.otherwise] if isinstance(x, Entry)]
            head.deferred += [Store(whole.results[0], whole.leaves, x, None) for x in loads]
        for slot in {*self.made, *program.reshaped, *self._operand_slots()}:
            head.dtypes[slot] = [None] * program.count

        wanted = [i for part in self.programs() for i in part.inputs if i not in self._late]
        flags = [store.condition for store in self.copies]
        for whole in program.wholes:
            flags += [whole.condition, whole.due_in]
            flags += [x.value for x in whole.arguments if isinstance(x, Single)]
        if not self._late.isdisjoint(flags):
            raise UnfitError("it gives map_whole a scalar that comes from map_whole")
        head.exports = list(dict.fromkeys([*wanted, *(i for i in flags if i is not None)]))
        for part in self.programs():  # all of which are given the same lists of leaves
            part.dtypes, part.names = program.dtypes, program.names
        return head

    def _operand_slots(self) -> set[int]:
        return {store.slot for program in self._fillers() for store in program.stores}


def is_made(program: Program, entry: Entry) -> bool:
    """Whether an entry is computed from a result of a function of whole leaves."""
    made = {slot for whole in program.wholes for slot in whole.results}
    return bool(made) and any(
        x.operation == "load" and x.detail in made for x in reachable([entry])
    )
