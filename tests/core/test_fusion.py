"""Clips and guards as programs: that those run, and give what the rules give one by one."""

import pytest
import torch
import torchopt

import gradrail
from tests.conformance.subjects import converted, steps, tree
from tests.support import (
    INF,
    NAN,
    assert_close,
    assert_rounds_to,
    assert_same,
    copy,
    once,
    rule_by_rule,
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
    "by leaf": lambda: gradrail.clip_by_leaf_norm(0.5),
    "by rms": lambda: gradrail.clip_by_leaf_rms(0.3),
    "by unit": lambda: gradrail.clip_by_param_norm(0.1),
    "by average": lambda: gradrail.clip_by_leaf_ema(warmup=2),
    "monitor": lambda: gradrail.chain(gradrail.monitor(3), gradrail.zero_nonfinite()),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", FUSED)
def test_each_clip_and_guard_is_a_program_that_equals_the_rules(taken, name, dtype):
    params, grads = tree(0, dtype=dtype), steps(dtype, bad=name != "strict")
    grads[0]["weight"] = grads[2]["bias"] = None
    fused = run(FUSED[name](), params, grads, inplace=True)
    assert taken == {"programs": 1, "steps": len(grads)}
    with rule_by_rule():
        assert_close(fused, run(FUSED[name](), params, grads, inplace=True))


def test_a_clip_by_unit_takes_a_transposed_leaf():
    params = [tensor([[3.0, 30.0], [4.0, 40.0]]).T]
    grads = [tensor([[1.0, 1.0], [0.0, 0.0]]).T]
    tx = gradrail.clip_by_param_norm(0.1)
    tx.update(grads, tx.init(params), params)
    assert_close(grads, [tensor([[0.5, 0.0], [1.0, 0.0]])])


@pytest.mark.parametrize("join", [torch.mean, torch.median, lambda norms: norms[0]])
def test_a_leaf_that_is_none_has_no_units_for_a_rule_that_compares_them(taken, join):
    @gradrail.factory
    def relative():
        def apply(grads, state):
            return grads / join(grads.norm("unit")), {}

        return gradrail.Rule(lambda params: {}, apply, fuse=True)

    params, twos = [torch.ones(3, 1), torch.ones(2, 1)], torch.full((2, 1), 2.0)
    steps = [[None, twos], [2 * params[0], twos], [None, twos]]
    outputs, _ = run(relative(), params, steps, inplace=True)
    assert_same([output[1] for output in outputs], [params[1]] * 3)
    assert taken["steps"] >= 1


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize(("dtype", "values", "max_norm", "p", "expected"), EXTREMES)
def test_the_ends_of_the_range(taken, scheduled, dtype, values, max_norm, p, expected):
    limit = (lambda step: max_norm) if scheduled else max_norm
    result, _ = once(gradrail.chain(guard(), clip(limit, p)), tensor(values, dtype))
    assert_rounds_to(result, tensor(expected, torch.float64))
    assert taken["steps"] == 1


def test_the_drop_ins_use_the_kernels(taken):
    weight = torch.zeros(2, requires_grad=True)
    weight.grad = tensor([3.0, 4.0])
    assert gradrail.clip_grad_norm_(weight, 1.0) == 5
    gradrail.clip_grad_value_(weight, 0.7)
    assert_close(weight.grad, tensor([0.6, 0.7]))
    assert taken["steps"] == 2


def test_a_limit_that_needs_its_derivative_is_declined(taken):
    limit = tensor(1.0).requires_grad_()
    once(clip(limit), tensor([3.0, 4.0]))[0].sum().backward()
    assert taken["steps"] == 0
    assert limit.grad.item() == pytest.approx(1.4)


def test_statistics_that_hold_a_graph_are_declined(taken):
    first, tx = tensor([1.0]).requires_grad_(), gradrail.clip_by_quantile(0.0)
    _, state = tx.update(first, tx.init(first), inplace=False)
    tx.update(tensor([9.0]), state)[0].backward()
    assert taken["steps"] == 0
    assert first.grad == 1


def test_a_users_rule_under_a_built_in_name_is_not_fused(taken):
    @gradrail.factory
    def skip_nonfinite():
        return gradrail.Rule(lambda params: {}, lambda grads, state: (grads * 2, {}))

    assert once(skip_nonfinite(), tensor(1.0))[0] == 2
    assert taken["steps"] == 0


@pytest.mark.parametrize("name", ["clip", "zscore", "value", "chained"])
@pytest.mark.parametrize("later", [gradrail.clip_by_param_norm(), clip(lambda step: NAN)])
def test_an_error_further_down_comes_before_the_kernel_writes(name, later):
    tx, grads = gradrail.chain(FUSED[name](), torchopt.sgd(1.0), later), tree(1, scale=9)
    before = copy(grads)
    with pytest.raises(ValueError, match=r"needs params|max_norm must be"):
        tx.update(grads, tx.init(converted(torch.zeros_like, grads)))
    assert_same(grads, before)
