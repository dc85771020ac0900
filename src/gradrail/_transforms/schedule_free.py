"""Schedule-free AdamW."""

from __future__ import annotations

from collections.abc import Sequence

import torch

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
    minimum,
    where,
    widen,
)

_SMALLEST = torch.finfo(torch.float32).eps


@factory
def schedule_free_adamw(
    lr: Schedulable = 2.5e-3,
    warmup_steps: int | None = None,
    betas: Sequence[Schedulable] = (0.9, 0.999),
    eps: Schedulable = 1e-8,
    weight_decay: Schedulable | Tree = 0.0,
    weight_lr_power: float = 2.0,
    *,
    mask: Mask | None = None,
    backend: str = "auto",
) -> Rule:
    """Schedule-free AdamW (Defazio et al. 2024), which averages its weights in place of a decay.

    The parameters lie between the latest weights and that average. Evaluate the average, which
    `eval_params` gives.

    Args:
        lr: The rate: a number, a 0-d tensor or a schedule.
        warmup_steps: Step number `n` of a leaf has `n / warmup_steps` of the rate, up to all.
        betas: The average's share in the parameters, above 0, and the decay of the mean square.
        eps: Is added to the root of the mean square.
        weight_decay: Each step takes `lr` times this, times the parameters, off the latest weights.
        weight_lr_power: A step counts in the average by this power of the largest rate so far.
        mask: What decays, as in `masked`. By default everything does.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, params = gradrail.schedule_free_adamw(0.1), [torch.ones(2)]
        >>> tx.step(params, [torch.tensor([5.0, 0.0])], tx.init(params))[0]
        [tensor([0.9000, 1.0000])]
    """
    b1, b2 = checked_betas(betas, 1)
    warmup = 0 if warmup_steps is None else toolkit.integer("warmup_steps", warmup_steps, 0)
    power = toolkit.real("weight_lr_power", weight_lr_power, 0, LARGEST)

    def init(params: Leaves) -> Values:
        by_leaf = {"_counts": 0, "_peaks": 0.0, "_totals": 0.0, "_shares": 1.0}
        vectors = {name: params.full(value) for name, value in by_leaf.items()}
        return {"nu": params.zeros(), "latest": params.zeros(), **vectors}

    def apply(
        grads: Leaves,
        state: Values,
        lr: Number,
        b1: Number,
        b2: Number,
        eps: Number,
        weight_decay: Number,
        params: Leaves,
    ) -> tuple[Leaves, Values]:
        count = widen(state["_counts"] + 1)
        nu = average_square(state["nu"], grads, b2)
        correction = (1 - b2**count) ** 0.5
        direction = grads / (nu.sqrt() + eps * correction) * correction
        if not is_zero(weight_decay):
            direction = direction + params * weight_decay
        rate = lr * minimum(count / warmup, 1.0) if warmup else lr
        step = direction * -rate
        # Not taken in `init`, since weights may be loaded between that and the first step.
        latest = params.where(state["_counts"] == 0, state["latest"])
        peak = maximum(state["_peaks"], rate)
        weight = where(peak > 0, where(peak > 0, peak, 1.0) ** power, 0.0**power)
        total = state["_totals"] + weight
        # Of the way from the latest weights to the average, the new parameters go this share.
        share = b1 * (1 - weight / where(total > 0, total, 1.0))
        updates = (latest - params) * (1 - share / state["_shares"]) + step * (1 - share)
        news = {"_peaks": peak, "_totals": total, "_shares": b1}
        by_leaf = {name: where(grads.present(), new, state[name]) for name, new in news.items()}
        return updates, {"nu": nu, "latest": latest + step} | by_leaf | counted(state, grads)

    hyperparameters = {"lr": lr, "b1": b1, "b2": b2, "eps": eps, "weight_decay": weight_decay}
    ranges = dict.fromkeys(hyperparameters, (0.0, LARGEST))
    return Rule(
        init,
        apply,
        hyperparameters=hyperparameters,
        ranges=ranges | {"b1": (_SMALLEST, 1), "b2": (0, BELOW_ONE)},
        per_leaf={"weight_decay": mask},
        options={"lr": "lr", "betas": ["b1", "b2"], "eps": "eps", "weight_decay": "weight_decay"},
        needs=["params"],
        precise=["latest"],
        backend=backend,
        fuse="static",
    )
