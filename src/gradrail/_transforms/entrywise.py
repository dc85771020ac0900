"""Rules that look at each entry alone."""

from __future__ import annotations

import torch
from torch import Tensor

from gradrail._base import checks
from gradrail._base.devices import LAZY_DEVICES
from gradrail._base.numbers import INF, Number
from gradrail._base.torch_internals import require
from gradrail._core.hyperparameters import Schedulable
from gradrail._core.leaves import Leaves
from gradrail._core.rule import Rule, Values
from gradrail._core.transformation import factory
from gradrail._tensors import sparse
from gradrail._transforms.clip_metrics import CLAMPING

_DISORDER = "min must not be greater than max."


@factory
def clip_by_value(
    bound: Schedulable | None = None,
    *,
    min: Schedulable | None = None,
    max: Schedulable | None = None,
    backend: str = "auto",
) -> Rule:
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
    if bound is not None:
        return Rule(
            lambda params: CLAMPING,
            lambda grads, state, bound: _clamp(grads, state, -bound, bound),
            hyperparameters={"bound": bound},
            backend=backend,
            fuse="static",
            needs_a_rate=True,
        )
    bounds = {"min": -INF if min is None else min, "max": INF if max is None else max}
    rule = Rule(
        lambda params: CLAMPING,
        _clamp,
        hyperparameters=bounds,
        ranges=dict.fromkeys(bounds, (-INF, INF)),
        check=_check_bounds,
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )
    low, high = map(checks.known_now, bounds.values())
    require(low is None or high is None or low <= high, _DISORDER)
    return rule


def _clamp(grads: Leaves, state: Values, min: Number, max: Number) -> tuple[Leaves, Values]:
    clipped = grads.clamp_(min, max)
    steps = {"clipped_steps": state["clipped_steps"] + clipped, "_step": state["_step"] + 1}
    return grads, {"clipped": clipped, **steps}


def _check_bounds(grads: Leaves, state: Values, min: Number, max: Number) -> None:
    ordered = min <= max
    if ordered is not True and grads.device.type not in LAZY_DEVICES:  # an assert would stall these
        require(ordered, _DISORDER)
    for index in sparse.indices_in(dict(grads.items())):
        sparse.require_zero_within(min, max, grads.name(index))


@factory
def zero_nonfinite(*, backend: str = "auto") -> Rule:
    """Replaces each NaN or inf entry with 0 and keeps the others.

    This is no skip: the optimizer still steps. See `skip_nonfinite` for that.

    Metrics: `zeroed`, `zeroed_steps`.

    Examples:
        >>> tx = gradrail.zero_nonfinite()
        >>> grads = [torch.tensor([torch.nan, 2.0, -torch.inf])]
        >>> tx.update(grads, tx.init(grads))[0]
        [tensor([0., 2., 0.])]
    """

    def apply(grads: Leaves, state: Values) -> tuple[Leaves, Values]:
        zeroed = ~grads.is_finite()
        grads.map_(_finite_entries)
        return grads, {"zeroed": zeroed, "zeroed_steps": state["zeroed_steps"] + zeroed}

    first = {"zeroed": False, "zeroed_steps": 0}
    return Rule(
        lambda params: first,
        apply,
        backend=backend,
        fuse="static",
        needs_a_rate=True,
        any_shard=True,
    )


def _finite_entries(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.dtype in checks.COMMON_DTYPES:
        return torch.where(tensor.isfinite(), tensor, 0.0)
    wide = tensor.to(torch.complex128 if tensor.is_complex() else torch.float32)
    return torch.where(wide.isfinite(), wide, 0.0).to(tensor.dtype)
