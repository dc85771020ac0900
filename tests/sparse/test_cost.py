"""A step touches nothing of a table's size, wherever its result allows that."""

import pytest
import torch

import gradrail
from gradrail import accumulate, chain, lazy, low_precision, optim
from tests.sparse.tables import WholeTables, listing
from tests.sparse.test_lazy import momentum
from tests.support import NAN, assert_close, copy

SHAPE = 2000, 128


def guarded(tx):
    return chain(gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(1.0), tx)


def narrow(tx):
    return low_precision(tx, weights="compensated", moments="8bit")


def lazy_adamw(backend="auto"):
    return lazy(gradrail.adamw(0.1, backend=backend))


LAZY = {
    "adamw": lambda backend: guarded(lazy_adamw(backend)),
    "an unfused rule": lambda backend: guarded(lazy(momentum(False, backend))),
    "within low_precision": lambda backend: guarded(narrow(lazy_adamw(backend))),
    "around low_precision": lambda backend: lazy(narrow(gradrail.adamw(0.1, backend=backend))),
    "accumulate": lambda backend: accumulate(guarded(lazy_adamw(backend)), 2),
    "cautious": lambda backend: lazy(gradrail.cautious(gradrail.adamw(0.1, backend=backend))),
}
CLIPS = {
    "value": lambda: gradrail.clip_by_value(0.1),
    "leaf norm": lambda: gradrail.clip_by_leaf_norm(0.1),
    "leaf rms": lambda: gradrail.clip_by_leaf_rms(1e-3),
    "zero_nonfinite": gradrail.zero_nonfinite,
    "monitor": gradrail.monitor,
    "z-score": gradrail.clip_by_zscore,
}
# Their dense results leave alone a row whose gradient is 0.
STILL = {
    "sgd": lambda: guarded(gradrail.sgd(0.1, maximize=True)),
    "adagrad": lambda: guarded(gradrail.adagrad(0.1, lr_decay=0.1)),
    **{name: lambda make=make: chain(make(), gradrail.sgd(0.1)) for name, make in CLIPS.items()},
}


def steps(dtype):
    for scale in (1.0, 1.0, NAN, 1.0, 1.0):
        yield [listing([5, 1999, 5], SHAPE, dtype) * scale, torch.randn(4, dtype=dtype)]


def whole_tables_in(step, dtype):
    found = []
    for grads in steps(dtype):
        with WholeTables(SHAPE[0]) as seen:
            step(grads)
        found += seen.names
    return found


def stepping(tx, dtype=torch.float32):
    params = [torch.randn(SHAPE, dtype=dtype), torch.randn(4, dtype=dtype)]
    states = [tx.init(params)]
    return lambda grads: states.append(tx.step(params, grads, states.pop())[1])


@pytest.mark.parametrize("name", LAZY)
def test_a_lazy_step_costs_only_its_rows(name, route):
    assert not whole_tables_in(stepping(LAZY[name](route), torch.bfloat16), torch.bfloat16)


@pytest.mark.parametrize("name", CLIPS)
def test_a_clip_before_lazy_costs_only_the_rows(name):
    assert not whole_tables_in(stepping(chain(CLIPS[name](), lazy_adamw())), torch.float32)


@pytest.mark.parametrize("name", STILL)
def test_a_dense_rule_that_leaves_other_rows_alone_does_not_touch_them(name):
    assert not whole_tables_in(stepping(STILL[name]()), torch.float32)


def test_an_update_of_plain_sgd_costs_only_its_rows():
    tx, params = gradrail.sgd(0.1), [torch.randn(SHAPE), torch.randn(4)]
    state = tx.init(params)

    def step(grads):
        gradrail.apply_updates(params, tx.update(grads, state)[0])

    assert not whole_tables_in(step, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("weights", [None, "stochastic", "compensated"])
@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad, optim.SparseAdam])
def test_a_class_costs_only_the_rows(kind, weights, dtype):
    params = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in (SHAPE, (4,))]
    options = {"weights": weights, "moments": torch.bfloat16 if weights else None}
    optimizer = kind(params, lr=0.1, max_grad_norm=1.0, skip_nonfinite=True, **options)

    def step(grads):
        for param, gradient in zip(params, grads, strict=True):
            param.grad = gradient
        optimizer.step()

    step(next(steps(dtype)))  # which makes the state
    assert not whole_tables_in(step, dtype)


def test_momentum_is_seen_to_go_over_the_table():
    assert whole_tables_in(stepping(gradrail.sgd(0.1, 0.9)), torch.float32)


@gradrail.factory
def formula(function):
    def apply(grads, state, params):
        return function(grads, state["last"], params), {}

    def init(params):
        return {"last": params.zeros() + 2}

    return gradrail.Rule(init, apply, needs=["params"], fuse=True)


FORMULAS = [
    lambda g, m, p: g.sign() * m - g.tanh() / m,
    lambda g, m, p: g.clamp(min=0.0) + g**2,
    lambda g, m, p: g.clamp(min=0.5),
    lambda g, m, p: g.exp(),
    lambda g, m, p: g**0,
    lambda g, m, p: m - g,
    lambda g, m, p: torch.where(g > 0, m, g),
    lambda g, m, p: torch.where(g >= 0, m, g),
    lambda g, m, p: g * g.mean(),
    lambda g, m, p: g * (-g.abs()).max(),
    lambda g, m, p: g * p.norm(),
    lambda g, m, p: g * (g + 1).sum(),
    lambda g, m, p: g * g.square().mean(axis=0),
    lambda g, m, p: g * g.norm("unit"),
]


@pytest.mark.parametrize("function", FORMULAS)
def test_without_lazy_any_formula_gives_the_result_of_the_dense_gradient(function):
    tx, table = formula(function), torch.randn(6, 5)
    gradient = listing([4, 1, 4], (6, 5))
    state = tx.init(table)
    expected, _ = tx.step(table.double(), gradient.double().to_dense(), tx.init(table.double()))
    assert_close(tx.step(table, gradient, state)[0], expected.float())


@pytest.mark.parametrize("name", STILL)
def test_skipping_the_other_rows_changes_no_result(name):
    tx = STILL[name]()
    params = [torch.randn(SHAPE), torch.randn(4)]
    dense = [x.double() for x in params]
    state, dense_state = tx.init(params), tx.init(dense)
    for grads in [x for x in steps(torch.float32) if not x[0].coalesce().values().isnan().any()]:
        dense, dense_state = tx.step(dense, [x.double().to_dense() for x in grads], dense_state)
        params, state = tx.step(params, copy(grads), state)
    assert_close(params, [x.float() for x in dense])
