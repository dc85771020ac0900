"""Checks a program's kernels against torch operations, on a few small leaves."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from gradrail._base.devices import CPU
from gradrail._base.torch_internals import assert_later
from gradrail._program.entries import blocks_in
from gradrail._program.passes import Pass
from gradrail._program.program import UPDATES
from gradrail._program.tape import Call
from gradrail._targets.device_kernel import DeviceKernel, Taken
from gradrail._targets.norm import Norm
from gradrail._targets.reference import Evaluation
from gradrail._targets.triton.plan import PIECE
from gradrail._targets.triton.runner import Runner

# It looks for a miscompiled kernel, and must never mistake rounding for one.
_TOLERANCE = 1e-3
_SHARE_AT_A_THRESHOLD = 0.01
_ATTEMPTS = 3


def agrees(kernel: DeviceKernel, runner: Runner, fields: list[Tensor], inputs: list[Any]) -> bool:
    """Tries them with a step's fields and inputs, which stay as they are. The host waits."""
    return any(_Trial(kernel, runner, seed).agrees(fields, inputs) for seed in range(_ATTEMPTS))


class _Trial:
    def __init__(self, kernel: DeviceKernel, runner: Runner, seed: int) -> None:
        program = self._program = kernel.program
        self._kernel = kernel
        self._runner = runner
        generator = torch.Generator(CPU).manual_seed(seed)
        self._slots = {slot: [None] * program.count for slot in range(len(program.dtypes))}
        for own in kernel.classes:
            for index, shape in self._shapes(own.indices).items():
                for slot, dtype in [(k, x) for k, x in enumerate(own.dtypes) if x]:
                    self._slots[slot][index] = self._random(slot, shape, dtype, generator)

    def _random(self, slot: int, shape: tuple[int, ...], dtype: Any, generator: Any) -> Any:
        if slot in self._program.by_block:
            shape = (blocks_in(math.prod(shape)),)
        if not dtype.is_floating_point:
            return torch.randint(256, shape, generator=generator, dtype=dtype, device=CPU)
        entries = torch.randn(shape, generator=generator, dtype=dtype, device=CPU)
        # A second moment must be positive, and a small parameter shows a small step.
        return entries if slot == UPDATES else entries.abs() / 100

    def _shapes(self, indices: list[int]) -> dict[int, tuple[int, ...]]:
        """Leaves of one class with pieces that take vector instructions, and some that do not."""
        rows, shapes = self._program.rows, self._program.shapes
        if shapes is not None:  # the program holds for no others, so it gets the smallest
            known = [(math.prod(x), i, x) for i in indices if (x := shapes[i]) is not None]
            return {index: shape for _, index, shape in sorted(known)[:1]}
        if rows is None:
            return {indices[0]: (1, PIECE + 5)}
        chosen = sorted((rows[index] or 0, index) for index in indices if rows[index])
        return {i: (count, width) for (count, i), width in zip(chosen, (16, 5), strict=False)}

    def agrees(self, fields: list[Tensor], inputs: list[Any]) -> bool:
        program, kernel = self._program, self._kernel
        if all(leaf is None for leaf in self._slots[UPDATES]):
            return True
        lists = [[_moved(x, program.device) for x in own] for own in self._slots.values()]
        arenas: list[Tensor] = []
        taken = self._runner.take(lists, fields, inputs, False, arenas)
        if not isinstance(taken, Taken):
            return False

        indices = [*(field.old for field in program.fields.values()), *program.inputs]
        given = {i: _moved(x, CPU) for i, x in zip(indices, [*fields, *inputs], strict=True)}
        evaluation = Evaluation(program, kernel.routed, self._slots, given)
        if not all(self._follows(step, evaluation, arenas[0]) for step in kernel.steps):
            return False
        values = evaluation.values
        expected = [
            values[x.new or 0] if _holds(x.condition, values) else values[x.old]
            for x in kernel.changed
        ]
        expected += [values[index] for index in program.exports]
        found = [*taken.fields, *taken.exports]
        return not any(map(_count_wrong, found, expected)) and self._wrote(lists, evaluation)

    def _follows(self, step: Call | Pass, evaluation: Evaluation, arena: Tensor) -> bool:
        """Takes a step in torch. It goes on from the kernels' reductions, if those are close."""
        if isinstance(step, Call):
            evaluation.make([] if step.function is assert_later else [step])
            return True
        evaluation.make(step.reductions)
        for call in step.reductions:
            theirs = [self._runner.value_in(arena, index).to(CPU) for index in call.results]
            ours = [evaluation.values[index] for index in call.results]
            if _count_wrong(_value_of(theirs, call), _value_of(ours, call)):
                return False
            evaluation.values.update(zip(call.results, theirs, strict=True))
        return True

    def _wrote(self, lists: list[list[Any]], evaluation: Evaluation) -> bool:
        expected = {slot: dict(enumerate(own)) for slot, own in self._slots.items()}
        for store in self._program.stores:
            if _holds(store.condition, evaluation.values):
                expected[store.slot] |= evaluation.stored(store)  # type: ignore[arg-type]
        return all(
            _count_wrong(tensor, expected[slot][index]) <= _SHARE_AT_A_THRESHOLD * tensor.numel()
            for slot, own in enumerate(lists)
            for index, tensor in enumerate(own)
            if tensor is not None
        )


def _moved(given: Any, device: torch.device) -> Any:
    return given.detach().to(device, copy=True) if isinstance(given, Tensor) else given


def _holds(condition: int | None, values: dict[int, Tensor]) -> bool:
    return condition is None or bool(values[condition])


def _value_of(results: list[Tensor], call: Call) -> Any:
    return Norm(results[0], results[1], call.function.p).value if results[1:] else results[0]


def _count_wrong(found: Any, expected: Any) -> int:
    """How many entries are far from those expected, for their own size and for the usual one."""
    eps = torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0.0
    tolerance = max(_TOLERANCE, 4 * eps)
    found = torch.as_tensor(found, device=CPU).double()
    expected = expected.double()
    usual = expected.nan_to_num(0, 0, 0).abs().mean().nan_to_num().item()
    close = torch.isclose(found, expected, tolerance, tolerance * (usual + eps), equal_nan=True)
    return int((~close).sum())
