"""Lays a program out as the words of csrc/program.h, and runs it."""

from __future__ import annotations

import itertools
from array import array
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from gradrail._base.trees import Path, State, Tree
from gradrail._program.axes import Axes
from gradrail._program.classes import classify
from gradrail._program.entries import Entry, LeafSet, Single, members
from gradrail._program.passes import Pass, schedule
from gradrail._program.program import Program, UnfitError
from gradrail._program.steps import TYPES, Translation
from gradrail._program.tape import Call
from gradrail._targets import narrowing, native
from gradrail._targets.native.callbacks import InTorch
from gradrail._targets.native.operands import Words
from gradrail._targets.native.tiles import Code

_PER = {"tree": 0, "leaf": 1, "unit": 2}
_PER_AXES = 3
_MOST_SINKS = 63


class Kernel:
    """A program, ready for the extension.

    Attributes:
        passes: How many times it goes over the entries, at most.
        written: The slots that it may write.
        by_rows: Whether the leaf at an index may be sparse, and have only its listed rows visited.
    """

    def __init__(self, program: Program, leaves: LeafSet, params_are_constant: bool) -> None:
        assembler = _Assembler(program, leaves)
        self.passes = sum(isinstance(step, Pass) for step in assembler.steps)
        self.written = program.written()
        self.by_rows: Callable[[int], bool] = lambda index: False
        words, constants, keys = assembler.assembled(params_are_constant)
        callbacks = assembler.callbacks
        self._compiled = words, constants, keys, lambda number, memory: callbacks[number](memory)

    def run(
        self,
        trees: list[Tree],
        state: State,
        inputs: list[Any],
        overwrites: bool,
        receipt: list[Any],
    ) -> Any:
        """As `run` in _kernels.pyi. It also appends the result to `receipt`."""
        arguments = self._compiled, self.by_rows, trees, state, inputs, overwrites
        # Python could raise a KeyboardInterrupt after a call, but not within this statement.
        receipt.extend(itertools.starmap(native._kernels.run, [arguments]))
        return receipt[-1]

    def is_on_the_host(self, index: int) -> bool:
        """Whether a value that it exports is one that the host may read."""
        return True

    def evaluate(self, lists: list[Any], inputs: list[Any], tasks: int | None) -> Any:
        """As `evaluate` in _kernels.pyi."""
        return native._kernels.evaluate(
            self._compiled, lists, inputs, -1 if tasks is None else tasks
        )


class _Arena:
    """Gives each value its place. A vector's is used again once nothing needs it."""

    def __init__(self, examples: list[Any]) -> None:
        self.size = 0
        self.places: dict[int, int] = {}
        self._examples = examples
        self._free: defaultdict[int, list[int]] = defaultdict(list)

    def take(self, length: int) -> int:
        if self._free[length]:
            return self._free[length].pop()
        self.size += length
        return self.size - length

    def add(self, index: int) -> int:
        if self._examples[index].is_complex():
            raise UnfitError("it computes a complex scalar")
        self.places[index] = self.take(self._examples[index].numel())
        return self.places[index]

    def release(self, index: int) -> None:
        self._free[self._examples[index].numel()].append(self.places[index])

    def __getitem__(self, index: int | None) -> int:
        return -1 if index is None else self.places[index]


