"""`attach` and `Optimizer` behind one face, for what both promise."""

import pytest
import torch

import gradrail
from tests.support import tensor


def attached(params, tx, **options):
    optimizer = torch.optim.SGD(params, lr=1.0, **options)
    return optimizer, gradrail.attach(optimizer, tx(gradrail.chain()))


def fused(params, tx):
    return attached(params, tx, fused=True)


def ours(params, tx):
    optimizer = gradrail.Optimizer(params, tx(gradrail.sgd(1.0)))
    return optimizer, optimizer


# Each takes parameters, and a function from the optimizer's place in a chain to that chain. It
# returns plain SGD at a rate of 1, and what has the metrics.
either = pytest.mark.parametrize("make", [attached, ours])
any_of_three = pytest.mark.parametrize("make", [attached, fused, ours])


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def step(optimizer, grads, **extras):
    optimizer.zero_grad()
    for param, grad in grads.items():
        param.grad = tensor(grad, param.dtype)
    optimizer.step(**extras)
