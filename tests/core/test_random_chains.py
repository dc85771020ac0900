"""Random chains on random trees: every route gives what the rules give one by one."""

import contextlib
import functools
import random

import optree
import pytest
import torch

import gradrail
from tests.accelerator import pretending
from tests.chains import a_chain, a_problem
from tests.support import assert_close, copy, rule_by_rule, seeds


def tensors_of(state):
    pairs = zip(*optree.tree_flatten_with_path(state)[:2], strict=True)
    return {repr(path): x for path, x in pairs if torch.is_tensor(x)}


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
    tx = gradrail.chain(tx, gradrail.scale(-1.0), gradrail.scale(-1.0))  # in case it has no rate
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


def without_ties(entries):
    """Whether a second clip to the same limit clips is a matter of rounding."""
    return {key: x for key, x in entries.items() if "clipped" not in key}


def a_run(seed):
    """A chain, and the parameters and gradients for it."""
    choose = random.Random(seed).choice
    guards = [gradrail.skip_nonfinite()] * choose([0, 1])
    # Later in a chain, a clip could leave it a tie between the leaves.
    monitors = [gradrail.monitor(3)] * choose([0, 0, 1])
    return gradrail.chain(*monitors, *guards, a_chain(choose)), a_problem(choose, bool(guards))


def check_on_a_device(seed, context, send=lambda tree: tree):
    """One of the routes, on what `send` makes of the trees, beside the rules on the CPU."""
    tx, problem = a_run(seed)
    name = list(ROUTES)[seed % len(ROUTES)]
    with rule_by_rule():
        expected = by_step(tx, *copy(problem), inplace=False)
    with context:
        found = optree.tree_map(torch.Tensor.cpu, ROUTES[name](tx, *send(copy(problem))))
    # A schedule that divides by its step computes in float32, and may round in two ways.
    for pair in zip(found, expected, strict=False):
        ours, theirs = map(without_ties, pair)
        assert_close(ours, theirs, rtol=2e-6, atol=1e-7, msg=lambda x: f"{name} of {tx}: {x}")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(200, 240))
def test_an_accelerator_without_triton_equals_the_rules(seed):
    check_on_a_device(seed, pretending())


@pytest.mark.filterwarnings("ignore::UserWarning")  # many of the chains make no sense
@pytest.mark.parametrize("seed", seeds(0, 24, 60))
def test_every_route_equals_the_rules(seed):
    tx, problem = a_run(seed)
    with rule_by_rule():
        expected = by_step(tx, *copy(problem), inplace=False)
    for name, route in ROUTES.items():
        for pair in zip(route(tx, *copy(problem)), expected, strict=False):
            ours, theirs = map(without_ties, pair) if repr(tx).count("clip_by") > 1 else pair
            assert_close(ours, theirs, msg=lambda text: f"{name} of {tx}: {text}")  # noqa: B023


def check_in_mixed_dtypes(seed, context, send=lambda tree: tree):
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
    with context:
        found, _ = by_step(tx, *send([problem[0], problem[1:]]))
    for ours, theirs in zip(*map(optree.tree_leaves, (found, expected)), strict=True):
        tolerance = max(2 * torch.finfo(ours.dtype).eps, 1e-4)
        assert_close(ours.cpu(), theirs, rtol=tolerance, atol=tolerance, msg=lambda x: f"{tx}: {x}")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(80, 110))
def test_a_first_step_equals_the_rules_in_any_mix_of_dtypes(seed):
    check_in_mixed_dtypes(seed, contextlib.nullcontext())
