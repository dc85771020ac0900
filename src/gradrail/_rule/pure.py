"""A program that writes only to new tensors, and has derivatives."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch

from gradrail._base import trees
from gradrail._base.devices import CPU
from gradrail._base.numbers import as_flag, either
from gradrail._base.torch_internals import PLAIN_TYPES, is_eager, on_host_if_shared, undisturbed
from gradrail._derivative import node
from gradrail._derivative.function import Function
from gradrail._derivative.layout import Port
from gradrail._program.entries import members
from gradrail._program.program import PARAMS, UPDATES, Program, UnfitError
from gradrail._program.state_map import StateMap
from gradrail._rule.context import Row
from gradrail._rule.in_place import STALE
from gradrail._rule.outcome import Outcome
from gradrail._rule.packing import Packing
from gradrail._rule.tracer import Mode, Tracer
from gradrail._tensors import aliasing
from gradrail._tensors.call import Call
from gradrail._tracing.inputs import ByEntry, DeclinedError
from gradrail._tracing.link import Link, tree_for

_LEAF_TYPES = {*PLAIN_TYPES, type(None)}


class Pure:
    """Its inputs are the numbers, the fields, what is fed, and then the trees.

    It declines a step that a guard skips where the host can see it. The guard then runs on tensors,
    so that nothing depends on the bad gradients and not even zeros flow back to them.
    """

    def __init__(self, row: Row, call: Call, mode: Mode) -> None:
        with undisturbed() as levels, torch.enable_grad():
            tracer = Tracer(call, mode)
            tracer.link.levels = levels
            self._trace(tracer, row, mode)

    def _trace(self, tracer: Tracer, row: Row, mode: Mode) -> None:
        link = tracer.link
        self.program = program = link.program
        self._ending = ending = tracer.traced(row)
        self._is_whole = mode.is_whole
        self._reader = link.reader
        self._flat_slots = link.flat_slots
        self._renewed = link.renewed
        self._packing = Packing(link) if link.packed else None
        self._result = PARAMS if mode.output == "params" else UPDATES
        self._moments = [slot for slot in link.renewed if slot != self._result]
        self._sources = {slot: path for slot, path in enumerate(link.slots, start=2) if path}
        self._slots = [UPDATES, *([PARAMS] * link.reads_params), *self._sources]
        self._passing = members(ending.passing)
        written = ending.leaves & ~ending.passing
        for old, new in link.renewed.items():
            link.fill_in(old, new, written if old == self._result else 0)

        # After a whole call nobody asks for more than the tree and the state.
        is_cut_off = functools.reduce(either, [False, *tracer.cuts])
        flags = [program.index_of(as_flag(is_cut_off, CPU))]
        flags += [] if mode.is_whole else program.exports
        changed = [field for field in program.fields.values() if field.new is not None]
        paths = [*(field.path for field in changed), *(self._sources[x] for x in self._moments)]
        self._state = StateMap(program.containers, list(program.fields), paths)  # type: ignore[arg-type]
        self._are_small = [path not in link.packed for path in program.fields]
        self._changed = slice(len(flags), len(flags) + len(changed))
        values = [*flags, *(_next_value(program, field) for field in changed)]
        inputs = _inputs(link, tracer.numbers, self._slots)
        self._function = _as_function(link, mode, inputs, values)
        self.kernel = self._function.kernel
        if isinstance(self.kernel, UnfitError):
            raise self.kernel

    def run(self, call: Call) -> Any:
        """As that of `InPlace`."""
        function = self._function
        grads, structure = trees.taken_apart(call.updates)
        containers = self._state.containers_of(call.state)
        if len(grads) != function.program.count or containers is None:
            return STALE
        try:
            fields = self._state.fields_in(containers)
        except LookupError:
            return STALE
        # The program may come from a chain on the CPU, and its feeds read the state on the host.
        if not all(
            type(x) in PLAIN_TYPES and x.is_cpu for x in itertools.compress(fields, self._are_small)
        ):
            return None
        try:
            fed_inputs = self._reader.inputs(call)
            if fed_inputs is None:
                return STALE
            taken = self._trees(call, grads, structure)
            if self._packing:
                containers = self._state.containers_of(self._packing.packed(call.state, False))
                fields = self._state.fields_in(containers or [])
        except (DeclinedError, LookupError, TypeError):
            return None
        inputs = [*call.numbers, *fields]
        for value in fed_inputs:
            inputs += value if type(value) is list else [value]
        start = len(inputs)
        for slot in self._slots:
            inputs += _where_present(taken[slot][0], grads)
        if not _LEAF_TYPES.issuperset(map(type, inputs[start:])):
            return None

        outputs = node.apply(function, inputs)
        if not outputs:
            return STALE if outputs is False else None
        is_cut_off, *values = (
            x if x.dim() else on_host_if_shared(x) for x in outputs[: self._changed.start]
        )
        if is_cut_off is True:
            return None
        outcome = self._finished(outputs, values, containers or [], taken)
        if self._packing:
            outcome.state = self._packing.unpacked(outcome.state, call.state, grads, False)
        return outcome

    def _trees(
        self, call: Call, grads: list[Any], structure: Any
    ) -> dict[int, tuple[list[Any], Any]]:
        """The leaves and the structure of each slot's tree, if they pair with the gradients."""
        taken = {UPDATES: (grads, structure)}
        if call.params is not None:
            taken[PARAMS] = trees.taken_apart(call.params)
        elif PARAMS in self._slots:
            raise DeclinedError
        for slot, source in self._sources.items():
            taken[slot] = trees.taken_apart(tree_for(call, source))
        for slot, (flat, own) in taken.items():
            is_alike = slot in self._flat_slots or trees.are_alike(own, structure)
            if not is_alike or len(flat) != len(grads):
                raise DeclinedError
        by_memory = call.inplace and is_eager()
        if self._result == PARAMS and aliasing.repeats(taken[PARAMS][0], by_memory):
            raise DeclinedError
        return taken

    def _finished(
        self, outputs: list[Any], values: list[Any], containers: list[Any], taken: dict[int, Any]
    ) -> Outcome:
        spans = self._function.outputs.slots

        def rebuilt(slot: int) -> Any:
            olds, structure = taken[slot]
            news = outputs[spans[self._renewed[slot]]]
            if slot != UPDATES:
                news = [old if new is None else new for old, new in zip(olds, news, strict=True)]
            for index in self._passing if slot == UPDATES else ():
                news[index] = olds[index]
            return structure.unflatten(news)

        entries = outputs[self._changed] + [rebuilt(slot) for slot in self._moments]
        outcome = Outcome(self._state.with_entries(containers, entries), values, self._ending)
        if self._is_whole:
            return outcome.with_tree(rebuilt(self._result))
        if UPDATES in self._renewed:
            news = enumerate(outputs[spans[self._renewed[UPDATES]]])
            outcome.news = {index: new for index, new in news if new is not None}
        return outcome


