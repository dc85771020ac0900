"""Rules that look at each element alone."""

from __future__ import annotations

import torch
from torch import Tensor

from gradrail import toolkit
from gradrail._transforms.clip_metrics import CLAMPING
from gradrail.toolkit import INF, Leaves, Number, Rule, Schedulable, Values, factory, require

_DISORDER = "min must not be greater than max."


@factory
def clip_by_value(
    bound: Schedulable | None = None,
    *,
    min: Schedulable | None = None,
    max: Schedulable | None = None,
    backend: str = "auto",
) -> Rule:
    """Clamps every element to `[-bound, bound]`, or to either or both of `min` and `max`.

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
    low, high = map(toolkit.known_now, bounds.values())
    require(low is None or high is None or low <= high, _DISORDER)
    return rule


def _clamp(grads: Leaves, state: Values, min: Number, max: Number) -> tuple[Leaves, Values]:
    clipped = grads.clamp_(min, max)
    steps = {"clipped_steps": state["clipped_steps"] + clipped, "_step": state["_step"] + 1}
    return grads, {"clipped": clipped, **steps}


def _check_bounds(grads: Leaves, state: Values, min: Number, max: Number) -> bool:
    if grads.device.type not in ("xla", "lazy"):  # an assert would stall these
        require(min <= max, _DISORDER)
    # `clamp_` refuses a sparse leaf unless the range includes 0.
    return any(leaf.layout != torch.strided for _, leaf in grads.items())


@factory
def zero_nonfinite(*, backend: str = "auto") -> Rule:
    """Replaces each NaN or inf element with 0 and keeps the others.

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
    if not isinstance(tensor, Tensor) or (tensor.is_floating_point() and tensor.itemsize > 1):
        return torch.where(tensor.isfinite(), tensor, 0.0)
    wide = tensor.to(torch.complex128 if tensor.is_complex() else torch.float32)
    return torch.where(wide.isfinite(), wide, 0.0).to(tensor.dtype)
