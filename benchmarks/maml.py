"""A whole outer step of MAML on sine waves (Finn et al. 2017), with maml-mlp as the model."""

from collections.abc import Callable
from typing import Any

import torch
import torchopt
from torch import Tensor
from torch.nn.functional import linear, mse_loss

import gradrail
from benchmarks.contenders import guarded_clip
from benchmarks.inner_loops import RATE, STEPS
from benchmarks.measure import Contender
from benchmarks.workloads import WORKLOADS

TASKS = 4
POINTS = 10

# From the parameters, the gradients and a state, to the next parameters and state.
Step = Callable[[Any, Any, Any], tuple[Any, Any]]


def _loss(params: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
    hidden = linear(linear(x, *params[:2]).relu(), *params[2:4]).relu()
    return mse_loss(linear(hidden, *params[4:]), y)


def _outer_step(init: Callable[[Any], Any], step: Step, outer: Callable[..., Any]) -> Contender:
    torch.manual_seed(0)
    first = [(torch.randn(shape) * 0.1).requires_grad_() for shape in WORKLOADS["maml-mlp"]]
    optimizer = outer(first, lr=1e-6)
    points = torch.rand(TASKS, 2, POINTS, 1) * 10 - 5
    tasks = [(x, (x + phase).sin()) for x, phase in zip(points, torch.rand(TASKS), strict=True)]

    def call() -> None:
        optimizer.zero_grad()
        for x, y in tasks:
            params, state = first, init(first)
            for _ in range(STEPS):
                grads = torch.autograd.grad(_loss(params, x[0], y[0]), params, create_graph=True)
                params, state = step(params, list(grads), state)
            _loss(params, x[1], y[1]).backward()
        optimizer.step()

    return Contender(call)


def contenders(name: str) -> dict[str, Contender]:
    """With `sgd` or `adam` in the inner loop. Only ours has a guard and a clip."""
    options = {"eps_root": 1e-8} if name == "adam" else {}  # or torchopt's slope at 0 is NaN
    ours = guarded_clip(1.0).chain(getattr(gradrail, name)(RATE, **options))
    theirs = getattr(torchopt, name)(RATE, **options)

    def our_step(params: Any, grads: Any, state: Any) -> tuple[Any, Any]:
        return ours.step(params, grads, state, inplace=False)

    def their_step(params: Any, grads: Any, state: Any) -> tuple[Any, Any]:
        updates, state = theirs.update(grads, state, inplace=False)
        return torchopt.apply_updates(params, updates, inplace=False), state

    return {
        "ours": _outer_step(ours.init, our_step, gradrail.optim.Adam),
        "torchopt": _outer_step(theirs.init, their_step, torchopt.Adam),
    }
