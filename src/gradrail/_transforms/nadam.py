"""NAdam."""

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
    where,
    widen,
)


@factory
def nadam(
    lr: Schedulable | Tree = 2e-3,
    betas: Sequence[Schedulable] = (0.9, 0.999),
    eps: Schedulable = 1e-8,
    weight_decay: Schedulable | Tree = 0.0,
    momentum_decay: Schedulable = 4e-3,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
    backend: str = "auto",
) -> GradientTransformation:
    """NAdam (Dozat 2016): Adam with Nesterov's momentum, which warms up from half of `betas[0]`.

    Args:
        lr: The rate, in any form that `scale_by_learning_rate` takes.
        betas: The decays of the mean and of the mean square.
        eps: Is added to the root of the mean square.
        weight_decay: This times the parameters is added to the gradients.
        momentum_decay: How quickly the momentum warms up.
        decoupled_weight_decay: Decay as `adamw` does.
        maximize: Ascend, by negating the gradients first.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, params = gradrail.nadam(0.1), [torch.ones(2)]
        >>> tx.step(params, [torch.tensor([5.0, 0.0])], tx.init(params))[0]
        [tensor([0.8944, 1.0000])]
    """
    b1, b2 = checked_betas(betas, BELOW_ONE)
    direction = scale_by_nadam(b1, b2, eps, momentum_decay, backend=backend)
    return chain(
        *sign(maximize, backend),
        *decayed(direction, weight_decay, decoupled_weight_decay, backend),
        scale_by_learning_rate(lr, backend=backend),
    )


@factory
def scale_by_nadam(
    b1: Schedulable, b2: Schedulable, eps: Schedulable, momentum_decay: Schedulable, *, backend: str
) -> Rule:
    def init(params: Leaves) -> Values:
        by_leaf = {"_counts": params.full(0), "_products": params.full(1.0)}
        return {"mu": params.zeros(), "nu": params.zeros()} | by_leaf

    def apply(
        grads: Leaves, state: Values, b1: Number, b2: Number, eps: Number, momentum_decay: Number
    ) -> tuple[Leaves, Values]:
        mu = state["mu"].lerp(grads, 1 - b1)
        nu = average_square(state["nu"], grads, b2)
        count = widen(state["_counts"] + 1)
        # The momentum of this step and of the next, and the product of all up to this one.
        left = 0.5 * 0.96 ** (count * momentum_decay)
        now = b1 * (1 - left)
        ahead = b1 * (1 - left * 0.96**momentum_decay)
        product = widen(state["_products"]) * now
        mixed = grads * ((1 - now) / (1 - product)) + mu * (ahead / (1 - product * ahead))
        correction = (1 - b2**count) ** 0.5
        direction = mixed / (nu.sqrt() + eps * correction) * correction
        products = where(grads.present(), product, state["_products"])
        return direction, {"mu": mu, "nu": nu, "_products": products} | counted(state, grads)

    return Rule(
        init,
        apply,
        hyperparameters={"b1": b1, "b2": b2, "eps": eps, "momentum_decay": momentum_decay},
        ranges={"b1": (0, BELOW_ONE), "b2": (0, BELOW_ONE)},
        options={"betas": ["b1", "b2"], "eps": "eps", "momentum_decay": "momentum_decay"},
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )
