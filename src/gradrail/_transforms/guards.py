"""Rules that skip a step."""

from __future__ import annotations

from typing import Any

import torch

from gradrail import toolkit
from gradrail._transforms.window import check_length, mean_and_deviation, record
from gradrail.toolkit import (
    INF,
    Flag,
    Guarded,
    Leaves,
    Pair,
    Rule,
    Values,
    describe_nonfinite,
    factory,
    guarding,
    negate,
    require,
    where,
)

_UNSKIPPED = {"skipped": False, "skipped_steps": 0, "consecutive": 0}


def _count_skips(state: Values, fit: Flag) -> Values:
    skipped = negate(fit)
    return {
        "skipped": skipped,
        "skipped_steps": state["skipped_steps"] + skipped,
        "consecutive": (state["consecutive"] + 1) * skipped,
    }


@factory
def skip_nonfinite(
    inner: Pair | None = None,
    *,
    max_consecutive: int | None = None,
    process_group: Any = None,
    backend: str = "auto",
) -> Guarded:
    """Skips a step that holds NaN or inf: the updates are zeros, and no later state changes.

    A run with bad steps equals the run without them. Finite elements are never skipped, however
    large. It guards `inner`, and everything after it in `gradrail.chain`. Inside
    `torchopt.chain` it cannot reach its neighbours and can only give zeros, on which Adam still
    moves: pass the optimizer as `inner` there.

    Where the host may not look at the gradients, `inner` always runs and its results are selected.
    An `inner` that keeps Python values (radam, adamax, dampened momentum) makes the host wait
    instead, and is refused where that is impossible.

    Metrics: `skipped`, `skipped_steps`, `consecutive`.

    Args:
        inner: What to guard, usually up to and including the optimizer.
        max_consecutive: One more skip in a row than this is a `RuntimeError` that names the
            leaves, or an asynchronous assert on an accelerator. A bad step is never applied.
        process_group: Ranks that hold other leaves. By default, the group that `inner` uses.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx = gradrail.skip_nonfinite(torchopt.adam(0.1))
        >>> state = tx.init([torch.zeros(2)])
        >>> tx.update([torch.tensor([1.0, torch.nan])], state)[0]
        [tensor([0., 0.])]
    """
    most = (
        None if max_consecutive is None else toolkit.integer("max_consecutive", max_consecutive, 0)
    )

    def apply(grads: Leaves, state: Values) -> tuple[Leaves, Values]:
        fit = grads.is_finite()
        counts = _count_skips(state, fit)
        if most is not None:
            require_patience(counts["consecutive"] <= most, most, grads)
        grads.keep_if_(fit)
        return grads, counts

    rule = Rule(
        lambda params: _UNSKIPPED,
        apply,
        check=None if most is None else lambda grads, state: True,
        process_group=process_group,
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )
    return guarding(rule, inner, any_norm=True)


def require_patience(patient: Flag, most: int, grads: Any) -> None:
    message = f"more than max_consecutive={most} steps in a row were skipped"
    remedy = "Lower the learning rate, check the data, or raise max_consecutive."
    require(
        patient,
        f"{message}. {remedy}",
        lambda _: RuntimeError(f"{message}: {describe_nonfinite(grads)}. {remedy}"),
    )


@factory
def skip_outliers(
    inner: Pair | None = None,
    *,
    sigmas: float = 6.0,
    window: int = 128,
    process_group: Any = None,
    backend: str = "auto",
) -> Guarded:
    """Skips a step whose global norm is a spike: half the rule of OLMo-core's `SkipStepOptimizer`.

    A spike exceeds the mean of the previous `window` norms by more than `sigmas` sample standard
    deviations. There is none until `window // 2` norms (and at least 2) have been seen. Skipped
    norms are recorded too, so a lasting rise soon counts as normal. Non-finite steps are always
    skipped, all-zero ones never, and neither is recorded. The skip itself, and `inner`, are as in
    `skip_nonfinite`.

    OLMo-core also skips a spike in the loss, which this does not see.

    Metrics: `norm`, `limit`, `skipped`, `skipped_steps`, `consecutive`.

    Examples:
        >>> tx = gradrail.skip_outliers(window=4)
        >>> state = tx.init([torch.zeros(1)])
        >>> for norm in (1.0, 1.1, 50.0):
        ...     updates, state = tx.update([torch.tensor([norm])], state)
        >>> updates
        [tensor([0.])]
    """
    sigmas, window = toolkit.real("sigmas", sigmas), toolkit.integer("window", window, 2)

    def init(params: Leaves) -> Values:
        norms = torch.zeros(window, device=params.device)
        return {**_UNSKIPPED, "norm": 0.0, "limit": INF, "_norms": norms, "_count": 0}

    def apply(grads: Leaves, state: Values) -> tuple[Leaves, Values]:
        norm, norms, count = grads.norm(detach=True), state["_norms"], state["_count"]
        mean, deviation = mean_and_deviation(norms, count)
        ready = (count >= max(window // 2, 2)) & (sigmas < INF)
        limit = where(ready, mean + sigmas * deviation, INF)
        norms, count = record(norms, count, norm)
        fit = grads.is_finite() & (norm <= limit)
        grads.keep_if_(fit)
        changed = {"norm": norm, "limit": limit, "_norms": norms, "_count": count}
        return grads, {**_count_skips(state, fit), **changed}

    rule = Rule(
        init,
        apply,
        check=lambda grads, state: check_length(state["_norms"], window),
        process_group=process_group,
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )
    return guarding(rule, inner)
