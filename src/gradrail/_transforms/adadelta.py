"""Adadelta."""

from __future__ import annotations

from gradrail._transforms.moments import average_square
from gradrail._transforms.parts import sign
from gradrail._transforms.scaling import add_decayed_weights, scale_by_learning_rate
from gradrail.toolkit import (
    LARGEST,
    GradientTransformation,
    Leaves,
    Number,
    Rule,
    Schedulable,
    Tree,
    Values,
    chain,
    factory,
)


@factory
def adadelta(
    lr: Schedulable | Tree = 1.0,
    rho: Schedulable = 0.9,
    eps: Schedulable = 1e-6,
    weight_decay: Schedulable | Tree = 0.0,
    *,
    maximize: bool = False,
    backend: str = "auto",
) -> GradientTransformation:
    """Adadelta (Zeiler 2012): scales by the size of recent steps over that of recent gradients.

    Args:
        lr: The rate, in any form that `scale_by_learning_rate` takes.
        rho: The decay of both mean squares.
        eps: Is added under both roots. It also sets the size of the first steps.
        weight_decay: This times the parameters is added to the gradients.
        maximize: Ascend, by negating the gradients first.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, params = gradrail.adadelta(), [torch.ones(2)]
        >>> tx.step(params, [torch.tensor([5.0, 0.0])], tx.init(params))[0]
        [tensor([0.9968, 1.0000])]
    """
    return chain(
        *sign(maximize, backend),
        add_decayed_weights(weight_decay, backend=backend),
        scale_by_adadelta(rho, eps, backend=backend),
        scale_by_learning_rate(lr, backend=backend),
    )


@factory
def scale_by_adadelta(rho: Schedulable, eps: Schedulable, *, backend: str) -> Rule:
    def apply(grads: Leaves, state: Values, rho: Number, eps: Number) -> tuple[Leaves, Values]:
        nu = average_square(state["nu"], grads, rho)
        direction = grads / (nu + eps).sqrt() * (state["deltas"] + eps).sqrt()
        return direction, {"nu": nu, "deltas": average_square(state["deltas"], direction, rho)}

    return Rule(
        lambda params: {"nu": params.zeros(), "deltas": params.zeros()},
        apply,
        hyperparameters={"rho": rho, "eps": eps},
        ranges={"rho": (0, 1), "eps": (0, LARGEST)},
        options={"rho": "rho", "eps": "eps"},
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )
