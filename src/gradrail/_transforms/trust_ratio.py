"""Steps in proportion to the weights."""

from __future__ import annotations

from gradrail.toolkit import (
    LARGEST,
    Leaves,
    Number,
    Rule,
    Schedulable,
    Values,
    factory,
    maximum,
    root,
    where,
)


@factory
def scale_by_trust_ratio(
    min_norm: Schedulable = 0.0,
    trust_coefficient: Schedulable = 1.0,
    eps: Schedulable = 0.0,
    *,
    backend: str = "auto",
) -> Rule:
    """Scales each leaf to its parameter's norm (You et al. 2017), unless either norm is 0.

    Args:
        min_norm: A smaller norm counts as this.
        trust_coefficient: Multiplies the parameter's norm.
        eps: Is added to the update's norm.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, params = gradrail.scale_by_trust_ratio(), torch.tensor([10.0, 0.0])
        >>> tx.update(torch.tensor([3.0, 4.0]), tx.init(params), params)[0]
        tensor([6.0000, 8.0000])
    """

    def apply(
        grads: Leaves,
        state: Values,
        min_norm: Number,
        trust_coefficient: Number,
        eps: Number,
        params: Leaves,
    ) -> tuple[Leaves, Values]:
        # The product is new leaves. To measure the updates themselves would round them to half
        # precision, if that is what the gradients have.
        updates = grads * 1.0
        size = maximum(updates.norm("leaf"), min_norm)
        weight = maximum(params.norm("leaf"), min_norm)
        is_idle = (size == 0) | (weight == 0)
        ratio = where(is_idle, 1.0, trust_coefficient * weight / where(is_idle, 1.0, size + eps))
        # In two halves, since the ratio may be out of range where the result is not.
        half = where(ratio > 0, root(ratio), 1.0)
        return updates * half * (ratio / half), {}

    return Rule(
        lambda params: {},
        apply,
        hyperparameters={"min_norm": min_norm, "trust_coefficient": trust_coefficient, "eps": eps},
        ranges={"min_norm": (0, LARGEST), "trust_coefficient": (0, LARGEST)},
        options={"trust_coefficient": "trust_coefficient"},
        needs=["params"],
        backend=backend,
        fuse="static",
        needs_all_rows=True,
        needs_a_rate=True,
    )
