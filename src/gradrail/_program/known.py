"""The single values that the host can compute by itself, so that a device need not."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradrail._base.devices import CPU
from gradrail._base.torch_internals import assert_later
from gradrail._program.program import Program
from gradrail._program.tape import Call


class Known:
    """The calls of a schedule that need no more than some values.

    Attributes:
        indices: Those values, and all that the calls give.
        rest: The other steps of the schedule.
    """

    def __init__(self, steps: Sequence[Any], given: Iterable[int]) -> None:
        self.indices = set(given)
        self.rest: list[Any] = []
        self._calls: list[Call] = []
        for step in steps:
            if isinstance(step, Call) and self.indices.issuperset(step.inputs()):
                self._calls.append(step)
                self.indices.update(step.results)
            else:
                self.rest.append(step)

    def extend(self, values: dict[int, Tensor]) -> bool:
        """Adds the results of the calls to the given values. It says if their requirements hold."""
        holds = True
        for call in self._calls:
            if call.function is assert_later:
                holds &= bool(values[call.inputs()[0]].reshape(()).tolist())
            else:
                values.update(zip(call.results, call.on(values.__getitem__), strict=True))
        return holds


def constants_for(program: Program, sizes: Sequence[int]) -> dict[int, Tensor]:
    """The values that are given by the leaves' sizes, which are -1 for those that are absent."""
    values = {index: program.tape.examples[index] for index in program.constants.values()}
    vector = torch.tensor(sizes, dtype=torch.float64, device=CPU)
    return values | {program.present.index: vector >= 0, program.sizes.index: vector.clamp(min=0)}
