"""The calls on single values that the extension has no step for."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from gradrail._program.steps import LARGEST_INTEGER
from gradrail._program.tape import Call


class InTorch:
    """A call that the extension hands back between its passes.

    Args:
        places: Where each value that it reads or writes is in the arena.
    """

    def __init__(self, call: Call, examples: list[Tensor], places: dict[int, int]) -> None:
        self._call = call
        self._condition = None if call.condition is None else places[call.condition]
        self._forms = {
            index: (slice(places[index], places[index] + examples[index].numel()), examples[index])
            for index in [*call.inputs(), *call.results]
        }

    def __call__(self, memory: bytearray) -> bool:
        """It gives False if the arena cannot hold a result."""
        arena = np.frombuffer(memory)
        if self._condition is not None and not arena[self._condition]:
            return True

        def read(index: int) -> Tensor:
            span, example = self._forms[index]
            return torch.from_numpy(arena[span]).view(example.shape).to(example.dtype)

        results = self._call.on(read)
        for index, result in zip(self._call.results, results, strict=True):
            arena[self._forms[index][0]] = result.reshape(-1).double().numpy()
        integers = [result for result in results if result.dtype == torch.int64]
        return all((result.double().abs() < LARGEST_INTEGER).all() for result in integers)
