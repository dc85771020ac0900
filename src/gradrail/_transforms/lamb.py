"""LAMB."""

from __future__ import annotations

from collections.abc import Sequence

from gradrail._transforms.moments import scale_by_adam
from gradrail._transforms.parts import checked_betas
from gradrail._transforms.scaling import add_decayed_weights, scale_by_learning_rate
from gradrail._transforms.trust_ratio import scale_by_trust_ratio
from gradrail.toolkit import (
    BELOW_ONE,
    GradientTransformation,
    Mask,
    Schedulable,
    Tree,
    chain,
    factory,
)


@factory
def lamb(
    lr: Schedulable | Tree = 1e-3,
    betas: Sequence[Schedulable] = (0.9, 0.999),
    eps: Schedulable = 1e-6,
    eps_root: Schedulable = 0.0,
    weight_decay: Schedulable | Tree = 0.0,
    mask: Mask | None = None,
    *,
    backend: str = "auto",
) -> GradientTransformation:
    """LAMB (You et al. 2020): AdamW's step, scaled so that it is `lr` times each leaf's norm.

    Args:
        lr: The rate, in any form that `scale_by_learning_rate` takes.
        betas: The decays of the mean and of the mean square.
        eps: Is added to the root of the mean square.
        eps_root: Is added under that root.
        weight_decay: This times the parameters is added to Adam's direction.
        mask: What decays, as in `masked`. By default everything does.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, params = gradrail.lamb(0.1), [torch.ones(2)]
        >>> tx.step(params, [torch.tensor([5.0, 0.0])], tx.init(params))[0]
        [tensor([0.8586, 1.0000])]
    """
    return chain(
        scale_by_adam(*checked_betas(betas, BELOW_ONE), eps, eps_root, backend=backend),
        add_decayed_weights(weight_decay, mask, backend=backend),
        scale_by_trust_ratio(backend=backend),
        scale_by_learning_rate(lr, backend=backend),
    )
