import numpy as np
import pytest
import torch

import gradrail
from tests.support import INF, NAN, assert_same, python, tensor

INNER = gradrail.chain()
TAKING_A_LIMIT = [
    gradrail.clip_by_global_norm,
    gradrail.clip_grad_norm,
    gradrail.clip_by_value,
    gradrail.clip_by_leaf_norm,
    gradrail.clip_by_leaf_rms,
    gradrail.clip_by_param_norm,
    gradrail.clip_by_zscore,
    gradrail.clip_by_leaf_ema,
    gradrail.clip_per_example,
    lambda limit: gradrail.clip_grad_norm_([], limit),
    lambda limit: gradrail.clip_grad_value_([], limit),
]


@pytest.mark.parametrize("factory", TAKING_A_LIMIT)
def test_a_bad_limit_is_refused_at_once(factory):
    for limit in (-1, NAN, tensor(-1.0), tensor(NAN), torch.ones(2)):
        with pytest.raises(ValueError, match="must be"):
            factory(limit)
    for limit in ("1", True, 1j):
        with pytest.raises(TypeError, match="must be a number"):
            factory(limit)


@pytest.mark.parametrize(
    ("call", "error", "name"),
    [
        *(
            (lambda p=p: gradrail.clip_by_global_norm(1, p), ValueError, "norm_type")
            for p in (0, -1, NAN, "fro")
        ),
        (lambda: gradrail.global_norm([], -torch.inf), ValueError, "norm_type"),
        (lambda: gradrail.global_norm([], process_group="world"), TypeError, "process_group"),
        (lambda: gradrail.clip_by_value(), ValueError, "bound"),
        (lambda: gradrail.clip_by_value(1, min=0), ValueError, "bound"),
        (lambda: gradrail.clip_by_value(min=2, max=1), ValueError, "min"),
        (lambda: gradrail.clip_by_value(min=tensor(2.0), max=1), ValueError, "min"),
        (lambda: gradrail.clip_by_value(max=NAN), ValueError, "max"),
        (lambda: gradrail.clip_by_quantile(10), ValueError, "quantile"),
        (lambda: gradrail.clip_by_quantile(window=0), ValueError, "window"),
        (lambda: gradrail.clip_by_zscore(decay=1.5), ValueError, "decay"),
        (lambda: gradrail.clip_by_leaf_ema(warmup=2.5), TypeError, "warmup"),
        (lambda: gradrail.clip_by_param_norm(eps=-1), ValueError, "eps"),
        (lambda: gradrail.clip_per_example(1, reduce="max"), ValueError, "reduce"),
        (lambda: gradrail.skip_nonfinite(max_consecutive=-1), ValueError, "max_consecutive"),
        (lambda: gradrail.skip_nonfinite(5), TypeError, "inner"),
        (lambda: gradrail.skip_outliers(sigmas=-1), ValueError, "sigmas"),
        (lambda: gradrail.skip_outliers(window=1), ValueError, "window"),
        *(
            (lambda e=e: gradrail.accumulate(INNER, e), TypeError, "every")
            for e in (2.0, "2", True, [2], {0: 1.5})
        ),
        *(
            (lambda e=e: gradrail.accumulate(INNER, e), ValueError, "every")
            for e in (0, {0: 0}, {-1: 2})
        ),
        (lambda: gradrail.accumulate(gradrail.clip_per_example(1), 2), ValueError, "batch axis"),
        (lambda: gradrail.partition([INNER], 0), TypeError, "transformations"),
    ],
)
def test_a_bad_argument_is_named(call, error, name):
    with pytest.raises(error, match=name):
        call()


@pytest.mark.parametrize("factory", [gradrail.clip_by_quantile, gradrail.skip_outliers])
def test_a_state_with_another_window_is_refused(factory):
    with pytest.raises(ValueError, match="window of 4 norms, but window=8"):
        factory(window=8).update([], factory(window=4).init([]))


def test_importing_loads_no_trainer_and_starts_no_thread():
    program = """
import sys, threading, torch, torchopt
before = set(sys.modules), threading.active_count()
import gradrail
heavy = {"lightning", "transformers", "jax", "torch._dynamo", "torch.distributed.tensor"}
print(heavy & (set(sys.modules) - before[0]), threading.active_count() - before[1])
"""
    assert python("-c", program).strip() == "set() 0"


@pytest.mark.parametrize("weight", [INF, np.float32(INF), tensor(INF), np.float16(NAN), -1])
def test_a_weight_must_be_finite(weight):
    tx, grads = gradrail.accumulate(INNER, 2), [torch.ones(1)]
    with pytest.raises(ValueError, match="weight must be finite and at least 0"):
        tx.update(grads, tx.init(grads), weight=weight)


def test_numpys_bools_and_numbers_count_as_pythons():
    def result(real, whole, flag):
        inner = gradrail.chain(
            gradrail.skip_nonfinite(max_consecutive=whole(1)),
            gradrail.clip_by_global_norm(real(8), whole(1), detach_scale=flag(True)),
            gradrail.clip_by_value(min=real(-1), max=whole(3)),
            gradrail.masked(gradrail.clip_by_quantile(real(0.5), window=whole(3)), flag(True)),
            gradrail.sgd(lambda step: real(0.5), real(0.5), nesterov=flag(True)),
        )
        tx, grads = gradrail.accumulate(inner, lambda step: real(2.25)), [tensor([4.0, 12.0])]
        options = {"weight": whole(3), "flush": flag(True), "inplace": flag(False)}
        return tx.update(grads, tx.init(grads), **options)[0]

    assert_same(result(np.float32, np.int64, np.bool_), [tensor([-1.5, -2.25])])
