"""Clippers that learn their limit from the norms that they have seen.

A step with NaN or inf passes untouched and enters no statistic.
"""

from __future__ import annotations

from typing import Any

import torch

from gradrail._backends.interface import Factor, Per
from gradrail._base import checks
from gradrail._base.numbers import INF, Number, constants, minimum, root, times, where, widen
from gradrail._base.protocol import GradientTransformation
from gradrail._base.thresholds import Threshold, ThresholdLike
from gradrail._core.fields import Blanks, Fields, Values
from gradrail._core.rule import factory
from gradrail._tensors.leaves import Leaves
from gradrail._transforms.clipper import Clipper, norm_fields
from gradrail._transforms.global_norm import adaptive_clipper
from gradrail._transforms.leafwise import scale_leaves
from gradrail._transforms.window import check_length, quantile_of, record


@factory
def clip_by_quantile(
    quantile: float = 0.1, *, window: int = 1000, process_group: Any = None, backend: str = "auto"
) -> GradientTransformation:
    """AutoClip (Seetharaman et al. 2020): the limit is a quantile of the recent global norms.

    The quantile is linearly interpolated over the last `window` unclipped norms, this step's
    included, so the first step is never clipped. Non-finite steps pass and are not recorded.

    Metrics: `limit`, and those of `clip_by_global_norm`.

    Examples:
        >>> tx = gradrail.clip_by_quantile(0.5)
        >>> state = tx.init([torch.zeros(1)])
        >>> for norm in (1.0, 2.0, 100.0):
        ...     updates, state = tx.update([torch.tensor([norm])], state)
        >>> updates
        [tensor([2.])]
    """
    quantile, window = checks.real("quantile", quantile, 0, 1), checks.integer("window", window, 1)

    def decide(norm: Number, state: Values) -> Values:
        check_length(state["_norms"], window)
        norms, count = record(state["_norms"], state["_step"], norm)
        return {"limit": quantile_of(norms, count, quantile), "_norms": norms, "_step": count}

    return adaptive_clipper(
        lambda new: {"_norms": new.statistic(window)},
        decide,
        [],
        process_group,
        backend,
        check=lambda _, state: check_length(state["_norms"], window),
    )


@factory
def clip_by_zscore(
    threshold: ThresholdLike = 2.5,
    *,
    decay: float = 0.97,
    warmup: int = 25,
    max_norm: ThresholdLike = 1.0,
    process_group: Any = None,
    backend: str = "auto",
) -> GradientTransformation:
    """ZClip (Kumar et al. 2025): the further a norm is above its mean, the harder it is cut.

    The first `warmup` steps set the mean and population variance of the global norm. After them,
    with `z = (norm - mean) / (std + 1e-6)`, the target is `mean + threshold**2 * std / z` if
    `z > threshold` and the norm itself otherwise. The target, not the norm, updates the mean and
    then the variance. Every step is clipped to `min(target, max_norm)`. A mean of 0 flags no
    spike, since it would hold all later updates at 0. Non-finite steps pass and are not recorded.

    Metrics: `limit`, and those of `clip_by_global_norm`.

    Examples:
        >>> tx = gradrail.clip_by_zscore(warmup=2, max_norm=torch.inf)
        >>> state = tx.init([torch.zeros(1)])
        >>> for norm in (1.0, 3.0, 27.0):
        ...     updates, state = tx.update([torch.tensor([norm])], state)
        >>> updates
        [tensor([2.2500])]
    """
    thresholds = [Threshold("threshold", threshold), Threshold("max_norm", max_norm)]
    decay, warmup = checks.real("decay", decay, 0, 1), checks.integer("warmup", warmup, 1)

    def memory(new: Blanks) -> Fields:
        return {"_mean": new.statistic(), "_variance": new.statistic()}

    def decide(norm: Number, state: Values, cutoff: Number, cap: Number) -> Values:
        mean, variance, count = state["_mean"], state["_variance"], state["_step"]
        finite, warming = norm < INF, count < warmup
        norm, std = where(finite, norm, mean), root(variance)
        z = (norm - mean) / (std + 1e-6)
        spike = (count >= warmup) & (z > cutoff) & (mean > 0)
        cutoff = where(spike, cutoff, 0.0)
        target = where(spike, mean + cutoff * cutoff * std / where(spike, z, 1.0), norm)

        # Welford's update during the warm-up, and the moving averages after it.
        weight = where(warming, 1 / widen(count + 1), 1 - decay)
        new_mean = mean + weight * (target - mean)
        square = (target - where(warming, mean, new_mean)) * (target - new_mean)
        usable = finite & (square < INF)
        return {
            "limit": where(finite & (target < cap), target, cap),
            "_mean": where(usable, new_mean, mean),
            "_variance": where(usable, variance + weight * (square - variance), variance),
            "_step": count + usable,
        }

    return adaptive_clipper(memory, decide, thresholds, process_group, backend)


