"""Some stages as programs that write only to new tensors, and have derivatives.

A meta-learner builds its chain anew around each learnt rate. So these programs belong to no chain,
and serve all those with the same signatures.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.devices import CPU
from gradrail._base.numbers import as_flag, as_tensor
from gradrail._base.torch_internals import (
    PLAIN_TYPES,
    has_history,
    is_eager,
    on_host_if_shared,
    undisturbed,
)
from gradrail._base.trees import Path, State
from gradrail._core.fused import STALE, Fused, Mode, Result, linked, traced
from gradrail._core.stage import Stage
from gradrail._derivative import node
from gradrail._derivative.function import Function
from gradrail._derivative.layout import Port
from gradrail._program.entries import members
from gradrail._program.program import PARAMS, UPDATES, Program, UnfitError
from gradrail._program.state_map import StateMap
from gradrail._tensors import aliasing
from gradrail._tracing.inputs import ByEntry, DeclinedError, Given
from gradrail._tracing.link import Link

_LEAF_TYPES = {*PLAIN_TYPES, type(None)}


@functools.lru_cache(maxsize=128)
def _shared(signature: Hashable) -> tuple[dict[Any, Any], dict[Mode, Any]]:
    """The variants and the reasons for having none, which start empty."""
    return {}, {}


def all_have_history(leaves: Iterable[Any]) -> bool:
    """Whether a call in place is as good as a functional one, since it can overwrite nothing."""
    followed = (x is None or (isinstance(x, Tensor) and has_history(x)) for x in leaves)
    return torch.is_grad_enabled() and all(followed)


class Pure(Fused):
    """It declines a step that a guard skips where the host can see it.

    Rule by rule, nothing then depends on the bad gradients, so not even zeros flow back to them.
    """

    def __init__(
        self, stages: Sequence[Stage], paths: Sequence[Path], check: Callable[[State], Any] = len
    ) -> None:
        super().__init__(stages, paths, check)
        every = self._all
        self._numbers = [number for stage in every for number in stage.numbers().values()]
        # A stage that stands in two places is read at the first.
        firsts: dict[Stage, int] = {}
        signatures = [(firsts.setdefault(x, k), x.signature()) for k, x in enumerate(every)]
        self._variants, self.unfit = _shared((*paths, *signatures))

    def run(self, given: Given, mode: Mode) -> Result | None:
        given.numbers = self._numbers
        return None if given.overrides else super().run(given, mode)

    def _traced(self, given: Given, mode: Mode) -> _Variant:
        with undisturbed() as levels:
            link = linked(given, mode)
            link.levels = levels
            return _Variant(self._stages, self._paths, link, mode)


class _Variant:
    """One program. Its inputs are the numbers, the fields, what is fed, and then the trees."""

    def __init__(
        self, stages: Sequence[Stage], paths: Sequence[Path], link: Link, mode: Mode
    ) -> None:
        program = link.program
        for place, stage in enumerate(link.given.stages):
            numbers = stage.numbers().items()
            link.numbers[place] = {k: program.new_input(as_tensor(x, CPU)) for k, x in numbers}
        numbers = list(program.inputs)
        leaves = traced(stages, paths, link, mode)
        # Rule by rule, stages that only watch need no copy of the gradients.
        is_changed = leaves.entry is not program.load(UPDATES)
        self.is_worthwhile = bool(link.seen) and (mode.is_whole or is_changed)
        self._leaves = leaves.leaves
        self._has_arithmetic = link.has_arithmetic
        self._is_whole = mode.is_whole
        self._reader = link.reader
        self._flat_slots = link.flat_slots
        self._renewed = link.renewed
        self._result = PARAMS if mode.output == "params" else UPDATES
        self._moments = [slot for slot in link.renewed if slot != self._result]
        self._paths = {slot: path for slot, path in enumerate(link.slots, start=2) if path}
        self._slots = [UPDATES, *([PARAMS] * link.reads_params), *self._paths]
        # An update that no rule has seen comes back as the same tensor.
        passing = self._leaves & ~link.seen if mode.output == "updates" else 0
        self._passing = members(passing)
        stores = (store._replace(leaves=store.leaves & ~passing) for store in program.stores)
        program.stores = [store for store in stores if store.leaves]
        for old, new in link.renewed.items():
            link.fill_in(old, new, self._leaves & ~passing if old == self._result else 0)

        dropped = program.index_of(functools.reduce(operator.or_, link.drops, as_flag(False, CPU)))
        flags = [dropped] if mode.is_whole else [dropped, *program.exports[:2]]
        changed = [field for field in program.fields.values() if field.new is not None]
        written = [*(field.path for field in changed), *(self._paths[x] for x in self._moments)]
        self._state = StateMap(program.containers, list(program.fields), written)
        self._changed = slice(len(flags), len(flags) + len(changed))
        values = [*flags, *(_next_value(program, field) for field in changed)]
        self._function = _as_function(link, mode, _inputs(link, numbers, self._slots), values)
        if self.is_worthwhile and isinstance(self._function.kernel, UnfitError):
            raise self._function.kernel

    def run(self, given: Given) -> Any:
        """A `Result`, `STALE` if the step is of another form, or None."""
        function = self._function
        grads, structure = trees.taken_apart(given.updates)
        containers = self._state.containers_of(given.state)
        if len(grads) != function.program.count or containers is None:
            return STALE
        try:
            fields = self._state.fields_in(containers)
        except LookupError:
            return STALE
        # The program may come from a chain on the CPU, and its feeds read the state on the host.
        if not all(type(x) in PLAIN_TYPES and x.is_cpu for x in fields):
            return None
        try:
            fed_inputs = self._reader.inputs(given)
            if fed_inputs is None:
                return STALE
            taken = self._trees(given, grads, structure)
        except (DeclinedError, LookupError, TypeError):
            return None
        inputs = [*given.numbers, *fields]
        for value in fed_inputs:
            inputs += value if type(value) is list else [value]
        start = len(inputs)
        for slot in self._slots:
            inputs += _where_present(taken[slot][0], grads)
        if not _LEAF_TYPES.issuperset(map(type, inputs[start:])):
            return None

        # Rule by rule, a lone clip needs no copy of an odd leaf, unless it has a derivative.
        may_copy = self._has_arithmetic or any(getattr(x, "requires_grad", False) for x in inputs)
        outputs = node.apply(function, inputs, None, may_copy)
        if not outputs:
            return STALE if outputs is False else None
        dropped, *flags = map(on_host_if_shared, outputs[: self._changed.start])
        return None if dropped is True else self._finished(outputs, flags, containers, taken)

    def _trees(
        self, given: Given, grads: list[Any], structure: Any
    ) -> dict[int, tuple[list[Any], Any]]:
        """The leaves and the structure of each slot's tree, if they pair with the gradients."""
        taken = {UPDATES: (grads, structure)}
        if given.params is not None:
            taken[PARAMS] = trees.taken_apart(given.params)
        elif PARAMS in self._slots:
            raise DeclinedError
        for slot, path in self._paths.items():
            taken[slot] = trees.taken_apart(trees.at(given.state, path))
        for slot, (flat, own) in taken.items():
            is_alike = slot in self._flat_slots or trees.are_alike(own, structure)
            if not is_alike or len(flat) != len(grads):
                raise DeclinedError
        by_memory = given.inplace and is_eager()
        if self._result == PARAMS and aliasing.repeats(taken[PARAMS][0], by_memory):
            raise DeclinedError
        return taken

    def _finished(
        self, outputs: list[Any], flags: list[Any], containers: list[Any], taken: dict[int, Any]
    ) -> Result:
        spans = self._function.outputs.slots

        def rebuilt(slot: int) -> Any:
            olds, structure = taken[slot]
            news = outputs[spans[self._renewed[slot]]]
            if slot != UPDATES:
                news = [old if new is None else new for old, new in zip(olds, news, strict=True)]
            for index in self._passing:
                news[index] = olds[index]
            return structure.unflatten(news)

        entries = outputs[self._changed] + [rebuilt(slot) for slot in self._moments]
        result = Result(self._state.with_entries(containers, entries), flags, self._leaves)
        if self._is_whole:
            result.tree = rebuilt(self._result)
        else:
            news = enumerate(outputs[spans[self._renewed[UPDATES]]])
            result.news = {index: new for index, new in news if new is not None}
        return result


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
    program.splits_complex = program.ignores_zeros = False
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
