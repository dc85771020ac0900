"""What a parameter group sets is obeyed as its user meant it, or there is a word."""

import pytest
import torch
import torchopt

import gradrail
from gradrail import Optimizer, adam, adamw, sgd
from tests.interop.either import step, zeros


@pytest.mark.parametrize("when", [0, 1])
@pytest.mark.parametrize(
    ("tx", "key", "value"),
    [
        (adam(), "maximize", True),
        (adam(), "amsgrad", True),
        (adam(), "differentiable", True),
        (adam(weight_decay=0.1), "decoupled_weight_decay", True),
        (adamw(), "decoupled_weight_decay", False),
        (adam(), "lr_decay", 0.1),
        (sgd(0.1), "momentum", 0.9),
        (sgd(0.1, 0.9), "dampening", 0.5),
        (sgd(0.1, 0.9, nesterov=True), "nesterov", False),
        (sgd(0.1, lambda step: 0.9), "momentum", 0.0),
        (gradrail.muon(), "nesterov", False),
        (gradrail.muon(), "ns_steps", 3),
        (torchopt.adamw(weight_decay=0.1), "weight_decay", 0.0),
    ],
)
def test_an_option_that_is_not_obeyed_is_refused_whenever_it_is_set(tx, key, value, when):
    weight = zeros(1, 1)
    optimizer = Optimizer([weight], tx)
    for _ in range(when):
        step(optimizer, {weight: [[1.0]]})
    before = weight.item()
    optimizer.param_groups[0][key] = value
    for _ in range(2):
        with pytest.raises(ValueError, match=f"sets '{key}'"):
            step(optimizer, {weight: [[1.0]]})
    assert weight == before


@pytest.mark.parametrize(
    ("theirs", "tx"),
    [
        (torch.optim.AdamW, adamw()),
        (torch.optim.Adam, adam()),
        (lambda params: torch.optim.SGD(params, 1e-3), sgd(1.0)),
        (lambda params: torch.optim.SGD(params, 1.0), torchopt.sgd(1e-3)),
    ],
)
def test_the_groups_of_the_same_optimizer_of_torchs_are_accepted(theirs, tx):
    weight = zeros()
    step(Optimizer(theirs([weight]).param_groups, tx), {weight: 1.0})
    assert weight.item() == pytest.approx(-1e-3)


def test_betas_that_are_edited_in_place_are_obeyed():
    def trained(make):
        weight = zeros()
        optimizer = make([{"params": [weight], "betas": [0.9, 0.999]}])
        step(optimizer, {weight: 1.0})
        optimizer.param_groups[0]["betas"][0] = 0.0
        step(optimizer, {weight: -3.0})
        return weight.item()

    assert trained(lambda x: Optimizer(x, adam())) == pytest.approx(trained(torch.optim.Adam))
