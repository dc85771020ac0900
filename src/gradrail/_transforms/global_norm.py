"""Clipping by the global norm."""

from __future__ import annotations

from typing import Any

from gradrail._transforms.clip_metrics import MEASURING, report
from gradrail.toolkit import (
    GradientTransformation,
    Leaves,
    Number,
    Rule,
    Schedulable,
    Values,
    describe_nonfinite,
    factory,
    require,
)


@factory
def clip_by_global_norm(
    max_norm: Schedulable,
    norm_type: float | str = 2.0,
    *,
    error_if_nonfinite: bool = False,
    detach_scale: bool = False,
    process_group: Any = None,
    backend: str = "auto",
) -> Rule:
    """Multiplies every leaf by `min(1, max_norm / norm)` (Pascanu et al. 2013).

    There is no epsilon: at or under the limit, bits are unchanged. Finite elements always clip
    rightly, even where the norm overflows their dtype. With a NaN or inf element the updates pass
    untouched, so that a guard or a `GradScaler` still sees it.

    Metrics: `norm` (before clipping), `scale`, `clipped`, `clipped_steps`.

    Args:
        max_norm: A number, a 0-d tensor or a schedule. `inf` only measures; `0` gives zeros.
        norm_type: Any p > 0, `inf` or `"inf"`.
        error_if_nonfinite: Raise a `RuntimeError` that names the leaves holding NaN or inf. This
            waits for the device.
        detach_scale: Treat the factor as a constant when differentiating, as torchopt does.
        process_group: Ranks that hold other leaves, such as pipeline stages.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx = gradrail.clip_by_global_norm(1.0)
        >>> grads = {"w": torch.tensor([3e20, 4e20])}
        >>> tx.update(grads, tx.init(grads))[0]
        {'w': tensor([0.6000, 0.8000])}
    """

    def apply(grads: Leaves, state: Values, max_norm: Number) -> tuple[Leaves, Values]:
        if error_if_nonfinite:
            require_finite(grads)
        return grads, report(state, grads.shrink_to_(max_norm, detach=detach_scale))

    return Rule(
        lambda params: MEASURING,
        apply,
        hyperparameters={"max_norm": max_norm},
        check=(lambda grads, state, max_norm: True) if error_if_nonfinite else None,
        waits=bool(error_if_nonfinite),
        norm_type=norm_type,
        process_group=process_group,
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )


def clip_grad_norm(
    max_norm: Schedulable, norm_type: float | str = 2.0, error_if_nonfinite: bool = False
) -> GradientTransformation:
    """`clip_by_global_norm` under torchopt's name and arguments.

    Examples:
        >>> gradrail.clip_grad_norm(1.0)
        clip_by_global_norm(1.0, 2.0, error_if_nonfinite=False)
    """
    return clip_by_global_norm(max_norm, norm_type, error_if_nonfinite=error_if_nonfinite)


def require_finite(grads: Leaves) -> None:
    """What `error_if_nonfinite` asks for."""
    message = "the norm is non-finite, so it cannot be clipped"
    remedy = "Set error_if_nonfinite=False to let such a step through."
    require(
        grads.is_finite(),
        f"{message}. {remedy}",
        lambda _: RuntimeError(f"{message}: {describe_nonfinite(grads)}. {remedy}"),
        waits=True,
    )
