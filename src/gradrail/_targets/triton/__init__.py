"""The target for GPUs, which prints programs as Triton kernels."""

from __future__ import annotations

import torch

from gradrail._targets.native import loader
from gradrail._targets.triton import compiler


def device_refusal(device: torch.device) -> str | None:
    """Why Triton cannot serve a device."""
    if device.type != ("cpu" if compiler.is_interpreting() else "cuda"):
        return "it takes CUDA and ROCm tensors, or CPU ones under TRITON_INTERPRET=1"
    return loader.MISSING or compiler.import_error()
