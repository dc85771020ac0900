"""The calls on single values that the extension has no step for."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradrail._program.tape import Call, Ref, mapped, parts_of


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

    def __call__(self, memory: bytearray) -> None:
        arena = np.frombuffer(memory)
        if self._condition is not None and not arena[self._condition]:
            return

        def read(given: Any) -> Any:
            if not isinstance(given, Ref):
                return given
            span, example = self._forms[given.index]
            return torch.from_numpy(arena[span]).view(example.shape).to(example.dtype)

        args, kwargs = mapped(read, (self._call.args, self._call.kwargs))
        results = [
            x for x in parts_of(self._call.function(*args, **kwargs)) if isinstance(x, Tensor)
        ]
        for index, result in zip(self._call.results, results, strict=True):
            arena[self._forms[index][0]] = result.reshape(-1).double().numpy()
