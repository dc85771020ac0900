"""What runs a program: the CPU kernel, Triton kernels, or torch's multi-tensor operations."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from gradrail._backends import native
from gradrail._backends.accelerator.kernel import ForeachKernel
from gradrail._backends.choice import runs_programs
from gradrail._backends.foreach import Foreach
from gradrail._backends.native.assembler import Kernel
from gradrail._base import devices
from gradrail._base.torch_internals import has_foreach, is_eager
from gradrail._program.entries import LeafSet
from gradrail._program.program import Program

_KERNELS: dict[str, Any] = {native.NAME: Kernel, Foreach.name: ForeachKernel}


class Target(NamedTuple):
    """A backend that runs programs, on one device.

    Attributes:
        is_forced: Whether it was asked for by name.
    """

    name: str
    device: torch.device
    is_forced: bool = False

    @property
    def on_host(self) -> bool:
        """Whether it is the CPU kernel. No other may look at a tensor's values."""
        return self.name == native.NAME

    @property
    def is_stepwise(self) -> bool:
        """Whether each operation of a program costs it a launch."""
        return self.name == Foreach.name

    def kernel(self, program: Program, leaves: LeafSet, params_are_constant: bool) -> Any:
        return _KERNELS[self.name](program, leaves, params_are_constant)


NATIVE = Target(native.NAME, devices.CPU)


def target_for(device: torch.device, backend: str) -> Target | None:
    """What runs programs on a device just now, under a `backend=` argument, if anything does."""
    if backend in ("auto", native.NAME) and devices.is_host(device):
        return NATIVE if runs_programs(backend) else None
    if not (is_eager() and has_foreach(device) and devices.has_float64(device)):
        return None
    if backend in ("auto", Foreach.name):
        return Target(Foreach.name, device, backend != "auto")
    return None