@factory
def clip_by_leaf_ema(
    ratio: ThresholdLike = 1.04,
    *,
    decay: float = 0.99,
    warmup: int = 100,
    max_norm: ThresholdLike = 1.0,
    process_group: Any = None,
    backend: str = "auto",
) -> GradientTransformation:
    """AdaGC (Wang et al. 2025): each leaf is held near the moving average of its own norm.

    The first `warmup` steps clip the global norm to `max_norm`, and each leaf keeps the least of
    its clipped norms other than 0. After them each leaf is held to `ratio` times its average, which
    then moves towards the clipped norm. A leaf with no average yet is held to `max_norm` and starts
    its average there, so it never stays frozen. A `None` leaf keeps its average. Non-finite steps
    pass and are not recorded.

    The metrics are those of `clip_by_leaf_norm`.

    Examples:
        >>> tx = gradrail.clip_by_leaf_ema(warmup=1)
        >>> state = tx.init([torch.zeros(1)])
        >>> for norm in (0.5, 100.0):
        ...     updates, state = tx.update([torch.tensor([norm])], state)
        >>> updates
        [tensor([0.5200])]
    """
    share, cap = Threshold("ratio", ratio), Threshold("max_norm", max_norm)
    decay, warmup = checks.real("decay", decay, 0, 1), checks.integer("warmup", warmup, 0)

    def init(new: Blanks) -> Fields:
        return {**norm_fields(new), "_averages": new.statistic(new.leaf_count)}

    def step(leaves: Leaves, state: Values) -> Values:
        averages, count = state["_averages"], state["_step"]
        warming, known, most = count < warmup, averages > 0, leaves.threshold(cap, count)
        norms = leaves.row_norms(2.0, Per.LEAF)
        whole, shared = leaves.norm(2.0, process_group), leaves.factor_for(most, 2.0, process_group)
        own = norms.factor(where(known, times(leaves.threshold(share, count), averages), most))
        live = torch.ones_like(known) & whole.finite
        factor = Factor(
            where(live, where(warming, shared.first, own.first), 1.0),
            where(live, where(warming, shared.second, own.second), 1.0),
            live & where(warming, shared.clipped, own.clipped),
        )

        clipped = where(live, norms.magnitude, 0.0) * factor.first * factor.second * norms.size
        least = where(clipped > 0, minimum(averages, clipped), averages)
        moved = where(warming, least, decay * averages + (1 - decay) * clipped)
        present = constants([x is not None for x in leaves.layout.dense()], averages.device) > 0
        averages = where(live & present & (clipped < INF), where(known, moved, clipped), averages)
        return {**scale_leaves(leaves, state, factor, whole), "_averages": averages}

    varies = share.varies or cap.varies
    return Clipper(
        init, step, backend, check=_check_count, process_group=process_group, may_fail=varies
    ).transformation()


def _check_count(leaves: Leaves, state: Fields) -> None:
    if state["_averages"].shape[-1] != len(leaves.flat):
        raise ValueError(
            f"updates has {len(leaves.flat)} leaves but init saw {state['_averages'].shape[-1]}; "
            f"keep the structure, with None for a leaf that has no gradient."
        )
