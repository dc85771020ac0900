"""Random users' rules: each target gives the reference's values, states and derivatives."""

import contextlib

import optree
import pytest
import torch

from tests.accelerator import pretending
from tests.core.test_random_chains import tensors_of
from tests.rules import Case
from tests.support import assert_close, copy, rule_by_rule, seeds

pytestmark = pytest.mark.filterwarnings("ignore:the function given as")


def run(tx, params, steps, inplace):
    state = tx.init(params)
    for grads, extras in steps:
        params, state = tx.step(params, grads, state, inplace=inplace, **extras)
    return params, tensors_of(state)


def check(case, ways, send=lambda tree: tree):
    """Each way is a context that picks a target, and whether to step in place."""
    with rule_by_rule():
        expected = run(case.reference(), *copy([case.params, case.steps]), inplace=False)
    for context, inplace in ways:
        with context:
            found = run(case.fused(), *send(copy([case.params, case.steps])), inplace)
        assert_close(optree.tree_map(torch.Tensor.cpu, found), expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("seed", seeds(0, 10, 32))
def test_values_and_states(seed):
    targets = contextlib.nullcontext, pretending
    check(Case(seed), [(target(), inplace) for target in targets for inplace in (True, False)])


def slopes(tx, case):
    """Those of the last parameters and moments, by all that the steps were given."""
    given = optree.tree_map(lambda x: x.clone().requires_grad_(), [case.params, case.steps])
    params, state = run(tx, *given, inplace=False)
    results = [*params.values(), *(x for key, x in state.items() if "'moment" in key)]
    loss = sum(result.sin().sum() for result in results)
    return torch.autograd.grad(loss, optree.tree_leaves(given), materialize_grads=True)


@pytest.mark.parametrize("seed", seeds(100, 10, 32))
def test_derivatives(seed):
    case = Case(seed, rounds=False)
    with rule_by_rule():
        expected = slopes(case.reference(), case)
    assert all(slope.isfinite().all() for slope in expected)
    for context in (contextlib.nullcontext(), pretending()):
        with context:
            assert_close(slopes(case.fused(), case), expected, rtol=1e-7, atol=1e-9)


def test_the_cases_reach_the_kernel(taken):
    for seed in range(5):
        case = Case(seed)
        run(case.fused(), *copy([case.params, case.steps]), inplace=True)
    assert taken["steps"] >= 20
