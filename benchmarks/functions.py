"""Rules with a transcendental function, and the same formulas as torch operations."""

from collections.abc import Callable
from typing import Any

import torch

import gradrail
from benchmarks.measure import Contender
from benchmarks.steps import RATE
from benchmarks.workloads import Shapes, parameters

# Each takes the gradients and their moving mean, as tensors or as `Leaves`.
FORMULAS: dict[str, Callable[[Any, Any], Any]] = {
    "exp": lambda grads, mean: mean * (-grads.abs()).exp(),
    "log": lambda grads, mean: mean * (grads.abs() + 1).log(),
    "tanh": lambda grads, mean: mean.tanh(),
    "atan2": lambda grads, mean: torch.atan2(mean, grads.abs()),
}


@gradrail.factory
def through(formula: Callable[[Any, Any], Any]) -> gradrail.Rule:
    def apply(grads: gradrail.Leaves, state: dict[str, Any]) -> Any:
        mean = state["mean"].lerp(grads, 0.1)
        return formula(grads, mean) * -RATE, {"mean": mean}

    return gradrail.Rule(lambda params: {"mean": params.zeros()}, apply, fuse=True)


def contenders(name: str, shapes: Shapes) -> dict[str, Contender]:
    formula = FORMULAS[name]
    params = parameters(shapes)
    means = [torch.zeros_like(param) for param in params]

    @torch.no_grad()
    def in_torch() -> None:
        for param, mean in zip(params, means, strict=True):
            param.add_(formula(param.grad, mean.lerp_(param.grad, 0.1)), alpha=-RATE)

    ours = gradrail.Optimizer(params, through(formula))
    return {"ours": Contender(ours.step), "torch": Contender(in_torch)}
