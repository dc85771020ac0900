"""Clipping each example's gradient."""

from __future__ import annotations

from gradrail._base.protocol import GradientTransformation
from gradrail._base.thresholds import Threshold, ThresholdLike
from gradrail._core.fields import Blanks, Fields, Values
from gradrail._core.rule import factory
from gradrail._tensors.examples import (
    count_examples,
    drop_batch_axis,
    example_norms,
    scale_examples,
)
from gradrail._tensors.leaves import Leaves
from gradrail._transforms.clipper import Clipper, report, scale_fields, strongest


@factory
def clip_per_example(
    max_norm: ThresholdLike, *, reduce: str | None = "mean", backend: str = "auto"
) -> GradientTransformation:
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
        backend: `"auto"`, `"native"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx = gradrail.clip_per_example(1.0, reduce="sum")
        >>> grads = [torch.tensor([[3.0, 4.0], [0.1, 0.0]])]
        >>> tx.update(grads, tx.init([torch.zeros(2)]))[0]
        [tensor([0.7000, 0.8000])]
    """
    limit = Threshold("max_norm", max_norm)
    if reduce not in ("mean", "sum", None):
        raise ValueError(f"reduce must be 'mean', 'sum' or None, but is {reduce!r}.")

    def init(new: Blanks) -> Fields:
        counts = {"clipped_examples": new.count(), "nonfinite_examples": new.count()}
        return {**scale_fields(new), **counts}

    def clip(leaves: Leaves, state: Values) -> Values:
        norms = example_norms(leaves)
        factor = norms.factor(leaves.threshold(limit, state["_step"]))
        scale_examples(leaves, factor, norms.finite, reduce)
        scale, clipped = strongest(factor)
        counts = {
            "clipped_examples": factor.clipped.sum(),
            "nonfinite_examples": (~norms.finite).sum(),
        }
        return report(state, clipped, applied=True, scale=scale, **counts)

    return Clipper(
        init,
        lambda leaves, state: leaves.densely(lambda dense: clip(dense, state)),
        backend,
        check=lambda leaves, _: count_examples(leaves),
        reshape=drop_batch_axis if reduce else None,
        may_fail=limit.varies,
    ).transformation()
