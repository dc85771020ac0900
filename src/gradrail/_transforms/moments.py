"""The parts of optimizers that keep moving averages."""

from __future__ import annotations

from gradrail._base import checks
from gradrail._base.checks import BELOW_ONE, LARGEST
from gradrail._base.numbers import Number, is_zero, widen
from gradrail._core.hyperparameters import Schedulable
from gradrail._core.rule import Rule, Values
from gradrail._core.transformation import factory
from gradrail._tensors.leaves import Leaves


def _average_square(average: Leaves, grads: Leaves, decay: Number) -> Leaves:
    # The weight goes on before the second factor, where the square alone might overflow.
    return average * decay + grads * (1 - decay) * grads


@factory
def trace(decay: Schedulable, nesterov: bool = False, *, backend: str = "auto") -> Rule:
    """Momentum: the sum of the gradients so far, each weighted by `decay` to the power of its age.

    Examples:
        >>> tx = gradrail.trace(0.5)
        >>> _, state = tx.update(torch.tensor(1.0), tx.init(torch.tensor(0.0)))
        >>> tx.update(torch.tensor(1.0), state)[0]
        tensor(1.5000)
    """

    def apply(
        grads: Leaves, state: Values, decay: Number, nesterov: float
    ) -> tuple[Leaves, Values]:
        total = state["trace"] * decay + grads
        return grads + total * decay if nesterov else total, {"trace": total}

    return Rule(
        lambda params: {"trace": params.zeros()},
        apply,
        hyperparameters={"decay": decay, "nesterov": float(checks.flag("nesterov", nesterov))},
        ranges={"decay": (0, LARGEST)},
        backend=backend,
        fuse=True,
        python_numbers=True,
    )


@factory
def scale_by_adam(
    b1: Schedulable = 0.9,
    b2: Schedulable = 0.999,
    eps: Schedulable = 1e-8,
    eps_root: Schedulable = 0.0,
    *,
    backend: str = "auto",
) -> Rule:
    """Adam's direction (Kingma and Ba 2015): `mean / (sqrt(mean square + eps_root) + eps)`.

    Both moving averages are corrected for their bias, by each leaf's own count of steps.

    Examples:
        >>> tx, grads = gradrail.scale_by_adam(), torch.tensor([5.0, -1e-3, 0.0])
        >>> tx.update(grads, tx.init(grads))[0]
        tensor([ 1.0000, -1.0000,  0.0000])
    """

    def init(params: Leaves) -> Values:
        return {"mu": params.zeros(), "nu": params.zeros(), "_counts": params.full(0)}

    def apply(
        grads: Leaves, state: Values, b1: Number, b2: Number, eps: Number, eps_root: Number
    ) -> tuple[Leaves, Values]:
        mu, nu = state["mu"].lerp(grads, 1 - b1), _average_square(state["nu"], grads, b2)
        # The corrections go on the small numbers, so that they cannot make a moment overflow.
        count = widen(state["_counts"] + 1)
        first, second = 1 - b1**count, 1 - b2**count
        square = nu if is_zero(eps_root) else nu + eps_root * second
        size = square.sqrt() + eps * second**0.5
        direction = mu / size * (second**0.5 / first)
        return direction, {"mu": mu, "nu": nu, "_counts": state["_counts"] + grads.present()}

    return Rule(
        init,
        apply,
        hyperparameters={"b1": b1, "b2": b2, "eps": eps, "eps_root": eps_root},
        ranges={"b1": (0, BELOW_ONE), "b2": (0, BELOW_ONE)},
        backend=backend,
        fuse=True,
        python_numbers=True,
    )


@factory
def scale_by_rms(
    decay: Schedulable = 0.9, eps: Schedulable = 1e-8, *, backend: str = "auto"
) -> Rule:
    """Divides by `sqrt(moving mean square) + eps`. optax puts `eps` inside the root.

    Examples:
        >>> tx, grads = gradrail.scale_by_rms(0.75), torch.tensor([3.0])
        >>> tx.update(grads, tx.init(grads))[0]
        tensor([2.])
    """

    def apply(grads: Leaves, state: Values, decay: Number, eps: Number) -> tuple[Leaves, Values]:
        nu = _average_square(state["nu"], grads, decay)
        return grads / (nu.sqrt() + eps), {"nu": nu}

    return Rule(
        lambda params: {"nu": params.zeros()},
        apply,
        hyperparameters={"decay": decay, "eps": eps},
        ranges={"decay": (0, 1)},
        backend=backend,
        fuse=True,
        python_numbers=True,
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
        backend=backend,
        fuse=True,
        python_numbers=True,
    )