def _where_present(leaves: list[Any], grads: list[Any]) -> list[Any]:
    if type(None) not in map(type, grads):
        return leaves
    return [None if grad is None else leaf for leaf, grad in zip(leaves, grads, strict=True)]


def _inputs(link: Link, numbers: list[int], slots: list[int]) -> list[Port]:
    ports = [Port(False, index, is_a_float=True) for index in numbers]
    ports += [Port(False, field.old) for field in link.program.fields.values()]
    forms = [form for feed in link.reader.feeds for form in feed.forms]
    for form, number in zip(forms, link.fed, strict=True):
        ports.append(Port(isinstance(form, ByEntry), number, is_a_float=isinstance(form, str)))
    return ports + [Port(True, slot) for slot in slots]


def _as_function(link: Link, mode: Mode, inputs: list[Port], values: list[int]) -> Function:
    """Its outputs are some values, and then the new slots. It has no state of its own any more."""
    program = link.program
    program.fields = {}
    program.containers = {}
    program.splits_complex = program.takes_sparse = False
    outputs = [Port(False, index) for index in values]
    outputs += [Port(True, slot) for slot in link.renewed.values()]
    models = {new: old for old, new in link.renewed.items()}
    function = Function(program, mode.routed(program.count), inputs, outputs, models)
    function.borrowed = sum(port.is_slot << position for position, port in enumerate(inputs))
    return function


def _next_value(program: Program, field: Any) -> int:
    if field.condition is None:
        return field.new
    new, old = map(program.tape.value_at, (field.new, field.old))
    return program.select(field.condition, new, old).index
