"""Clipping each leaf, or each unit of a leaf, on its own."""

from __future__ import annotations

from gradrail import toolkit
from gradrail._transforms.clip_metrics import MEASURING, SCALING, report, report_scaling
from gradrail.toolkit import Leaves, Number, Rule, Schedulable, Values, factory, maximum, times


def _clip_leaves(grads: Leaves, state: Values, max_norm: Number) -> tuple[Leaves, Values]:
    grads.is_finite("leaf")  # the global norm then follows without another pass
    norm = grads.norm(detach=True)
    return grads, {**report(state, grads.shrink_to_(max_norm, "leaf")), "norm": norm}


@factory
def clip_by_leaf_norm(
    max_norm: Schedulable, norm_type: float | str = 2.0, *, backend: str = "auto"
) -> Rule:
    """Holds the norm of each leaf to `max_norm`. A leaf with NaN or inf passes untouched.

    Metrics: `norm` (the global one), `scale` (the smallest factor), `clipped`, `clipped_steps`.

    Examples:
        >>> tx = gradrail.clip_by_leaf_norm(1.0)
        >>> grads = [torch.tensor([3.0, 4.0]), torch.tensor([0.5])]
        >>> tx.update(grads, tx.init(grads))[0]
        [tensor([0.6000, 0.8000]), tensor([0.5000])]
    """
    return Rule(
        lambda params: MEASURING,
        _clip_leaves,
        hyperparameters={"max_norm": max_norm},
        norm_type=norm_type,
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )


@factory
def clip_by_leaf_rms(max_rms: Schedulable, *, backend: str = "auto") -> Rule:
    """Holds the root mean square of each leaf to `max_rms`, as optax's `clip_by_block_rms` does.

    A leaf with NaN or inf passes untouched. The metrics are those of `clip_by_leaf_norm`.

    Examples:
        >>> tx = gradrail.clip_by_leaf_rms(1.0)
        >>> grads = [torch.full((4,), 5.0)]
        >>> tx.update(grads, tx.init(grads))[0]
        [tensor([1., 1., 1., 1.])]
    """
    return Rule(
        lambda params: MEASURING,
        lambda grads, state, max_rms: _clip_leaves(
            grads, state, times(max_rms, grads.sizes().sqrt())
        ),
        hyperparameters={"max_rms": max_rms},
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )


@factory
def clip_by_param_norm(
    ratio: Schedulable = 0.01, eps: float = 1e-3, *, backend: str = "auto"
) -> Rule:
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
    eps = toolkit.real("eps", eps)

    def apply(grads: Leaves, state: Values, ratio: Number, params: Leaves) -> tuple[Leaves, Values]:
        limits = times(ratio, maximum(params.norm("unit"), eps))
        return grads, report_scaling(state, grads.shrink_to_(limits, "unit"))

    return Rule(
        lambda params: SCALING,
        apply,
        hyperparameters={"ratio": ratio},
        needs=["params"],
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )
