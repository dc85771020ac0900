"""Replacements for the two functions of `torch.nn.utils`."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradrail._backends import native
from gradrail._backends.targets import NATIVE, target_for
from gradrail._base import checks, trees
from gradrail._base.devices import CPU
from gradrail._base.numbers import Number, as_tensor
from gradrail._base.torch_internals import has_foreach
from gradrail._base.trees import Path, State
from gradrail._core.fused import Fused, Mode, Result
from gradrail._core.hyperparameters import Hyperparameter
from gradrail._core.stage import Run, Stage
from gradrail._tensors import flat_shards, shards
from gradrail._tensors.call import Call, Settings
from gradrail._tensors.inspection import norm_dtype
from gradrail._tensors.leaves import Leaves
from gradrail._tracing.inputs import Given
from gradrail._tracing.traced import Traced
from gradrail._transforms.global_norm import require_finite

_BACKENDS = {None: "auto", True: "foreach", False: "per_leaf"}
_IN_PLACE = Mode("updates")


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float | Tensor,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Clips the global norm of the parameters' gradients in place, as `clip_by_global_norm` does.

    Parameters without a gradient are ignored, and one listed twice counts once. The docs list where
    it differs from `torch.nn.utils.clip_grad_norm_` on purpose.

    Args:
        parameters: One tensor or any iterable of them. DTensors count whole.
        max_norm: The limit.
        norm_type: Any p > 0, `inf` or `"inf"`.
        error_if_nonfinite: Raise a `RuntimeError` that names the gradients holding NaN or inf.
        foreach: `None` picks a backend, `True` is foreach and `False` is per-leaf.

    Returns:
        The norm before clipping: a 0-d float32 tensor, or float64 if a gradient is.

    Examples:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> gradrail.clip_grad_norm_(weight, 1.0), weight.grad
        (tensor(5.), tensor([0.6000, 0.8000]))
    """
    p, params = checks.norm_order(norm_type), _listed(parameters)
    if flat_shards.are_split(params):
        raise RuntimeError(
            "under FSDP1 each rank would clip alone; use gradrail.attach(optimizer, tx, "
            "model=model), or the model's own clip_grad_norm_."
        )
    if foreach is None and not isinstance(max_norm, Tensor):
        max_norm = checks.real("max_norm", max_norm)
        found = _in_the_kernel(params, p, max_norm, bool(error_if_nonfinite))
        if found:
            is_double, wide, narrow = found.exports[2:]
            norm = wide if is_double else narrow
            return norm if isinstance(norm, Tensor) else native.scalar(norm, is_double != 0)
    params, grads, leaves = _gather(params, foreach, p)
    limit = _limit(leaves, "max_norm", max_norm)
    if error_if_nonfinite:
        require_finite(leaves)
    norm = as_tensor(leaves.norm(), leaves.device).to(norm_dtype(leaves))
    leaves.shrink_to_(limit)
    put_back(params, grads, leaves._finish())
    return norm


def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float | Tensor, foreach: bool | None = None
) -> None:
    """Clamps the parameters' gradients in place to `[-clip_value, clip_value]`.

    It takes parameters as `clip_grad_norm_` does, and clamps as `clip_by_value` does.

    Examples:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([0.5, -4.0])
        >>> gradrail.clip_grad_value_(weight, 1.0)
        >>> weight.grad
        tensor([ 0.5000, -1.0000])
    """
    params = _listed(parameters)
    if foreach is None and not isinstance(clip_value, Tensor):
        limit = checks.real("clip_value", clip_value)
        if _in_the_kernel(params, None, limit, False):
            return
    params, grads, leaves = _gather(params, foreach)
    bound = _limit(leaves, "clip_value", clip_value)
    leaves._clamp(-bound, bound, report=False)
    put_back(params, grads, leaves._finish())


def gradients_of(params: list[Tensor]) -> list[Any]:
    """Each `.grad` or None. As in torch, one with history is written to behind autograd's back."""
    grads = [param.grad for param in params]
    return [g.detach() if g is not None and g.requires_grad else g for g in grads]


class _Clip(Stage):
    """Either function, with no state. It clamps, unless there is a `p`."""

    def __init__(self, p: float | None, must_be_finite: bool) -> None:
        self._p = p
        self._must_be_finite = must_be_finite

    def init(self, params: Leaves) -> State:
        return {}

    def plan(self, leaves: Leaves, state: State) -> Run:
        raise NotImplementedError("outside the kernel, the functions call Leaves themselves")

    def trace(self, leaves: Traced, path: Path) -> None:
        program = leaves.link.program
        (limit,) = leaves.link.feed(lambda given: [given.extras["limit"]])
        if self._p is None:
            leaves.clamp_(-limit, limit)
            return
        leaves.enter(Settings(norm_type=self._p))
        if self._must_be_finite:
            require_finite(leaves)  # type: ignore[arg-type]
        is_double = (
            leaves.present()
            & torch.tensor([x == torch.float64 for x in program.rounded_to], device=CPU)
        ).any()
        norm = as_tensor(leaves.shrink_to_(limit)[0], CPU)
        program.exports += map(program.index_of, (is_double, norm, norm.float()))


@functools.lru_cache(maxsize=64)
def _fused(p: float | None, must_be_finite: bool, count: int) -> Fused:
    return Fused([_Clip(p, must_be_finite)], [()])


def _in_the_kernel(
    params: list[Tensor], p: float | None, limit: float, strict: bool
) -> Result | None:
    if torch.compiler.is_compiling() or shards.any_in(params):
        return None
    try:
        grads = [param.grad for param in params]
    except AttributeError:
        return None
    first = trees.first_tensor(grads)
    target = None if first is None else target_for(first.device, "auto")
    # No program on a device can wait to see whether the norm is finite.
    if target is None or (strict and not target.on_host):
        return None
    given = Given(grads, None, {}, {"limit": limit}, None, {})
    mode = _IN_PLACE if target is NATIVE else _IN_PLACE._replace(target=target)
    return _fused(p, strict, len(grads)).run(given, mode)


def put_back(params: list[Tensor], grads: list[Any], results: list[Any]) -> None:
    """Sets `.grad` where the result could not be written into the old gradient."""
    for param, grad, result in zip(params, grads, results, strict=True):
        if result is not grad:
            param.grad = result


def _limit(leaves: Leaves, name: str, value: float | Tensor) -> Number:
    if not isinstance(value, Tensor):
        return checks.real(name, value)
    grouping = leaves._grouped()
    return Hyperparameter(name, value.detach().squeeze()).at(0, grouping.device, grouping.on_host)


def _listed(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    # A new generator may be empty because its model has no parameters.
    is_new = not torch.compiler.is_compiling() and getattr(parameters, "gi_frame", None) is not None
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not params and isinstance(parameters, Iterator) and not is_new:
        raise ValueError(
            "parameters is an iterator that has been used up, so nothing would be clipped. Call "
            "model.parameters() again, or keep a list."
        )
    return params


def _gather(
    params: list[Tensor], foreach: bool | None, p: float = 2.0
) -> tuple[list[Tensor], list[Any], Leaves]:
    """The distinct parameters, their gradients, and those as checked leaves."""
    for index, param in enumerate(params):
        if not isinstance(param, Tensor):
            raise TypeError(
                f"parameters[{index}] is {type(param).__name__}, not a tensor; "
                f"pass something like model.parameters()."
            )
    params = list({id(param): param for param in params}.values())
    grads = gradients_of(params)
    _check(params, grads, foreach)
    leaves = Leaves(grads, Call(params, inplace=True, root="parameters"))
    leaves._use(Settings(_BACKENDS[foreach if foreach is None else bool(foreach)], p))
    leaves._grouped()
    return params, grads, leaves


def _check(params: list[Tensor], grads: list[Any], foreach: bool | None) -> None:
    unlike = (type(p) is Tensor and p.grad is None and not p.requires_grad for p in params)
    if params and all(unlike):
        raise ValueError(
            "none of the tensors requires grad or has a .grad, so nothing would be clipped. Pass "
            "parameters, and not gradients; for those, use clip_by_global_norm."
        )
    writable = torch.compiler.is_compiling() or torch.is_inference_mode_enabled()
    for index, grad in enumerate(grads):
        if grad is not None and not writable and grad.is_inference():
            raise RuntimeError(
                f"parameters[{index}].grad is an inference tensor, which cannot be written to; "
                f"compute it outside torch.inference_mode(), or clone it."
            )
        if grad is not None and foreach and not has_foreach(grad.device):
            raise RuntimeError(
                f"foreach=True, but parameters[{index}].grad is on {grad.device.type}, which has "
                f"no foreach kernels; pass foreach=None."
            )
