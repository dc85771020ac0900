"""What runs a program: the CPU kernel, Triton kernels, or torch's multi-tensor operations."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradrail._base import devices
from gradrail._base.checks import COMMON_DTYPES
from gradrail._base.torch_internals import (
    PLAIN_TYPES,
    allows_custom_backward,
    has_foreach,
    is_eager,
    is_fake_tensor,
    is_flipped,
    is_transformed,
)
from gradrail._program.entries import LeafSet
from gradrail._program.program import Program
from gradrail._targets import native, triton
from gradrail._targets.foreach.kernel import ForeachKernel
from gradrail._targets.native.assembler import Kernel
from gradrail._targets.triton.kernel import TritonKernel

# The values of `backend=` that name a target, in order of preference, and what each serves.
TARGETS = {
    "native": f"dense CPU tensors in eager mode, with {native.DESCRIPTION}",
    "triton": "dense GPU tensors in eager mode",
    "foreach": "the device has multi-tensor kernels",
}
# The one that asks for no program, but for plain torch operations.
PER_LEAF = "per_leaf"


class Target(NamedTuple):
    """One of the `TARGETS`, on one device.

    Attributes:
        is_forced: Whether it was asked for by name.
    """

    name: str
    device: torch.device
    is_forced: bool = False

    @property
    def on_host(self) -> bool:
        """Whether it is the CPU kernel. No other may look at a tensor's values."""
        return self.name == "native"

    @property
    def is_stepwise(self) -> bool:
        """Whether each operation of a program costs it a launch."""
        return self.name == "foreach"

    def fallback(self) -> Target:
        """What takes over a program that Triton cannot run."""
        return self._replace(name="foreach")

    def kernel(self, program: Program, leaves: LeafSet, params_are_constant: bool) -> Any:
        if self.name == "triton":
            return TritonKernel(program, leaves, params_are_constant, self.is_forced)
        if self.on_host:
            return Kernel(program, leaves, params_are_constant)
        may_read = devices.is_host(self.device) and not self.is_forced
        return ForeachKernel(program, leaves, params_are_constant, may_read)


NATIVE = Target("native", devices.CPU)


def check_backend(backend: str) -> str:
    names = ["auto", *TARGETS, PER_LEAF]
    if backend not in names:
        raise ValueError(
            f"backend must be one of {', '.join(map(repr, names))}, but is {backend!r}."
        )
    return backend


def target_for(device: torch.device, backend: str) -> Target | None:
    """What runs programs on a device just now, under a `backend=` argument, if anything does."""
    if backend == PER_LEAF or not is_eager():
        return None
    if backend == "auto" and native.MISSING is None and devices.is_host(device):
        return NATIVE
    for name in TARGETS if backend == "auto" else [backend]:
        if _device_refusal(name, device) is None:
            return Target(name, device, backend != "auto")
    return None


def differentiating_target(backend: str) -> Target | None:
    """As `target_for` on the CPU, for programs that have derivatives and work under `vmap`."""
    if backend not in ("auto", "native") or _device_refusal("native", devices.CPU):
        return None
    if backend == "native":
        return target_for(devices.CPU, backend)
    return NATIVE if allows_custom_backward() else None


def _device_refusal(name: str, device: torch.device) -> str | None:
    if name == "native":
        return native.MISSING if devices.is_host(device) else "the leaf is not on the CPU"
    if name == "triton":
        return triton.device_refusal(device)
    is_able = has_foreach(device) and devices.has_float64(device)
    return None if is_able else f"{device.type} has no such kernels"


def refusal(name: str, leaf: Tensor) -> str | None:
    """Why a target cannot take a leaf as it is."""
    if not is_eager():
        return "the call is being traced or transformed"
    if type(leaf) not in PLAIN_TYPES:
        return "the leaf is a tensor subclass"
    if leaf.layout != torch.strided:
        return "the leaf is sparse"
    if leaf.dtype not in COMMON_DTYPES:
        return f"it has no kernels for {leaf.dtype}"
    if is_flipped(leaf):
        return "the leaf's bytes are not its values"
    return _device_refusal(name, leaf.device)


def refusal_by_name(backend: str, leaf: Tensor) -> str | None:
    """Why a backend that was asked for cannot serve a leaf. Any of torch's dtypes suits foreach."""
    if backend != "foreach":
        return refusal(backend, leaf) if backend in TARGETS else None
    if is_transformed():
        return "its operations have no rules for torch.func or forward-mode differentiation"
    if leaf.layout != torch.strided:
        return "the leaf is sparse"
    if type(leaf) not in PLAIN_TYPES and not is_fake_tensor(leaf):
        return "the leaf is a tensor subclass"
    return "the leaf's bytes are not its values" if is_flipped(leaf) else None


def described(leaf: Tensor) -> str:
    """The backend that "auto" picks for a leaf, and why."""
    reasons: list[str] = []
    for name, description in TARGETS.items():
        reason = refusal(name, leaf)
        if reason is None:
            return f"{name} ({'; '.join([description, *reasons])})"
        if name != "triton" or not devices.is_host(leaf.device):
            reasons.append(f"not {name}: {reason}")
    return f"{PER_LEAF} ({'; '.join(['it serves any tensor', *reasons])})"
