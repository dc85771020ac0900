"""What the trainers log of one of gradrail's optimizers."""

from __future__ import annotations

from typing import Any

from gradrail._torch.optimizer import Optimizer
from gradrail.optim._base import TorchClass


def rates_of(optimizer: Any) -> dict[str, float]:
    """Those of a class's next step: the first group's, and each group's if they differ."""
    rates = optimizer.rates() if isinstance(optimizer, TorchClass) else []
    found = {"learning_rate": rates[0]} if rates else {}
    if len(set(rates)) > 1:
        found |= {f"learning_rate/group_{index}": rate for index, rate in enumerate(rates)}
    return found


def metrics_of(optimizer: Any) -> dict[str, Any]:
    return optimizer.metrics() if isinstance(optimizer, Optimizer) else {}
