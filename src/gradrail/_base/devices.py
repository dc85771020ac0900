"""What each kind of device can do."""

from __future__ import annotations

import torch

from gradrail._base.torch_internals import has_foreach, is_readable, is_traced

CPU = torch.device("cpu")
LAZY_DEVICES = ("xla", "lazy")

# The tests change this, so that CPU tensors take an accelerator's route.
HOST_TYPE = "cpu"


def is_host(device: torch.device) -> bool:
    """Whether Python can read a value on a device without waiting."""
    return ("cpu" if device == CPU else device.type) == HOST_TYPE  # `type` makes a new string


def may_wait_for(tensor: torch.Tensor) -> bool:
    """Whether the host could read a value, at no worse a cost than waiting for it."""
    if is_traced() or tensor.device.type in LAZY_DEVICES or not is_readable(tensor):
        return False
    return not is_capturing(tensor.device)


def is_capturing(device: torch.device) -> bool:
    """Whether what is sent to a device goes into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def has_float64(device: torch.device) -> bool:
    if device == CPU:  # which is quicker to ask than its type
        return True
    if device.type == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    return device.type != "mps"


def is_accelerator(device: torch.device) -> bool:
    """Whether a device is worth saving launches on, and has the kernels and the range for it."""
    return not is_host(device) and has_foreach(device) and has_float64(device)
