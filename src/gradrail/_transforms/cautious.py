"""Cautious optimizers."""

from __future__ import annotations

from collections.abc import Callable

from gradrail.toolkit import Leaves, Pair, Rule, Values, factory, maximum

_LEAST_SHARE = 1e-3


@factory
def cautious(inner: Pair, *, backend: str = "auto") -> Rule:
    """Zeroes each element of an optimizer's update that does not descend (Liang et al. 2024).

    The rest of a leaf is divided by the share of its elements that were kept, or at least by 1e-3.

    Args:
        inner: The optimizer, with its rate. To ascend, put `scale(-1.0)` before `cautious`, and do
            not give `inner` a `maximize`.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx = gradrail.cautious(gradrail.sgd(1.0, momentum=0.5))
        >>> _, state = tx.update(torch.tensor([8.0, 8.0]), tx.init(torch.zeros(2)))
        >>> tx.update(torch.tensor([1.0, -1.0]), state)[0]
        tensor([-10.,  -0.])
    """

    def apply(
        grads: Leaves, state: Values, inner: Callable[[Leaves], Leaves]
    ) -> tuple[Leaves, Values]:
        # With the gradient's sign alone, the product cannot underflow.
        signs = grads.sign()
        updates = inner(grads)
        descends = updates * signs < 0
        return updates * descends * (1 / maximum(descends.mean("leaf"), _LEAST_SHARE)), {}

    return Rule(
        lambda params: {},
        apply,
        inner=inner,
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )
