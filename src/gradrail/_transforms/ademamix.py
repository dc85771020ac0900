"""AdEMAMix."""

from __future__ import annotations

from collections.abc import Sequence

from gradrail._transforms.moments import average_square, counted
from gradrail._transforms.parts import checked_betas, is_a_row
from gradrail._transforms.scaling import add_decayed_weights, scale_by_learning_rate
from gradrail.toolkit import (
    BELOW_ONE,
    LARGEST,
    GradientTransformation,
    Leaves,
    Mask,
    Number,
    Rule,
    Schedulable,
    Tree,
    Values,
    chain,
    checked,
    factory,
    is_zero,
    widen,
)


@factory
def ademamix(
    lr: Schedulable | Tree = 1e-3,
    betas: Sequence[Schedulable] = (0.9, 0.999, 0.9999),
    alpha: Schedulable = 5.0,
    eps: Schedulable = 1e-8,
    eps_root: Schedulable = 0.0,
    weight_decay: Schedulable | Tree = 0.0,
    mask: Mask | None = None,
    *,
    backend: str = "auto",
) -> GradientTransformation:
    """AdEMAMix (Pagliardini et al. 2024): AdamW with a second, much slower mean mixed in.

    The paper warms `alpha` and `betas[2]` up over the run. For that, pass schedules.

    Args:
        lr: The rate, in any form that `scale_by_learning_rate` takes.
        betas: The decays of the quick mean, of the mean square and of the slow mean.
        alpha: The weight of the slow mean.
        eps: Is added to the root of the mean square.
        eps_root: Is added under that root.
        weight_decay: Each step shrinks the parameters by `lr` times this.
        mask: What decays, as in `masked`. By default everything does.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, params = gradrail.ademamix(0.1, (0.9, 0.999, 0.99)), [torch.ones(2)]
        >>> tx.step(params, [torch.tensor([5.0, 0.0])], tx.init(params))[0]
        [tensor([0.8950, 1.0000])]
    """
    if not is_a_row(betas, 3):
        raise ValueError(f"betas must be three, such as (0.9, 0.999, 0.9999), but is {betas!r}.")
    b1, b2 = checked_betas(betas[:2], BELOW_ONE)
    b3 = checked("betas[2]", betas[2], 0, 1)
    numbers = {"b1": b1, "b2": b2, "b3": b3, "alpha": alpha, "eps": eps, "eps_root": eps_root}
    return chain(
        scale_by_ademamix(numbers, backend=backend),
        add_decayed_weights(weight_decay, mask, backend=backend),
        scale_by_learning_rate(lr, backend=backend),
    )


@factory
def scale_by_ademamix(hyperparameters: dict[str, Schedulable], *, backend: str) -> Rule:
    def init(params: Leaves) -> Values:
        return {name: params.zeros() for name in ("mu", "slow", "nu")} | {"_counts": params.full(0)}

    def apply(
        grads: Leaves,
        state: Values,
        b1: Number,
        b2: Number,
        b3: Number,
        alpha: Number,
        eps: Number,
        eps_root: Number,
    ) -> tuple[Leaves, Values]:
        mu = state["mu"].lerp(grads, 1 - b1)
        slow = state["slow"].lerp(grads, 1 - b3)
        nu = average_square(state["nu"], grads, b2)
        count = widen(state["_counts"] + 1)
        first = 1 - b1**count
        second = 1 - b2**count
        square = nu if is_zero(eps_root) else nu + eps_root * second
        size = square.sqrt() + eps * second**0.5
        direction = (mu + slow * (alpha * first)) / size * (second**0.5 / first)
        return direction, {"mu": mu, "slow": slow, "nu": nu} | counted(state, grads)

    return Rule(
        init,
        apply,
        hyperparameters=hyperparameters,
        ranges={"b1": (0, BELOW_ONE), "b2": (0, BELOW_ONE), "b3": (0, 1), "alpha": (0, LARGEST)},
        options={"betas": ["b1", "b2", "b3"], "alpha": "alpha", "eps": "eps"},
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )
