"""Adamax."""

from __future__ import annotations

from collections.abc import Sequence

from gradrail._transforms.moments import counted
from gradrail._transforms.parts import checked_betas, sign
from gradrail._transforms.scaling import add_decayed_weights, scale_by_learning_rate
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
    widen,
)


@factory
def adamax(
    lr: Schedulable | Tree = 2e-3,
    betas: Sequence[Schedulable] = (0.9, 0.999),
    eps: Schedulable = 1e-8,
    weight_decay: Schedulable | Tree = 0.0,
    *,
    maximize: bool = False,
    backend: str = "auto",
) -> GradientTransformation:
    """Adamax (Kingma and Ba 2015): Adam with a decaying peak in place of the root mean square.

    Args:
        lr: The rate, in any form that `scale_by_learning_rate` takes.
        betas: The decays of the mean and of the peak.
        eps: Is added to each gradient's size.
        weight_decay: This times the parameters is added to the gradients.
        maximize: Ascend, by negating the gradients first.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, params = gradrail.adamax(0.1), [torch.ones(2)]
        >>> tx.step(params, [torch.tensor([5.0, 0.0])], tx.init(params))[0]
        [tensor([0.9000, 1.0000])]
    """
    return chain(
        *sign(maximize, backend),
        add_decayed_weights(weight_decay, backend=backend),
        scale_by_adamax(*checked_betas(betas, BELOW_ONE), eps, backend=backend),
        scale_by_learning_rate(lr, backend=backend),
    )


@factory
def scale_by_adamax(b1: Schedulable, b2: Schedulable, eps: Schedulable, *, backend: str) -> Rule:
    def apply(
        grads: Leaves, state: Values, b1: Number, b2: Number, eps: Number
    ) -> tuple[Leaves, Values]:
        mu = state["mu"].lerp(grads, 1 - b1)
        peak = (state["peak"] * b2).maximum(grads.abs() + eps)
        correction = 1 / (1 - b1 ** widen(state["_counts"] + 1))
        return mu / peak * correction, {"mu": mu, "peak": peak} | counted(state, grads)

    return Rule(
        lambda params: {"mu": params.zeros(), "peak": params.zeros(), "_counts": params.full(0)},
        apply,
        hyperparameters={"b1": b1, "b2": b2, "eps": eps},
        ranges={"b1": (0, BELOW_ONE), "b2": (0, BELOW_ONE)},
        options={"betas": ["b1", "b2"], "eps": "eps"},
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )
