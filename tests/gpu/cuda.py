"""What these tests ask of CUDA, and what stands in for it under the interpreter."""

import contextlib
import warnings
from unittest import mock

import optree
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import gpu
from gradrail._targets.triton import compiler
from gradrail._targets.triton.uploads import Uploads
from tests.accelerator import NoWaiting


@contextlib.contextmanager
def no_sync():
    if compiler.is_interpreting():
        with NoWaiting():
            yield
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


def captured(call):
    """A function that replays what `call` sends to the device. No memory may be pinned for it."""
    with mock.patch.object(Uploads, "_pinned", side_effect=AssertionError("pinned in a capture")):
        if not compiler.is_interpreting():
            return gpu.captured(call)
        graph = _Graph()
        with (
            mock.patch("gradrail._base.devices.is_capturing", return_value=True),
            mock.patch.object(compiler, "function_of", graph.recording(compiler.function_of)),
            graph,
        ):
            call()
    return graph.replay


class _Graph(TorchDispatchMode):
    """Notes kernels and torch's operations. Nothing is overwritten until they are replayed."""

    def __init__(self):
        super().__init__()
        self._calls = []
        self._memory = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "aten" and (op._schema.is_mutable or not op._schema.returns):
            self._calls.append(lambda: op(*args, **kwargs))
            return kwargs.get("out", args[0]) if op._schema.returns else None
        result = op(*args, **kwargs)
        self._memory.append(result)
        is_new = op.namespace == "aten" and not (op.is_view or "empty" in op.__name__)
        if is_new and all(map(torch.is_tensor, optree.tree_leaves(result))):
            self._calls.append(
                lambda: optree.tree_map_(torch.Tensor.copy_, result, op(*args, **kwargs))
            )
        return result

    def recording(self, function_of):
        calls = self._calls

        class Kernel:
            def __init__(self, *key):
                self._function = function_of(*key)

            def __getitem__(self, grid):
                launch = self._function[grid]
                return lambda *args, **options: calls.append(lambda: launch(*args, **options))

        return Kernel

    def replay(self):
        with torch.no_grad(), compiler.interpreting():
            for call in self._calls:
                call()
