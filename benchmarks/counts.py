"""The launches and the memory traffic that a GPU would be asked for, counted without one.

The tensors are on the `meta` device and hold no values, so a read on the host is an error.
"""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import optree
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import gradrail
from benchmarks.workloads import WORKLOADS

Prepare = Callable[[list[Tensor]], Callable[[], object]]


def _bytes(values: Any) -> int:
    return sum(x.nbytes for x in optree.tree_leaves(values) if isinstance(x, Tensor))


def _order(tensor: Tensor) -> list[tuple[int, int]]:
    return [pair for pair in zip(tensor.stride(), tensor.shape, strict=True) if pair[1] != 1]


def _is_dense(tensor: Tensor) -> bool:
    return 1 + sum(stride * (size - 1) for stride, size in _order(tensor)) == tensor.numel()


def _stays_together(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """ATen's conditions for one multi-tensor kernel, from ForeachUtils.h and cuda/Foreach*.cu."""
    lists = [x for x in args if isinstance(x, list) and isinstance(x[0], Tensor)]
    single = [x for x in args if isinstance(x, Tensor) and not x.is_cpu and name != "unscale"]
    dtypes = [{x.dtype for x in tensors} for tensors in (*lists, single) if tensors]
    if name == "norm" and (args[1:] or [2])[0] not in (1, 2, torch.inf):
        return False
    return (
        all(len(own) == 1 and (own == dtypes[0] or name == "copy_") for own in dtypes)
        and all(list(map(_order, tensors)) == list(map(_order, lists[0])) for tensors in lists)
        and all(map(_is_dense, lists[0]))
    )


class Tally(TorchDispatchMode):
    """An operation is a launch, and moves the bytes that it reads and those that it writes."""

    def __init__(self) -> None:
        super().__init__()
        self.launches = self.bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.__name__.split(".")[0], kwargs or {}
        is_optimizer = name.startswith("_fused_")
        result = None if is_optimizer else op(*args, **kwargs)
        involved = optree.tree_leaves([args, result])
        if op.is_view or "empty" in name or not any(getattr(x, "is_meta", 0) for x in involved):
            return result
        declared = zip(op._schema.arguments, args, strict=False)
        changed = [x for spec, x in declared if spec.alias_info and spec.alias_info.is_write]
        if is_optimizer and kwargs.get("grad_scale") is None:
            changed.pop(1)  # the gradients
        is_blind = name.endswith(("copy_", "zero_", "fill_", "_like"))
        self.bytes += _bytes(args[is_blind:]) + _bytes(changed or result)
        self.launches += 1
        if "foreach" in name:
            short = "unscale" if "unscale" in name else name.removeprefix("_foreach_")
            self.launches += 0 if _stays_together(short, args, kwargs) else len(args[0]) - 1
        if name == "linalg_vector_norm" and args[0].dtype != result.dtype == torch.float64:
            # ATen converts the input first: it writes a float64 copy, and reads that.
            self.launches += 1
            self.bytes += 16 * args[0].numel()
        return result


@contextlib.contextmanager
def meta_as_a_gpu() -> Iterator[None]:
    """Tells torch, and whoever asks it, that `meta` has the foreach and the fused kernels."""
    with contextlib.ExitStack() as stack:
        for module in map(
            importlib.import_module, ["torch.utils._foreach_utils", "torch.optim.optimizer"]
        ):
            for kind in ("foreach", "fused"):
                query = f"_get_{kind}_kernels_supported_devices"
                stack.enter_context(mock.patch.object(module, query, return_value=["meta"]))
        yield


def count(prepare: Prepare, dtype: torch.dtype) -> tuple[int, float]:
    """The launches of a second call on GPT-2's leaves, and its passes over the gradients' bytes."""
    params = [
        torch.empty(x, dtype=dtype, device="meta").requires_grad_() for x in WORKLOADS["gpt2"]
    ]
    for param in params:
        param.grad = torch.empty_like(param)
    with meta_as_a_gpu(), Tally():
        call = prepare(params)
        call()
    with meta_as_a_gpu(), Tally() as tally:
        call()
    return tally.launches, tally.bytes / _bytes(params)


def guarded(*rest: Any) -> gradrail.GradientTransformation:
    return gradrail.chain(gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(1.0), *rest)


def _calling(function: Callable[..., object]) -> Prepare:
    return lambda params: lambda: function(params, 1.0)


def running(tx: Any, step: bool = False) -> Prepare:
    def prepare(params: list[Tensor]) -> Callable[[], object]:
        grads, state = [param.grad for param in params], tx.init(params)
        return lambda: tx.step(params, grads, state) if step else tx.update(grads, state, params)

    return prepare


def of_torch(params: list[Tensor]) -> Callable[[], object]:
    adamw = torch.optim.AdamW(params, fused=True)
    return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), adamw.step())


def _attached(params: list[Tensor]) -> Callable[[], object]:
    adamw = torch.optim.AdamW(params, fused=True)
    gradrail.attach(adamw, guarded())
    return adamw.step


def _in_groups(params: list[Tensor]) -> Callable[[], object]:
    vectors = {"params": [x for x in params if x.dim() == 1], "weight_decay": 0.0}
    groups = [{"params": [x for x in params if x.dim() > 1]}, vectors]
    return gradrail.Optimizer(groups, guarded(gradrail.adamw())).step


CASES: dict[str, Prepare] = {
    "torch's `clip_grad_norm_`": _calling(torch.nn.utils.clip_grad_norm_),
    "`clip_grad_norm_`": _calling(gradrail.clip_grad_norm_),
    "`clip_grad_value_`": _calling(gradrail.clip_grad_value_),
    "`clip_by_global_norm`": running(gradrail.clip_by_global_norm(1.0)),
    "`clip_by_value`": running(gradrail.clip_by_value(1.0)),
    "`clip_by_zscore`": running(gradrail.clip_by_zscore()),
    "`clip_by_leaf_norm`": running(gradrail.clip_by_leaf_norm(1.0)),
    "`clip_by_param_norm`": running(gradrail.clip_by_param_norm()),
    "guard and clip": running(guarded()),
    "torch's clip and fused AdamW": of_torch,
    "guard and clip, attached to fused AdamW": _attached,
    "`tx.step` of guard, clip and `adamw`": running(guarded(gradrail.adamw()), step=True),
    "the same as an `Optimizer` with two groups": _in_groups,
    "`tx.step` of guard, clip and `sgd` with momentum": running(
        guarded(gradrail.sgd(0.1, 0.9)), step=True
    ),
    "`tx.step` of guard, clip and `lion`": running(guarded(gradrail.lion()), step=True),
}
