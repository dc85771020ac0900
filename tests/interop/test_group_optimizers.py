"""Groups with an `"optimizer"` of their own, or with other numbers in the same one."""

import copy as copying

import pytest
import torch
from torch.optim import lr_scheduler

import gradrail
from gradrail import Optimizer, adam, adamw, chain, sgd
from tests.interop.either import step, zeros
from tests.interop.test_optimizer import BATCHES, SCHEDULE, fit, guarded, saved_and_loaded
from tests.support import NAN, assert_close, assert_same, mlp, tensor


def two_groups(model, first, second):
    matrices = {"params": [model[0].weight, model[2].weight], "name": "matrices", **first}
    return [matrices, {"params": [model[0].bias, model[2].bias], "name": "vectors", **second}]


def mixed(model, order=1, rate=0.01):
    groups = two_groups(model, {"optimizer": gradrail.muon(0.02)}, {"optimizer": adamw(rate)})
    return Optimizer(groups[::order], guarded(chain()))


def test_muon_beside_adamw_has_real_rates_behind_one_clip_and_skip(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    model, other = mlp(torch.float64), mlp(torch.float64)
    optimizer, (first, second) = mixed(model), two_groups(other, {}, {})
    peers = [torch.optim.Muon([first], 0.02), torch.optim.AdamW([second], 0.01)]
    schedulers = [lr_scheduler.ExponentialLR(each, 0.8) for each in (optimizer, *peers)]
    assert schedulers[0].get_last_lr() == [0.02, 0.01]
    fit(model, optimizer, [BATCHES[0] * NAN, *BATCHES[:1]])
    for count, x in enumerate(BATCHES):
        other.zero_grad()
        other(x.double()).float().square().mean().backward()
        torch.nn.utils.clip_grad_norm_(other.parameters(), 0.5)
        for peer in peers:
            peer.step()
        fit(model, optimizer, [x] * bool(count))
        for scheduler in schedulers:
            scheduler.step()
    assert_close(list(model.parameters()), list(other.parameters()), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (adam, torch.optim.Adam, {"betas": (0.5, 0.6), "eps": 0.1}),
        (
            lambda **x: sgd(1e-3, 0.9, **x),
            lambda x: torch.optim.SGD(x, 1e-3, 0.9),
            {"momentum": 0.2},
        ),
        (gradrail.rmsprop, torch.optim.RMSprop, {"alpha": 0.5, "eps": 0.1}),
    ],
)
def test_groups_may_differ_in_any_number(backend, ours, theirs, options):
    model, other = mlp(), mlp()
    optimizer = Optimizer(two_groups(model, options, {}), guarded(ours(backend=backend)))
    expected = fit(other, theirs(two_groups(other, options, {})), BATCHES)
    assert_close(fit(model, optimizer, BATCHES), expected, rtol=1e-4, atol=1e-5)


def test_one_optimizer_in_two_groups_serves_each_alone():
    first, second, own = zeros(), zeros(), gradrail.clip_by_global_norm(1.0).chain(sgd(1.0))
    groups = [
        {"params": [first], "optimizer": own},
        {"params": [second], "optimizer": own, "lr": 2},
    ]
    step(Optimizer(groups, chain()), {first: 3.0, second: 4.0})
    assert (first, second) == (-1, -2)


@pytest.mark.parametrize("wrap", [chain, gradrail.skip_nonfinite, gradrail.skip_nonfinite().chain])
def test_states_stay_with_their_parameters_as_groups_come_and_go(wrap):
    a, b, c = zeros(), zeros(), zeros()
    optimizer = Optimizer([a], wrap(sgd(1.0, 0.5)))
    step(optimizer, {a: 4.0})
    for param, factor in [(b, lambda step: 1.0 + step), (c, 10.0)]:
        own = gradrail.trace(0.5).chain(gradrail.scale(factor))
        optimizer.add_param_group({"params": [param], "optimizer": own})
    step(optimizer, {a: 0.0, b: 4.0, c: 4.0})
    assert (a, b, c) == (-4 - 2, -4, -40)
    optimizer.param_groups.reverse()
    del optimizer.param_groups[0]
    step(optimizer, {a: 0.0, b: 0.0})
    assert (a, b) == (-4 - 2 - 1, -4 - 2 * (2 + 2))
    del optimizer.param_groups[0]
    step(optimizer, {a: 0.0})
    assert a == -7.5


def with_a_before(params, tx):
    return gradrail.optim.AdamW(params, before=tx)


def with_a_group(params, tx):
    return Optimizer([{"params": params, "optimizer": adamw()}], tx)


@pytest.mark.parametrize("make", [with_a_before, with_a_group])
def test_the_optimizer_never_moves_on_the_zeros_of_a_skipped_step(make):
    weight = zeros()
    optimizer = make([weight], gradrail.skip_nonfinite(gradrail.clip_by_value(1.0)))
    for grad in (1.0, NAN):
        step(optimizer, {weight: grad})
        assert (weight.item(), optimizer.stepped) == (pytest.approx(-1e-3), grad == 1)
    weight = zeros()
    optimizer = make([weight], gradrail.accumulate(chain(), 2))
    for _ in range(3):
        step(optimizer, {weight: 1.0})
    assert weight.item() == pytest.approx(-1e-3)
    weight = zeros()
    optimizer = make([weight], chain())
    gradrail.attach(optimizer, gradrail.accumulate(chain(), 2))
    for _ in range(3):
        step(optimizer, {weight: 1.0})
    assert weight.item() == pytest.approx(-1e-3)


def test_another_optimizer_for_a_group_starts_afresh():
    weight = zeros()
    optimizer = Optimizer([{"params": [weight], "optimizer": sgd(1.0, 0.5)}], chain())
    step(optimizer, {weight: 4.0})
    optimizer.param_groups[0]["optimizer"] = sgd(1.0, 0.5)
    step(optimizer, {weight: 1.0})
    assert weight == -5


@pytest.mark.parametrize("way", ["state_dict", "in another order", "copy"])
def test_it_resumes_bit_for_bit(way):
    model, other = mlp(), mlp()
    optimizer = mixed(model, rate=SCHEDULE)
    optimizer.param_groups[0]["lr"] = 0.05
    fit(model, optimizer, BATCHES[:5])
    if way == "copy":
        other, resumed = copying.deepcopy((model, optimizer))
    else:
        resumed = mixed(other, 1 if way == "state_dict" else -1, SCHEDULE)
        other.load_state_dict(model.state_dict())
        resumed.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    # In another order, the norm is rounded otherwise.
    compare = assert_close if way == "in another order" else assert_same
    compare(fit(other, resumed, BATCHES[5:]), fit(model, optimizer, BATCHES[5:]))


def test_a_groups_value_is_not_loaded_as_a_multiplier():
    with pytest.raises(ValueError, match="lr is a value, but for this tx"):
        mixed(mlp(), rate=SCHEDULE).load_state_dict(mixed(mlp()).state_dict())


SHARED_RATE = gradrail.scale_by_learning_rate(1.0)


@pytest.mark.parametrize(
    ("first", "second", "error", "message"),
    [
        ({"optimizer": adam()}, {}, ValueError, "group 1 has no 'optimizer' and tx has no rate"),
        ({"optimizer": adam}, {}, TypeError, "'optimizer' is the function adam"),
        (
            {"optimizer": adam()},
            {"optimizer": sgd(1.0), "betas": (0.5, 0.5)},
            ValueError,
            "'betas'",
        ),
        ({"optimizer": adam()}, {"optimizer": gradrail.muon()}, ValueError, "Muon is for matrices"),
        (
            {"optimizer": chain(SHARED_RATE), "lr": 2.0},
            {"optimizer": chain(SHARED_RATE)},
            ValueError,
            "call its factory once for each",
        ),
    ],
)
def test_mistakes_are_refused(first, second, error, message):
    with pytest.raises(error, match=message):
        Optimizer(two_groups(mlp(), first, second), gradrail.clip_by_global_norm(1.0))


def test_a_label_under_that_key_is_only_a_label():
    weight = zeros()
    optimizer = Optimizer([{"params": [weight], "optimizer": "sgd"}], sgd(1.0))
    optimizer.load_state_dict(optimizer.state_dict())
    step(optimizer, {weight: 1.0})
    assert (weight, optimizer.param_groups[0]["optimizer"]) == (tensor(-1.0), "sgd")
