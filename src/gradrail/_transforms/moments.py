"""The parts of optimizers that keep moving averages."""

from __future__ import annotations

from gradrail import toolkit
from gradrail.toolkit import (
    BELOW_ONE,
    LARGEST,
    Leaves,
    Number,
    Rule,
    Schedulable,
    Values,
    checked,
    factory,
    is_zero,
    where,
    widen,
)


def average_square(average: Leaves, grads: Leaves, decay: Number) -> Leaves:
    # The weight goes on before the second factor, where the square alone might overflow.
    return average * decay + grads * (1 - decay) * grads


def counted(state: Values, grads: Leaves) -> Values:
    """Each leaf's number of steps, after this one."""
    return {"_counts": state["_counts"] + grads.present()}


@factory
def count_steps() -> Rule:
    """Keeps each leaf's number of steps, for an optimizer whose formula has no use for it."""
    return Rule(
        lambda params: {"_counts": params.full(0)},
        lambda grads, state: (grads, counted(state, grads)),
        fuse="static",
        needs_a_rate=True,
    )


@factory
def trace(
    decay: Schedulable,
    nesterov: bool = False,
    *,
    dampening: Schedulable = 0.0,
    backend: str = "auto",
) -> Rule:
    """Momentum: the sum of the gradients so far, each weighted by `decay` to the power of its age.

    Args:
        decay: The weight of the sum so far.
        nesterov: Whether to return the gradient plus `decay` times the sum.
        dampening: Each gradient but a leaf's first is also weighted by `1 - dampening`.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx = gradrail.trace(0.5)
        >>> _, state = tx.update(torch.tensor(1.0), tx.init(torch.tensor(0.0)))
        >>> tx.update(torch.tensor(1.0), state)[0]
        tensor(1.5000)
    """
    is_damped = not is_zero(checked("dampening", dampening, -LARGEST, LARGEST))

    def init(params: Leaves) -> Values:
        return {"trace": params.zeros()} | ({"_counts": params.full(0)} if is_damped else {})

    def apply(
        grads: Leaves, state: Values, decay: Number, nesterov: float, dampening: Number = 0.0
    ) -> tuple[Leaves, Values]:
        damped = grads * where(state["_counts"] > 0, 1 - dampening, 1.0) if is_damped else grads
        total = state["trace"] * decay + damped
        changed = {"trace": total} | (counted(state, grads) if is_damped else {})
        return grads + total * decay if nesterov else total, changed

    hyperparameters = {"decay": decay, "nesterov": float(toolkit.flag("nesterov", nesterov))}
    ranges = {"decay": (0.0, LARGEST)}
    options = {"momentum": "decay"}
    if is_damped:
        options["dampening"] = "dampening"
        hyperparameters["dampening"] = dampening
        ranges["dampening"] = -LARGEST, LARGEST
    return Rule(
        init,
        apply,
        hyperparameters=hyperparameters,
        ranges=ranges,
        options=options,
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )


@factory
def scale_by_adam(
    b1: Schedulable = 0.9,
    b2: Schedulable = 0.999,
    eps: Schedulable = 1e-8,
    eps_root: Schedulable = 0.0,
    *,
    amsgrad: bool = False,
    eps_hat: bool = False,
    backend: str = "auto",
) -> Rule:
    """Adam's direction (Kingma and Ba 2015): `mean / (sqrt(mean square + eps_root) + eps)`.

    Both moving averages are corrected for their bias, by each leaf's own count of steps.

    Args:
        b1: The decay of the mean.
        b2: The decay of the mean square.
        eps: Is added to the root.
        eps_root: Is added under the root.
        amsgrad: Divide by the largest mean square so far (Reddi et al. 2018). As in torch, that
            is chosen before the correction.
        eps_hat: Add `eps` to the root before that is corrected, as the paper's "epsilon hat" and
            torch's `SparseAdam` do.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, grads = gradrail.scale_by_adam(), torch.tensor([5.0, -1e-3, 0.0])
        >>> tx.update(grads, tx.init(grads))[0]
        tensor([ 1.0000, -1.0000,  0.0000])
    """
    names = ("mu", "nu", "nu_max") if toolkit.flag("amsgrad", amsgrad) else ("mu", "nu")
    eps_hat = toolkit.flag("eps_hat", eps_hat)

    def init(params: Leaves) -> Values:
        return {name: params.zeros() for name in names} | {"_counts": params.full(0)}

    def apply(
        grads: Leaves, state: Values, b1: Number, b2: Number, eps: Number, eps_root: Number
    ) -> tuple[Leaves, Values]:
        mu = state["mu"].lerp(grads, 1 - b1)
        nu = average_square(state["nu"], grads, b2)
        moments = {"mu": mu, "nu": nu}
        if amsgrad:
            nu = moments["nu_max"] = state["nu_max"].maximum(nu)
        # The corrections go on the small numbers, so that they cannot make a moment overflow.
        count = widen(state["_counts"] + 1)
        first, second = 1 - b1**count, 1 - b2**count
        square = nu if is_zero(eps_root) else nu + eps_root * second
        size = square.sqrt() + (eps if eps_hat else eps * second**0.5)
        direction = mu / size * (second**0.5 / first)
        return direction, moments | counted(state, grads)

    return Rule(
        init,
        apply,
        hyperparameters={"b1": b1, "b2": b2, "eps": eps, "eps_root": eps_root},
        ranges={"b1": (0, BELOW_ONE), "b2": (0, BELOW_ONE)},
        options={"betas": ["b1", "b2"], "eps": "eps"},
        # A maximum would keep each upward error of rounding, and none of the others.
        precise=["nu", "nu_max"] if amsgrad else (),
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )


@factory
def scale_by_rms(
    decay: Schedulable = 0.9,
    eps: Schedulable = 1e-8,
    *,
    centered: bool = False,
    backend: str = "auto",
) -> Rule:
    """Divides by `sqrt(moving mean square) + eps`. optax puts `eps` inside the root.

    Args:
        decay: The decay of the moving averages.
        eps: Is added to the root.
        centered: Take the root of the variance, in place of the mean square (Graves 2013).
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, grads = gradrail.scale_by_rms(0.75), torch.tensor([3.0])
        >>> tx.update(grads, tx.init(grads))[0]
        tensor([2.])
    """
    names = ("mu", "nu") if toolkit.flag("centered", centered) else ("nu",)

    def apply(grads: Leaves, state: Values, decay: Number, eps: Number) -> tuple[Leaves, Values]:
        square = average_square(state["nu"], grads, decay)
        moments = {"nu": square}
        if centered:
            mu = moments["mu"] = state["mu"].lerp(grads, 1 - decay)
            # With a steady gradient, rounding can make the difference negative.
            square = (square - mu.square()).clamp(min=0.0)
        return grads / (square.sqrt() + eps), moments

    return Rule(
        lambda params: {name: params.zeros() for name in names},
        apply,
        hyperparameters={"decay": decay, "eps": eps},
        ranges={"decay": (0, 1)},
        options={"alpha": "decay", "eps": "eps"},
        # The variance is a difference, which rounding could take to 0.
        precise=names if centered else (),
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )


@factory
def scale_by_lion(b1: Schedulable = 0.9, b2: Schedulable = 0.99, *, backend: str = "auto") -> Rule:
    """Lion's direction (Chen et al. 2023): the sign of a mix of the gradient and its average.

    Examples:
        >>> tx, grads = gradrail.scale_by_lion(), torch.tensor([5.0, -1e-3, 0.0])
        >>> tx.update(grads, tx.init(grads))[0]
        tensor([ 1., -1.,  0.])
    """

    def apply(grads: Leaves, state: Values, b1: Number, b2: Number) -> tuple[Leaves, Values]:
        return state["mu"].lerp(grads, 1 - b1).sign(), {"mu": state["mu"].lerp(grads, 1 - b2)}

    return Rule(
        lambda params: {"mu": params.zeros()},
        apply,
        hyperparameters={"b1": b1, "b2": b2},
        ranges={"b1": (0, 1), "b2": (0, 1)},
        options={"betas": ["b1", "b2"]},
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )


@factory
def ema(decay: Schedulable, debias: bool = True, *, backend: str = "auto") -> Rule:
    """The moving average of the updates. For that of the weights, see `average_params`.

    Args:
        decay: The weight of the average so far.
        debias: Correct for its start at 0, by each leaf's own count of steps.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, grads = gradrail.ema(0.75, debias=False), torch.tensor([4.0])
        >>> tx.update(grads, tx.init(grads))[0]
        tensor([1.])
    """
    debias = toolkit.flag("debias", debias)

    def apply(grads: Leaves, state: Values, decay: Number) -> tuple[Leaves, Values]:
        mean = state["mean"].lerp(grads, 1 - decay)
        updates = mean / (1 - decay ** widen(state["_counts"] + 1)) if debias else mean
        return updates, {"mean": mean} | counted(state, grads)

    return Rule(
        lambda params: {"mean": params.zeros(), "_counts": params.full(0)},
        apply,
        hyperparameters={"decay": decay},
        ranges={"decay": (0, BELOW_ONE if debias else 1)},
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )
