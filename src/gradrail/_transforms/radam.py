"""RAdam."""

from __future__ import annotations

from collections.abc import Sequence

from gradrail._transforms.moments import average_square, counted
from gradrail._transforms.parts import checked_betas, decayed, sign
from gradrail._transforms.scaling import scale_by_learning_rate
from gradrail.toolkit import (
    BELOW_ONE,
    GradientTransformation,
    Leaves,
    Number,
    Rule,
    Schedulable,
    Tree,
    Values,
    chain,
    factory,
    maximum,
    where,
    widen,
)

# Up to this length of the average, the variance of its root is taken to be intractable.
_SHORTEST = 5.0


@factory
def radam(
    lr: Schedulable | Tree = 1e-3,
    betas: Sequence[Schedulable] = (0.9, 0.999),
    eps: Schedulable = 1e-8,
    weight_decay: Schedulable | Tree = 0.0,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
    backend: str = "auto",
) -> GradientTransformation:
    """RAdam (Liu et al. 2020): Adam with a warm-up of its own, after a few steps of plain momentum.

    Args:
        lr: The rate, in any form that `scale_by_learning_rate` takes.
        betas: The decays of the mean and of the mean square.
        eps: Is added to the root of the mean square.
        weight_decay: This times the parameters is added to the gradients.
        decoupled_weight_decay: Decay as `adamw` does.
        maximize: Ascend, by negating the gradients first.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, params = gradrail.radam(0.1), [torch.ones(2)]
        >>> tx.step(params, [torch.tensor([5.0, 0.0])], tx.init(params))[0]
        [tensor([0.5000, 1.0000])]
    """
    direction = scale_by_radam(*checked_betas(betas, BELOW_ONE), eps, backend=backend)
    return chain(
        *sign(maximize, backend),
        *decayed(direction, weight_decay, decoupled_weight_decay, backend),
        scale_by_learning_rate(lr, backend=backend),
    )


@factory
def scale_by_radam(b1: Schedulable, b2: Schedulable, eps: Schedulable, *, backend: str) -> Rule:
    def apply(
        grads: Leaves, state: Values, b1: Number, b2: Number, eps: Number
    ) -> tuple[Leaves, Values]:
        mu = state["mu"].lerp(grads, 1 - b1)
        nu = average_square(state["nu"], grads, b2)
        count = widen(state["_counts"] + 1)
        faded = b2**count
        longest = 2 / (1 - b2) - 1
        length = longest - 2 * count * faded / (1 - faded)
        adapts = length > _SHORTEST
        rectifier = (_spread(length) / _spread(longest) * (1 - faded)) ** 0.5
        gain = where(adapts, rectifier, 1.0) / (1 - b1**count)
        direction = mu / (nu.sqrt() + eps).where(adapts, 1.0) * gain
        return direction, {"mu": mu, "nu": nu} | counted(state, grads)

    return Rule(
        lambda params: {"mu": params.zeros(), "nu": params.zeros(), "_counts": params.full(0)},
        apply,
        hyperparameters={"b1": b1, "b2": b2, "eps": eps},
        ranges={"b1": (0, BELOW_ONE), "b2": (0, BELOW_ONE)},
        options={"betas": ["b1", "b2"], "eps": "eps"},
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )


def _spread(length: Number) -> Number:
    # A shorter one is not used, but its NaN would reach the derivative.
    length = maximum(length, _SHORTEST)
    return (length - 4) * (length - 2) / length
