"""Steps without gradients, or with nothing but zeros, teach a rule nothing."""

import pytest
import torch
import torchopt

import gradrail
from tests.conformance.subjects import build, converted, steps, tree
from tests.support import NAN, OPTIMIZERS, assert_close, assert_same, run, tensor

ADAPTIVE = ["clip_by_quantile", "clip_by_zscore", "clip_by_leaf_ema", "skip_outliers"]
NOTHING = {"weight": None, "bias": None, "conv": [None]}
ZEROS = converted(torch.zeros_like, tree(0))


def assert_as_without(make, blank, inplace):
    real = steps(bad=False)
    padded = [step for grads in real for step in (blank, blank, grads)]
    outputs, _ = run(make(), tree(0), padded, inplace)
    assert_same(outputs[2::3], run(make(), tree(0), real, inplace)[0])
    assert_same(outputs[::3], [blank] * len(real))


@pytest.mark.parametrize("name", ADAPTIVE)
@pytest.mark.parametrize("blank", [NOTHING, ZEROS], ids=["none", "zeros"])
def test_they_enter_no_statistic(name, blank, backend, inplace):
    assert_as_without(lambda: build(name, backend), blank, inplace)


def rising(step):
    return 0.1 + 0.1 * step


SCHEDULED = {
    "norm": lambda: gradrail.clip_by_global_norm(rising),
    "value": lambda: gradrail.clip_by_value(rising),
    "leaf": lambda: gradrail.clip_by_leaf_norm(rising),
    "unit": lambda: gradrail.clip_by_param_norm(rising),
    "example": lambda: gradrail.clip_per_example(rising, reduce=None),
    "adamw": lambda: gradrail.skip_nonfinite(gradrail.adamw(rising, weight_decay=rising)),
    "masked": lambda: gradrail.masked(gradrail.scale(rising), True),
    "radam": lambda: gradrail.chain(OPTIMIZERS["radam"]()),
    "momentum": lambda: gradrail.chain(torchopt.sgd(rising, momentum=0.9)),
}


@pytest.mark.parametrize("name", SCHEDULED)
@pytest.mark.parametrize("route", ["host", "accelerator"])
def test_a_step_without_gradients_advances_no_schedule(name, route, inplace, request):
    if route != "host":
        request.getfixturevalue(route)
    assert_as_without(SCHEDULED[name], NOTHING, inplace)


def test_a_part_without_gradients_stays_in_step_with_the_rest():
    tx = gradrail.partition({0: gradrail.scale(rising), 1: gradrail.scale(rising)}, [0, 1])
    one = tensor(1.0)
    outputs, _ = run(tx, [one, one], [[one, None], [one, one]])
    assert_close(outputs[1], [tensor(0.2)] * 2)


def test_its_metrics_are_its_own_but_it_ends_no_run_of_skips(way):
    tx = gradrail.skip_nonfinite(gradrail.clip_by_global_norm(1.0), max_consecutive=1, backend=way)
    _, state = run(tx, [tensor(0.0)], [[tensor(5.0)], [tensor(NAN)], [None]])
    found = gradrail.metrics(state)
    assert (found["clip_by_global_norm/norm"], found["skip_nonfinite/skipped"]) == (0, False)
    with pytest.raises(RuntimeError, match="max_consecutive"):
        tx.update([tensor(NAN)], state)


def test_accumulate_counts_it_as_a_micro_batch_of_zeros(way):
    tx = gradrail.accumulate(gradrail.scale(rising), 2, backend=way)
    outputs, _ = run(tx, [tensor(0.0)], [[tensor(4.0)], [None], [None], [tensor(6.0)]])
    assert_close(outputs[1::2], [[tensor(0.2)], [tensor(0.6)]])


def test_a_leaf_that_rests_at_zero_keeps_its_average(backend):
    one, zero = tensor([0.5]), tensor([0.0])
    grads = [[one, one]] * 3 + [[one, zero]] * 60 + [[one, one]]
    tx = gradrail.clip_by_leaf_ema(decay=0.5, warmup=2, backend=backend)
    assert_same(run(tx, grads[0], grads)[0], grads)
