"""Muon beside a plain float32 loop over the matrices."""

import torch
from torch import Tensor

import gradrail
from benchmarks.measure import Contender
from benchmarks.steps import RATE
from benchmarks.workloads import WORKLOADS, Shapes, parameters

# The shapes, and how many times as fast as the loop ours should be.
CASES = {"lora": (WORKLOADS["lora"], 2.0), "twelve of 256 x 1024": ([(256, 1024)] * 12, 1.2)}
_MOMENTUM = 0.95
_DECAY = 0.1


def contenders(shapes: Shapes) -> dict[str, Contender]:
    params = parameters(shapes)
    means = [torch.zeros_like(param) for param in params]

    @torch.no_grad()
    def loop() -> None:
        for param, mean in zip(params, means, strict=True):
            mean.lerp_(param.grad, 1 - _MOMENTUM)
            direction = _orthogonalized(param.grad.lerp(mean, _MOMENTUM))
            param.mul_(1 - RATE * _DECAY).sub_(direction, alpha=RATE)

    ours = gradrail.optim.Muon(params, RATE, _DECAY, _MOMENTUM)
    return {"ours": Contender(ours.step), "loop": Contender(loop)}


def _orthogonalized(wide: Tensor) -> Tensor:
    x = wide / wide.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
