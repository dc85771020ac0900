"""The transformations that keep all, keep nothing, or add noise."""

from __future__ import annotations

from gradrail import toolkit
from gradrail.toolkit import (
    LARGEST,
    Leaves,
    Number,
    Rule,
    Schedulable,
    Values,
    factory,
    root,
    widen,
)


@factory
def identity(*, backend: str = "auto") -> Rule:
    """Leaves the updates as they are, as for one label of a `partition`.

    Examples:
        >>> tx, grads = gradrail.identity(), [torch.tensor([2.0])]
        >>> tx.update(grads, tx.init(grads))[0]
        [tensor([2.])]
    """
    return Rule(
        lambda params: {},
        lambda grads, state: (grads, {}),
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )


@factory
def set_to_zero(*, backend: str = "auto") -> Rule:
    """Gives zeros, also for NaN. `freeze` is cheaper, and also stops the rules after it.

    Examples:
        >>> tx, grads = gradrail.set_to_zero(), [torch.tensor([torch.nan])]
        >>> tx.update(grads, tx.init(grads))[0]
        [tensor([0.])]
    """
    return Rule(
        lambda params: {},
        lambda grads, state: (grads.zeros(), {}),
        backend=backend,
        fuse="static",
    )


@factory
def add_noise(
    eta: Schedulable, gamma: Schedulable, seed: int = 0, *, backend: str = "auto"
) -> Rule:
    """Adds normal noise of variance `eta / (1 + step) ** gamma` (Neelakantan et al. 2015).

    The noise depends only on the seed, the step, the leaf and the element. So replicas stay equal,
    a resumed run is exact, and torch's generator is not touched. It is not fit for privacy.

    Args:
        eta: The variance at the first step.
        gamma: How quickly it falls.
        seed: Any integer from 0.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, grads = gradrail.add_noise(4.0, 0.55), torch.zeros(9999)
        >>> tx.update(grads, tx.init(grads))[0].std().round()
        tensor(2.)
    """
    seed = toolkit.integer("seed", seed, 0)

    def apply(grads: Leaves, state: Values, eta: Number, gamma: Number) -> tuple[Leaves, Values]:
        deviation = root(eta * widen(state["_step"] + 1) ** -gamma)
        return grads + grads.normal(seed, state["_step"]) * deviation, {}

    return Rule(
        lambda params: {},
        apply,
        hyperparameters={"eta": eta, "gamma": gamma},
        ranges={"eta": (0, LARGEST), "gamma": (0, LARGEST)},
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )
