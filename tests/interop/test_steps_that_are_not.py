"""torch's priming step, a scaler's overflows, and whether a step was applied."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import gradrail
from gradrail import accumulate, chain, clip_by_global_norm, monitor, skip_nonfinite
from tests.interop.either import any_of_three, either, step, zeros
from tests.interop.test_attach import BATCHES, fit, guarded
from tests.support import INF, NAN, assert_close, assert_same, mlp, tensor


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)|TypedStorage")
@pytest.mark.parametrize("kind", ["attach", "Optimizer"])
def test_a_run_resumes_through_distributed_checkpoint_in_mid_accumulation(tmp_path, kind):
    def start():
        model = mlp()
        if kind == "Optimizer":
            tx = accumulate(guarded().chain(gradrail.adam()), 2)
            return model, gradrail.Optimizer(model.named_parameters(), tx), None
        optimizer = torch.optim.Adam(model.parameters())
        return model, optimizer, gradrail.attach(optimizer, accumulate(guarded(), 2), model=model)

    def state_of(model, optimizer, handle):
        own = {"gradrail": handle.state_dict()} if handle else {}
        return {"m": model.state_dict(), "o": get_optimizer_state_dict(model, optimizer), **own}

    unbroken, (model, optimizer, handle) = start(), start()
    fit(*unbroken[:2], BATCHES[:3])
    dcp.save(state_of(*unbroken), checkpoint_id=tmp_path)
    loaded = state_of(model, optimizer, handle)
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, optimizer, loaded["o"])
    if handle:
        handle.load_state_dict(loaded["gradrail"])
    assert_same(fit(model, optimizer, BATCHES[3:]), fit(*unbroken[:2], BATCHES[3:]))


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)|TypedStorage")
def test_a_distributed_checkpoint_without_the_names_loads_partially(tmp_path):
    def start():
        model = mlp()
        optimizer = torch.optim.SGD(model.named_parameters())
        return model, optimizer, gradrail.attach(optimizer, accumulate(guarded(), 2))

    first, handle = start(), start()[2]
    fit(*first[:2], BATCHES[:1])
    saved, loaded = first[2].state_dict(), handle.state_dict()
    dcp.save({key: saved[key] for key in ("version", "state")}, checkpoint_id=tmp_path)
    dcp.load(
        loaded, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True)
    )
    handle.load_state_dict(loaded)
    assert_same(handle.state_dict()["state"]["means/0"], saved["state"]["means/0"])


@either
@pytest.mark.parametrize("rate", [0.0, tensor(0.0)])
def test_priming_advances_no_schedule_but_a_real_step_at_a_rate_of_0_does(make, rate):
    for first, expected in [([0.0, 0.0], [-0.6, -0.8]), ([1.0, 0.0], [-1.2, -1.6])]:
        weight = zeros(2)
        optimizer, _ = make([weight], clip_by_global_norm(lambda step: 1.0 + step).chain)
        optimizer.param_groups[0]["lr"] = rate
        step(optimizer, {weight: first})
        optimizer.param_groups[0]["lr"] = 1.0
        step(optimizer, {weight: [30.0, 40.0]})
        assert_close(weight, tensor(expected))


def scaled_step(scaler, optimizer, loss, own_unscale=False):
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    if own_unscale:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()


PATIENT = {
    "first": lambda end: chain(skip_nonfinite(max_consecutive=2), end),
    "inside": lambda end: accumulate(skip_nonfinite(end, max_consecutive=2), 4),
    "second": lambda end: chain(gradrail.skip_outliers(), skip_nonfinite(max_consecutive=2), end),
}


@any_of_three
@pytest.mark.parametrize("place", PATIENT)
@pytest.mark.parametrize("own_unscale", [False, True])
@pytest.mark.parametrize("good_steps", [0, 1])
def test_under_a_scaler_the_third_nan_loss_raises(backend, make, place, own_unscale, good_steps):
    weight, scaler = zeros(2), torch.amp.GradScaler("cpu")
    optimizer, handle = make([("w", weight)], PATIENT[place])
    for factor in [0.0] * good_steps + [NAN, NAN]:
        scaled_step(scaler, optimizer, weight.sum() * factor, own_unscale)
    assert handle.metrics()["skip_nonfinite/skipped"]
    assert not handle.stepped
    with pytest.raises(RuntimeError, match=r"max_consecutive=2.*grads\['w'\]"):
        scaled_step(scaler, optimizer, weight.sum() * NAN, own_unscale)
    assert_same(weight, torch.zeros(2))
    assert not {"grad_scale", "found_inf"} & set(vars(optimizer))


@any_of_three
@pytest.mark.parametrize("own_unscale", [False, True])
def test_overflows_while_the_scale_backs_off_from_its_start_do_not_raise(make, own_unscale):
    weight, scaler = zeros(2), torch.amp.GradScaler("cpu")
    optimizer, handle = make([weight], PATIENT["first"])
    for _ in range(9):
        scaled_step(scaler, optimizer, (weight.half() * 128).float().sum(), own_unscale)
    assert (scaler.get_scale(), handle.stepped) == (256, True)
    assert handle.metrics()["skip_nonfinite/skipped_steps"] == 8
    assert_same(weight, tensor([-128, -128]))


@any_of_three
@pytest.mark.parametrize("own_unscale", [False, True])
def test_an_overflow_that_no_scale_cures_raises_in_the_end(make, own_unscale):
    weight, scaler = zeros(2), torch.amp.GradScaler("cpu")
    optimizer, _ = make([weight], PATIENT["first"])
    for _ in range((32 if own_unscale else 16) + 2):
        scaled_step(scaler, optimizer, weight.sum() * INF, own_unscale)
    with pytest.raises(RuntimeError, match="max_consecutive=2"):
        scaled_step(scaler, optimizer, weight.sum() * INF, own_unscale)


@any_of_three
def test_a_monitor_sees_unscaled_norms_and_names_the_leaf_that_overflowed(backend, make):
    a, b, scaler = zeros(), zeros(), torch.amp.GradScaler("cpu")
    optimizer, handle = make([("a", a), ("b", b)], lambda end: chain(monitor(), guarded(), end))
    scaled_step(scaler, optimizer, 3 * a + 4 * b)
    assert handle.metrics()["monitor/peak"] == 5
    assert_close(dict(handle.culprits()), {"b": 0.64, "a": 0.36})
    scaled_step(scaler, optimizer, 1e38 * a + b)
    assert (handle.metrics()["monitor/peak"], handle.culprits()) == (INF, [("a", 1.0)])
    assert_close([a, b], [tensor(-0.6), tensor(-0.8)])


@gradrail.factory
def skip_negative():
    def apply(grads, state):
        grads.keep_if_(next(iter(grads.items()))[1].min() >= 0)
        return grads, {}

    return gradrail.Rule(lambda params: {}, apply)


def halves(first, second):
    return gradrail.partition({0: first, 1: second}, [0, 1])


@any_of_three
@pytest.mark.parametrize(
    ("tx", "grads", "applied"),
    [
        (guarded().chain, [1.0, NAN, 1.0, None], [True, False, True, False]),
        (gradrail.skip_outliers(window=4).chain, [1.0, 1.1, 99.0], [True, True, False]),
        (skip_negative().chain, [1.0, -1.0], [True, False]),
        (lambda end: accumulate(guarded().chain(end), 2), [1, 1, NAN, 1], [0, 1, 0, 0]),
        (lambda end: halves(accumulate(end, 2), accumulate(end, 3)), [1] * 5, [0, 1, 1, 1, 0]),
    ],
)
def test_stepped_says_whether_the_step_was_applied(backend, make, tx, grads, applied):
    params = [zeros(), zeros()]
    optimizer, handle = make(params, tx)
    assert handle.stepped is False
    for grad, expected in zip(grads, applied, strict=True):
        step(optimizer, {} if grad is None else dict.fromkeys(params, grad))
        assert handle.stepped is bool(expected)
