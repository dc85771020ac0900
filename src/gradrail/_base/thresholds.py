"""A limit given as a number, a 0-d tensor or a schedule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradrail._base import checks
from gradrail._base.numbers import INF, Number, as_tensor
from gradrail._base.torch_internals import LAZY_DEVICES, is_eager, needs_grad, require

ThresholdLike: TypeAlias = float | Tensor | Callable[[Tensor], "float | Tensor"]


def call_schedule(schedule: Callable[[Tensor], Any], step: Number) -> Any:
    """A schedule's value. Like torchopt, this always hands it an int64 tensor."""
    if not isinstance(step, Tensor):
        step = torch.full((), step, dtype=torch.int64, device="cpu")
    return schedule(step)


class Threshold:
    """A checked threshold, no lower than `least`.

    Attributes:
        varies: Whether it is a tensor or a schedule, whose value is only known at each step.
        initial: Its value now, if the host can tell at no cost.
    """

    def __init__(self, name: str, given: ThresholdLike, least: float = 0.0) -> None:
        self.name, self.least = name, least
        self.varies = isinstance(given, Tensor) or callable(given)
        self.given: Any = given if self.varies else checks.real(name, given, least)
        self.initial: Any = None if self.varies else self.given
        if isinstance(given, Tensor):
            self._check_form(given)
            if type(given) in (Tensor, torch.nn.Parameter) and given.is_cpu and is_eager():
                self.initial = checks.real(name, given.item(), least)

    def at(self, step: Number, device: torch.device, host: bool) -> Number:
        """The value after `step` applied steps: a float where `host` allows reading a tensor."""
        if not self.varies:
            return self.given
        value = self.given if isinstance(self.given, Tensor) else call_schedule(self.given, step)
        if not isinstance(value, Tensor):
            return checks.real(self.name, value, self.least)
        self._check_form(value)
        if host and value.is_cpu:
            number = checks.real(self.name, value.item(), self.least)
            return as_tensor(value, device) if needs_grad(value) else number
        value = as_tensor(value, device)
        if device.type in LAZY_DEVICES:  # an assert would stall these
            return value.clamp(min=self.least)
        message = f"{self.name} must be between {self.least:g} and {INF:g}."
        require(value >= self.least, message)
        return value

    def _check_form(self, value: Tensor) -> None:
        if value.dim() != 0:
            raise ValueError(
                f"{self.name} must be a 0-d tensor, but has shape {tuple(value.shape)}; "
                f"use .reshape(()) on a single value."
            )
        if value.is_complex() or value.dtype == torch.bool:
            raise TypeError(f"{self.name} must be a real number, not {value.dtype}.")
