"""The `grad_scale` and `found_inf` of a torch optimizer.

A `GradScaler` sets them on one that says it can take them. torch's fused kernels divide by the
first and skip on the second. The same two can carry a clip's factor and a skip, so that the host
need not look at either.
"""

from __future__ import annotations

import inspect
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, Optimizer

from gradrail._base.devices import is_accelerator
from gradrail._base.numbers import Flag, Number, as_tensor, move
from gradrail._base.torch_internals import is_eager
from gradrail._base.trees import Path
from gradrail._rule.context import Context, Flow
from gradrail._rule.stage import Stage, Stateless
from gradrail._targets.norm import Factor
from gradrail._tensors.call import Call
from gradrail._tensors.origin import Settings
from gradrail._tensors.tensors import Tensors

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

    def overflowed(self, grads: Tensors, sees_all: bool, group: Any) -> Flag:
        """Unless the scaler `sees_all` the gradients, one that it has not seen may be bad."""
        found = self.found_inf
        if not sees_all and found is not None:
            return ~grads.measured("tree", Settings(process_group=group), with_slope=False).finite
        return found.reshape(()) != 0 if isinstance(found, Tensor) else bool(found)


class _ScalersStage(Stateless):
    """A part of a step that a scaler asks for. It has no state, and reads the call's `given`."""

    settings = Settings(any_shard=True)

    def given(self, context: Context) -> Any:
        return context.read(self, _read_given)[0]


def _read_given(stage: Stage, call: Call, *_: Any) -> list[Any]:
    return [call.given[stage.name]]


class Unscale(_ScalersStage):
    """Multiplies by the inverse of the scale.

    Args:
        stays_wide: Whether later stages get the results in float32, so that no small one is lost.
    """

    name = "unscale"

    def __init__(self, stays_wide: bool) -> None:
        self._stays_wide = stays_wide

    def signature(self) -> tuple[Hashable, ...]:
        return *super().signature(), self._stays_wide

    def apply(self, context: Context, flow: Flow, path: Path) -> Flow:
        updates = flow.updates.unrounded() if self._stays_wide else flow.updates
        context.seen |= updates.leaves
        factor = Factor(self.given(context), 1.0, True)
        return flow.with_updates(updates.scaled(factor, "tree", self.settings))


class Withhold(_ScalersStage):
    """Withholds a step that has overflowed."""

    name = "withhold"

    def apply(self, context: Context, flow: Flow, path: Path) -> Flow:
        context.seen |= flow.updates.leaves
        return flow.with_updates(flow.updates, flow.presence.unless_not(self.given(context)))


def take(optimizer: Any) -> dict[str, Any]:
    """Removes the scaler's attributes. It deletes them after a step, but not after a failed one."""
    attributes = vars(optimizer)
    return {name: attributes.pop(name) for name in _ATTRIBUTES if name in attributes}


def scaling_in(taken: dict[str, Any]) -> Scaling | None:
    scale, found = taken.get("grad_scale"), taken.get("found_inf")
    return None if scale is None and found is None else Scaling(scale, found)


def takes_a_factor(optimizer: Optimizer, params: list[Tensor]) -> bool:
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


def hand_over(optimizer: Optimizer, factor: Number | None, keep: Flag) -> dict[str, Any]:
    """The attributes that leave a factor and a skip to the optimizer's kernel.

    Both must be float32. The kernel divides by the one, and skips if the other is exactly 1.
    """
    # It would leave a first momentum uninitialised if it skipped.
    for _, param in _lacking_momentum(optimizer):
        optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)
    device = next(x for group in optimizer.param_groups for x in group["params"]).device
    return {
        "grad_scale": None if factor is None else as_tensor(factor, device).reciprocal().float(),
        "found_inf": move(~keep, device).float() if isinstance(keep, Tensor) else None,
    }
