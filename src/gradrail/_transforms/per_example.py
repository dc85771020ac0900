"""Clipping each example's gradient."""

from __future__ import annotations

from gradrail._transforms.clip_metrics import SCALING, report_scaling
from gradrail.toolkit import Leaves, Number, Rule, Schedulable, Values, factory


@factory
def clip_per_example(
    max_norm: Schedulable, *, reduce: str | None = "mean", backend: str = "auto"
) -> Rule:
    """Holds the global norm of each example to `max_norm`, then reduces over the examples.

    Every leaf carries a leading batch axis, as from `vmap(grad(loss))`. No example exceeds the
    limit after rounding, in any dtype: a clipped one is aimed half a rounding step below it. An
    example with NaN or inf counts as zero, and an empty batch reduces to zero.

    This alone gives no differential privacy, which also needs noise, sampling and accounting.

    A reduction changes the shapes, so it returns new tensors in either mode. A DTensor may be
    sharded along any axis but the batch axis, since an example must be whole to have a norm.

    Metrics: `scale` (the smallest factor), `clipped`, `clipped_steps`, `clipped_examples`,
    `nonfinite_examples`.

    Args:
        max_norm: A number, a 0-d tensor or a schedule.
        reduce: `"mean"`, `"sum"`, or `None` to keep the batch axis.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx = gradrail.clip_per_example(1.0, reduce="sum")
        >>> grads = [torch.tensor([[3.0, 4.0], [0.1, 0.0]])]
        >>> tx.update(grads, tx.init([torch.zeros(2)]))[0]
        [tensor([0.7000, 0.8000])]
    """
    if reduce not in ("mean", "sum", None):
        raise ValueError(f"reduce must be 'mean', 'sum' or None, but is {reduce!r}.")

    def apply(grads: Leaves, state: Values, max_norm: Number) -> tuple[Leaves, Values]:
        scale, clipped, finite = grads.shrink_examples_to_(max_norm, reduce)
        counts = {"clipped_examples": clipped.sum(), "nonfinite_examples": (~finite).sum()}
        return grads, {**report_scaling(state, (0.0, scale, clipped.any(), True)), **counts}

    return Rule(
        lambda params: {**SCALING, "clipped_examples": 0, "nonfinite_examples": 0},
        apply,
        hyperparameters={"max_norm": max_norm},
        batch_axis="reduced" if reduce else "kept",
        backend=backend,
        needs_a_rate=True,
        python_numbers=True,
    )
