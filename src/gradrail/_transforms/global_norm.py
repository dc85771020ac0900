"""Clipping by the global norm: to a given limit, or to one that a rule decides."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradrail._backends.native import express
from gradrail._base import checks
from gradrail._base.numbers import Number
from gradrail._base.protocol import GradientTransformation, Tree
from gradrail._base.thresholds import Threshold, ThresholdLike
from gradrail._base.torch_internals import is_readable, require
from gradrail._core.fields import Blanks, Fields, Values, read
from gradrail._core.rule import factory
from gradrail._tensors.inspection import describe_nonfinite
from gradrail._tensors.leaves import Leaves
from gradrail._transforms.clipper import Clipper, norm_fields, report


@factory
def clip_by_global_norm(
    max_norm: ThresholdLike,
    norm_type: float | str = 2.0,
    *,
    error_if_nonfinite: bool = False,
    detach_scale: bool = False,
    process_group: Any = None,
    backend: str = "auto",
) -> GradientTransformation:
    """Multiplies every leaf by `min(1, max_norm / norm)` (Pascanu et al. 2013).

    There is no epsilon: at or under the limit, bits are unchanged. Finite entries always clip
    rightly, even where the norm overflows their dtype. With a NaN or inf entry the updates pass
    untouched, so that a guard or a `GradScaler` still sees it.

    Metrics: `norm` (before clipping), `scale`, `clipped`, `clipped_steps`.

    Args:
        max_norm: A number, a 0-d tensor or a schedule. `inf` only measures; `0` gives zeros.
        norm_type: Any p > 0, `inf` or `"inf"`.
        error_if_nonfinite: Raise a `RuntimeError` that names the leaves holding NaN or inf. This
            waits for the device.
        detach_scale: Treat the factor as a constant when differentiating, as torchopt does.
        process_group: Ranks that hold other leaves, such as pipeline stages.
        backend: `"auto"`, `"native"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx = gradrail.clip_by_global_norm(1.0)
        >>> grads = {"w": torch.tensor([3e20, 4e20])}
        >>> tx.update(grads, tx.init(grads))[0]
        {'w': tensor([0.6000, 0.8000])}
    """
    limit, p = Threshold("max_norm", max_norm), checks.norm_order(norm_type)

    def step(leaves: Leaves, state: Values) -> Values:
        if error_if_nonfinite:
            require_finite(leaves, leaves.norm(p, process_group).finite)
        value = leaves.threshold(limit, state["_step"])
        return _clip_globally(leaves, state, value, p, process_group, detach_scale)

    def shortcut(updates: Tree, fields: Fields) -> Values | None:
        found = express.shrink(updates, p, limit.given)
        return None if found is None else _report_express(read(fields, True), found)

    return Clipper(
        norm_fields,
        step,
        backend,
        shortcut=shortcut,
        norm_type=p,
        process_group=process_group,
        may_fail=error_if_nonfinite or limit.varies,
    ).transformation()


def clip_grad_norm(
    max_norm: ThresholdLike, norm_type: float | str = 2.0, error_if_nonfinite: bool = False
) -> GradientTransformation:
    """`clip_by_global_norm` under torchopt's name and arguments.

    Examples:
        >>> gradrail.clip_grad_norm(1.0)
        clip_by_global_norm(1.0, 2.0, error_if_nonfinite=False)
    """
    return clip_by_global_norm(max_norm, norm_type, error_if_nonfinite=error_if_nonfinite)


def require_finite(leaves: Leaves, finite: Number) -> None:
    """What `error_if_nonfinite` asks for."""
    if isinstance(finite, Tensor) and is_readable(finite):
        finite = bool(finite)
    message = "the norm is non-finite, so it cannot be clipped"
    remedy = "Set error_if_nonfinite=False to let such a step through."
    require(
        finite,
        f"{message}. {remedy}",
        lambda _: RuntimeError(f"{message}: {describe_nonfinite(leaves)}. {remedy}"),
    )


def adaptive_clipper(
    memory: Callable[[Blanks], Fields],
    decide: Callable[..., Values],
    thresholds: list[Threshold],
    process_group: Any,
    backend: str,
    check: Callable[[Leaves, Fields], object] | None = None,
) -> GradientTransformation:
    """A clip of the global 2-norm to a limit that depends on the norms so far.

    Args:
        memory: Returns the rule's own first fields.
        decide: From this step's norm, the state and the value of each threshold, returns the fields
            that changed, `limit` and `_step` among them.
    """

    def init(new: Blanks) -> Fields:
        return {**norm_fields(new), "limit": new.metric(), **memory(new)}

    def step(leaves: Leaves, state: Values) -> Values:
        values = [leaves.threshold(threshold, state["_step"]) for threshold in thresholds]
        changed = decide(leaves.exact_norm(2.0, process_group).value, state, *values)
        return _clip_globally(leaves, state, changed["limit"], 2.0, process_group) | changed

    constants = [threshold.given for threshold in thresholds]

    def shortcut(updates: Tree, fields: Fields) -> Values | None:
        state: Values = {}
        changed: Values = {}

        def limit_for(norm: float) -> Number:
            state.update(read(fields, True))  # only now is it known that the host may look
            changed.update(decide(norm, state, *constants))
            return changed["limit"]

        found = express.shrink(updates, 2.0, limit_for)
        return None if found is None else _report_express(state, found) | changed

    return Clipper(
        init,
        step,
        backend,
        check=check,
        shortcut=shortcut,
        norm_type=2.0,
        process_group=process_group,
        may_fail=any(threshold.varies for threshold in thresholds),
    ).transformation()


def _clip_globally(
    leaves: Leaves,
    state: Values,
    limit: Number,
    p: float,
    process_group: Any,
    detach_scale: bool = False,
) -> Values:
    norm = leaves.norm(p, process_group)
    factor = leaves.shrink_to(limit, p, process_group, detach_scale)
    return report(state, factor.clipped, norm.finite, norm=norm.value, scale=factor.value)


def _report_express(state: Values, found: tuple[float, float, bool, bool]) -> Values:
    norm, scale, clipped, _ = found
    return report(state, clipped, True, norm=norm, scale=scale)
