"""The average of the weights, and the weights to evaluate."""

import contextlib
import re
from collections import OrderedDict

import pytest
import torch
import torchopt

import gradrail
from gradrail import average_params, chain, eval_params, sgd
from tests.optim.twins import advance, parameters
from tests.support import NAN, assert_close, assert_same, copy, tensor


def test_it_is_torchs_moving_average_and_a_skip_leaves_it_alone(route, inplace):
    model = torch.nn.Linear(3, 2).double()
    average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.8)
    peer = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=average)
    peer.update_parameters(model)
    tx = chain(gradrail.skip_nonfinite(), gradrail.adam(0.1), average_params(0.8, backend=route))
    params = copy(model.state_dict())
    state = tx.init(params)
    for size in (1.0, NAN, 2.0, 3.0):
        grads = OrderedDict((key, torch.randn_like(x) * size) for key, x in params.items())
        params, state = tx.step(params, grads, state, inplace=inplace)
        if size > 0:
            model.load_state_dict(params)
            peer.update_parameters(model)
    assert_close(dict(eval_params(state, params)), dict(peer.module.state_dict()))


def test_beside_bf16_weights_it_moves_by_less_than_their_spacing():
    tx, params = chain(sgd(1.0), average_params()), [torch.ones(1, dtype=torch.bfloat16)]
    state = tx.init(params)
    for step in range(500):
        params, state = tx.step(params, [tensor([-float(step == 0)], torch.bfloat16)], state)
    assert_same(eval_params(state, params), [tensor([2 - 0.999**500], torch.bfloat16)])


def test_it_adds_no_pass():
    params, tx = [torch.ones(9)], chain(gradrail.clip_by_global_norm(1.0), gradrail.adamw())
    reports = [gradrail.backend_report(params, x) for x in (tx, tx.chain(average_params()))]
    assert all(re.fullmatch("fused.*; 2 passes", report["fusion"]) for report in reports)


def test_leaves_go_by_key_and_may_be_frozen_or_tied():
    frozen, tied = torch.ones(1), torch.zeros(1)
    params = OrderedDict(a=frozen, b=tied, c=tied)
    freeze = gradrail.freeze(lambda path, leaf: path == ("a",))
    tx = chain(freeze, sgd(1.0), average_params(0.75))
    _, state = tx.step(params, OrderedDict((k, tensor([4.0])) for k in params), tx.init(params))
    found = eval_params(state, OrderedDict(b=tied, c=tied, a=frozen))
    assert list(found.items()) == [("b", -1), ("c", -1), ("a", 1)]


@pytest.mark.parametrize("optimizer", [sgd(1.0), torchopt.sgd(1.0)])
def test_a_groups_rate_comes_before_it(optimizer):
    weight = torch.zeros(1, requires_grad=True)
    tx = chain(gradrail.skip_nonfinite(), optimizer, average_params(0.5))
    optimizer = gradrail.Optimizer([{"params": [weight], "lr": 0.5}], tx, multipliers=["lr"])
    weight.grad = tensor([4.0])
    optimizer.step()
    with optimizer.evaluating():
        assert weight == -1
    assert weight == -2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_after_evaluating_the_run_goes_on_bit_for_bit(dtype):
    params, unbroken = parameters(dtype), parameters(dtype)
    optimizer, other = (
        gradrail.optim.ScheduleFreeAdamW(x, 0.5, weights="nearest") for x in (params, unbroken)
    )
    advance(other, range(8))
    with optimizer.evaluating():
        assert_same(params, parameters(dtype))
    advance(optimizer, range(4))
    # The paper's y = (1 - beta) * z + beta * x, solved for x.
    expected = [((y - 0.1 * optimizer.state[y]["z"]) / 0.9).to(dtype) for y in params]
    with optimizer.evaluating(), optimizer.evaluating():
        assert_close(params, expected)
    with pytest.raises(RuntimeError, match="would be undone"), optimizer.evaluating():
        optimizer.step()
    advance(optimizer, range(4, 8))
    assert_same(params, unbroken)


def test_evaluating_may_begin_in_inference_mode_and_end_outside_it():
    params = parameters()
    optimizer = gradrail.Optimizer(params, chain(sgd(1.0), average_params(1.0)))
    advance(optimizer, range(3))
    trained = copy(params)
    with contextlib.ExitStack() as stack:
        with torch.inference_mode():
            stack.enter_context(optimizer.evaluating())
        assert_same(params, parameters())
    assert_same(params, trained)


@pytest.mark.parametrize("make", [gradrail.schedule_free_adamw, gradrail.prodigy])
def test_weights_may_be_loaded_between_init_and_the_first_step(make):
    params, expected = parameters(), parameters()
    late = [torch.nn.Parameter(torch.zeros_like(param)) for param in params]
    optimizer = gradrail.Optimizer(late, make())
    for target, source in zip(late, params, strict=True):
        target.data.copy_(source)
    advance(optimizer, range(5))
    advance(gradrail.Optimizer(expected, make()), range(5))
    assert_same(late, expected)


def test_mistakes_are_named():
    params = [torch.zeros(2)]
    with pytest.raises(ValueError, match="no average of the weights"):
        eval_params(sgd(1.0).init(params), params)
    with pytest.raises(ValueError, match=r"params\[0\] has shape \(3,\)"):
        eval_params(average_params().init(params), [torch.zeros(3)])
    for optimizer in (sgd(1.0), torchopt.sgd(1.0)):
        with pytest.raises(ValueError, match="average_params must see the updates"):
            chain(average_params(), optimizer).init(params)
    with pytest.raises(ValueError, match="average_params must follow the optimizer"):
        gradrail.attach(torch.optim.SGD(params), average_params())