class _Assembler:
    def __init__(self, program: Program, leaves: LeafSet) -> None:
        value_names, tile_names, *self._limits = native._kernels.operations()
        self._value_codes = {name: code for code, name in enumerate(value_names.split())}
        self._tile_codes = {name: code for code, name in enumerate(tile_names.split())}
        self._program = program
        self._examples = program.tape.examples
        self._words = Words()
        self._put = self._words.put
        self._arena = _Arena(self._examples)
        self._tables: dict[LeafSet | Axes, int] = {}
        self._translation = Translation(program)
        self.callbacks: list[InTorch] = []
        self.steps = schedule(program, self._translation.may_fail)
        self._classes = classify(program, self.steps, leaves)
        # All that may add a constant comes before the arena is laid out.
        self._codes = {id(x): self._codes_for(x) for x in self.steps if isinstance(x, Pass)}
        for call in [step for step in self.steps if isinstance(step, Call)]:
            self._translation.of(call)

    def _codes_for(self, step: Pass) -> list[Code]:
        for call in step.reductions:
            self._program.index_of(call.function.p)
        return [Code(self._program, step, own) for own in self._classes]

    # The whole

    def assembled(self, params_are_constant: bool) -> tuple[bytes, bytes, tuple[Any, ...]]:
        """The words, the start of the arena, and the keys of the state."""
        program, arena = self._program, self._arena
        constants = array("d")
        for index in program.constants.values():
            arena.add(index)
            constants.frombytes(self._examples[index].double().numpy(force=True).tobytes())
        given = [program.present.index, program.sizes.index, *program.inputs]
        for index in given + [field.old for field in program.fields.values()]:
            arena.add(index)
        steps = self._all_steps()
        containers, fields, keys = self._state()
        inputs = [word for index in program.inputs for word in self._vector(index)]
        exports = [word for index in program.exports for word in self._vector(index)]
        places = [arena.size, arena[program.present.index], arena[program.sizes.index]]
        header = self._words.put_leaves(program, self._classes, params_are_constant, places)
        header += [len(program.containers), self._put(containers)]
        header += [len(program.fields), self._put(fields)]
        header += [len(program.inputs), self._put(inputs)]
        header += [len(program.exports), self._put(exports)]
        header += [len(steps), self._put([word for step in steps for word in step])]
        return self._words.with_header(header), constants.tobytes(), keys

    def _vector(self, index: int) -> list[int]:
        example = self._examples[index]
        return [self._arena[index], example.numel(), TYPES.index(example.dtype), example.dim()]

    def _state(self) -> tuple[list[int], list[int], tuple[Any, ...]]:
        program, arena = self._program, self._arena
        numbers: dict[Path, int] = {path: i for i, path in enumerate(program.containers)}
        containers = [x for path, n in program.containers.items() for x in (numbers[path[:-1]], n)]
        fields = []
        for field in program.fields.values():
            example = self._examples[field.old]
            if example.dtype not in TYPES:
                raise UnfitError(f"the state's {field.path[-1]!r} is {example.dtype}")
            fields += [numbers[field.path[:-1]], *self._vector(field.old)]
            fields += [arena[field.new], arena[field.condition]]
        paths = [*program.containers, *program.fields]
        return containers, fields, tuple(path[-1] if path else None for path in paths)

    # Steps

    def _all_steps(self) -> list[list[int]]:
        program = self._program
        last_uses = {i: place for place, step in enumerate(self.steps) for i in _needs(step)}
        kept = {*self._arena.places, *program.exports}
        kept.update(
            i for x in program.fields.values() for i in (x.new, x.condition) if i is not None
        )
        words = []
        for place, step in enumerate(self.steps):
            words += [self._pass(step)] if isinstance(step, Pass) else self._call(step)
            for index in _needs(step) - kept:
                if last_uses[index] == place:
                    self._arena.release(index)
        return words

    def _call(self, call: Call) -> list[list[int]]:
        arena = self._arena
        results = [arena.add(index) for index in call.results]
        steps = self._translation.of(call)
        if steps is None:
            self.callbacks.append(InTorch(call, self._examples, arena.places))
            return [self._control("call", len(self.callbacks) - 1)]
        dtype = self._examples[call.results[0]].dtype if results else torch.float64
        found = []
        for step in steps:
            code = self._value_codes[step.operation]
            words = [code, TYPES.index(dtype), step.length]
            words.append(results[0] if results else 0)
            # An operand that is not used must still be safe to read.
            for index in (*step.operands, *step.operands[:1] * 2)[:3]:
                words += [
                    arena[index],
                    int(index is not None and self._examples[index].numel() > 1),
                ]
            words[4] += step.offset
            if step.operation == "gather":
                words[7] = self._examples[step.operands[0] or 0].numel()
            found.append(words)
        return found

    def _control(self, operation: str, argument: int) -> list[int]:
        return [self._value_codes[operation], 0, 0, argument, 0, 0, 0, 0, 0, 0]

    # Passes

    def _pass(self, step: Pass) -> list[int]:
        codes, arena = self._codes[id(step)], self._arena
        joins = []
        for number, call in enumerate(step.reductions):
            reduction = call.function
            places = [arena.add(index) for index in call.results]
            length = self._examples[call.results[0]].numel()
            spare = 0 if isinstance(reduction.per, Axes) else length
            second = places[1] if len(places) > 1 else arena.take(spare)
            operation = "max" if reduction.operation == "outside" else reduction.operation
            joins += [
                self._tile_codes[operation],
                arena[self._program.index_of(reduction.p)],
                second,
            ]
            joins += self._single(Single(call.results[0], reduction.per, reduction.leaves))
            joins += [length, self._put([code.accumulators[number] for code in codes])]
        singles = [x for code in codes for op in code.instructions for x in op.singles]
        scopes = [x.per for x in [*singles, *(call.function for call in step.reductions)]]
        words = [int("unit" in scopes), 1 + max([-1, *(x for c in codes for x in c.accumulators)])]
        words.append(self._put([self._code(code) for code in codes]))
        return self._control("pass", self._put([*words, len(step.reductions), self._put(joins)]))

    def _single(self, single: Single) -> list[int]:
        if isinstance(single.per, Axes):
            if single.per not in self._tables:
                self._tables[single.per] = self._put([*itertools.chain(*single.per.spans or ())])
            return [self._arena[single.value], _PER_AXES, self._tables[single.per]]
        if single.per == "unit" and single.leaves not in self._tables:
            firsts, start = [0] * self._program.count, 0
            for index in members(single.leaves):
                firsts[index] = start
                start += (self._program.rows or [])[index] or 0
            self._tables[single.leaves] = self._put(firsts)
        table = self._tables[single.leaves] if single.per == "unit" else 0
        return [self._arena[single.value], _PER[single.per], table]

    def _code(self, code: Code) -> int:
        most_slots, most_registers, most_singles = self._limits
        singles = {self._program.single(1.0): 0}
        registers: dict[Any, int] = {x: code.places[slot] for x, slot in code.homes.items()}
        free = list(range(most_registers - 1, most_slots - 1, -1))
        last_uses = {x: place for place, op in enumerate(code.instructions) for x in op.registers}
        words = []
        for place, op in enumerate(code.instructions):
            operands = [registers.get(x, code.word(x)) for x in op.registers]
            ended = {x for x in op.registers if isinstance(x, Entry) and last_uses[x] == place}
            spare = sorted(registers[x] for x in ended if x not in code.homes)
            # Where they differ in width, a result would overwrite operands that are yet to be read.
            may_share = op.operation not in narrowing.ENTRYWISE
            free += spare * may_share
            result = code.word(op.result)
            if isinstance(result, Entry):
                if not (free or result in registers):
                    raise UnfitError("a formula has too many values at once")
                result = (
                    registers[result]
                    if result in registers
                    else registers.setdefault(result, free.pop())
                )
            free += spare * (not may_share)
            # An operand that is not used must still be safe to read.
            operands += [operands[0] if operands else result] * (4 - len(operands))
            own = [singles.setdefault(x, len(singles)) for x in op.singles]
            words += [
                self._tile_codes[op.operation],
                result,
                *operands,
                *[*own, 0, 0, 0, 0][:4],
                op.sinks,
            ]
        if len(singles) > most_singles or len(code.sinks) > _MOST_SINKS:
            raise UnfitError("the formulas are too long for one pass")
        sinks = []
        for index, sink in enumerate(code.sinks):
            is_told = sink.operation == "store" and index not in code.quiet_sinks
            sinks += [self._arena[sink.condition], code.places[sink.target] if is_told else -1]
        header = [
            int(code.working == torch.float64),
            len(code.instructions),
            self._put(words),
        ]
        header += [len(singles), self._put([word for x in singles for word in self._single(x)])]
        return self._put([*header, len(code.sinks), self._put(sinks)])


def _needs(step: Call | Pass) -> set[int]:
    if isinstance(step, Pass):
        return step.needs()
    return {*step.inputs(), *([] if step.condition is None else [step.condition])}
