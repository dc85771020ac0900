"""Rules that look at each entry alone."""

from __future__ import annotations

import torch
from torch import Tensor

from gradrail._backends.interface import UNCHANGED
from gradrail._backends.native import express
from gradrail._backends.per_leaf import as_reals, from_reals
from gradrail._base.numbers import INF, Number, negate
from gradrail._base.protocol import GradientTransformation, Tree
from gradrail._base.thresholds import Threshold, ThresholdLike
from gradrail._base.torch_internals import LAZY_DEVICES, require
from gradrail._core.fields import Blanks, Fields, Values, read
from gradrail._core.rule import factory
from gradrail._tensors.leaves import Leaves
from gradrail._transforms.clipper import Clipper, clip_fields, report


@factory
def clip_by_value(
    bound: ThresholdLike | None = None,
    *,
    min: ThresholdLike | None = None,
    max: ThresholdLike | None = None,
    backend: str = "auto",
) -> GradientTransformation:
    """Clamps every entry to `[-bound, bound]`, or to either or both of `min` and `max`.

    NaN stays NaN, but inf becomes the bound, so put a guard before this. A bound that a leaf's
    dtype cannot hold rounds inward. Complex leaves have their two parts clamped separately. A
    sparse leaf needs a range that includes 0.

    Metrics: `clipped`, `clipped_steps`.

    Examples:
        >>> tx = gradrail.clip_by_value(min=-1.0, max=2.0)
        >>> grads = [torch.tensor([-3.0, 0.5, 3.0])]
        >>> tx.update(grads, tx.init(grads))[0]
        [tensor([-1.0000,  0.5000,  2.0000])]
    """
    if (bound is None) == (min is None and max is None):
        raise ValueError("clip_by_value takes either bound, or one or both of min and max.")
    lower = Threshold("min", -INF if min is None else min, least=-INF)
    upper = Threshold("max", INF if max is None else max, least=-INF)
    if bound is not None:
        upper = Threshold("bound", bound)
    varies = lower.varies or upper.varies
    if lower.initial is not None and upper.initial is not None:
        _require_order(lower.initial, upper.initial)

    def bounds(leaves: Leaves, step: Number) -> tuple[Number, Number]:
        high = leaves.threshold(upper, step)
        if bound is not None:
            return -high, high
        low = leaves.threshold(lower, step)
        if varies and leaves.layout.device.type not in LAZY_DEVICES:
            _require_order(low, high)
        return low, high

    def check(leaves: Leaves, state: Fields) -> None:
        for index in leaves.sparse() if bound is None else ():
            low, high = bounds(leaves, state["_step"])
            message = (
                f"{leaves.name(index)} is sparse, so min and max must include the 0 of its absent "
                f"entries; make it dense first."
            )
            require((low <= 0) & (high >= 0), message)

    def step(leaves: Leaves, state: Values) -> Values:
        return report(state, leaves.clamp(*bounds(leaves, state["_step"])), applied=True)

    def shortcut(updates: Tree, fields: Fields) -> Values | None:
        clipped = express.clamp(updates, upper.given)
        return None if clipped is None else report(read(fields, True), clipped, True)

    return Clipper(
        clip_fields,
        step,
        backend,
        check=check,
        shortcut=None if bound is None else shortcut,
        may_fail=varies,
    ).transformation()


def _require_order(low: Number, high: Number) -> None:
    message = "min must not be greater than max."
    require(low <= high, message)


@factory
def zero_nonfinite(*, backend: str = "auto") -> GradientTransformation:
    """Replaces each NaN or inf entry with 0 and keeps the others.

    This is no skip: the optimizer still steps. See `skip_nonfinite` for that.

    Metrics: `zeroed`, `zeroed_steps`.

    Examples:
        >>> tx = gradrail.zero_nonfinite()
        >>> grads = [torch.tensor([torch.nan, 2.0, -torch.inf])]
        >>> tx.update(grads, tx.init(grads))[0]
        [tensor([0., 2., 0.])]
    """

    def init(new: Blanks) -> Fields:
        return {"zeroed": new.flag(), "zeroed_steps": new.count()}

    def step(leaves: Leaves, state: Values) -> Values:
        zeroed = negate(leaves.norm(2.0).finite)
        if zeroed is False:
            leaves.scale(UNCHANGED)
        else:
            leaves.map(_finite_entries)
        return {"zeroed": zeroed, "zeroed_steps": state["zeroed_steps"] + zeroed}

    return Clipper(init, step, backend, norm_type=2.0).transformation()


def _finite_entries(tensor: Tensor) -> Tensor:
    reals = as_reals(tensor, torch.float32)
    finite = reals.isfinite().all(-1, keepdim=True) if tensor.is_complex() else reals.isfinite()
    return from_reals(torch.where(finite, reals, 0.0), tensor.dtype)
