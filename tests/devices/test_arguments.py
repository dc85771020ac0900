"""Hyperparameters in a program for a device, where the host does not know the step."""

import math

import pytest
import torch

import gradrail
from benchmarks.counts import meta_as_a_gpu
from gradrail import chain, sgd
from tests.accelerator import NoWaiting
from tests.core.test_rule import custom
from tests.support import NAN, assert_close, tensor

pytestmark = pytest.mark.usefixtures("accelerator")


def rates_of(tx, steps=4, before=lambda step: None, grads=(1.0,), **extras):
    """How far the last leaf moves at each step."""
    params = [torch.zeros(1, dtype=torch.float64) for _ in grads]
    state, found = tx.init(params), []
    for step in range(steps):
        before(step)
        _, state = tx.step(params, [tensor([x], torch.float64) for x in grads], state, **extras)
        found += (-params[-1]).tolist()
        params[-1].zero_()
    return found


@pytest.mark.parametrize(
    "schedule",
    [
        gradrail.linear_schedule(4.0, 0.0, 4),
        gradrail.join_schedules([4.0, 3.0, lambda step: 2.0 - step], [1, 2]),
        gradrail.linear_schedule(tensor(4.0), 0.0, 4),
        gradrail.polynomial_schedule(4.0, 0.0, 1, 4),
        gradrail.piecewise_constant_schedule(4.0, {1: 0.75, 2: 2 / 3, 3: 0.5}),
        gradrail.warmup_stable_decay_schedule(4.0, 0, 0, 4),
        lambda step: torch.where(step < 9, 4.0 - step, 0.0),
        lambda step: [7.0, 4.0 - step],
        [7.0, lambda step: 4.0 - step],
        [tensor(7.0), gradrail.linear_schedule(4.0, 0.0, 4)],
    ],
)
def test_a_schedule_runs_on_the_device(taken, schedule):
    with NoWaiting():
        assert rates_of(sgd(schedule), grads=(1.0, 1.0)) == [4, 3, 2, 1]
    assert taken["on a device"] == 4


@pytest.mark.parametrize(
    "schedule",
    [
        lambda step: [4, 3, 2, 1][step],
        lambda step: 4 - math.floor(step),
        lambda n: 4 - n if n else 4,
    ],
)
def test_a_schedule_may_read_its_step(taken, schedule):
    assert rates_of(sgd(schedule)) == [4, 3, 2, 1]
    assert taken["on a device"] == 4


@pytest.mark.parametrize("kind", [float, tensor])
@pytest.mark.parametrize("uses_the_step", [False, True])
def test_a_schedule_may_close_over_what_changes(kind, uses_the_step):
    held = [None]
    tx = sgd(lambda step: held[0] * (step + 1 if uses_the_step else 1))
    found = rates_of(tx, before=lambda step: held.__setitem__(0, kind([1, 1, 3, 5][step])))
    assert found == ([1, 2, 9, 20] if uses_the_step else [1, 1, 3, 5])


def test_a_schedule_is_asked_once_a_step():
    rates = iter([4.0, 3.0, 0.0, 1.0])
    assert rates_of(sgd(lambda step: next(rates))) == [4, 3, 0, 1]


def test_a_users_check_gets_real_values_at_every_step():
    seen = []
    tx = custom(
        lambda grads, state, lr: (grads * -lr, {}),
        hyperparameters={"lr": lambda step: step + 1.0},
        check=lambda grads, state, lr: seen.append(lr.item()),
        fuse=True,
    )
    assert rates_of(tx) == sorted(set(seen)) == [1, 2, 3, 4]


def test_on_a_skipped_step_a_users_rule_meets_no_nan_that_it_could_index_with():
    table = torch.arange(3.0)
    rule = custom(lambda grads, state: (grads * table.take(grads.norm().long()), {}), fuse=True)
    assert rates_of(chain(gradrail.skip_nonfinite(), rule), 1, grads=(NAN,)) == [0]


def test_a_rule_may_close_over_a_vector_on_the_device_and_take_another():
    weights = torch.ones(3, device="meta")
    tx = custom(
        lambda grads, state, loss: (grads * (weights * loss).sum(), {}),
        needs=["loss"],
        fuse=True,
        backend="foreach",
    )
    params = [torch.ones(2, device="meta")]
    with meta_as_a_gpu():
        assert gradrail.backend_report(params, tx)["fusion"].startswith("fused")
        moved, _ = tx.step(params, [torch.ones(2, device="meta")], tx.init(params), loss=weights)
    assert moved[0].is_meta


def test_each_group_may_have_a_rate_on_the_device(taken):
    weights, rate = [torch.zeros(1, requires_grad=True) for _ in range(2)], tensor(2.0)
    groups = [{"params": weights[:1], "lr": rate}, {"params": weights[1:], "lr": 0.5}]
    optimizer = gradrail.Optimizer(
        groups, sgd(gradrail.linear_schedule(4.0, 0.0, 4)), multipliers=["lr"]
    )
    for weight in weights:
        weight.grad = torch.ones(1)
    with NoWaiting():
        optimizer.step()
        rate.fill_(10.0)
        optimizer.step()
    assert_close(weights, [tensor([-8.0 - 30]), tensor([-2 - 1.5])])
    assert taken["on a device"] == 2
    rate.fill_(-1.0)
    with pytest.raises(ValueError, match="a parameter group's lr must be"):
        optimizer.step()
