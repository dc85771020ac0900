"""Clipping each leaf, or each unit of a leaf, on its own."""

from __future__ import annotations

from gradrail._backends.interface import Factor, Norm, Per
from gradrail._base import checks, trees
from gradrail._base.numbers import Number, constants, maximum, times
from gradrail._base.protocol import GradientTransformation
from gradrail._base.thresholds import Threshold, ThresholdLike
from gradrail._core.fields import Fields, Values
from gradrail._core.rule import factory
from gradrail._tensors.leaves import Leaves
from gradrail._transforms.clipper import Clipper, norm_fields, report, scale_fields, strongest


def scale_leaves(leaves: Leaves, state: Values, factor: Factor, whole: Norm) -> Values:
    """Applies a factor for each leaf, and returns the next values of `norm_fields`."""
    leaves.scale(factor, Per.LEAF)
    scale, clipped = strongest(factor)
    return report(state, clipped, whole.finite, norm=whole.value, scale=scale)


def _clip_leaves(leaves: Leaves, state: Values, limit: Number, p: float) -> Values:
    factor = leaves.row_norms(p, Per.LEAF).factor(limit)
    return scale_leaves(leaves, state, factor, leaves.norm(p))


@factory
def clip_by_leaf_norm(
    max_norm: ThresholdLike, norm_type: float | str = 2.0, *, backend: str = "auto"
) -> GradientTransformation:
    """Holds the norm of each leaf to `max_norm`. A leaf with NaN or inf passes untouched.

    Metrics: `norm` (the global one), `scale` (the smallest factor), `clipped`, `clipped_steps`.

    Examples:
        >>> tx = gradrail.clip_by_leaf_norm(1.0)
        >>> grads = [torch.tensor([3.0, 4.0]), torch.tensor([0.5])]
        >>> tx.update(grads, tx.init(grads))[0]
        [tensor([0.6000, 0.8000]), tensor([0.5000])]
    """
    limit, p = Threshold("max_norm", max_norm), checks.norm_order(norm_type)

    def step(leaves: Leaves, state: Values) -> Values:
        return _clip_leaves(leaves, state, leaves.threshold(limit, state["_step"]), p)

    return Clipper(norm_fields, step, backend, may_fail=limit.varies).transformation()


@factory
def clip_by_leaf_rms(max_rms: ThresholdLike, *, backend: str = "auto") -> GradientTransformation:
    """Holds the root mean square of each leaf to `max_rms`, as optax's `clip_by_block_rms` does.

    A leaf with NaN or inf passes untouched. The metrics are those of `clip_by_leaf_norm`.

    Examples:
        >>> tx = gradrail.clip_by_leaf_rms(1.0)
        >>> grads = [torch.full((4,), 5.0)]
        >>> tx.update(grads, tx.init(grads))[0]
        [tensor([1., 1., 1., 1.])]
    """
    limit = Threshold("max_rms", max_rms)

    def step(leaves: Leaves, state: Values) -> Values:
        sizes = [0 if leaf is None else leaf.numel() for leaf in leaves.flat]
        roots = constants(sizes, leaves.layout.device).sqrt()
        return _clip_leaves(
            leaves, state, times(leaves.threshold(limit, state["_step"]), roots), 2.0
        )

    return Clipper(norm_fields, step, backend, may_fail=limit.varies).transformation()


@factory
def clip_by_param_norm(
    ratio: ThresholdLike = 0.01, eps: float = 1e-3, *, backend: str = "auto"
) -> GradientTransformation:
    """Adaptive gradient clipping, AGC (Brock et al. 2021). `update` needs `params`.

    Each unit is held to `ratio * max(the norm of its weights, eps)`. A unit is a slice along axis
    0, where torch keeps a layer's outputs, or a whole leaf of under two dimensions. A unit with NaN
    or inf passes untouched. Sparse leaves are made dense for the step.

    Metrics: `scale` (the smallest factor), `clipped`, `clipped_steps`.

    Examples:
        >>> tx = gradrail.clip_by_param_norm(0.1)
        >>> params = [torch.tensor([[3.0, 4.0], [30.0, 40.0]])]
        >>> grads = [torch.tensor([[1.0, 0.0], [1.0, 0.0]])]
        >>> tx.update(grads, tx.init(params), params=params)[0]
        [tensor([[0.5000, 0.0000],
                [1.0000, 0.0000]])]
    """
    share, eps = Threshold("ratio", ratio), checks.real("eps", eps)

    def clip(leaves: Leaves, state: Values) -> Values:
        weights = maximum(leaves.weights().row_norms(2.0, Per.UNIT).value, eps)
        norms = leaves.row_norms(2.0, Per.UNIT)
        factor = norms.factor(times(leaves.threshold(share, state["_step"]), weights))
        scale, clipped = strongest(factor)
        shrink, clipped, bad = leaves.largest([1 / scale, clipped, ~norms.finite.all()])
        leaves.scale(factor, Per.UNIT)
        return report(state, clipped > 0, bad == 0, scale=1 / shrink)

    def step(leaves: Leaves, state: Values) -> Values:
        return leaves.densely(lambda dense: clip(dense, state))

    return Clipper(
        scale_fields, step, backend, check=_check_params, may_fail=share.varies
    ).transformation()


def _check_params(leaves: Leaves, state: Fields) -> None:
    if leaves.params is None and any(leaf is not None for leaf in leaves.flat):
        raise ValueError(
            "clip_by_param_norm needs params; call update(updates, state, params=params)."
        )
    params = trees.flatten(leaves.params)
    if leaves.params is not None and len(params) != len(leaves.flat):
        raise ValueError(
            f"params has {len(params)} leaves but updates has {len(leaves.flat)}; "
            f"pass trees of the same structure."
        )
    for index, (leaf, param) in enumerate(zip(leaves.flat, params, strict=False)):
        if leaf is not None and leaf.shape != getattr(param, "shape", None):
            found = tuple(param.shape) if hasattr(param, "shape") else param
            raise ValueError(
                f"{leaves.name(index)} has shape {tuple(leaf.shape)} but its parameter is {found}; "
                f"pass trees of the same structure and shapes."
            )
