"""Clips and guards in a row share their passes, and no chain copies the gradients to be safe."""

import pytest
import torch
import torchopt

import gradrail
from tests.support import (
    NAN,
    Operations,
    assert_clipped_to,
    assert_close,
    assert_rounds_to,
    assert_same,
    once,
    tensor,
)

COPIES = {"empty_like", "clone", "copy_", "_foreach_copy_", "zeros_like"}


def passes(tx, grads):
    return int(gradrail.backend_report(grads, tx)["fusion"].split()[-2])


def clip(limit, **options):
    return gradrail.clip_by_global_norm(limit, backend="native", **options)


@pytest.mark.parametrize(
    ("limits", "expected", "norms"), [((5, 1), 1, [10, 5]), ((1, 5), 1, [10, 1])]
)
def test_two_clips_and_a_guard_read_once_and_write_once(inplace, limits, expected, norms):
    tx = gradrail.chain(clip(limits[0]), gradrail.skip_nonfinite(backend="native"), clip(limits[1]))
    result, metrics = once(tx, tensor([6.0, 8.0]), inplace)
    assert_rounds_to(result, tensor([0.6, 0.8]) * expected)
    assert [metrics[f"clip_by_global_norm{n}/norm"] for n in ("", "_2")] == norms
    assert metrics["clip_by_global_norm_2/clipped"] == (limits[1] < limits[0])
    assert passes(tx, result) == 2


def test_two_tiny_factors_do_not_underflow_together(backend):
    clips = [gradrail.clip_by_global_norm(x, backend=backend) for x in (1e10, 1e-18)]
    result, _ = once(gradrail.chain(*clips), tensor([3e37, 4e37]))
    assert_clipped_to(result, tensor([6e-19, 8e-19]), 5e55)


def test_a_skip_drops_the_factor_before_it():
    tx = gradrail.chain(clip(1e-3), gradrail.skip_outliers(window=4, backend="native"))
    _, state = tx.update(tensor([1e-6]), tx.init(tensor([0.0])))
    _, state = tx.update(tensor([1e-6]), state)
    assert tx.update(tensor([9.0]), state)[0] == 0


def test_the_leaf_ema_makes_one_pass_of_each_kind_in_its_warm_up():
    tx, grads = gradrail.clip_by_leaf_ema(), [tensor([3.0]), tensor([4.0])]
    assert passes(tx, grads) == 2
    result, _ = once(tx, grads)
    assert_rounds_to(result, [tensor([0.6]), tensor([0.8])])


@pytest.mark.parametrize(
    "later",
    [
        gradrail.clip_by_global_norm(lambda step: 1.0),
        gradrail.clip_by_global_norm(tensor(1.0)),
        gradrail.chain(gradrail.skip_nonfinite(max_consecutive=2), clip(1.0)),
        gradrail.masked(gradrail.clip_by_global_norm(lambda step: 1.0), True),
        gradrail.accumulate(gradrail.clip_by_global_norm(lambda step: 1.0), 1),
    ],
)
def test_a_later_schedule_or_a_patient_guard_costs_no_copy(later):
    tx, grad = gradrail.chain(gradrail.clip_by_value(4.0), later), tensor([3.0, 9.0])
    state = tx.init(grad)
    tx.update(grad.clone(), state)
    with Operations() as seen:
        assert tx.update(grad, state)[0] is grad
    assert_close(grad, tensor([0.6, 0.8]))
    assert not COPIES & set(seen.names)


def test_a_schedule_is_called_once_a_step():
    counts = []
    tx = gradrail.chain(gradrail.clip_by_value(4.0), clip(lambda step: counts.append(step) or 1.0))
    tx.update(tensor([1.0]), tx.update(tensor([1.0]), tx.init(tensor([0.0])))[1])
    assert counts == [0, 1]


@pytest.mark.parametrize("first", [torchopt.adam(0.1), torchopt.sgd(0.1, momentum=0.9)])
def test_an_optimizer_before_a_rule_that_raises_keeps_its_state(first):
    tx, grad = gradrail.chain(first, clip(1.0, error_if_nonfinite=True)), tensor([NAN, 1.0])
    state = tx.init(grad)
    with pytest.raises(RuntimeError, match="non-finite"):
        tx.update(grad, state)
    assert_same([grad, state], [tensor([NAN, 1.0]), tx.init(grad)])


def test_an_error_behind_a_guard_that_skips_is_not_raised(way, inplace):
    strict = gradrail.clip_by_global_norm(1.0, error_if_nonfinite=True, backend=way)
    tx = gradrail.chain(gradrail.skip_nonfinite(backend=way), strict)
    assert once(tx, tensor([NAN]), inplace)[0] == 0


def test_a_guard_reaches_beyond_its_inner(way, inplace):
    inner = gradrail.skip_nonfinite(gradrail.clip_by_value(1.0, backend=way), backend=way)
    tx = gradrail.chain(inner, gradrail.clip_by_value(min=2.0, backend=way))
    assert once(tx, tensor([NAN]), inplace)[0] == 0


def test_an_adaptive_clip_states_its_norm_for_autograd_once():
    grads = [torch.ones(2, requires_grad=True)]
    with Operations() as seen:
        once(gradrail.clip_by_zscore(backend="per_leaf"), grads, inplace=False)
    with Operations() as plain:
        once(gradrail.clip_by_global_norm(1.0, backend="per_leaf"), grads, inplace=False)
    assert seen.names.count("sum") == plain.names.count("sum") > 0
