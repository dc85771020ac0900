"""Random chains and random trees. `choose` picks one of a list."""

import functools

import torch

import gradrail
from tests.core.test_rule import custom
from tests.support import NAN

SHAPES = [(), (1,), (5,), (3, 4), (2, 3, 2), (130,), (3, 150), (0, 2)]
STEPS = 6


def is_matrix(path, leaf):
    return leaf.dim() > 1


def two_moments(fuse, rate):
    def init(params):
        return {"mean": params.zeros(), "square": params.zeros()}

    def apply(grads, state, lr):
        mean = state["mean"].lerp(grads, 0.25)
        square = 0.9 * state["square"] + (grads - mean) ** 2
        return -lr * mean / (square + 0.01).sqrt(), {"mean": mean, "square": square}

    return custom(apply, init, hyperparameters={"lr": lambda step: rate / (step + 1)}, fuse=fuse)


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
        updates = torch.lerp(inner(grads * 0.5), grads, 0.25)
        updates.keep_if_(state["count"] != 2)
        return updates, {"count": state["count"] + 1}

    return custom(apply, lambda params: {"count": 0}, inner=inner, fuse=fuse)


def further(choose, rate, h, decay):
    options = {"betas": (h(0.5), h(0.9)), "eps": h(1e-3), "weight_decay": h(decay)}
    names = ["lamb", "nadam", "prodigy", "radam", "schedule_free_adamw"]
    return getattr(gradrail, choose(names))(rate, **options)


def stage(choose, depth, h):
    """One of the built-in transformations or a user's rule, fused or not.

    `h` makes a hyperparameter of a number.
    """
    fuse, per = choose([True, True, True, False]), choose(["tree", "leaf", "unit"])
    rates = [h, lambda x: torch.as_tensor(h(x)), lambda x: gradrail.linear_schedule(h(x), 0.01, 4)]
    rate = functools.partial(choose(rates), 0.1)
    decay, mask = choose([0.0, 0.1]), choose([None, is_matrix])
    inner = functools.partial(a_chain, choose, depth + 1, h)
    plain = [
        lambda: gradrail.skip_nonfinite(),
        lambda: gradrail.skip_outliers(sigmas=2.0, window=4),
        lambda: gradrail.clip_by_global_norm(h(choose([0.5, 50.0])), choose([2, 1, 1.5, "inf"])),
        lambda: gradrail.clip_by_value(h(0.45)),
        lambda: gradrail.clip_by_leaf_norm(rate()),
        lambda: gradrail.clip_by_leaf_rms(h(0.3)),
        lambda: gradrail.clip_by_param_norm(h(0.3)),
        lambda: gradrail.clip_by_quantile(0.5, window=3),
        lambda: gradrail.clip_by_zscore(h(2.5), warmup=2, max_norm=h(1.0)),
        lambda: gradrail.clip_by_leaf_ema(h(1.04), warmup=2, max_norm=h(1.0)),
        lambda: gradrail.zero_nonfinite(),
        lambda: gradrail.sgd(rate(), h(choose([0.0, 0.9])), weight_decay=h(decay)),
        lambda: gradrail.adamw(rate(), (h(0.9), h(0.999)), h(1e-3), h(decay), mask=mask),
        lambda: gradrail.rmsprop(rate(), h(0.99), h(1e-3), momentum=h(choose([0.0, 0.5]))),
        lambda: gradrail.lion(rate(), (h(0.9), h(0.99)), h(decay)),
        lambda: further(choose, rate(), h, decay),
        lambda: gradrail.freeze(lambda path, leaf: leaf.dim() == 3),
        lambda: two_moments(fuse, h(0.1)),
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


def a_chain(choose, depth=0, h=float):
    tx = gradrail.chain(*(stage(choose, depth, h) for _ in range(choose([1, 2, 3, 4 - depth]))))
    if depth:
        return tx
    # A guard after moments needs one before them, and every leaf a rate if any has one.
    has_a_guard = "skip_" in repr(tx) or "inner=" in repr(tx)
    has_parts = "masked" in repr(tx) or "partition" in repr(tx)
    first = [gradrail.skip_nonfinite()] * has_a_guard
    return gradrail.chain(*first, tx, *[gradrail.scale(-1.0)] * has_parts)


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
