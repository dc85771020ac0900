"""Sends words to a device, without a wait, and only when they have changed."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradrail._base import devices

# What CUDA graphs read at each replay. Nothing says when a graph is gone, so it stays.
_CAPTURED: list[Tensor] = []


class _Sent(NamedTuple):
    words: bytes
    stream: Any
    tensor: Tensor


class Uploads:
    """Each change goes to new memory, on the host and on the device.

    torch's allocators then know when the last copy or kernel that reads the old is done.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last: _Sent | None = None
        self._spare: Tensor | None = None  # since a capture may forbid pinning any more memory

    def of(self, words: bytes, stream: Any) -> Tensor:
        last = self._last if self._last and self._last.words == words else None
        if devices.is_capturing(self._device):
            return self._for_a_graph(words, last)
        if last and last.stream == stream:
            return last.tensor
        if self._spare is None:
            self._spare = self._pinned(words)
        self._last = last = _Sent(words, stream, self._sent(words, self._pinned(words)))
        return last.tensor

    def _for_a_graph(self, words: bytes, last: _Sent | None) -> Tensor:
        if last:
            _CAPTURED.append(last.tensor)
            return last.tensor
        spare, self._spare = self._spare, None
        pinned = spare if spare is not None and spare.nbytes == len(words) else self._pinned(words)
        _CAPTURED.append(pinned)
        return self._sent(words, pinned)

    def _pinned(self, words: bytes) -> Tensor:
        pins = self._device.type == "cuda"
        return torch.empty(len(words) // 8, dtype=torch.int64, device=devices.CPU, pin_memory=pins)

    def _sent(self, words: bytes, pinned: Tensor) -> Tensor:
        pinned.numpy()[:] = np.frombuffer(words, np.int64)
        return pinned.to(self._device, non_blocking=True, copy=True)
