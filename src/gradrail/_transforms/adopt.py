"""ADOPT."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from gradrail import toolkit
from gradrail._transforms.moments import average_square, counted
from gradrail._transforms.parts import checked_betas
from gradrail._transforms.scaling import add_decayed_weights, scale_by_learning_rate
from gradrail.toolkit import (
    GradientTransformation,
    Leaves,
    Mask,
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


def fourth_root(count: Tensor) -> Tensor:
    return count**0.25


@factory
def adopt(
    lr: Schedulable | Tree = 1e-3,
    betas: Sequence[Schedulable] = (0.9, 0.9999),
    eps: Schedulable = 1e-6,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: Callable[[Tensor], Number] = fourth_root,
    weight_decay: Schedulable | Tree = 0.0,
    mask: Mask | None = None,
    backend: str = "auto",
) -> GradientTransformation:
    """ADOPT (Taniguchi et al. 2024): the mean of gradients, each over the size of those before it.

    A leaf's first gradient only starts the mean square.

    Args:
        lr: The rate, in any form that `scale_by_learning_rate` takes.
        betas: The decays of the mean and of the mean square.
        eps: The least that a gradient is divided by.
        nesterov: Whether to mix this step's quotient in once more.
        use_clipping: Whether to bound the quotients, which keeps the first steps stable.
        clip_value_fn: That bound, from a tensor with each leaf's number of steps so far. It must be
            a pure function, as in a rule with `fuse=True`.
        weight_decay: Each step shrinks the parameters by `lr` times this.
        mask: What decays, as in `masked`. By default everything does.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, params = gradrail.adopt(0.1), [torch.ones(1)]
        >>> params, state = tx.step(params, [torch.tensor([5.0])], tx.init(params))
        >>> tx.step(params, [torch.tensor([5.0])], state)[0]
        [tensor([0.9900])]
    """
    if not callable(clip_value_fn):
        raise TypeError(f"clip_value_fn must be a function of the count, not {clip_value_fn!r}.")
    bound = clip_value_fn if toolkit.flag("use_clipping", use_clipping) else None
    nesterov = toolkit.flag("nesterov", nesterov)
    return chain(
        scale_by_adopt(*checked_betas(betas, 1), eps, nesterov, bound, backend=backend),
        add_decayed_weights(weight_decay, mask, backend=backend),
        scale_by_learning_rate(lr, backend=backend),
    )


@factory
def scale_by_adopt(
    b1: Schedulable,
    b2: Schedulable,
    eps: Schedulable,
    nesterov: bool,
    bound_at: Callable[..., Number] | None,
    *,
    backend: str,
) -> Rule:
    def apply(
        grads: Leaves, state: Values, b1: Number, b2: Number, eps: Number
    ) -> tuple[Leaves, Values]:
        has_begun = state["_counts"] > 0
        quotient = grads / state["nu"].sqrt().clamp(min=eps).where(has_begun, 1.0)
        if bound_at:
            bound = bound_at(widen(state["_counts"]))
            quotient = quotient.clamp(-bound, bound)
        weight = where(has_begun, 1 - b1, 0.0)
        mu = state["mu"].lerp(quotient, weight)
        nu = average_square(state["nu"], grads, where(has_begun, b2, 0.0))
        direction = mu.lerp(quotient, weight) if nesterov else mu
        return direction, {"mu": mu, "nu": nu} | counted(state, grads)

    return Rule(
        lambda params: {"mu": params.zeros(), "nu": params.zeros(), "_counts": params.full(0)},
        apply,
        hyperparameters={"b1": b1, "b2": b2, "eps": eps},
        ranges={"b1": (0, 1), "b2": (0, 1)},
        options={"betas": ["b1", "b2"], "eps": "eps"},
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )
