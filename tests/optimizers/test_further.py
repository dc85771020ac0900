"""What each further optimizer gets from being a rule: fusion, derivatives and half precision."""

import optree
import pytest
import torch

import gradrail
from tests.support import assert_close, doubles, random_like

ADAMS = {"lr": 0.1, "betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0.1}
NUMBERS = {
    "adafactor": {"lr": 0.45, "beta2_decay": -0.7, "d": 1.1, "weight_decay": 0.1},
    "adagrad": {"lr": 0.1, "lr_decay": 0.1, "eps": 0.1, "weight_decay": 0.1},
    "adadelta": {"lr": 0.5, "rho": 0.5, "eps": 0.1, "weight_decay": 0.1},
    "adamax": ADAMS,
    "nadam": {**ADAMS, "momentum_decay": 0.5},
    "radam": ADAMS,
    "lamb": ADAMS,
    "lars": {"lr": 0.5, "trust_coefficient": 0.1, "eps": 0.1, "momentum": 0.5},
    "ademamix": {**ADAMS, "betas": (0.5, 0.9, 0.7), "alpha": 2.0},
    "adopt": {**ADAMS, "eps": 0.7, "lr": 0.2},
    "prodigy": {**ADAMS, "lr": 9.0, "estim_lr_coef": 2.0},
    "schedule_free_adamw": ADAMS,
}
every_optimizer = pytest.mark.parametrize("name", NUMBERS)


def problem(dtype):
    params = [torch.randn(shape).to(dtype) for shape in [(4, 3), (5,)]]
    return params, [random_like(params) for _ in range(8)]


@every_optimizer
def test_behind_a_guard_and_a_clip_a_step_is_one_call_of_the_kernel(name, taken):
    params, steps = problem(torch.float32)
    if name == "adafactor":  # which fuses only its vectors
        params, steps = params[1:], [grads[1:] for grads in steps]
    optimizer = gradrail.cautious(getattr(gradrail, name)(**NUMBERS[name]))
    tx = gradrail.chain(gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(1.0), optimizer)
    state = tx.init(params)
    for grads in steps:
        params, state = tx.step(params, grads, state)
    assert taken == {"programs": 1, "steps": len(steps)}


@every_optimizer
def test_each_hyperparameter_has_its_derivative(name):
    start, steps = problem(torch.float64)
    numbers, structure = optree.tree_flatten(NUMBERS[name])

    def trained(vector):
        tx, params = getattr(gradrail, name)(**structure.unflatten(vector.unbind())), start
        state = tx.init(params)
        for noise in steps:
            grads = [x + 0.3 * term for x, term in zip(params, noise, strict=True)]
            params, state = tx.step(params, grads, state, inplace=False)
        return sum(x.sin().sum() for x in params)

    vector = torch.tensor(numbers, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(trained, vector)
    assert torch.autograd.grad(trained(vector), vector)[0].ne(0).all()


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_updates_are_the_wide_ones_rounded(name, dtype, route):
    params, steps = problem(dtype)
    tx, wide = (getattr(gradrail, name)(**NUMBERS[name], backend=x) for x in (route, "per_leaf"))
    exact = list(map(doubles, params))
    state, other = tx.init(params), wide.init(exact)
    for grads in steps:
        grads = [x * 1e4 for x in grads]  # whose squares are out of fp16's range
        expected, other = wide.update(list(map(doubles, grads)), other, exact)
        updates, state = tx.update(grads, state, params)
        info = torch.finfo(dtype)
        assert_close(list(map(doubles, updates)), expected, rtol=info.eps, atol=1e-6)
