"""An accelerator's route on CPU tensors, and what CUDA would object to on it."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode


def pretend(monkeypatch):
    """From here on the CPU counts as an accelerator."""
    monkeypatch.setattr("gradrail._base.devices.HOST_TYPE", None)
    monkeypatch.setattr("gradrail._targets.native.MISSING", "the CPU stands in for a device")


@contextlib.contextmanager
def pretending():
    with pytest.MonkeyPatch.context() as monkeypatch:
        pretend(monkeypatch)
        yield


class NoWaiting(TorchDispatchMode):
    """Fails where the host would wait for a GPU, or where a kernel of CUDA's would raise."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.__name__.split(".")[0], kwargs or {}
        assert name not in ("_local_scalar_dense", "is_nonzero", "nonzero", "equal"), name
        if name.startswith("_amp_foreach"):
            assert {x.dtype for x in args[0]} <= {torch.float16, torch.float32}
        if name in ("_fused_adam_", "_fused_adamw_", "_fused_sgd_"):
            forms = [[(x.dtype, x.shape, strides(x)) for x in each] for each in args[:4] if each]
            assert all(form == forms[0] for form in forms)
            scalars = [x for x in kwargs.values() if torch.is_tensor(x)]
            assert all(x.dtype == torch.float32 for x in (*scalars, *(args[5:] or [[]])[0]))
            assert name != "_fused_sgd_" or bool(args[2]) == (kwargs["momentum"] > 0)
        return op(*args, **kwargs)


def strides(tensor):
    return [x for x, size in zip(tensor.stride(), tensor.shape, strict=True) if size != 1]


class Graph(TorchDispatchMode):
    """As a CUDA graph does, it replays the operations that it saw on the same memory."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view and op.namespace == "aten" and not isinstance(result, int):
            self.calls.append((op, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, recorded in self.calls:
            result = op(*args, **kwargs)
            pairs = (
                [(recorded, result)]
                if torch.is_tensor(result)
                else zip(recorded or (), result or (), strict=True)
            )
            for old, new in pairs:
                old.copy_(new)
