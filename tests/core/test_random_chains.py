"""Random chains on random trees: every route gives what the rules give one by one."""

import functools
import random

import optree
import pytest
import torch

import gradrail
from tests.chains import a_chain, a_problem
from tests.support import assert_close, copy, rule_by_rule


def tensors_of(state):
    return [x for x in optree.tree_leaves(state) if torch.is_tensor(x)]


def by_step(tx, params, steps, inplace=True):
    state = tx.init(params)
    for grads in steps:
        params, state = tx.step(params, grads, state, inplace=inplace)
    return params, tensors_of(state)


def by_update(tx, params, steps, inplace=True):
    state = tx.init(params)
    for grads in steps:
        updates, state = tx.update(grads, state, params, inplace=inplace)
        params = gradrail.apply_updates(params, updates)
    return params, tensors_of(state)


def by_optimizer(tx, params, steps):
    optimizer = gradrail.Optimizer([(key, x.requires_grad_()) for key, x in params.items()], tx)
    for grads in steps:
        for key, param in params.items():
            param.grad = grads[key]
        optimizer.step()
    return (params,)


ROUTES = {
    "step": by_step,
    "update": by_update,
    "functional step": functools.partial(by_step, inplace=False),
    "functional update": functools.partial(by_update, inplace=False),
    "Optimizer": by_optimizer,
}


@pytest.mark.filterwarnings("ignore::UserWarning")  # many of the chains make no sense
@pytest.mark.parametrize("seed", range(80))
def test_every_route_equals_the_rules(seed):
    choose = random.Random(seed).choice
    guards = [gradrail.skip_nonfinite()] * choose([0, 1])
    # Later in a chain, a clip could leave it a tie between the leaves.
    monitors = [gradrail.monitor(3)] * choose([0, 0, 1])
    tx = gradrail.chain(*monitors, *guards, a_chain(choose))
    problem = a_problem(choose, bool(guards))
    with rule_by_rule():
        expected = by_step(tx, *copy(problem), inplace=False)
    for name, route in ROUTES.items():
        for ours, theirs in zip(route(tx, *copy(problem)), expected, strict=False):
            assert_close(ours, theirs, msg=lambda text: f"{name} of {tx}: {text}")  # noqa: B023


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(80, 110))
def test_a_first_step_equals_the_rules_in_any_mix_of_dtypes(seed):
    """Later steps would compare two ways of rounding at a threshold."""
    choose = random.Random(seed).choice
    tx = a_chain(choose)
    params, steps = a_problem(choose, False)
    dtypes = {key: choose([torch.float32, torch.bfloat16, torch.float16]) for key in params}
    problem = [
        {key: x if x is None else x.to(dtypes[key]) for key, x in tree.items()}
        for tree in (params, steps[0])
    ]
    with rule_by_rule():
        expected, _ = by_step(tx, copy(problem[0]), [copy(problem[1])])
    found, _ = by_step(tx, problem[0], [problem[1]])
    for ours, theirs in zip(*map(optree.tree_leaves, (found, expected)), strict=True):
        tolerance = max(2 * torch.finfo(ours.dtype).eps, 1e-4)
        assert_close(ours, theirs, rtol=tolerance, atol=tolerance, msg=lambda x: f"{tx}: {x}")
