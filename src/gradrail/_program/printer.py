"""A program as text, in the order in which a target runs it."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gradrail._program.entries import Entry, LeafSet, Single, every_leaf, members, reachable
from gradrail._program.parts import Operands, Parts
from gradrail._program.passes import Pass, schedule
from gradrail._program.program import Program, Store, Whole, spelt
from gradrail._program.steps import Translation
from gradrail._program.tape import Call, Ref


def printed(program: Program) -> str:
    """`v1` is a single value or a vector, and `e1` is a value for each entry of the leaves."""
    return "\n".join(_Printer(program).lines())


def printed_parts(program: Program, parts: Parts) -> str:
    """Likewise for a program with functions of whole leaves. A value has one name in all parts."""
    head = _Printer(parts.head)
    lines = [*head.lines(), "for each batch:"]
    batch = []
    for whole, *operands in zip(program.wholes, parts.arguments, parts.otherwise, strict=True):
        for part in [own.program for own in operands if own.program]:
            batch += _Printer(part, head).steps()
        batch.append(head.whole(whole, *operands))
    batch += _Printer(parts.body, head).steps()
    batch += [head.store(store, program.names[store.entry.detail]) for store in parts.copies]
    tail = _Printer(parts.tail, head)
    lines += [f"    {line}" for line in batch]
    return "\n".join([*lines, *tail.steps(), *tail.fields()])


class _Printer:
    def __init__(self, program: Program, earlier: _Printer | None = None) -> None:
        self._program = program
        self._steps = schedule(program, Translation(program).may_fail)
        examples = program.tape.examples
        self._names = {program.present.index: "present", program.sizes.index: "sizes"}
        self._names |= {index: _constant(examples[index]) for index in program.constants.values()}
        self._numbers: dict[int, int] = {} if earlier is None else earlier._numbers

    def lines(self) -> list[str]:
        program = self._program
        lines = [f"{self._value(index)} = input" for index in program.inputs]
        lines += [f"{self._value(x.old)} = {spelt(x.path)}" for x in program.fields.values()]
        return [*lines, *self.steps(), *self.fields()]

    def steps(self) -> list[str]:
        lines = []
        passes = 0
        for step in self._steps:
            if isinstance(step, Pass):
                passes += 1
                lines += [f"pass {passes}:", *(f"    {line}" for line in self._pass(step))]
            else:
                lines.append(self._call(step))
        return lines

    def fields(self) -> list[str]:
        return [
            f"{spelt(field.path)} <- {self._value(field.new)}{self._if(field.condition)}"
            for field in self._program.fields.values()
            if field.new is not None
        ]

    def _value(self, index: int) -> str:
        if index in self._names:
            return self._names[index]
        return f"v{self._numbers.setdefault(index, len(self._numbers) + 1)}"

    def store(self, store: Store, source: str) -> str:
        target = self._program.names[store.slot]
        return f"{target} <- {source}{self._for(store.leaves)}{self._if(store.condition)}"

    def whole(self, whole: Whole, arguments: Operands, otherwise: Operands) -> str:
        names = self._program.names

        def listed(operands: list[Any], slots: list[int | None]) -> str:
            pairs = zip(operands, slots, strict=True)
            return ", ".join(self._value(x.value) if k is None else names[k] for x, k in pairs)

        function = getattr(whole.job.function, "func", whole.job.function)
        name = getattr(function, "__name__", "function").strip("_")
        call = f"{name}({listed(whole.arguments, arguments.slots)})"
        if whole.due_in is not None:
            call += f" where {self._value(whole.due_in)} <= 0"
            call += f" else {listed(whole.otherwise, otherwise.slots)}"
        results = ", ".join(names[slot] for slot in whole.results)
        return f"{results} = {call}{self._for(whole.leaves)}{self._if(whole.condition)}"

    def _results(self, call: Call) -> str:
        return ", ".join(map(self._value, call.results)) + " = " * bool(call.results)

    def _if(self, condition: int | None) -> str:
        return "" if condition is None else f" if {self._value(condition)}"

    def _for(self, leaves: LeafSet) -> str:
        return "" if leaves == every_leaf(self._program.count) else f" for {_ranges(leaves)}"

    def _argument(self, given: Any) -> str:
        if isinstance(given, (list, tuple)):
            return f"[{', '.join(map(self._argument, given))}]"
        if isinstance(given, Tensor):
            return _constant(given)
        return self._value(given.index) if isinstance(given, Ref) else repr(given)

    def _call(self, call: Call) -> str:
        arguments = [*map(self._argument, call.args)]
        arguments += [f"{key}={self._argument(x)}" for key, x in call.kwargs.items()]
        return f"{self._results(call)}{call.function.__name__.strip('_')}({', '.join(arguments)})"

    def _pass(self, step: Pass) -> list[str]:
        sinks = [*(call.function for call in step.reductions), *step.stores]
        entries = reachable(sink.entry for sink in sinks)
        names = {entry: f"e{number}" for number, entry in enumerate(entries, start=1)}
        lines = [f"{names[entry]} = {self._entry(entry, names)}" for entry in entries]
        for call in step.reductions:
            own = call.function
            order = f", p={own.p:g}" * (own.operation == "norm")
            reduced = f"{own.operation}({names[own.entry]}{order}) per {own.per}"
            lines.append(f"{self._results(call)}{reduced}{self._for(own.leaves)}")
        return lines + [self.store(store, names[store.entry]) for store in step.stores]

    def _entry(self, entry: Entry, names: dict[Entry, str]) -> str:
        if entry.operation == "load":
            return self._program.names[entry.detail]
        operands = [
            self._value(x.value) if isinstance(x, Single) else names[x] for x in entry.operands
        ]
        if entry.operation == "either":
            operands = [x + self._for(own) for x, own in zip(operands, entry.detail, strict=True)]
        return f"{entry.operation}({', '.join(operands)})"


def _constant(tensor: Tensor) -> str:
    is_shown = tensor.numel() == 1 and tensor.is_cpu
    return f"{tensor.item():g}" if is_shown else f"<{tensor.numel()} constants>"


def _ranges(leaves: LeafSet) -> str:
    """As in `leaves 0-3 7`."""
    firsts = members(leaves & ~(leaves << 1))
    lasts = members(leaves & ~(leaves >> 1))
    spans = [str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True)]
    return f"leaves {' '.join(spans)}" if spans else "no leaves"
