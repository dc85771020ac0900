"""What runs a program: the CPU kernel, Triton kernels, or torch's multi-tensor operations."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradrail._backends import native
from gradrail._backends.accelerator.kernel import ForeachKernel
from gradrail._backends.choice import choose, runs_programs
from gradrail._backends.foreach import Foreach
from gradrail._backends.native.assembler import Kernel
from gradrail._backends.triton import Triton, device_refusal
from gradrail._backends.triton.kernel import TritonKernel
from gradrail._base import devices
from gradrail._base.torch_internals import has_foreach, is_eager
from gradrail._program.entries import LeafSet
from gradrail._program.program import Program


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

    def fallback(self) -> Target:
        """What takes over from kernels that are not trusted."""
        return self._replace(name=Foreach.name)

    def kernel(self, program: Program, leaves: LeafSet, params_are_constant: bool) -> Any:
        if self.name == Triton.name:
            return TritonKernel(program, leaves, params_are_constant, self.is_forced)
        return (Kernel if self.on_host else ForeachKernel)(program, leaves, params_are_constant)


NATIVE = Target(native.NAME, devices.CPU)


def target_for(device: torch.device, backend: str) -> Target | None:
    """What runs programs on a device just now, under a `backend=` argument, if anything does."""
    if backend in ("auto", native.NAME) and devices.is_host(device):
        return NATIVE if runs_programs(backend) else None
    if not (is_eager() and has_foreach(device) and devices.has_float64(device)):
        return None
    is_forced = backend != "auto"
    if backend in ("auto", Triton.name) and device_refusal(device) is None:
        return Target(Triton.name, device, is_forced)
    return Target(Foreach.name, device, is_forced) if backend in ("auto", Foreach.name) else None


def described(leaf: Tensor) -> str:
    """The backend that "auto" picks for a leaf, and why."""
    kind, why = choose(leaf)
    if kind.name != Foreach.name or devices.is_host(leaf.device):
        return f"{kind.name} ({why})"
    refusal = Triton.refusal(leaf, forced=False)
    return (
        f"{kind.name} ({why}; not triton: {refusal})"
        if refusal
        else f"triton ({Triton.description})"
    )
