"""Sends words to a device, without a wait, and only when they have changed."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradrail._base import devices

MOST_CAPTURED = 32
STEP_FIRST = (
    "this step cannot be captured in a CUDA graph yet. Take one step outside the capture first: "
    "after any change to the chain, the groups, the state or which gradients are None, and after "
    f"every {MOST_CAPTURED} captured steps."
)

# What CUDA graphs read at each replay. Nothing says when a graph is gone, so it stays.
_CAPTURED: list[Tensor] = []


class _Sent(NamedTuple):
    words: bytes
    stream: Any
    tensor: Tensor


class Uploads:
    """Each change goes to new memory, on the host and on the device.

    torch's allocators then know when the last copy or kernel that reads the old is done.

    Args:
        spares: How many captured steps in a row may send words of their own. Their memory is pinned
            beforehand, since a capture forbids that.
        kept_bytes: How much of what was sent before the latest words stays on the device.
    """

    def __init__(self, device: torch.device, spares: int = 0, kept_bytes: int = 0) -> None:
        self._device = device
        self._kept: list[_Sent] = []
        self._kept_bytes = kept_bytes
        self._wanted = spares
        self._spares: list[Tensor] = []

    def of(self, words: bytes, stream: Any) -> Tensor:
        found = next((sent for sent in self._kept if sent.words == words), None)
        if devices.is_capturing(self._device):
            return self._for_a_graph(words, found)
        if len(self._spares) < self._wanted:
            self._spares += self._pinned(words, self._wanted - len(self._spares))
        if found and found.stream == stream:
            return found.tensor
        while sum(len(sent.words) for sent in self._kept) > self._kept_bytes:
            self._kept.pop()
        self._kept.insert(0, _Sent(words, stream, self._sent(words, self._pinned(words))))
        return self._kept[0].tensor

    def _for_a_graph(self, words: bytes, found: _Sent | None) -> Tensor:
        if found:
            _CAPTURED.append(found.tensor)
            return found.tensor
        if not self._spares:
            raise RuntimeError(STEP_FIRST)
        _CAPTURED.append(self._spares.pop())
        return self._sent(words, _CAPTURED[-1])

    def _pinned(self, words: bytes, *rows: int) -> Tensor:
        shape, pins = (*rows, len(words) // 8), self._device.type == "cuda"
        return torch.empty(shape, dtype=torch.int64, device=devices.CPU, pin_memory=pins)

    def _sent(self, words: bytes, pinned: Tensor) -> Tensor:
        pinned.numpy()[:] = np.frombuffer(words, np.int64)
        return pinned.to(self._device, non_blocking=True, copy=True)
