"""Prodigy."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradrail import toolkit
from gradrail._transforms.moments import average_square, counted
from gradrail._transforms.parts import checked_betas
from gradrail.toolkit import (
    BELOW_ONE,
    LARGEST,
    Leaves,
    Mask,
    Number,
    Rule,
    Schedulable,
    Tree,
    Values,
    factory,
    is_zero,
    maximum,
    root,
    where,
    widen,
)


@factory
def prodigy(
    lr: Schedulable | Tree = 1.0,
    betas: Sequence[Schedulable] = (0.9, 0.999),
    beta3: Schedulable | None = None,
    eps: Schedulable = 1e-8,
    estim_lr0: float = 1e-6,
    estim_lr_coef: Schedulable = 1.0,
    weight_decay: Schedulable | Tree = 0.0,
    safeguard_warmup: bool = False,
    weight_decay_mask: Mask | None = None,
    *,
    process_group: Any = None,
    backend: str = "auto",
) -> Rule:
    """Prodigy (Mishchenko and Defazio 2024): AdamW that finds its rate from how far it has come.

    Its metric is `estim_lr`, the rate that it has found, which never falls.

    Args:
        lr: Multiplies that rate, in any form that `scale_by_learning_rate` takes. Let it peak at 1.
        betas: The decays of the mean and of the mean square.
        beta3: The decay of the sums behind the estimate. By default it is the root of `betas[1]`.
        eps: Is added to the root of the mean square.
        estim_lr0: The first estimate.
        estim_lr_coef: Multiplies each later one.
        weight_decay: Each step shrinks the parameters by the whole rate times this.
        safeguard_warmup: Keep a small `lr`, as in a warm-up, from inflating the estimate.
        weight_decay_mask: What decays, as in `masked`. By default everything does.
        process_group: Ranks that hold other leaves, which then count in the estimate.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, params = gradrail.prodigy(estim_lr0=0.1), [torch.ones(2)]
        >>> tx.step(params, [torch.tensor([5.0, 0.0])], tx.init(params))[0]
        [tensor([0.9000, 1.0000])]
    """
    b1, b2 = checked_betas(betas, BELOW_ONE)
    first = toolkit.real("estim_lr0", estim_lr0, sys.float_info.min, LARGEST)
    safeguard_warmup = toolkit.flag("safeguard_warmup", safeguard_warmup)

    def init(params: Leaves) -> Values:
        moments = {name: params.zeros() for name in ("mu", "nu", "sum", "start")}
        singles = {"estim_lr": first, "_estimate": first, "_progress": 0.0}
        return moments | singles | {"_counts": params.full(0)}

    def apply(
        grads: Leaves,
        state: Values,
        lr: Number,
        b1: Number,
        b2: Number,
        eps: Number,
        estim_lr_coef: Number,
        weight_decay: Number,
        params: Leaves,
        beta3: Number | None = None,
    ) -> tuple[Leaves, Values]:
        beta3 = root(b2) if beta3 is None else beta3
        old = state["_estimate"]
        count = widen(state["_counts"] + 1)
        rate = old * (1 - b2**count) ** 0.5 / (1 - b1**count)
        # Not taken in `init`, since weights may be loaded between that and the first step.
        start = params.where(state["_counts"] == 0, state["start"])
        weighted = grads * (rate * old / first) * lr
        gain = (weighted * (start - params)).sum()
        term = grads * (old * old / first) if safeguard_warmup else weighted
        total = state["sum"] * beta3 + term
        progress = state["_progress"] * _slowest(beta3) + gain
        size = total.abs().sum()
        found = where(size > 0, estim_lr_coef * progress / where(size > 0, size, 1.0), 0.0)
        estimate = maximum(old, found)
        mu = state["mu"].lerp(grads * old, 1 - b1)
        nu = average_square(state["nu"], grads * old, b2)
        direction = mu / (nu.sqrt() + estimate * eps)
        if not is_zero(weight_decay):
            direction = direction + params * weight_decay
        moments = {"mu": mu, "nu": nu, "sum": total, "start": start}
        singles = {"estim_lr": estimate, "_estimate": estimate, "_progress": progress}
        return direction * -rate * lr, moments | singles | counted(state, grads)

    hyperparameters = {"lr": lr, "b1": b1, "b2": b2, "eps": eps, "weight_decay": weight_decay}
    hyperparameters["estim_lr_coef"] = estim_lr_coef
    ranges = dict.fromkeys(hyperparameters, (0.0, LARGEST))
    ranges |= dict.fromkeys(["b1", "b2"], (0.0, BELOW_ONE))
    if beta3 is not None:
        hyperparameters["beta3"] = beta3
        ranges["beta3"] = 0.0, 1.0
    return Rule(
        init,
        apply,
        hyperparameters=hyperparameters,
        ranges=ranges,
        per_leaf={"lr": None, "weight_decay": weight_decay_mask},
        shows={"d": "_estimate"},
        options={"lr": "lr", "betas": ["b1", "b2"], "eps": "eps", "weight_decay": "weight_decay"},
        needs=["params"],
        precise=["start"],
        process_group=process_group,
        backend=backend,
        fuse="static",
        needs_all_rows=True,
    )


def _slowest(decay: Number) -> Number:
    """One decay for the tree, where groups with their own betas have given one for each leaf."""
    return decay.max() if isinstance(decay, Tensor) and decay.dim() else decay
