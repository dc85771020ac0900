"""Replacements for the two functions of `torch.nn.utils`."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradrail._base import checks
from gradrail._base.numbers import Number
from gradrail._base.torch_internals import has_foreach
from gradrail._base.trees import Path
from gradrail._rule.context import Context, Flow
from gradrail._rule.hyperparameters import Hyperparameter
from gradrail._rule.leaves import Leaves, Turn, value_of
from gradrail._rule.outcome import Outcome
from gradrail._rule.runner import Runner
from gradrail._rule.stage import Stage, Stateless
from gradrail._targets import native
from gradrail._tensors import flat_shards, shards
from gradrail._tensors.call import Call
from gradrail._tensors.origin import Settings
from gradrail._transforms.global_norm import require_finite

_BACKENDS = {None: "auto", True: "foreach", False: "per_leaf"}
_NO_TENSOR = object()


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
    outcome = _clipped(params, "max_norm", max_norm, foreach, p, bool(error_if_nonfinite))
    is_double, wide, narrow = outcome.exports
    norm = wide if is_double else narrow
    return norm if isinstance(norm, Tensor) else native.scalar(norm, is_double != 0)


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
    _clipped(_listed(parameters), "clip_value", clip_value, foreach)


def gradients_of(params: list[Tensor]) -> list[Any]:
    """Each `.grad` or None. As in torch, one with history is written to behind autograd's back."""
    grads = [param.grad for param in params]
    return [g.detach() if g is not None and g.requires_grad else g for g in grads]


class _Clip(Stateless):
    """Either function, with no state. It clamps, unless there is a `p`."""

    def __init__(self, name: str, backend: str, p: float | None, must_be_finite: bool) -> None:
        self.name = name
        self.settings = Settings(backend, p or 2.0)
        self.waits = must_be_finite
        self._clamps = p is None

    def signature(self) -> tuple[Hashable, ...]:
        return *super().signature(), self.waits

    def apply(self, context: Context, flow: Flow, path: Path) -> Flow:
        (limit,) = context.read(self, _read_limit)
        context.seen |= flow.updates.leaves
        grads = Leaves(flow.updates, Turn(self.settings))
        if self._clamps:
            grads.clamp_(-limit, limit)
        else:
            if self.waits:
                require_finite(grads)
            norm = grads.shrink_to_(limit)[0]
            context.exports += flow.updates.is_double(), norm, norm.float()
        return flow.with_updates(value_of(grads))


def _read_limit(stage: Stage, call: Call, device: torch.device, on_host: bool) -> list[Number]:
    limit = call.given["limit"]
    if not isinstance(limit, Tensor):
        return [limit]
    return [Hyperparameter(stage.name, limit.detach().squeeze()).at(0, device, on_host)]


@functools.lru_cache(maxsize=64)
def _runner(count: int, *arguments: Any) -> Runner:
    """There is one for each number of parameters, so that models do not share its memory."""
    return Runner(_Clip(*arguments))


def _clipped(
    params: list[Tensor],
    name: str,
    limit: float | Tensor,
    foreach: bool | None,
    p: float | None = None,
    must_be_finite: bool = False,
) -> Outcome:
    given = {"limit": limit if isinstance(limit, Tensor) else checks.real(name, limit)}
    arguments = name, _BACKENDS[foreach if foreach is None else bool(foreach)], p, must_be_finite
    is_compiling = torch.compiler.is_compiling()
    runner = Runner(_Clip(*arguments)) if is_compiling else _runner(len(params), *arguments)
    # A kernel checks every gradient anyway, so only if it declines are they looked at here.
    if foreach is None and not (is_compiling or shards.any_in(params)):
        call = Call([getattr(param, "grad", _NO_TENSOR) for param in params], None, {}, {})
        call.given = given
        outcome = runner.as_one_program(call, "gradients")
        if outcome:
            return outcome
    params = _distinct(params)
    grads = gradients_of(params)
    _check(params, grads, foreach)
    call = Call(grads, params, {}, {}, root="parameters")
    call.given = given
    outcome = runner.take(call, "gradients")
    put_back(params, grads, Runner.tree_of(outcome, call, "gradients"))
    return outcome


def put_back(params: list[Tensor], grads: list[Any], results: list[Any]) -> None:
    """Sets `.grad` where the result could not be written into the old gradient."""
    for param, grad, result in zip(params, grads, results, strict=True):
        if result is not grad:
            param.grad = result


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


def _distinct(params: list[Tensor]) -> list[Tensor]:
    for index, param in enumerate(params):
        if not isinstance(param, Tensor):
            raise TypeError(
                f"parameters[{index}] is {type(param).__name__}, not a tensor; "
                f"pass something like model.parameters()."
            )
    return list({id(param): param for param in params}.values())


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
