"""A program as Triton kernels, which are trusted only once they have passed a trial."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gradrail._base import devices
from gradrail._base.torch_internals import undisturbed
from gradrail._base.trees import Tree
from gradrail._program.entries import LeafSet
from gradrail._program.program import Program, UnfitError
from gradrail._program.steps import may_outgrow
from gradrail._program.tape import Call
from gradrail._targets.device_kernel import DeviceKernel
from gradrail._targets.triton import trial
from gradrail._targets.triton.launches import Launch
from gradrail._targets.triton.runner import Runner
from gradrail._targets.triton.uploads import STEP_FIRST

# For a device and the texts of some kernels, why they failed their trial there, or else None.
_FAULTS: dict[tuple[Any, ...], str | None] = {}
_OUT_OF_MEMORY = "ran out of memory"


# What `run` returns for kernels that "auto" has picked, if they have not passed their trial.
UNTRUSTED = object()


class TritonKernel(DeviceKernel):
    """With `is_forced`, kernels that fail their trial are an error, and otherwise a warning."""

    def __init__(
        self, program: Program, leaves: LeafSet, params_are_constant: bool, is_forced: bool = False
    ) -> None:
        super().__init__(program, leaves, params_are_constant)
        try:
            if any(isinstance(x, Call) and may_outgrow(x, program) for x in self.steps):
                raise UnfitError("it multiplies integers, which Triton's kernels hold as floats")
            self.runner = Runner(self)
        except UnfitError as error:
            error.is_for_triton = True
            raise
        self._is_forced = is_forced
        self._key = program.device, *(x.text for x in self.runner.launches if isinstance(x, Launch))
        self._has_passed = False

    def _take(
        self, trees: list[Tree], fields: list[Tensor], inputs: list[Any], overwrites: bool
    ) -> Any:
        is_trusted = self.is_trusted(fields, inputs)
        return self.runner.take(trees, fields, inputs, overwrites) if is_trusted else UNTRUSTED

    def is_trusted(self, fields: list[Tensor], inputs: list[Any]) -> bool:
        """Whether the kernels have passed their trial. They take it now if need be."""
        self._has_passed = self._has_passed or self._passes(fields, inputs)
        return self._has_passed

    def _passes(self, fields: list[Tensor], inputs: list[Any]) -> bool:
        is_new = self._key not in _FAULTS
        fault = self._tried(fields, inputs) if is_new else _FAULTS[self._key]
        if fault == _OUT_OF_MEMORY:  # which is no verdict, so the next step tries again
            return False
        _FAULTS[self._key] = fault
        message = f"the Triton kernels for this chain {fault} on {self.program.device}"
        if fault and self._is_forced:
            raise RuntimeError(f"{message}. Use backend='auto' or 'foreach'.")
        if fault and is_new:
            warnings.warn(f"{message}, so backend='foreach' takes over for it.", stacklevel=2)
        return fault is None

    def _tried(self, fields: list[Tensor], inputs: list[Any]) -> str | None:
        """What is wrong with them."""
        device = self.program.device
        if devices.is_capturing(device):
            raise RuntimeError(STEP_FIRST)
        try:
            with undisturbed(), torch.no_grad(), _allowed_to_wait(device):
                agrees = trial.agrees(self, self.runner, fields, inputs)
        except Exception as error:
            if not _is_lack_of_memory(error):
                return f"failed with {error!r}"
            if self._is_forced:
                raise
            return _OUT_OF_MEMORY
        return None if agrees else "disagree with torch operations"


def _is_lack_of_memory(error: Exception) -> bool:
    """The driver's own report of it, as in loading a kernel, comes as a plain RuntimeError."""
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or "out of memory" in str(error)


@contextlib.contextmanager
def _allowed_to_wait(device: torch.device) -> Iterator[None]:
    """A program that forbids waiting means its steps, and would make the trial fail."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda" and (mode := torch.cuda.get_sync_debug_mode()):
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
            torch.cuda.set_sync_debug_mode(0)
        yield
