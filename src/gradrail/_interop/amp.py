"""The `grad_scale` and `found_inf` of a torch optimizer.

A `GradScaler` sets them on one that says it can take them. torch's fused kernels divide by the
first and skip on the second. The same two can carry a pending factor and skip, so that the host
need not look at either.
"""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, Optimizer

from gradrail._backends.norm import Factor
from gradrail._base.devices import is_accelerator
from gradrail._base.numbers import Flag, as_tensor, move, negate
from gradrail._base.torch_internals import is_eager
from gradrail._tensors.leaves import Leaves

_STEPS = [inspect.unwrap(kind.step) for kind in (Adam, Adagrad, SGD)]
_ATTRIBUTES = "grad_scale", "found_inf"


class Scaling(NamedTuple):
    """What a `GradScaler` says about a step.

    Attributes:
        scale: None if the scaler has unscaled the gradients.
        is_undone: Whether the gradients have been divided by `scale` since.
    """

    scale: Tensor | None
    found_inf: Any
    is_undone: bool = False

    def inverse(self, device: torch.device) -> Tensor | None:
        """What the gradients are yet to be multiplied by, if anything."""
        if self.scale is None or self.is_undone:
            return None
        return as_tensor(self.scale.reshape(()), device).reciprocal()

    def unscale_later(self, leaves: Leaves) -> None:
        inverse = self.inverse(leaves.device)
        if inverse is not None:
            leaves._factor = Factor(inverse, 1.0, True)

    def overflowed(self, leaves: Leaves, sees_all: bool) -> Flag:
        """Unless the scaler `sees_all` the gradients, one that it has not seen may be bad."""
        found = self.found_inf
        found = found.reshape(()) != 0 if isinstance(found, Tensor) else bool(found)
        if not sees_all and self.found_inf is not None:
            found = negate(leaves.is_finite())
        return bool(found) if leaves._call.waits else found


def take(optimizer: Any) -> dict[str, Any]:
    """Removes the scaler's attributes. It deletes them after a step, but not after a failed one."""
    attributes = vars(optimizer)
    return {name: attributes.pop(name) for name in _ATTRIBUTES if name in attributes}


def scaling_in(taken: dict[str, Any]) -> Scaling | None:
    scale, found = taken.get("grad_scale"), taken.get("found_inf")
    return None if scale is None and found is None else Scaling(scale, found)


def tell_accelerate(optimizer: Any) -> None:
    """Accelerate takes a call of `step` to mean no overflow, and would advance its schedulers."""
    step = vars(optimizer).get("step")
    if inspect.isfunction(step) and step.__module__ == "accelerate.optimizer":
        wrapper = inspect.getclosurevars(step).nonlocals.get("accelerated_optimizer")
        if wrapper is not None:
            wrapper._accelerate_step_called = False


def takes_pending(optimizer: Optimizer, params: list[Tensor]) -> bool:
    """Whether the step is all in torch's fused kernels, on an accelerator."""
    if not (is_eager() and inspect.unwrap(type(optimizer).step) in _STEPS):
        return False
    groups, devices = optimizer.param_groups, {param.device for param in params}
    if not (all(group.get("fused") for group in groups) and all(map(is_accelerator, devices))):
        return False
    # With dampening the first step is unlike the others, so the host must know which that is.
    return not any(group["dampening"] for group, _ in _lacking_momentum(optimizer))


def _lacking_momentum(optimizer: Optimizer) -> list[tuple[dict[str, Any], Tensor]]:
    return [
        (group, param)
        for group in optimizer.param_groups
        for param in (group["params"] if group.get("momentum") else ())
        if param.grad is not None and optimizer.state.get(param, {}).get("momentum_buffer") is None
    ]


def hand_over(optimizer: Optimizer, leaves: Leaves) -> dict[str, Any]:
    """Takes what is pending, and returns the attributes that leave it to the optimizer's kernel."""
    # Its factor is only a float32, and would come too late for leaves that are still wide.
    if leaves._originals or any(x.itemsize > 4 for x in leaves._present.values()):
        leaves._apply_factor()
    # The kernel would leave a first momentum uninitialised if it skipped.
    for _, param in _lacking_momentum(optimizer):
        optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)
    attributes = _for_fused_kernels(leaves._factor, leaves._keep, leaves.device)
    leaves._call.keeps.append(leaves._keep)
    leaves._factor, leaves._keep = None, True
    return attributes


def _for_fused_kernels(
    factor: Factor | None, keep: Flag, device: torch.device
) -> dict[str, Tensor | None]:
    """Both must be float32. The kernels divide by the one, and skip if the other is exactly 1."""
    scale = None if factor is None else as_tensor(factor.value, device).reciprocal().float()
    return {
        "grad_scale": scale,
        "found_inf": move(~keep, device).float() if isinstance(keep, Tensor) else None,
    }
