"""LARS."""

from __future__ import annotations

from gradrail._transforms.moments import trace
from gradrail._transforms.scaling import add_decayed_weights, scale_by_learning_rate
from gradrail._transforms.trust_ratio import scale_by_trust_ratio
from gradrail.toolkit import (
    LARGEST,
    GradientTransformation,
    Mask,
    Schedulable,
    Tree,
    chain,
    checked,
    factory,
    masked,
)


@factory
def lars(
    lr: Schedulable | Tree = 1.0,
    weight_decay: Schedulable | Tree = 0.0,
    weight_decay_mask: Mask | None = True,
    trust_coefficient: Schedulable = 1e-3,
    eps: Schedulable = 0.0,
    trust_ratio_mask: Mask | None = True,
    momentum: Schedulable = 0.9,
    nesterov: bool = False,
    *,
    backend: str = "auto",
) -> GradientTransformation:
    """LARS (You et al. 2017): momentum over gradients that are scaled to each leaf's norm.

    Args:
        lr: The rate, in any form that `scale_by_learning_rate` takes. Momentum follows it.
        weight_decay: This times the parameters is added to the gradients.
        weight_decay_mask: What decays, as in `masked`.
        trust_coefficient: The share of a leaf's norm that its gradient is scaled to.
        eps: Is added to the gradient's norm.
        trust_ratio_mask: What is scaled. Biases and norm layers are often left out of both masks.
        momentum: The decay of the sum of steps.
        nesterov: Use Nesterov's momentum.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, params = gradrail.lars(trust_coefficient=0.1), [torch.ones(2)]
        >>> tx.step(params, [torch.tensor([5.0, 0.0])], tx.init(params))[0]
        [tensor([0.8586, 1.0000])]
    """
    decaying = None if weight_decay_mask is True else weight_decay_mask
    trusted = scale_by_trust_ratio(0.0, trust_coefficient, eps, backend=backend)
    is_masked = trust_ratio_mask is not True and trust_ratio_mask is not None
    return chain(
        add_decayed_weights(weight_decay, decaying, backend=backend),
        masked(trusted, trust_ratio_mask) if is_masked else trusted,
        scale_by_learning_rate(lr, backend=backend),
        trace(checked("momentum", momentum, 0, LARGEST), nesterov, backend=backend),
    )
