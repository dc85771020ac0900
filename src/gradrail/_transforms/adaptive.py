"""Clippers that learn their limit from the norms that they have seen.

A step with NaN or inf, or with a norm of exactly 0, passes untouched and enters no statistic.
"""

from __future__ import annotations

from typing import Any

import torch

from gradrail import toolkit
from gradrail._transforms.clip_metrics import MEASURING, report
from gradrail._transforms.window import check_length, quantile_of, record
from gradrail.toolkit import (
    INF,
    Leaves,
    Number,
    Rule,
    Schedulable,
    Values,
    factory,
    minimum,
    negate,
    root,
    times,
    where,
    widen,
)


@factory
def clip_by_quantile(
    quantile: float = 0.1, *, window: int = 1000, process_group: Any = None, backend: str = "auto"
) -> Rule:
    """AutoClip (Seetharaman et al. 2020): the limit is a quantile of the recent global norms.

    The quantile is linearly interpolated over the last `window` unclipped norms, this step's
    included, so the first step is never clipped. Non-finite and all-zero steps pass and are not
    recorded.

    Metrics: `limit`, and those of `clip_by_global_norm`.

    Examples:
        >>> tx = gradrail.clip_by_quantile(0.5)
        >>> state = tx.init([torch.zeros(1)])
        >>> for norm in (1.0, 2.0, 100.0):
        ...     updates, state = tx.update([torch.tensor([norm])], state)
        >>> updates
        [tensor([2.])]
    """
    quantile = toolkit.real("quantile", quantile, 0, 1)
    window = toolkit.integer("window", window, 1)

    def init(params: Leaves) -> Values:
        return {**MEASURING, "limit": 0.0, "_norms": torch.zeros(window, device=params.device)}

    def apply(grads: Leaves, state: Values) -> tuple[Leaves, Values]:
        norms, count = record(state["_norms"], state["_step"], grads.norm())
        limit = quantile_of(norms, count, quantile)
        metrics = report(state, grads.shrink_to_(limit))
        return grads, {**metrics, "limit": limit, "_norms": norms, "_step": count}

    return Rule(
        init,
        apply,
        check=lambda grads, state: check_length(state["_norms"], window),
        process_group=process_group,
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )


@factory
def clip_by_zscore(
    threshold: Schedulable = 2.5,
    *,
    decay: float = 0.97,
    warmup: int = 25,
    max_norm: Schedulable = 1.0,
    process_group: Any = None,
    backend: str = "auto",
) -> Rule:
    """ZClip (Kumar et al. 2025): the further a norm is above its mean, the harder it is cut.

    The first `warmup` steps set the mean and population variance of the global norm. After them,
    with `z = (norm - mean) / (std + 1e-6)`, the target is `mean + threshold**2 * std / z` if
    `z > threshold` and the norm itself otherwise. The target, not the norm, updates the mean and
    then the variance. Every step is clipped to `min(target, max_norm)`. Non-finite and all-zero
    steps pass and are not recorded.

    Metrics: `limit`, and those of `clip_by_global_norm`.

    Examples:
        >>> tx = gradrail.clip_by_zscore(warmup=2, max_norm=torch.inf)
        >>> state = tx.init([torch.zeros(1)])
        >>> for norm in (1.0, 3.0, 27.0):
        ...     updates, state = tx.update([torch.tensor([norm])], state)
        >>> updates
        [tensor([2.2500])]
    """
    decay, warmup = toolkit.real("decay", decay, 0, 1), toolkit.integer("warmup", warmup, 1)

    def apply(
        grads: Leaves, state: Values, threshold: Number, max_norm: Number
    ) -> tuple[Leaves, Values]:
        mean, variance, count = state["_mean"], state["_variance"], state["_step"]
        measured = grads.norm()
        counts, warming = (measured > 0) & (measured < INF), count < warmup
        norm, std = where(counts, measured, mean), root(variance)
        z = (norm - mean) / (std + 1e-6)
        # An old checkpoint may hold a mean of 0, which would keep all later updates at 0.
        spike = (count >= warmup) & (z > threshold) & (mean > 0)
        threshold = where(spike, threshold, 0.0)
        target = where(spike, mean + threshold * threshold * std / where(spike, z, 1.0), norm)
        limit = where(counts & (target < max_norm), target, max_norm)

        # Welford's update during the warm-up, and the moving averages after it.
        weight = where(warming, 1 / widen(count + 1), 1 - decay)
        new_mean = mean + weight * (target - mean)
        square = (target - where(warming, mean, new_mean)) * (target - new_mean)
        usable = counts & (square < INF)
        return grads, {
            **report(state, grads.shrink_to_(limit)),
            "limit": limit,
            "_mean": where(usable, new_mean, mean),
            "_variance": where(usable, variance + weight * (square - variance), variance),
            "_step": count + usable,
        }

    return Rule(
        lambda params: {**MEASURING, "limit": 0.0, "_mean": 0.0, "_variance": 0.0},
        apply,
        hyperparameters={"threshold": threshold, "max_norm": max_norm},
        process_group=process_group,
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )


