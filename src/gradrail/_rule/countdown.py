"""Which leaves are due for some periodic work, with few waits for a device."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradrail._base.torch_internals import to_list, version_of


class Countdowns:
    """Those of one program. Each falls by at most 1 in a step, so a reading holds for a while.

    That is so only while each step goes on from the state that the one before it left.
    """

    def __init__(self) -> None:
        self._least: dict[int, np.ndarray] = {}
        self._fields: list[tuple[Tensor, int]] = []

    def begin(self, fields: list[Tensor]) -> None:
        """Starts a step from some fields."""
        pairs = zip(fields, self._fields, strict=False)
        goes_on = all(x is old and version_of(x) == version for x, (old, version) in pairs)
        if not (self._fields and goes_on):
            self._least = {}
        self._fields = []

    def due(self, key: int, countdown: Any, indices: list[int], count: int) -> list[int]:
        """Those of some leaves whose countdown has run out."""
        least = self._least.get(key)
        if least is None or not (least[indices] > 0).all():
            numbers = to_list(countdown) if isinstance(countdown, Tensor) else countdown
            least = np.broadcast_to(np.array(numbers, dtype=np.float64), count)
        self._least[key] = least - 1
        return [index for index in indices if least[index] <= 0]

    def end(self, fields: list[Tensor]) -> None:
        """Notes the fields that a step has left. Nothing shows a write to an inference tensor."""
        if not any(map(torch.is_inference, fields)):
            self._fields = [(field, version_of(field)) for field in fields]
