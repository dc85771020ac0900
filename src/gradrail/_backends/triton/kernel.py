"""A program as Triton kernels, which are trusted only once they have passed a trial."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gradrail._backends.device_kernel import DeviceKernel
from gradrail._backends.triton import trial
from gradrail._backends.triton.launches import Launch
from gradrail._backends.triton.runner import Runner
from gradrail._base import devices
from gradrail._base.torch_internals import undisturbed
from gradrail._base.trees import Tree
from gradrail._program.entries import LeafSet
from gradrail._program.program import Program

# The devices on which "auto" has given Triton up.
FAILED: set[torch.device] = set()
# Each device with the texts of some kernels that have passed there.
_PASSED: set[tuple[Any, ...]] = set()


class TritonKernel(DeviceKernel):
    """With `is_forced`, kernels that fail their trial are an error, and otherwise a warning."""

    def __init__(
        self, program: Program, leaves: LeafSet, params_are_constant: bool, is_forced: bool = False
    ) -> None:
        super().__init__(program, leaves, params_are_constant)
        self.runner = Runner(self)
        self._is_forced = is_forced
        self._key = program.device, *(x.text for x in self.runner.launches if isinstance(x, Launch))
        self._has_passed = self._key in _PASSED

    def _take(
        self, trees: list[Tree], fields: list[Tensor], inputs: list[Any], overwrites: bool
    ) -> Any:
        if not (self._has_passed or self._passes(fields, inputs)):
            return None
        return self.runner.take(trees, fields, inputs, overwrites)

    def _passes(self, fields: list[Tensor], inputs: list[Any]) -> bool:
        device = self.program.device
        if devices.is_capturing(device):
            return False
        cause = None
        try:
            with undisturbed(), torch.no_grad(), _allowed_to_wait(device):
                self._has_passed = trial.agrees(self, self.runner, fields, inputs)
        except Exception as error:
            cause = error
        if self._has_passed:
            _PASSED.add(self._key)
            return True
        reason = f"failed with {cause!r}" if cause else "disagree with torch operations"
        message = f"the Triton kernels for this chain {reason} on {device}"
        if self._is_forced:
            raise RuntimeError(f"{message}. Use backend='auto' or 'foreach'.") from cause
        FAILED.add(device)
        warnings.warn(f"{message}, so backend='foreach' takes over there.", stacklevel=2)
        return False


@contextlib.contextmanager
def _allowed_to_wait(device: torch.device) -> Iterator[None]:
    """A program that forbids waiting means its steps, and would make the trial fail."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda" and (mode := torch.cuda.get_sync_debug_mode()):
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
            torch.cuda.set_sync_debug_mode(0)
        yield
