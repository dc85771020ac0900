"""SGD, Adam, RMSprop, Lion and Muon, with the arguments and numbers of torch.optim."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gradrail._transforms.moments import scale_by_adam, scale_by_lion, scale_by_rms, trace
from gradrail._transforms.muon import scale_by_muon
from gradrail._transforms.newton_schulz import QUINTIC, Coefficients
from gradrail._transforms.parts import checked_betas, decayed, sign
from gradrail._transforms.scaling import add_decayed_weights, scale_by_learning_rate
from gradrail.toolkit import (
    BELOW_ONE,
    LARGEST,
    GradientTransformation,
    Mask,
    Schedulable,
    Tree,
    chain,
    checked,
    factory,
    is_zero,
)


@factory
def sgd(
    lr: Schedulable | Tree,
    momentum: Schedulable = 0.0,
    *,
    weight_decay: Schedulable | Tree = 0.0,
    nesterov: bool = False,
    dampening: Schedulable = 0.0,
    maximize: bool = False,
    backend: str = "auto",
) -> GradientTransformation:
    """Gradient descent, with momentum and with decay that is added to the gradients.

    Args:
        lr: The rate, in any form that `scale_by_learning_rate` takes.
        momentum: The decay of the sum of gradients. With the number 0, no sum is kept.
        weight_decay: This times the parameters is added to the gradients.
        nesterov: Use Nesterov's momentum.
        dampening: Each gradient but the first joins the sum with a weight of `1 - dampening`.
        maximize: Ascend, by negating the gradients first.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, params = gradrail.sgd(0.1), [torch.ones(1)]
        >>> tx.step(params, [torch.tensor([2.0])], tx.init(params))[0]
        [tensor([0.8000])]
    """
    return chain(
        *sign(maximize, backend),
        add_decayed_weights(weight_decay, backend=backend),
        *_momentum(momentum, nesterov, dampening, backend),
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
    amsgrad: bool = False,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
    backend: str = "auto",
) -> GradientTransformation:
    """Adam (Kingma and Ba 2015), with decay that is added to the gradients.

    Args:
        lr: The rate, in any form that `scale_by_learning_rate` takes.
        betas: The decays of the mean and of the mean square.
        eps: Is added to the root of the mean square.
        weight_decay: This times the parameters is added to the gradients.
        eps_root: Is added under that root.
        amsgrad: Divide by the largest mean square so far.
        maximize: Ascend, by negating the gradients first.
        decoupled_weight_decay: Decay as `adamw` does.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, params = gradrail.adam(0.1), [torch.ones(2)]
        >>> tx.step(params, [torch.tensor([5.0, 0.0])], tx.init(params))[0]
        [tensor([0.9000, 1.0000])]
    """
    b1, b2 = checked_betas(betas, BELOW_ONE)
    direction = scale_by_adam(b1, b2, eps, eps_root, amsgrad=amsgrad, backend=backend)
    return chain(
        *sign(maximize, backend),
        *decayed(direction, weight_decay, decoupled_weight_decay, backend),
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
    amsgrad: bool = False,
    maximize: bool = False,
    mask: Mask | None = None,
    backend: str = "auto",
) -> GradientTransformation:
    """Adam with decoupled decay (Loshchilov and Hutter 2019).

    Args:
        lr: The rate, in any form that `scale_by_learning_rate` takes.
        betas: The decays of the mean and of the mean square.
        eps: Is added to the root of the mean square.
        weight_decay: Each step shrinks the parameters by `lr` times this.
        eps_root: Is added under that root.
        amsgrad: Divide by the largest mean square so far.
        maximize: Ascend, by negating the gradients first.
        mask: What decays, as in `masked`. By default everything does.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx = gradrail.adamw(0.1, weight_decay=0.5, mask=lambda path, leaf: path[-1] != "bias")
        >>> params = {"bias": torch.ones(1), "weight": torch.ones(1)}
        >>> tx.step(params, {"bias": torch.zeros(1), "weight": torch.zeros(1)}, tx.init(params))[0]
        {'bias': tensor([1.]), 'weight': tensor([0.9500])}
    """
    return chain(
        *sign(maximize, backend),
        scale_by_adam(
            *checked_betas(betas, BELOW_ONE), eps, eps_root, amsgrad=amsgrad, backend=backend
        ),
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
    centered: bool = False,
    nesterov: bool = False,
    maximize: bool = False,
    backend: str = "auto",
) -> GradientTransformation:
    """RMSprop, with `eps` outside the root and with decay that is added to the gradients.

    Args:
        lr: The rate, in any form that `scale_by_learning_rate` takes.
        alpha: The decay of the mean square.
        eps: Is added to its root.
        weight_decay: This times the parameters is added to the gradients.
        momentum: The decay of the sum of scaled gradients. With the number 0, no sum is kept.
        centered: Take the root of the variance, in place of the mean square.
        nesterov: Use Nesterov's momentum, as torchopt's RMSprop can.
        maximize: Ascend, by negating the gradients first.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, params = gradrail.rmsprop(0.01), [torch.ones(1)]
        >>> tx.step(params, [torch.tensor([5.0])], tx.init(params))[0]
        [tensor([0.9000])]
    """
    return chain(
        *sign(maximize, backend),
        add_decayed_weights(weight_decay, backend=backend),
        scale_by_rms(checked("alpha", alpha, 0, 1), eps, centered=centered, backend=backend),
        *_momentum(momentum, nesterov, 0.0, backend),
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
    """Lion (Chen et al. 2023), with decoupled decay.

    Args:
        lr: The rate, in any form that `scale_by_learning_rate` takes.
        betas: The weight of the average in each step's direction, and the average's own decay.
        weight_decay: Each step shrinks the parameters by `lr` times this.
        mask: What decays, as in `masked`. By default everything does.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, params = gradrail.lion(0.1), [torch.ones(2)]
        >>> tx.step(params, [torch.tensor([5.0, -1e-9])], tx.init(params))[0]
        [tensor([0.9000, 1.1000])]
    """
    return chain(
        scale_by_lion(*checked_betas(betas, 1), backend=backend),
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
    ns_coefficients: Coefficients = QUINTIC,
    eps: float = 1e-7,
    ns_dtype: torch.dtype | None = None,
    batch_dims: int = 0,
    row_blocks: int = 1,
    mask: Mask | None = None,
    backend: str = "auto",
) -> GradientTransformation:
    """Muon (Jordan et al. 2024), with decoupled decay.

    A leaf of under two dimensions is an error. Give it another optimizer, as in the example.

    Args:
        lr: The rate, in any form that `scale_by_learning_rate` takes.
        momentum: The decay of the moving average.
        weight_decay: Each step shrinks the parameters by `lr` times this.
        nesterov: Whether to mix this step's gradient in once more.
        ns_steps: How many Newton-Schulz steps to take.
        adjust_lr_fn: How the rate goes with a matrix's shape, as in `scale_by_muon`.
        ns_coefficients: The polynomial of those steps, one for each, or `"polar_express"`.
        eps: The least norm that the momentum is divided by before them.
        ns_dtype: What they compute in. By default that is float32 at least.
        batch_dims: How many leading axes of a leaf only count its matrices, as for experts.
        row_blocks: Take each matrix as this many matrices of consecutive rows, each with its own
            scale, as for fused query, key and value weights or for heads.
        mask: What decays, as in `masked`. By default everything does.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx = gradrail.partition(
        ...     {True: gradrail.muon(), False: gradrail.adamw()}, lambda path, leaf: leaf.dim() >= 2
        ... )
        >>> params = [torch.zeros(1, 1), torch.zeros(1)]
        >>> tx.step(params, [torch.ones(1, 1), torch.ones(1)], tx.init(params))[0]
        [tensor([[-0.0007]]), tensor([-0.0010])]
    """
    return chain(
        scale_by_muon(
            momentum,
            nesterov,
            ns_steps,
            adjust_lr_fn,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_dtype=ns_dtype,
            batch_dims=batch_dims,
            row_blocks=row_blocks,
            backend=backend,
        ),
        add_decayed_weights(weight_decay, mask, backend=backend),
        scale_by_learning_rate(lr, backend=backend),
    )


def _momentum(
    momentum: Schedulable, nesterov: bool, dampening: Schedulable, backend: str
) -> list[GradientTransformation]:
    """No buffer for the number 0. A tensor has one even at 0, for the sake of its derivative."""
    momentum = checked("momentum", momentum, 0, LARGEST)
    dampening = checked("dampening", dampening, -LARGEST, LARGEST)
    if nesterov and (is_zero(momentum) or not is_zero(dampening)):
        raise ValueError("nesterov=True needs a momentum above 0, and no dampening.")
    if is_zero(momentum):
        return []
    return [trace(momentum, nesterov, dampening=dampening, backend=backend)]
