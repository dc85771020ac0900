"""Random chains on random trees: every route gives what the rules give one by one."""

import functools
import random

import optree
import pytest
import torch

import gradrail
from tests.core.test_rule import custom
from tests.support import NAN, assert_close, copy, rule_by_rule

SHAPES = [(), (1,), (5,), (3, 4), (2, 3, 2), (130,), (3, 150), (0, 2)]
STEPS = 6


def is_matrix(path, leaf):
    return leaf.dim() > 1


def two_moments(fuse):
    def init(params):
        return {"mean": params.zeros(), "square": params.zeros()}

    def apply(grads, state, lr):
        mean = state["mean"].lerp(grads, 0.25)
        square = 0.9 * state["square"] + (grads - mean) ** 2
        return -lr * mean / (square + 0.01).sqrt(), {"mean": mean, "square": square}

    return custom(apply, init, hyperparameters={"lr": lambda step: 0.1 / (step + 1)}, fuse=fuse)


def trust_ratio(fuse, per):
    def apply(grads, state, params):
        return grads * ((params.norm(per) + 1) / (grads.norm(per) + 1)), {}

    return custom(apply, needs=["params"], fuse=fuse)


def centred(fuse, per):
    def apply(grads, state):
        result = grads - grads.mean(per=per) * 0.5
        return torch.tanh(result), {"peak": abs(result).max(), "sum": result.sum()}

    return custom(apply, lambda params: {"peak": 0.0, "sum": 0.0}, fuse=fuse)


def smoothed(fuse):
    def apply(grads, state):
        history = torch.cat([state["_history"][1:], grads.norm()[None]])
        sizes = state["_sizes"] + grads.norm("leaf")
        result = grads / (1 + sizes) * history.mean().log1p()
        return result, {"_history": history, "_sizes": sizes}

    def init(params):
        return {"_history": torch.zeros(11, dtype=torch.float64), "_sizes": params.full(0.0)}

    return custom(apply, init, fuse=fuse)


def wrapping(fuse, inner):
    def apply(grads, state, inner):
        updates = inner(grads * 0.5)
        updates.keep_if_(state["count"] != 2)
        return torch.lerp(updates, grads, 0.25), {"count": state["count"] + 1}

    return custom(apply, lambda params: {"count": 0}, inner=inner, fuse=fuse)


def stage(choose, depth):
    """One of the built-in transformations or a user's rule, fused or not."""
    fuse, per = choose([True, True, True, False]), choose(["tree", "leaf", "unit"])
    rate = choose([0.1, torch.tensor(0.1), gradrail.linear_schedule(0.1, 0.01, 4)])
    decay, mask = choose([0.0, 0.1]), choose([None, is_matrix])
    inner = functools.partial(a_chain, choose, depth + 1)
    plain = [
        lambda: gradrail.skip_nonfinite(),
        lambda: gradrail.skip_outliers(sigmas=2.0, window=4),
        lambda: gradrail.clip_by_global_norm(choose([0.5, 50.0]), choose([2, 1, 1.5, "inf"])),
        lambda: gradrail.clip_by_value(0.45),
        lambda: gradrail.clip_by_leaf_norm(rate),
        lambda: gradrail.clip_by_leaf_rms(0.3),
        lambda: gradrail.clip_by_param_norm(0.3),
        lambda: gradrail.clip_by_quantile(0.5, window=3),
        lambda: gradrail.clip_by_zscore(warmup=2),
        lambda: gradrail.clip_by_leaf_ema(warmup=2),
        lambda: gradrail.zero_nonfinite(),
        lambda: gradrail.sgd(rate, choose([0.0, 0.9]), weight_decay=decay),
        lambda: gradrail.adamw(rate, eps=1e-3, weight_decay=decay, mask=mask),
        lambda: gradrail.rmsprop(rate, eps=1e-3, momentum=choose([0.0, 0.5])),
        lambda: gradrail.lion(rate, weight_decay=decay),
        lambda: gradrail.freeze(lambda path, leaf: leaf.dim() == 3),
        lambda: two_moments(fuse),
        lambda: trust_ratio(fuse, choose(["tree", "leaf"])),
        lambda: centred(True, per),
        lambda: smoothed(fuse),
    ]
    nesting = [
        lambda: gradrail.skip_nonfinite(inner()),
        lambda: gradrail.masked(inner(), is_matrix),
        lambda: gradrail.partition({True: inner(), False: inner()}, is_matrix),
        lambda: gradrail.accumulate(inner(), 2),
        lambda: wrapping(fuse, inner()),
    ]
    return choose(nesting if depth < 2 and choose(range(4)) == 0 else plain)()


def a_chain(choose, depth=0):
    return gradrail.chain(*(stage(choose, depth) for _ in range(choose([1, 2, 3, 4 - depth]))))


def a_problem(choose, has_a_guard):
    """Parameters, and gradients of which some are None, transposed or, behind a guard, NaN."""
    shapes = [(2, 3), (4,), *(choose(SHAPES) for _ in range(choose(range(4))))]
    params = {f"p{i}": torch.randn(shape, dtype=torch.float64) for i, shape in enumerate(shapes)}
    steps = []
    for _ in range(STEPS):
        size = choose([0.1, 1.0, 10.0])
        grads = {key: torch.randn_like(x) * size for key, x in params.items()}
        oddity = choose(["None", "transposed", "NaN", "", "", ""])
        if oddity == "None":
            grads[choose(list(grads))] = None
        if oddity == "transposed":
            grads["p0"] = grads["p0"].T.contiguous().T
        if oddity == "NaN" and has_a_guard:
            grads["p1"][1] = NAN
        steps.append(grads)
    return params, steps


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
