"""The backend for GPUs, which prints programs as Triton kernels and knows no optimizer."""

from __future__ import annotations

import contextlib
import functools

import torch
from torch import Tensor

from gradrail._backends.foreach import Foreach
from gradrail._backends.native import loader
from gradrail._backends.norm import Norm, TensorNorm
from gradrail._backends.triton import compiler
from gradrail._backends.triton.kernel import TritonKernel, UntrustedError
from gradrail._base.checks import COMMON_DTYPES
from gradrail._base.torch_internals import is_eager, undisturbed
from gradrail._program.program import UPDATES, Program, Reduction


def device_refusal(device: torch.device) -> str | None:
    """Why Triton cannot serve a device."""
    if device.type != ("cpu" if compiler.is_interpreting() else "cuda"):
        return "it takes CUDA and ROCm tensors, or CPU ones under TRITON_INTERPRET=1"
    return loader.MISSING or compiler.import_error()


class Triton(Foreach):
    """For what no program holds. It measures a norm itself, and leaves the rest to torch."""

    __slots__ = ()
    name = "triton"
    description = "dense GPU tensors in eager mode"

    @staticmethod
    def refusal(leaf: Tensor, forced: bool) -> str | None:
        if not is_eager():
            return "the call is being traced or transformed"
        if leaf.dtype not in COMMON_DTYPES:
            return f"it has no kernels for {leaf.dtype}"
        return Foreach.refusal(leaf, forced=True) or device_refusal(leaf.device)

    def norm(self, p: float) -> Norm:
        first = self.tensors[0]
        with contextlib.suppress(UntrustedError):
            kernel = _measuring(first.device, first.dtype, len(self.tensors), p)
            done = kernel.run([self.tensors, None], {}, [], False)
            if type(done) is tuple:
                magnitude, total = done[1]
                return TensorNorm(magnitude, total, p)
        return super().norm(p)


@functools.lru_cache(maxsize=64)
@undisturbed()
def _measuring(device: torch.device, dtype: torch.dtype, count: int, p: float) -> TritonKernel:
    program = Program([dtype] * count, device)
    program.new_slot([dtype] * count)  # for parameters
    program.containers[()] = 0  # its state is empty
    leaves = (1 << count) - 1
    parts = program.reduce(Reduction("norm", "tree", leaves, program.load(UPDATES), p))
    program.exports = [part.index for part in parts]
    return TritonKernel(program, leaves, False)
