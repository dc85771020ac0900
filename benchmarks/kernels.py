"""The Triton backend without a GPU: what it would ask of one, and how long the host takes.

CPU tensors stand in for the device's. The counts come from Triton's interpreter, on a small tree.
"""

import collections
import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import optree
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import gradrail
from benchmarks import chains, counts
from benchmarks.measure import Contender
from gradrail._targets import choice
from gradrail._targets.triton import compiler, trial
from gradrail._targets.triton.runner import Runner

SHAPES = [(4, 16), (16,), (3, 8)]
SCHEDULE = gradrail.warmup_cosine_schedule(1e-3, 10, 1000)


def as_a_device() -> contextlib.AbstractContextManager[Any]:
    return mock.patch("gradrail._base.devices.HOST_TYPE", None)


def is_matrix(path: Any, leaf: Tensor) -> bool:
    return leaf.dim() > 1


def _stepping(make: Callable[[], Any]) -> counts.Prepare:
    return lambda params: counts.running(counts.guarded(make()), step=True)(params)


def _in_groups(rate: Callable[[float], Any]) -> counts.Prepare:
    def prepare(params: list[Tensor]) -> Callable[[], object]:
        groups = [{"params": params[k::2], "lr": rate(0.5 + k)} for k in range(2)]
        tx = counts.guarded(gradrail.adamw(SCHEDULE, mask=is_matrix))
        return gradrail.Optimizer(groups, tx, multipliers=["lr"]).step

    return prepare


def _updating(make: Callable[[], Any]) -> counts.Prepare:
    return lambda params: counts.running(make())(params)


CASES: dict[str, counts.Prepare] = {
    "`clip_grad_norm_`": lambda params: lambda: gradrail.clip_grad_norm_(params, 1.0),
    "the same, when nothing is clipped": lambda params: (
        lambda: gradrail.clip_grad_norm_(params, 1e3)
    ),
    "guard and clip": _updating(counts.guarded),
    "`clip_by_value`": _updating(lambda: gradrail.clip_by_value(1.0)),
    "`clip_by_zscore`": _updating(gradrail.clip_by_zscore),
    "`clip_by_leaf_norm`": _updating(lambda: gradrail.clip_by_leaf_norm(1.0)),
    "`clip_by_param_norm`": _updating(gradrail.clip_by_param_norm),
    "`tx.step` of guard, clip and `adamw`": _stepping(gradrail.adamw),
    "the same with a schedule of your own": _stepping(
        lambda: gradrail.adamw(lambda n: 0.1 / (n + 1))
    ),
    "`Optimizer` with groups, a mask and a schedule": _in_groups(float),
    "the same with a tensor for each group's rate": _in_groups(torch.tensor),
    "guard, clip and `sgd` with momentum": _stepping(lambda: gradrail.sgd(0.1, 0.9)),
    "guard, clip and `lion`": _stepping(gradrail.lion),
    "guard, clip and AdaBelief, a user's rule": _stepping(lambda: chains.adabelief(0.1)),
}


def parameters(shapes: list[tuple[int, ...]], dtype: torch.dtype) -> list[Tensor]:
    params = [torch.ones(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.full_like(param, 2.0)
    return params


class Tally(TorchDispatchMode):
    """Counts the kernels, torch's operations and the copies, and the bytes of leaves that move."""

    def __init__(self) -> None:
        super().__init__()
        self.launches = self.bytes = 0
        self._own: list[Tensor] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.launches += not (op.is_view or "empty" in op.__name__)
        return op(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def of_kernels(self) -> Iterator[None]:
        interpreter = importlib.import_module("triton.runtime.interpreter")
        run, take = interpreter.InterpretedFunction.run, Runner.take

        def launch(*args: Any, **kwargs: Any) -> None:
            self.launches += 1
            with _disable_current_modes():  # the interpreter copies its arguments
                run(*args, **kwargs)

        def noting(runner: Runner, trees: Any, *rest: Any) -> Any:
            self._own = optree.tree_leaves(trees)
            return take(runner, trees, *rest)

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(interpreter.InterpretedFunction, "run", launch))
            stack.enter_context(mock.patch.object(Runner, "take", noting))
            for name, position in [("create_masked_load", 1), ("create_masked_store", 2)]:
                counted = self._counting(getattr(interpreter.interpreter_builder, name), position)
                stack.enter_context(
                    mock.patch.object(interpreter.interpreter_builder, name, counted)
                )
            yield

    def _counting(self, access: Callable[..., Any], mask: int) -> Callable[..., Any]:
        def counted(*args: Any) -> Any:
            addresses = args[0].data[args[mask].data.astype(bool)]
            for leaf in self._own:
                inside = (addresses >= leaf.data_ptr()) & (
                    addresses < leaf.data_ptr() + leaf.nbytes
                )
                self.bytes += int(np.sum(inside)) * leaf.itemsize
            return access(*args)

        return counted


def count(
    prepare: counts.Prepare, dtype: torch.dtype, shapes: list[tuple[int, ...]] = SHAPES
) -> tuple[int, float]:
    """The launches of a second call, which has new gradients, and its bytes for each parameter."""
    params = parameters(shapes, dtype)
    with as_a_device():
        call = prepare(params)
        # Were the first state freed, the second might get its addresses, and save a copy by luck.
        _first = call()
        # A function of the parameters gets them at new addresses, and the others as they were.
        for param in params:
            param.grad = param.grad.fill_(2.0).clone()
        with Tally() as tally, tally.of_kernels():
            call()
    return tally.launches, tally.bytes / sum(map(Tensor.numel, params))


@contextlib.contextmanager
def without_launches() -> Iterator[None]:
    """The whole route, up to the call of Triton. So it needs none."""
    kernel = collections.defaultdict(lambda: lambda *args, **kwargs: None)
    # A mock would spend more time on noting its calls than a small step takes.
    with (
        as_a_device(),
        mock.patch.multiple(choice.triton, device_refusal=lambda device: None),
        mock.patch.multiple(compiler, function_of=lambda name, text: kernel),
        mock.patch.multiple(trial, agrees=lambda *args: True),
        mock.patch("gradrail._targets.triton.kernel._FAULTS", {}),
    ):
        yield


def on_the_host(prepare: counts.Prepare, leaves: int) -> Contender:
    """A call on tiny leaves, whose gradients have other addresses each time."""
    params = parameters([(2, 2), (4,)] * (leaves // 2), torch.float32)
    spares = [param.grad.clone() for param in params]

    def swap() -> None:
        for position, param in enumerate(params):
            param.grad, spares[position] = spares[position], param.grad

    return Contender(prepare(params), swap)
