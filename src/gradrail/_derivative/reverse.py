"""Derives a program's backward pass, which is a program again and recomputes all that it needs."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from gradrail._base.devices import CPU
from gradrail._derivative.layout import Port
from gradrail._derivative.pullback import Pullback
from gradrail._derivative.rules import slopes_of, through_a_reduction
from gradrail._derivative.terms import Term
from gradrail._program.entries import Entry, LeafSet, Single, split
from gradrail._program.program import Program, Reduction, selected
from gradrail._program.steps import Step, steps_for
from gradrail._program.tape import Call, Ref, Value

# A part of a derivative counts only if all its flags hold. Parts with different flags are kept
# apart until they reach an input, so that no zero of a skipped step meets one of its NaNs.
Flags: TypeAlias = frozenset[int]

# The first steps of the calls that take two.
_FIRST_STEPS: dict[str, Callable[..., Any]] = {"clamp_min": torch.maximum, "sum": torch.sum}


class Reversal:
    """Passes the derivatives of a loss from the outputs of a program back to its inputs.

    Args:
        is_followed: Whether an entry or a value depends on an input whose derivative is wanted.

    Attributes:
        program: The backward pass.
    """

    def __init__(self, forward: Program, is_followed: Callable[[Entry | int], Any]) -> None:
        self.program = forward.continued()
        self._stores = forward.stores
        self._tape = self.program.tape
        self._is_followed = is_followed
        self._on_entries: defaultdict[Entry, dict[tuple[Flags, LeafSet], Term]] = defaultdict(dict)
        self._on_values: defaultdict[int, dict[Flags, Any]] = defaultdict(dict)
        self._conditions: dict[Flags, int | None] = {frozenset(): None}

    def seed(self, output: Port) -> Port:
        """The input for the derivative by an output. That of a slot has the slot's number."""
        if not output.is_slot:
            on = self._tape.new_value(self._tape.examples[output.number or 0])
            self._enter(frozenset())
            self._add_to_value(output.number or 0, frozenset(), on)
            return Port(False, on.index)
        for store in [store for store in self._stores if store.slot == output.number]:
            flags = frozenset([] if store.condition is None else [store.condition])
            term = Term(self.program, self.program.load(store.slot))
            self._add_to_entry(store.entry, flags, store.leaves, term)
        return output

    def sweep(self, nodes: Sequence[Entry | Call]) -> None:
        for node in reversed(nodes):
            if isinstance(node, Entry):
                for (flags, leaves), on in self._on_entries[node].items():
                    self._enter(flags)
                    self._through_entry(node, flags, leaves, on)
                continue
            for flags in dict.fromkeys(x for index in node.results for x in self._on_values[index]):
                self._enter(flags)
                self._through_call(
                    node, flags, [self._on_values[i].get(flags) for i in node.results]
                )

    # The totals at the inputs

    def by_value(self, index: int) -> int:
        self._enter(frozenset())
        example = self._tape.examples[index]
        total: Any = torch.zeros_like(example)
        for flags, part in self._on_values[index].items():
            condition = self._condition(flags)
            total = total + (
                part if condition is None else self.program.select(condition, part, 0.0)
            )
        return self.program.index_of(total.to(example.dtype))

    def by_slot(self, slot: int, leaves: LeafSet) -> Entry:
        self._enter(frozenset())
        parts = self._on_entries[self.program.load(slot)]
        choices = []
        for own in split(leaves, [key[1] for key in parts]):
            found = [(flags, x.entry) for (flags, where), x in parts.items() if where & own]
            choices.append((own, self._total(found)))
        return self.program.graph.either(choices)

    def _total(self, parts: list[tuple[Flags, Entry]]) -> Entry:
        graph, opposites = self.program.graph, self.program.opposites
        # What comes back both with and without a skip, as to the parameters, needs no flag.
        for flags, entry in list(parts):
            for flag in flags & opposites.keys():
                twin = flags - {flag} | {opposites[flag]}, entry
                if twin in parts and (flags, entry) in parts:
                    parts.remove(twin)
                    parts[parts.index((flags, entry))] = flags - {flag}, entry
        terms = [
            graph.entry("kept", entry, Single(self._condition(flags) or 0)) if flags else entry
            for flags, entry in parts
        ]
        return functools.reduce(functools.partial(graph.entry, "add"), terms or [graph.zero])

    # Flags

    def _condition(self, flags: Flags) -> int | None:
        if flags not in self._conditions:
            outer, self._tape.condition = self._tape.condition, None
            values = map(self._tape.value_at, sorted(flags))
            self._conditions[flags] = functools.reduce(operator.and_, values).index
            self._tape.condition = outer
        return self._conditions[flags]

    def _enter(self, flags: Flags) -> None:
        self._tape.condition = self._condition(flags)

    # Adding up

    def _add_to_entry(self, entry: Entry, flags: Flags, leaves: LeafSet, term: Term) -> None:
        if leaves and self._is_followed(entry):
            parts = self._on_entries[entry]
            parts[flags, leaves] = parts[flags, leaves] + term if (flags, leaves) in parts else term

    def _add_to_single(self, single: Single, flags: Flags, leaves: LeafSet, term: Term) -> None:
        graph = self.program.graph
        entry = term.entry
        if single.per == "unit":  # whose vector has the units of all its own leaves
            entry = graph.either([(leaves, entry), (single.leaves & ~leaves, graph.zero)])
            leaves = single.leaves
        self._add_to_value(single.value, flags, Term(self.program, entry, leaves).total(single.per))

    def _add_to_value(self, index: int, flags: Flags, part: Any) -> None:
        if self._is_followed(index):
            parts = self._on_values[index]
            part = _fitted(part, self._tape.examples[index].shape)
            parts[flags] = parts[flags] + part if flags in parts else part

    # Going back through one node

    def _through_entry(self, entry: Entry, flags: Flags, leaves: LeafSet, on: Term) -> None:
        operation, operands = entry.operation, entry.operands
        if operation == "either":
            for operand, own in zip(operands, entry.detail, strict=True):
                self._add_to_entry(operand, flags, leaves & own, on)
        elif operation == "kept":
            self._add_to_entry(operands[0], flags | {operands[1].value}, leaves, on)
        elif operation != "load":
            terms = [Term(self.program, node) for node in (entry, *operands)]
            for rule, operand in zip(slopes_of(operation), operands, strict=True):
                if rule and isinstance(operand, Entry) and self._is_followed(operand):
                    self._add_to_entry(operand, flags, leaves, rule(on, *terms))
                elif rule and isinstance(operand, Single) and self._is_followed(operand.value):
                    self._add_to_single(operand, flags, leaves, rule(on, *terms))

    def _through_call(self, call: Call, flags: Flags, ons: list[Any]) -> None:
        function = call.function
        results = list(map(self._tape.value_at, call.results))
        if isinstance(function, Reduction):
            entries = Term(self.program, function.entry, function.leaves, function.per)
            term = through_a_reduction(function.operation, function.p, entries, ons[-1], results)
            self._add_to_entry(function.entry, flags, function.leaves, term)
        elif function is selected:
            flag, *sides = call.args
            for side, own in zip(
                sides, (flag.index, self.program.opposite(flag.index)), strict=True
            ):
                if isinstance(side, Ref):
                    self._enter(flags | {own})
                    self._add_to_value(side.index, flags | {own}, ons[0])
        elif steps := self._steps_with_rules(call):
            self._through_steps(steps, flags, ons[0], results[0])
        else:
            self._through_torch(call, flags, ons)

    def _steps_with_rules(self, call: Call) -> list[Step] | None:
        steps = steps_for(call, self.program)
        if not steps or steps[0].operation == "gather" or call.function.__name__ == "__getitem__":
            return None
        return steps

    def _through_steps(self, steps: list[Step], flags: Flags, on: Any, result: Value) -> None:
        """Of two steps, the second has the first one's result as its first operand."""
        operands = [[self._as_float(index) for index in step.operands] for step in steps]
        if len(steps) == 2:
            operands[1][0] = _FIRST_STEPS[steps[0].operation](*operands[0])
        out = result
        for step, own in zip(steps[::-1], operands[::-1], strict=True):
            rules = slopes_of(step.operation)
            for rule, index in zip(rules, step.operands, strict=True):
                if (
                    rule
                    and index is not None
                    and index != result.index
                    and self._is_followed(index)
                ):
                    self._add_to_value(index, flags, rule(on, out, *own))
            if step is not steps[0] and rules[0]:
                on = rules[0](on, out, *own)
                out = own[0]

    def _as_float(self, index: Any) -> Any:
        value = self._tape.value_at(index)
        return value if value.is_floating_point() else value.double()

    def _through_torch(self, call: Call, flags: Flags, ons: list[Any]) -> None:
        inputs = list(dict.fromkeys(call.inputs()))
        wanted = list(filter(self._is_followed, inputs))
        pullback = Pullback(call, inputs, wanted, [k for k, on in enumerate(ons) if on is not None])
        results = [self._tape.new_value(self._tape.examples[index]) for index in wanted]
        given = [*map(self._tape.value_at, inputs), *(on for on in ons if on is not None)]
        self._tape.record(pullback, tuple(given), {}, results)
        for index, part in zip(wanted, results, strict=True):
            self._add_to_value(index, flags, part)


def _fitted(part: Any, shape: torch.Size) -> Any:
    """A derivative in the shape of its value, which was broadcast, reshaped or summed."""
    if part.numel() != shape.numel() and part.numel() != 1:
        part = part.sum()
    elif part.numel() != shape.numel():
        part = part.reshape(()) * torch.ones(shape, dtype=torch.float64, device=CPU)
    return part if part.shape == shape else part.reshape(shape)
