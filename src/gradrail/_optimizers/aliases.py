"""The optimizers. Their arguments, defaults and numbers are those of torch.optim."""

from __future__ import annotations

from collections.abc import Sequence

from gradrail._base.checks import BELOW_ONE, LARGEST
from gradrail._base.trees import Tree
from gradrail._core.hyperparameters import Hyperparameter, Schedulable
from gradrail._core.labels import Mask
from gradrail._core.transformation import GradientTransformation, chain, factory
from gradrail._transforms.moments import scale_by_adam, scale_by_lion, scale_by_rms, trace
from gradrail._transforms.muon import scale_by_muon
from gradrail._transforms.scaling import add_decayed_weights, scale_by_learning_rate


@factory
def sgd(
    lr: Schedulable | Tree,
    momentum: Schedulable = 0.0,
    *,
    weight_decay: Schedulable | Tree = 0.0,
    nesterov: bool = False,
    backend: str = "auto",
) -> GradientTransformation:
    """Gradient descent, with momentum and with decay that is added to the gradients.

    Examples:
        >>> tx, params = gradrail.sgd(0.1), [torch.ones(1)]
        >>> tx.step(params, [torch.tensor([2.0])], tx.init(params))[0]
        [tensor([0.8000])]
    """
    return chain(
        add_decayed_weights(weight_decay, backend=backend),
        *_momentum(momentum, nesterov, backend),
        scale_by_learning_rate(lr, backend=backend),
    )


@factory
def adam(
    lr: Schedulable | Tree = 1e-3,
    betas: Sequence[Schedulable] = (0.9, 0.999),
    eps: Schedulable = 1e-8,
    weight_decay: Schedulable | Tree = 0.0,
    *,
    eps_root: Schedulable = 0.0,
    backend: str = "auto",
) -> GradientTransformation:
    """Adam (Kingma and Ba 2015), with decay that is added to the gradients.

    Examples:
        >>> tx, params = gradrail.adam(0.1), [torch.ones(2)]
        >>> tx.step(params, [torch.tensor([5.0, 0.0])], tx.init(params))[0]
        [tensor([0.9000, 1.0000])]
    """
    return chain(
        add_decayed_weights(weight_decay, backend=backend),
        scale_by_adam(*_betas(betas, BELOW_ONE), eps, eps_root, backend=backend),
        scale_by_learning_rate(lr, backend=backend),
    )


@factory
def adamw(
    lr: Schedulable | Tree = 1e-3,
    betas: Sequence[Schedulable] = (0.9, 0.999),
    eps: Schedulable = 1e-8,
    weight_decay: Schedulable | Tree = 0.01,
    *,
    eps_root: Schedulable = 0.0,
    mask: Mask | None = None,
    backend: str = "auto",
) -> GradientTransformation:
    """Adam with decoupled decay (Loshchilov and Hutter 2019). `mask` says what decays.

    Examples:
        >>> tx = gradrail.adamw(0.1, weight_decay=0.5, mask=lambda path, leaf: path[-1] != "bias")
        >>> params = {"bias": torch.ones(1), "weight": torch.ones(1)}
        >>> tx.step(params, {"bias": torch.zeros(1), "weight": torch.zeros(1)}, tx.init(params))[0]
        {'bias': tensor([1.]), 'weight': tensor([0.9500])}
    """
    return chain(
        scale_by_adam(*_betas(betas, BELOW_ONE), eps, eps_root, backend=backend),
        add_decayed_weights(weight_decay, mask, backend=backend),
        scale_by_learning_rate(lr, backend=backend),
    )


@factory
def rmsprop(
    lr: Schedulable | Tree = 1e-2,
    alpha: Schedulable = 0.99,
    eps: Schedulable = 1e-8,
    weight_decay: Schedulable | Tree = 0.0,
    momentum: Schedulable = 0.0,
    *,
    backend: str = "auto",
) -> GradientTransformation:
    """RMSprop, with `eps` outside the root and with decay that is added to the gradients.

    Examples:
        >>> tx, params = gradrail.rmsprop(0.01), [torch.ones(1)]
        >>> tx.step(params, [torch.tensor([5.0])], tx.init(params))[0]
        [tensor([0.9000])]
    """
    return chain(
        add_decayed_weights(weight_decay, backend=backend),
        scale_by_rms(_checked("alpha", alpha, 1), eps, backend=backend),
        *_momentum(momentum, False, backend),
        scale_by_learning_rate(lr, backend=backend),
    )


@factory
def lion(
    lr: Schedulable | Tree = 1e-4,
    betas: Sequence[Schedulable] = (0.9, 0.99),
    weight_decay: Schedulable | Tree = 0.0,
    *,
    mask: Mask | None = None,
    backend: str = "auto",
) -> GradientTransformation:
    """Lion (Chen et al. 2023), with decoupled decay. `mask` says what decays.

    Examples:
        >>> tx, params = gradrail.lion(0.1), [torch.ones(2)]
        >>> tx.step(params, [torch.tensor([5.0, -1e-9])], tx.init(params))[0]
        [tensor([0.9000, 1.1000])]
    """
    return chain(
        scale_by_lion(*_betas(betas, 1), backend=backend),
        add_decayed_weights(weight_decay, mask, backend=backend),
        scale_by_learning_rate(lr, backend=backend),
    )


@factory
def muon(
    lr: Schedulable | Tree = 1e-3,
    *,
    momentum: Schedulable = 0.95,
    weight_decay: Schedulable | Tree = 0.1,
    nesterov: bool = True,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    backend: str = "auto",
) -> GradientTransformation:
    """Muon (Jordan et al. 2024), with decoupled decay. See `scale_by_muon`.

    A leaf of under two dimensions is an error. Give it another optimizer, as here.

    Examples:
        >>> tx = gradrail.partition(
        ...     {True: gradrail.muon(), False: gradrail.adamw()}, lambda path, leaf: leaf.dim() >= 2
        ... )
        >>> params = [torch.zeros(1, 1), torch.zeros(1)]
        >>> tx.step(params, [torch.ones(1, 1), torch.ones(1)], tx.init(params))[0]
        [tensor([[-0.0007]]), tensor([-0.0010])]
    """
    return chain(
        scale_by_muon(momentum, nesterov, ns_steps, adjust_lr_fn, backend=backend),
        add_decayed_weights(weight_decay, backend=backend),
        scale_by_learning_rate(lr, backend=backend),
    )


def _checked(name: str, value: Schedulable, high: float) -> Schedulable:
    """So that an error gives the name that the caller used, and not the part's."""
    return Hyperparameter(name, value, 0, high).given


def _betas(betas: Sequence[Schedulable], high: float) -> tuple[Schedulable, Schedulable]:
    if not hasattr(betas, "__len__") or getattr(betas, "ndim", 1) != 1 or len(betas) != 2:
        raise ValueError(f"betas must be a pair, such as (0.9, 0.999), but is {betas!r}.")
    return _checked("betas[0]", betas[0], high), _checked("betas[1]", betas[1], high)


def _momentum(momentum: Schedulable, nesterov: bool, backend: str) -> list[GradientTransformation]:
    """No buffer for the number 0. A tensor has one even at 0, for the sake of its derivative."""
    momentum = _checked("momentum", momentum, LARGEST)
    if not (isinstance(momentum, float) and momentum == 0):
        return [trace(momentum, nesterov, backend=backend)]
    if nesterov:
        raise ValueError("nesterov=True needs a momentum above 0.")
    return []
