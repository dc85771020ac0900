"""An argument that is a number, a 0-d tensor or a schedule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradrail._base import checks
from gradrail._base.numbers import INF, Number, as_tensor
from gradrail._base.torch_internals import LAZY_DEVICES, needs_grad, require

Schedulable: TypeAlias = float | Tensor | Callable[[Tensor], float | Tensor]


class Hyperparameter:
    """One that lies in `[low, high]`.

    Attributes:
        varies: Whether it is a tensor or a schedule, whose value is only known at each step.
    """

    def __init__(self, name: str, given: Schedulable, low: float = 0.0, high: float = INF) -> None:
        self.name, self._low, self._high = name, low, high
        self.varies = isinstance(given, Tensor) or callable(given)
        self.given: Any = given if self.varies else checks.real(name, given, low, high)
        if isinstance(given, Tensor):
            self._check_form(given)
            known = checks.known_now(given)
            if known is not None:
                checks.real(name, known, low, high)

    def at(self, step: Number, device: torch.device, on_host: bool) -> Number:
        """The checked value after `step` applied steps, as a float if that is free."""
        value = self.given
        if not self.varies:
            return value
        if not isinstance(value, Tensor):
            # As in torchopt, a schedule always gets an int64 tensor.
            count = step if isinstance(step, Tensor) else torch.full((), int(step), device="cpu")
            value = value(count)
        if not isinstance(value, Tensor):
            return checks.real(self.name, value, self._low, self._high)
        self._check_form(value)
        if on_host and value.is_cpu:
            number = checks.real(self.name, value.item(), self._low, self._high)
            return as_tensor(value, device) if needs_grad(value) else number
        value = as_tensor(value, device)
        if device.type in LAZY_DEVICES:  # an assert would stall these
            return value.clamp(self._low, self._high)
        within = value >= self._low
        require(
            within if self._high == INF else within & (value <= self._high),
            f"{self.name} must be between {self._low:g} and {self._high:g}.",
        )
        return value

    def _check_form(self, value: Tensor) -> None:
        if value.dim() != 0:
            raise ValueError(
                f"{self.name} must be a 0-d tensor, but has shape {tuple(value.shape)}; "
                f"use .reshape(()) on a single value."
            )
        if value.is_complex() or value.dtype == torch.bool:
            raise TypeError(f"{self.name} must be a real number, not {value.dtype}.")
