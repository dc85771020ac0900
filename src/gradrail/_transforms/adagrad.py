"""Adagrad."""

from __future__ import annotations

from gradrail import toolkit
from gradrail._transforms.moments import counted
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
    is_zero,
    widen,
)


@factory
def adagrad(
    lr: Schedulable | Tree = 1e-2,
    lr_decay: Schedulable = 0.0,
    weight_decay: Schedulable | Tree = 0.0,
    initial_accumulator_value: float = 0.0,
    eps: Schedulable = 1e-10,
    *,
    maximize: bool = False,
    backend: str = "auto",
) -> GradientTransformation:
    """Adagrad (Duchi et al. 2011): divides by the root of the sum of all squares so far.

    Args:
        lr: The rate, in any form that `scale_by_learning_rate` takes.
        lr_decay: After `n` steps, a leaf's rate is divided by `1 + n * lr_decay`.
        weight_decay: This times the parameters is added to the gradients.
        initial_accumulator_value: What the sum starts at.
        eps: Is added to its root.
        maximize: Ascend, by negating the gradients first.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, params = gradrail.adagrad(0.1), [torch.ones(2)]
        >>> tx.step(params, [torch.tensor([5.0, 0.0])], tx.init(params))[0]
        [tensor([0.9000, 1.0000])]
    """
    start = toolkit.real("initial_accumulator_value", initial_accumulator_value, 0, LARGEST)
    return chain(
        *sign(maximize, backend),
        add_decayed_weights(weight_decay, backend=backend),
        scale_by_adagrad(lr_decay, start, eps, backend=backend),
        scale_by_learning_rate(lr, backend=backend),
    )


@factory
def scale_by_adagrad(
    lr_decay: Schedulable, start: float, eps: Schedulable, *, backend: str
) -> Rule:
    def apply(grads: Leaves, state: Values, lr_decay: Number, eps: Number) -> tuple[Leaves, Values]:
        total = state["sum"] + grads * grads
        direction = grads / (total.sqrt() + eps)
        if not is_zero(lr_decay):
            direction = direction * (1 / (1 + widen(state["_counts"]) * lr_decay))
        return direction, {"sum": total} | counted(state, grads)

    return Rule(
        lambda params: {"sum": params.zeros() + start, "_counts": params.full(0)},
        apply,
        hyperparameters={"lr_decay": lr_decay, "eps": eps},
        ranges={"lr_decay": (0, LARGEST)},
        options={"lr_decay": "lr_decay", "eps": "eps"},
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )
