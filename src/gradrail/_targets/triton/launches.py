"""Turns a program's schedule into as few kernels as it allows."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from gradrail._base.torch_internals import assert_later
from gradrail._program.axes import Axes
from gradrail._program.passes import Pass
from gradrail._program.steps import Step
from gradrail._program.tape import Call
from gradrail._targets.device_kernel import DeviceKernel
from gradrail._targets.triton import along, compiler, passes, values
from gradrail._targets.triton.memory import Memory
from gradrail._targets.triton.source import Source
from gradrail._targets.triton.values import Node, Values


class Launch(NamedTuple):
    """One kernel.

    Attributes:
        is_a_pass: Whether it works on entries, and not on single values.
        may_fail: Whether it has an assert.
        blocks: How many it takes, or None for one for each piece.
        is_long: Whether it works on single values, or finds each entry's row or column.
    """

    name: str
    text: str
    is_a_pass: bool
    may_fail: bool
    blocks: int | None
    is_long: bool

    def options(self, warp_size: int = compiler.WARP_SIZE) -> dict[str, Any]:
        warps = passes.THREADS // warp_size if self.is_a_pass else values.WARPS
        return dict(_options(warps, self.is_long, self.may_fail))


@functools.cache
def _options(warps: int, is_long: bool, may_fail: bool) -> dict[str, Any]:
    """For the compiler. With fused operations, results could depend on a leaf's alignment."""
    # Given no limit, ptxas would spill a long kernel for the sake of its occupancy.
    nvidias = {compiler.FLUSHES: False, "maxnreg": 255 if is_long else None}
    return {
        "num_warps": warps,
        "enable_fp_fusion": False,
        "debug": may_fail,
        "sanitize_overflow": False,
        **{name: x for name, x in nvidias.items() if name in compiler.nvidias_options()},
    }


class InTorch(NamedTuple):
    """A call that has no steps, such as a sort. `copies` has its arguments' places on the tape."""

    call: Call
    copies: dict[int, int]


def launches_for(kernel: DeviceKernel, memory: Memory) -> list[Launch | InTorch]:
    """Work on single values waits until something needs it, and so mostly ends up in one kernel."""
    found = _Launches(kernel, memory).found
    has_axes = kernel.program.shapes is not None
    return [
        x
        if isinstance(x, InTorch)
        else Launch(x[0].name, x[0].text(), *x[1:], has_axes or not x[1])
        for x in found
    ]


def _is_along(call: Call) -> bool:
    return isinstance(call.function.per, Axes)


def _kernels_of(step: Pass) -> list[Pass]:
    """Each reduction along an axis cuts the leaves in its own way, and so needs its own kernel."""
    rest = Pass([call for call in step.reductions if not _is_along(call)], step.stores)
    own = [Pass([call], []) for call in step.reductions if _is_along(call)]
    return [*own, rest] if rest.reductions or rest.stores else own


class _Launches:
    def __init__(self, kernel: DeviceKernel, memory: Memory) -> None:
        self._kernel = kernel
        self._memory = memory
        self._tape = kernel.program.tape
        self._waiting = Values(memory)
        self._is_finished = False
        self.found: list[tuple[Source, bool, bool, int | None] | InTorch] = []
        for step in kernel.known.rest:
            if isinstance(step, Pass):
                for own in _kernels_of(step):
                    self._pass(own)
            else:
                self._call(step)
        self._finish()

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, Values(self._memory)
        if waiting.gives():
            self.found.append((waiting.print(), False, waiting.may_fail(), 1))

    def _pass(self, step: Pass) -> None:
        read = Pass(
            [call._replace(condition=None) for call in step.reductions], step.stores
        ).needs()
        fields = [field.old for field in self._kernel.program.fields.values()]
        copies = {index: self._copy(index) for index in fields if index in read}
        if step.stores and not step.reductions:
            self._finish()
        elif self._waiting.gives() & {*read, *copies.values()} or (
            step.stores and self._waiting.may_fail()
        ):
            self._flush()
        if any(map(_is_along, step.reductions)):
            source, blocks = along.print_along(self._memory, step, copies)
            self.found.append((source, True, False, blocks))
        else:
            self.found.append((passes.print_pass(self._memory, step, copies), True, False, None))
        self._waiting.joins += step.reductions

    def _call(self, call: Call) -> None:
        steps = self._kernel.translation.of(call)
        if steps is None:
            copies = {index: self._copy(index) for index in call.inputs()}
            self._memory.loaded.update(copies.values())
            self._flush()
            for index in call.results:
                self._memory.in_arena(index)
            self.found.append(InTorch(call, copies))
        elif call.function is assert_later:
            message = str(call.args[1]) if call.args[1:] else "a requirement does not hold"
            self._waiting.nodes.append(Node(steps[0], None, message))
        else:
            # A step may read what the one before it gave, which needs a value of its own.
            (result,) = call.results
            earlier = result
            for step in steps:
                operands = tuple(earlier if index == result else index for index in step.operands)
                earlier = result if step is steps[-1] else self._like(result)
                self._waiting.nodes.append(Node(step._replace(operands=operands), earlier))

    def _finish(self) -> None:
        """Writes the fields and the exports, in the last kernel on single values."""
        if self._is_finished:
            return
        self._is_finished = True
        outputs = self._waiting.outputs
        for field in self._kernel.changed:
            if field.condition is None:
                outputs[field.path] = self._new(field.old, "copy", field.new)
            else:
                outputs[field.path] = self._new(
                    field.old, "where", field.condition, field.new, field.old
                )
        for index in self._memory.outputs:
            outputs["export", index] = self._copy(index)
        self._flush()

    def _copy(self, index: int) -> int:
        return self._new(index, "copy", index)

    def _new(self, like: int, operation: str, *operands: int | None) -> int:
        result = self._like(like)
        self._waiting.nodes.append(
            Node(Step(operation, self._memory.length(like), operands), result)
        )
        return result

    def _like(self, index: int) -> int:
        return self._tape.new_index(self._tape.examples[index])
