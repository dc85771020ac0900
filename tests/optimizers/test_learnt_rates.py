"""Rates that a meta-learner has taken below 0, and schedules that return a tree of them."""

import pytest
import torch
from torch.func import grad, vmap

import gradrail
from gradrail import sgd
from tests.core.test_rule import custom
from tests.support import NAN, assert_close, assert_same, tensor

# Each makes an optimizer whose rate is `lr` at the first step.
WAYS = {
    "a tensor": lambda lr, **options: sgd(lr, **options),
    "a tree": lambda lr, **options: sgd({"w": lr}, **options),
    "a schedule": lambda lr, **options: sgd(lambda step: lr * (step + 1), **options),
    "a schedule of trees": lambda lr, **options: sgd(lambda step: {"w": lr + step}, **options),
    "a user's rule": lambda lr, **options: custom(
        lambda g, s, lr: (g * -lr, {}), hyperparameters={"lr": lr}, fuse=True, **options
    ),
}


def moved(tx, inplace=False):
    params = {"w": torch.zeros(())}
    return tx.step(params, {"w": tensor(2.0)}, tx.init(params), inplace=inplace)[0]["w"]


@pytest.mark.parametrize("name", WAYS)
def test_a_learnt_rate_below_0_is_used(name, route, inplace):
    lr = tensor(-0.5).requires_grad_()
    weight = moved(WAYS[name](lr, backend=route), inplace)
    assert (weight, torch.autograd.grad(weight, lr)[0]) == (1, -2)
    with torch.no_grad():  # as at test time
        assert moved(WAYS[name](lr, backend=route), inplace) == 1


@pytest.mark.parametrize("name", WAYS)
def test_it_is_used_under_torch_func_too(name, route):
    slope = grad(lambda lr: moved(WAYS[name](lr, backend=route)))
    assert slope(tensor(-0.5)) == -2
    assert torch.func.jacfwd(lambda lr: moved(WAYS[name](lr, backend=route)))(tensor(-0.5)) == -2
    assert_same(vmap(slope)(tensor([-0.5, 0.5])), tensor([-2.0, -2.0]))


def test_it_is_used_in_unroll():
    lr = tensor(-0.5).requires_grad_()
    total = gradrail.unroll(lambda x, index, lr: x + moved(sgd(lr * 1)), tensor(0.0), 4, lr)
    assert (total, torch.autograd.grad(total, lr)[0]) == (4, -8)


@pytest.mark.parametrize("name", WAYS)
@pytest.mark.parametrize("lr", [tensor(-0.5), tensor(NAN).requires_grad_()])
def test_a_constant_below_0_and_a_learnt_nan_are_refused(name, lr, inplace):
    with pytest.raises(ValueError, match=r"lr.* must be"):
        moved(WAYS[name](lr), inplace)


def test_a_learnt_limit_below_0_is_refused():
    with pytest.raises(ValueError, match="max_norm must be"):
        gradrail.clip_by_global_norm(tensor(-1.0).requires_grad_())


def trained(tx, inplace):
    params = {"body": [torch.zeros(2)], "head": torch.zeros(1)}
    state = tx.init(params)
    for _ in range(2):
        grads = {"body": [torch.ones(2)], "head": torch.ones(1)}
        params, state = tx.step(params, grads, state, inplace=inplace)
    return params


@pytest.mark.parametrize("body", [float, tensor, lambda x: [tensor([x, x])]])
def test_a_schedule_may_return_a_tree(route, inplace, body):
    def schedule(step):
        return {"body": body(1.0 + int(step)), "head": 0.25}

    expected = {"body": [tensor([-3.0, -3.0])], "head": tensor([-0.5])}
    assert_close(trained(sgd(schedule, backend=route), inplace), expected)


def test_under_optimizer_such_a_tree_is_multiplied_by_the_groups_rate():
    named = [(name, torch.zeros(1, requires_grad=True)) for name in ("body", "head")]
    tx = sgd(lambda step: {"body": 1.0 + step, "head": 0.25})
    optimizer = gradrail.Optimizer(named, tx, multipliers=["lr"])
    optimizer.param_groups[0]["lr"] = 2.0
    for _ in range(2):
        for _, param in named:
            param.grad = torch.ones(1)
        optimizer.step()
    assert [param.item() for _, param in named] == [-6, -1]


def test_a_schedules_tree_that_does_not_fit_names_the_leaf(inplace):
    with pytest.raises(ValueError, match=r"lr has no entry for the leaf at \['head'\]"):
        trained(sgd(lambda step: {"body": 1.0}), inplace)
