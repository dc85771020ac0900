"""The fused route: that it is taken, and that it gives what the rules give one by one."""

import pytest
import torch
import torchopt

import gradrail
from gradrail._backends.native import Native
from gradrail._core import fusion
from tests.conformance.subjects import converted, steps, tree
from tests.support import (
    DTYPES,
    INF,
    NAN,
    assert_close,
    assert_rounds_to,
    assert_same,
    copy,
    once,
    run,
    tensor,
)
from tests.transforms.test_global_norm import EXTREMES

guard, clip = gradrail.skip_nonfinite, gradrail.clip_by_global_norm
FUSED = {
    "clip": lambda: clip(1.0),
    "p = 1.5": lambda: clip(1.0, 1.5),
    "p = inf": lambda: clip(0.2, INF),
    "strict": lambda: clip(1.0, error_if_nonfinite=True),
    "torchopt's name": lambda: gradrail.clip_grad_norm(1.0),
    "scheduled": lambda: clip(lambda step: 2.0 / (step + 1)),
    "tensor limit": lambda: clip(tensor(1.0)),
    "quantile": lambda: gradrail.clip_by_quantile(0.3, window=4),
    "zscore": lambda: gradrail.clip_by_zscore(warmup=2),
    "value": lambda: gradrail.clip_by_value(0.5),
    "guard": guard,
    "outliers": lambda: gradrail.skip_outliers(sigmas=2.0, window=4),
    "wrapped": lambda: guard(clip(1.0, 1.0), max_consecutive=1),
    "chained": lambda: gradrail.chain(guard(), clip(1.0)),
    "README": lambda: gradrail.chain(guard(), clip(1.0), torchopt.adam(1e-3)),
    "long": lambda: gradrail.chain(
        gradrail.skip_outliers(sigmas=2.0, window=4),
        gradrail.clip_by_zscore(warmup=2),
        torchopt.sgd(0.1, momentum=0.9),
        gradrail.clip_by_leaf_norm(0.05),
    ),
}


@pytest.fixture
def accepted(monkeypatch):
    """For each call of a fused kernel, whether it did the work."""
    outcomes = []
    for name in ("clip_by_norm", "clip_by_value"):

        def watched(*args, kernel=getattr(Native, name)):  # noqa: B008
            result = kernel(*args)
            outcomes.append(result is not None)
            return result

        monkeypatch.setattr(Native, name, staticmethod(watched))
    return outcomes


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FUSED)
def test_each_row_runs_at_every_step_and_equals_the_rules(monkeypatch, accepted, name, dtype):
    params, grads = tree(0, dtype=dtype), steps(dtype, bad=False)
    grads[2]["bias"] = None if name not in ("README", "long") else grads[2]["bias"]
    outputs, state = run(FUSED[name](), params, grads, inplace=True)
    assert accepted == [True] * len(grads)
    monkeypatch.setattr(fusion, "CLIPS", [])
    assert_same((outputs, state), run(FUSED[name](), params, grads, inplace=True))
    assert len(accepted) == len(grads)


@pytest.mark.parametrize("name", ["clip", "scheduled", "quantile", "chained", "README", "long"])
def test_a_bad_step_goes_rule_by_rule_from_the_same_state(monkeypatch, accepted, name):
    fused = run(FUSED[name](), tree(0), steps(), inplace=True)
    assert accepted == [index != 4 for index in range(8)]
    monkeypatch.setattr(fusion, "CLIPS", [])
    assert_same(fused, run(FUSED[name](), tree(0), steps(), inplace=True))


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize(("dtype", "values", "max_norm", "p", "expected"), EXTREMES)
def test_the_ends_of_the_range(accepted, scheduled, dtype, values, max_norm, p, expected):
    limit = (lambda step: max_norm) if scheduled else max_norm
    result, _ = once(gradrail.chain(guard(), clip(limit, p)), tensor(values, dtype))
    assert_rounds_to(result, tensor(expected, torch.float64))
    # It declines only a factor that float32 might not hold.
    assert accepted == [not 0 < expected[0] < values[0] * 2.0**-100]


def test_the_drop_ins_use_the_kernels(accepted):
    weight = torch.zeros(2, requires_grad=True)
    weight.grad = tensor([3.0, 4.0])
    assert gradrail.clip_grad_norm_(weight, 1.0) == 5
    gradrail.clip_grad_value_(weight, 0.7)
    assert_close(weight.grad, tensor([0.6, 0.7]))
    assert accepted == [True, True]


def test_a_limit_that_needs_its_derivative_is_declined(accepted):
    limit = tensor(1.0).requires_grad_()
    once(clip(limit), tensor([3.0, 4.0]))[0].sum().backward()
    assert accepted == [False]
    assert limit.grad.item() == pytest.approx(1.4)


def test_statistics_that_hold_a_graph_are_declined(accepted):
    first, tx = tensor([1.0]).requires_grad_(), gradrail.clip_by_quantile(0.0)
    _, state = tx.update(first, tx.init(first), inplace=False)
    tx.update(tensor([9.0]), state)[0].backward()
    assert accepted == [False]
    assert first.grad == 1


def test_a_users_rule_under_a_built_in_name_is_not_fused(accepted):
    @gradrail.factory
    def skip_nonfinite():
        return gradrail.Rule(lambda params: {}, lambda grads, state: (grads * 2, {}))

    assert once(skip_nonfinite(), tensor(1.0))[0] == 2
    assert not accepted


@pytest.mark.parametrize("name", ["clip", "zscore", "value", "chained"])
@pytest.mark.parametrize("later", [gradrail.clip_by_param_norm(), clip(lambda step: NAN)])
def test_an_error_further_down_comes_before_the_kernel_writes(name, later):
    tx, grads = gradrail.chain(FUSED[name](), torchopt.sgd(1.0), later), tree(1, scale=9)
    before = copy(grads)
    with pytest.raises(ValueError, match=r"needs params|max_norm must be"):
        tx.update(grads, tx.init(converted(torch.zeros_like, grads)))
    assert_same(grads, before)
