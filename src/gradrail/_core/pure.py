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
from gradrail._base.numbers import as_tensor
from gradrail._base.torch_internals import (
    PLAIN_TYPES,
    has_history,
    is_eager,
    on_host_if_shared,
    undisturbed,
)
from gradrail._base.trees import Path, State
from gradrail._core.fused import STALE, Fused, Mode, Result, fed, linked, traced
from gradrail._core.stage import Stage
from gradrail._core.state_map import StateMap
from gradrail._derivative import node
from gradrail._derivative.function import Function
from gradrail._derivative.layout import Port
from gradrail._program.entries import LeafSet, split
from gradrail._program.program import PARAMS, UPDATES, Program, Store, UnfitError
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
        inputs = [Port(False, index, is_a_float=True) for index in program.inputs]
        leaves = traced(stages, paths, link, mode)
        # Rule by rule, stages that only watch need no copy of the gradients.
        self.is_worthwhile = mode.is_whole or leaves.entry is not program.load(UPDATES)
        self._leaves = leaves.leaves
        self._has_arithmetic = link.has_arithmetic
        self._mode = mode
        self._checks = link.checks
        self._feeds = link.feeds
        self._result = PARAMS if mode.output == "params" else UPDATES
        self._sources = dict(enumerate(link.slots, start=2))
        self._flat_slots = link.flat_slots
        self._renewed = link.renewed
        for old, new in link.renewed.items():
            _fill_in(program, old, new, self._leaves if old == self._result else 0)

        self._slots = [UPDATES, *([PARAMS] * link.reads_params)]
        self._slots += [slot for slot, path in self._sources.items() if path]
        fields = list(program.fields.values())
        changed = [field for field in fields if field.new is not None]
        inputs += [Port(False, field.old) for field in fields]
        forms = [form for feed in link.feeds for form in feed.forms]
        for form, given in zip(forms, link.fed, strict=True):
            inputs.append(Port(isinstance(form, ByEntry), given, is_a_float=isinstance(form, str)))
        inputs += [Port(True, slot) for slot in self._slots]
        dropped = functools.reduce(operator.or_, link.drops, False)
        flags = [program.index_of(dropped), *program.exports[: 0 if mode.is_whole else 2]]
        outputs = [Port(False, index) for index in flags]
        outputs += [Port(False, _next_value(program, field)) for field in changed]
        outputs += [Port(True, slot) for slot in link.renewed.values()]
        self._flags = len(flags)
        self._moments = [slot for slot in link.renewed if slot != self._result]
        written = [field.path for field in changed] + [
            self._sources[x] or () for x in self._moments
        ]
        self._state = StateMap(program.containers, list(program.fields), written)
        self._changed = slice(len(flags), len(flags) + len(changed))

        program.fields, program.containers = {}, {}
        program.splits_complex = program.ignores_zeros = False
        routed = (1 << program.count) - 1 if mode.leaves is None else mode.leaves
        models = {new: old for old, new in link.renewed.items()}
        function = self._function = Function(program, routed, inputs, outputs, models)
        function.borrowed = sum(
            1 << inputs.index(Port(True, x)) for x in self._slots if x <= PARAMS
        )
        if self.is_worthwhile and isinstance(function.kernel, UnfitError):
            raise function.kernel

    def run(self, given: Given) -> Any:
        """A `Result`, `STALE` if the step is of another form, or None."""
        function = self._function
        grads, structure = trees.taken_apart(given.updates)
        containers = self._state.containers_of(given.state)
        if len(grads) != function.program.count or containers is None:
            return STALE
        try:
            fed_inputs = fed(self._checks, self._feeds, given)
            if fed_inputs is None:
                return STALE
            fields = self._state.fields_in(containers)
            taken = self._trees(given, grads, structure)
        except (DeclinedError, LookupError, TypeError):
            return None
        inputs = [*given.numbers, *fields]
        for value in fed_inputs:
            inputs += value if type(value) is list else [value]
        start = len(inputs)
        has_all = type(None) not in map(type, grads)
        for slot in self._slots:
            flat = taken[slot][0]
            inputs += (
                flat
                if has_all
                else [x if g is not None else g for x, g in zip(flat, grads, strict=True)]
            )
        if not _LEAF_TYPES.issuperset(map(type, [*fields, *inputs[start:]])):
            return None

        # Rule by rule, a lone clip needs no copy of an odd leaf, unless it has a derivative.
        may_copy = self._has_arithmetic or any(getattr(x, "requires_grad", False) for x in inputs)
        outputs = node.apply(function, inputs, None, may_copy)
        if not outputs:
            return STALE if outputs is False else None
        flags = list(map(on_host_if_shared, outputs[: self._flags]))
        return (
            None
            if type(flags[0]) is not Tensor and flags[0]
            else self._finished(outputs, flags[1:], containers, taken)
        )

    def _trees(
        self, given: Given, grads: list[Any], structure: Any
    ) -> dict[int, tuple[list[Any], Any]]:
        """The leaves and the structure of each slot's tree, if they pair with the gradients."""
        taken = {UPDATES: (grads, structure)}
        if given.params is not None:
            taken[PARAMS] = trees.taken_apart(given.params)
        for slot in self._slots:
            if slot > PARAMS:
                taken[slot] = trees.taken_apart(trees.at(given.state, self._sources[slot] or ()))
            elif slot not in taken:
                raise DeclinedError
        for slot, (flat, own) in taken.items():
            if len(flat) != len(grads) or not (
                slot in self._flat_slots or trees.are_alike(own, structure)
            ):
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
            return structure.unflatten(news)

        entries = outputs[self._changed] + [rebuilt(slot) for slot in self._moments]
        result = Result(self._state.with_entries(containers, entries), flags, self._leaves)
        if self._mode.is_whole:
            result.tree = rebuilt(self._result)
        else:
            news = enumerate(outputs[spans[self._renewed[UPDATES]]])
            result.news = {index: new for index, new in news if new is not None}
        return result


def _fill_in(program: Program, old: int, new: int, least: LeafSet) -> None:
    """Adds stores for the cases in which a slot would not be written: zeros, or what was there."""
    stores = [store for store in program.stores if store.slot == new]
    sets = [store.leaves for store in stores]
    otherwise = program.graph.zero if old == UPDATES else program.load(old)
    for leaves in split(functools.reduce(operator.or_, sets, least), sets):
        conditions: list[Any] = [store.condition for store in stores if store.leaves & leaves]
        if not conditions:
            program.stores.append(Store(new, leaves, otherwise, None))
        elif not any(x is None or program.opposites.get(x, -1) in conditions for x in conditions):
            is_written = functools.reduce(operator.or_, map(program.tape.value_at, conditions))
            program.stores.append(Store(new, leaves, otherwise, program.opposite(is_written.index)))


def _next_value(program: Program, field: Any) -> int:
    if field.condition is None:
        return field.new
    new, old = map(program.tape.value_at, (field.new, field.old))
    return program.select(field.condition, new, old).index
