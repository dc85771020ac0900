"""Random rules such as a user might write, inside random nestings of the combinators.

A rule is drawn once, as data, and can then be built fused or not and on any backend. Its formulas
are bounded and have no ties, so that two ways of rounding stay close over several steps.
"""

import random

import torch

import gradrail
from tests.support import NAN

STEPS = 6
# No part of it has as many units as the tree has leaves, which only fuse=True tells apart.
SHAPES = {"a": (6, 1), "b": (4,), "c": (), "d": (7, 2, 1), "e": (130,)}


@gradrail.factory
def drawn(apply, init, **options):
    return gradrail.Rule(init, apply, **options)


@torch.no_grad()
def constant_size(x):
    return x.abs() + 1


def as_double(x):
    return x if torch.is_tensor(x) else torch.tensor(x, dtype=torch.float64)


OF_ONE = [
    torch.tanh,
    torch.sigmoid,
    lambda x: (x * x + 0.5).rsqrt(),
    lambda x: x.tanh().expm1(),
    lambda x: x.square().log1p(),
    lambda x: (x - 0.0137).relu() - x * 0.25,
    lambda x: x.clamp(-0.713, 0.919),
    lambda x: x / constant_size(x),
    lambda x: x * x.detach().sigmoid(),
    lambda x: (x.abs() + 1).reciprocal(),
]
OF_TWO = [
    lambda x, y: x + y * 0.5,
    lambda x, y: x * y.tanh(),
    lambda x, y: x / (y * y + 1),
    lambda x, y: x.lerp(y, 0.25),
    lambda x, y: torch.where(x > y + 0.0123, x, y * 0.5),
    lambda x, y: x.atan2(y * y + 1),
]
REDUCTIONS = [
    lambda x, per: x.norm(per),
    lambda x, per: x.mean(per),
    lambda x, per: x.sum(per),
    lambda x, per: x.max(per),
    lambda x, per: x.min(per),
]
TREES = ["grads", "params", "moment", "curvature"]
NUMBERS = ["total", "_sizes", "gain", "rate"]


def a_formula(choose, depth):
    """A function from the named operands to `Leaves`."""
    kinds = ["one", "two", "two", "reduced", "number", "along", "along", "whole"]
    kind = choose(kinds if depth else ["tree"])
    if kind == "tree":
        name = choose(TREES)
        return lambda given: given[name] + given["grads"] * 0.125
    first, second = a_formula(choose, depth - 1), a_formula(choose, choose(range(depth)))
    one, two, reduced = choose(OF_ONE), choose(OF_TWO), choose(REDUCTIONS)
    per, number = choose(["tree", "tree", "leaf", "leaf", "unit"]), choose(NUMBERS)
    fold, axis = choose(["sum", "mean", "max", "min"]), choose([-1, -2, -3])
    stacked = choose([False, True])

    def along(given):
        rows = getattr(second(given), fold)(axis=axis).tanh()
        return first(given) * two(rows, (rows * as_double(given[number]).cos()).mean(axis=-2))

    def whole(given):
        return first(given).map_whole(
            torch.atan2, constant_size(second(given)), stacked=stacked, may_raise=False
        )

    return {
        "along": along,
        "whole": whole,
        "one": lambda given: one(first(given)),
        "two": lambda given: two(first(given), second(given)),
        "reduced": lambda given: first(given) * reduced(second(given), per).sigmoid(),
        "number": lambda given: first(given) * as_double(given[number]).cos(),
    }[kind]


def a_rule(choose, inner=None):
    """A function that builds it, given `fuse` and `backend`."""
    update, moment, watched = (a_formula(choose, depth) for depth in (choose([1, 2, 3]), 1, 1))
    guard = choose([None, None, "norm", "count"])
    clips, decides_first = choose([False, False, True]), choose([False, True])
    rate = choose([0.3, gradrail.linear_schedule(0.9, 0.1, 4), lambda step: 0.5 ** step.double()])

    def init(params):
        return {"moment": params.zeros(), "total": 0.0, "_sizes": params.full(0.0), "calls": 0}

    def apply(grads, state, rate, params, curvature, gain=1.0, inner=lambda x: x):
        given = {**state, "grads": grads, "params": params, "curvature": curvature}
        given |= {"gain": gain, "rate": rate, "total": state["total"]}
        is_fit = grads.norm() < 9.0 if guard == "norm" else state["calls"] != 1
        if guard and decides_first:
            grads.keep_if_(is_fit)
        result = inner(update(given))
        if clips:
            result.shrink_to_(1.3)
        if guard and not decides_first:
            result.keep_if_(is_fit)
        seen = watched(given)
        return result * 0.5, {
            "moment": moment(given).tanh(),
            "total": state["total"] * 0.5 + seen.mean(),
            "_sizes": state["_sizes"] * 0.5 + seen.norm("leaf"),
            "calls": state["calls"] + 1,
        }

    def build(fuse, backend):
        return drawn(
            apply,
            init,
            hyperparameters={"rate": rate},
            needs=["params", "curvature", "gain"],
            inner=inner and inner(fuse, backend),
            fuse=fuse(),
            backend=backend,
        )

    return build


def is_matrix(path, leaf):
    return leaf.dim() > 1


def is_short(path, leaf):
    return leaf.numel() < 7


def a_nesting(choose, depth, rounds):
    """As `a_rule`. With `rounds` it may have a `low_precision`, which has no derivative."""
    kinds = ["rule", "chain", "chain", "masked", "partition", "accumulate", "guard", "wrapped"]
    kind = choose([*kinds, "frozen", *["narrow"] * rounds] if depth else ["rule"])
    if kind == "rule":
        return a_rule(choose)
    first = a_nesting(choose, depth - 1, rounds)
    second = a_nesting(choose, choose(range(depth)), rounds)
    if kind == "wrapped":
        return a_rule(choose, first)
    mask = choose([is_matrix, is_short])
    combine = {
        "chain": gradrail.chain,
        "masked": lambda a, b: gradrail.masked(a, mask).chain(b),
        "partition": lambda a, b: gradrail.partition({True: a, False: b}, mask),
        "accumulate": lambda a, b: gradrail.accumulate(a, 2).chain(b),
        "guard": lambda a, b: gradrail.skip_nonfinite(a).chain(b),
        "frozen": lambda a, b: gradrail.chain(a, gradrail.freeze(lambda _, x: x.dim() == 3), b),
        "narrow": lambda a, b: gradrail.low_precision(a).chain(b),
    }[kind]
    return lambda *settings: combine(first(*settings), second(*settings))


class Case:
    """A transformation, and some steps for it in float64."""

    def __init__(self, seed, rounds=True):
        choose = random.Random(seed).choice
        self._seed = seed
        self._build = a_nesting(choose, choose([1, 2, 2]), rounds)
        generator = torch.Generator().manual_seed(seed)

        def tree(size=1.0):
            return {
                key: torch.randn(shape, generator=generator, dtype=torch.float64) * size
                for key, shape in SHAPES.items()
            }

        self.params = tree()
        self.steps = []
        for _ in range(STEPS):
            grads, oddity = tree(choose([0.1, 0.3, 3.0])), choose(["None", "NaN", "", ""])
            if oddity == "None":
                grads[choose(list(grads))] = None
            if oddity == "NaN":
                grads["b"][1] = NAN
            extras = {"curvature": tree(), "gain": tree()["c"]}
            self.steps.append((grads, extras if choose([0, 1]) else {"curvature": tree()}))

    def reference(self):
        """Every rule as plain torch operations."""
        return self._whole(lambda: False, "per_leaf")

    def fused(self, backend="auto"):
        """Most of the rules fused, in one way or the other."""
        choose = random.Random(self._seed).choice
        return self._whole(lambda: choose([True, True, "static", "static", False]), backend)

    def _whole(self, fuse, backend):
        guard = gradrail.skip_nonfinite(backend=backend)
        last = gradrail.sgd(0.1, 0.5, backend=backend)
        return gradrail.chain(guard, self._build(fuse, backend), last)