@factory
def clip_by_leaf_ema(
    ratio: Schedulable = 1.04,
    *,
    decay: float = 0.99,
    warmup: int = 100,
    max_norm: Schedulable = 1.0,
    restart_after: int | None = None,
    process_group: Any = None,
    backend: str = "auto",
) -> Rule:
    """AdaGC (Wang et al. 2025): each leaf is held near the moving average of its own norm.

    The first `warmup` steps clip the global norm to `max_norm`, and each leaf keeps the least of
    its clipped norms other than 0. After them each leaf is held to `ratio` times its average, which
    then moves towards the clipped norm. A leaf with no average yet is held to `max_norm` and starts
    its average there, so it never stays frozen. A leaf that is `None` or all zeros keeps its
    average. Non-finite and all-zero steps pass and are not recorded.

    By the paper's rule an average grows by at most 0.04% a step, which nearly freezes a leaf whose
    gradient starts tiny, as LoRA's A does. With `restart_after`, a leaf that has been clipped for
    that many steps in a row forgets its average, and starts a new one at its next step.

    The metrics are those of `clip_by_leaf_norm`.

    Examples:
        >>> tx = gradrail.clip_by_leaf_ema(warmup=1)
        >>> state = tx.init([torch.zeros(1)])
        >>> for norm in (0.5, 100.0):
        ...     updates, state = tx.update([torch.tensor([norm])], state)
        >>> updates
        [tensor([0.5200])]
    """
    decay, warmup = toolkit.real("decay", decay, 0, 1), toolkit.integer("warmup", warmup, 0)
    patience = None if restart_after is None else toolkit.integer("restart_after", restart_after, 1)

    def init(params: Leaves) -> Values:
        zeros = params.full(0.0)
        return {**MEASURING, "_averages": zeros, **({"_streaks": zeros} if patience else {})}

    def check(grads: Leaves, state: Values, **_: Number) -> None:
        toolkit.leaf_count(len(grads), state["_averages"].shape[-1])

    def apply(
        grads: Leaves, state: Values, ratio: Number, max_norm: Number
    ) -> tuple[Leaves, Values]:
        averages, warming = state["_averages"], state["_step"] < warmup
        grads.is_finite("leaf")  # the global norm then follows without another pass
        norm, shared, clipped, finite = grads.shrink_to_(where(warming, max_norm, INF))
        known = averages > 0
        limits = where(known, times(ratio, averages), max_norm)
        limits = where(finite & negate(warming), limits, INF)
        unclipped = where(finite, grads.norm("leaf"), 0.0)
        norms = minimum(unclipped, limits)
        _, own, clipped_leaves, _ = grads.shrink_to_(limits, "leaf")

        usable = (norms > 0) & (norms < INF)
        moved = where(warming, minimum(averages, norms), decay * averages + (1 - decay) * norms)
        averages = where(usable, where(known, moved, norms), averages)
        shrunk = norm, shared * own, clipped | clipped_leaves, finite
        learnt = {"_averages": averages, "_step": state["_step"] + (finite & (norm > 0))}
        if patience:
            streaks = state["_streaks"]
            streaks = where(usable, (streaks + 1) * (known & (unclipped > limits)), streaks)
            learnt |= {"_averages": where(streaks < patience, averages, 0.0), "_streaks": streaks}
        return grads, {**report(state, shrunk), **learnt}

    return Rule(
        init,
        apply,
        hyperparameters={"ratio": ratio, "max_norm": max_norm},
        check=check,
        process_group=process_group,
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )
