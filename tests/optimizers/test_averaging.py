"""The average of the weights, and the weights to evaluate."""

import contextlib
import re
from collections import OrderedDict

import pytest
import torch
import torchopt

import gradrail
from gradrail import average_params, chain, eval_params, sgd
from tests.optim.test_checkpoints import by_distributed_checkpoint, by_pickle, by_state_dict
from tests.optim.twins import advance, parameters, params_of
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
    optimizer, other = (gradrail.optim.ScheduleFreeAdamW(x, 0.5) for x in (params, unbroken))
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


def a_weight(value=0.0):
    return torch.full((1,), value, requires_grad=True)


def descend(optimizer, steps, params=None):
    for _ in range(steps):
        optimizer.zero_grad()
        sum(params or params_of(optimizer)).backward()
        optimizer.step()


def evaluated(optimizer):
    with optimizer.evaluating():
        return [param.item() for param in params_of(optimizer)]


@pytest.mark.parametrize("first", [0.0, NAN])
def test_it_starts_from_the_weights_at_its_first_step(route, first):
    params = [a_weight(first), a_weight(first)]
    optimizer = gradrail.Optimizer(params, chain(sgd(0.1), average_params(0.999, backend=route)))
    for param in params:
        param.data.fill_(5)
    assert evaluated(optimizer) == [5, 5]
    descend(optimizer, 1, params[:1])
    assert evaluated(optimizer) == pytest.approx([4.9999, 5], abs=1e-6)


def test_that_of_a_leaf_without_gradients_converges_to_the_leaf(route):
    params = [a_weight(), a_weight()]
    optimizer = gradrail.Optimizer(params, chain(sgd(1.0), average_params(0.9, backend=route)))
    expected = 0.0
    for count, moves in [(5, True), (3, False), (2, True), (200, False)]:
        for _ in range(count):
            descend(optimizer, 1, params if moves else params[1:])
            expected = 0.9 * expected + 0.1 * params[0].item()
        assert evaluated(optimizer)[0] == pytest.approx(expected, rel=1e-6)


def test_schedule_free_weighs_each_step_by_its_own_rate(route):
    """With gradients of 1, the latest weight falls by the rate."""
    rates = torch.arange(1, 11, dtype=torch.float64) / 100
    expected = (rates**2 * -rates.cumsum(0)).sum() / (rates**2).sum()
    for options in [{"lr": lambda step: (step + 1) / 100}, {"lr": 0.1, "warmup_steps": 10}]:
        tx = gradrail.schedule_free_adamw(**options, backend=route)
        descend(optimizer := gradrail.Optimizer([a_weight()], tx), 10)
        assert evaluated(optimizer) == pytest.approx([expected.item()], rel=1e-5)


AVERAGING = {
    "schedule-free": lambda params: gradrail.optim.ScheduleFreeAdamW(params, 0.5),
    "moving": lambda params: gradrail.Optimizer(params, chain(sgd(0.5), average_params(0.8))),
}
averaging = pytest.mark.parametrize("make", AVERAGING.values(), ids=AVERAGING)


@averaging
def test_eval_and_train_may_each_be_called_twice(make):
    optimizer = make(params := parameters(torch.bfloat16))
    advance(optimizer, range(4))
    trained = copy(params)
    with optimizer.evaluating():
        averages = copy(params)
    assert not torch.equal(averages[0], trained[0])
    for switch, expected in [(optimizer.eval, averages), (optimizer.train, trained)] * 2:
        for _ in range(2):
            switch()
            assert_same(params, expected)
    optimizer.eval()
    with optimizer.evaluating():
        pass
    assert_same(params, averages)


def test_without_an_average_they_do_nothing():
    optimizer = gradrail.optim.SGD([weight := a_weight()], 1.0)
    optimizer.eval()
    descend(optimizer, 1)
    optimizer.train()
    assert evaluated(optimizer) == [weight] == [-1]


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)|TypedStorage")
@averaging
@pytest.mark.parametrize("carry", [by_state_dict, by_distributed_checkpoint, by_pickle])
@pytest.mark.parametrize("mode", ["eval", "train"])
def test_a_checkpoint_from_either_mode_goes_on_as_the_unbroken_run(make, carry, mode, tmp_path):
    unbroken, first = (make(parameters(torch.float32)) for _ in range(2))
    advance(unbroken, range(8))
    advance(first, range(4))
    getattr(first, mode)()
    second = make(params_of(first))
    second = carry(first, second, tmp_path) or second
    if mode == "eval":
        with pytest.raises(RuntimeError, match=r"optimizer\.train\(\)"):
            second.step()
        second.train()
    advance(second, range(4, 8))
    for optimizer in (second, unbroken):
        optimizer.eval()
    # A distributed checkpoint does not hold the training weights that can be computed.
    is_computed = (carry, mode) == (by_distributed_checkpoint, "eval") and len(second.defaults) > 2
    (assert_close if is_computed else assert_same)(params_of(second), params_of(unbroken))


@averaging
@pytest.mark.parametrize("loads_the_model", [False, True])
def test_loading_in_eval_mode_never_leaves_the_average_to_train_on(make, loads_the_model):
    optimizer = make([weight := a_weight()])
    descend(optimizer, 3)
    saved, earlier = copy(optimizer.state_dict()), weight.item()
    descend(optimizer, 3)
    later = weight.item()
    optimizer.eval()
    if loads_the_model:
        weight.data.fill_(earlier)
    optimizer.load_state_dict(saved)
    optimizer.train()
    assert weight.item() == (earlier if loads_the_model else later)


@averaging
def test_a_state_from_before_the_first_step_holds_no_graph(make):
    optimizer = make([a_weight()])
    optimizer.eval()
    optimizer.add_param_group({"params": [a_weight()]})
    entries = [x for own in optimizer.state_dict()["state"].values() for x in own.values()]
    assert not any(x.requires_grad for x in entries if isinstance(x, torch.Tensor))


@averaging
def test_a_model_on_the_meta_device_loads_in_eval_mode(make):
    optimizer = make([weight := torch.ones(3, device="meta", requires_grad=True)])
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    optimizer.eval()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.train()
    optimizer.step()
    assert optimizer.state[weight]
