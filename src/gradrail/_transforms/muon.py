"""Muon's direction."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from gradrail import toolkit
from gradrail._transforms.newton_schulz import QUINTIC, Coefficients, Iteration, iteration_of
from gradrail.toolkit import Leaves, Number, Rule, Schedulable, Values, factory


@factory
def scale_by_muon(
    momentum: Schedulable = 0.95,
    nesterov: bool = True,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    *,
    ns_coefficients: Coefficients = QUINTIC,
    eps: float = 1e-7,
    ns_dtype: torch.dtype | None = None,
    batch_dims: int = 0,
    row_blocks: int = 1,
    backend: str = "auto",
) -> Rule:
    """Each leaf's momentum, with its singular values moved near 1 (Jordan et al. 2024).

    A leaf is the matrix whose rows are its slices along axis 0. Under FSDP2 the ranks share the
    matrices out.

    Args:
        momentum: The decay of the moving average.
        nesterov: Whether to mix this step's gradient in once more.
        ns_steps: How many Newton-Schulz steps to take.
        adjust_lr_fn: `None` or `"original"` multiplies by `sqrt(max(1, rows / columns))`, and
            `"match_rms_adamw"` by `0.2 * sqrt(max(rows, columns))`.
        ns_coefficients: The `(a, b, c)` with which a step takes a singular value `s` to
            `a * s + b * s**3 + c * s**5`. Or one such triple for each step. `"polar_express"` names
            those of Amsel et al. 2025, for any number of steps.
        eps: The least norm that the momentum is divided by before those steps.
        ns_dtype: What the steps compute in. By default that is float32 at least, and in torch it is
            `torch.bfloat16`.
        batch_dims: How many leading axes of a leaf only count its matrices, as for experts.
        row_blocks: Take each matrix as this many matrices of consecutive rows, each with its own
            scale, as for fused query, key and value weights or for heads.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, grads = gradrail.scale_by_muon(), torch.tensor([[10.0, 0.0], [0.0, 1.0]])
        >>> tx.update(grads, tx.init(grads))[0].round(decimals=1)
        tensor([[0.7000, 0.0000],
                [0.0000, 0.7000]])
    """
    nesterov = toolkit.flag("nesterov", nesterov)
    iteration = iteration_of(
        ns_steps=ns_steps,
        ns_coefficients=ns_coefficients,
        eps=eps,
        ns_dtype=ns_dtype,
        batch_dims=batch_dims,
        row_blocks=row_blocks,
        adjust_lr_fn=adjust_lr_fn,
    )

    def init(params: Leaves) -> Values:
        iteration.require_matrices(params)
        return {"mu": params.zeros()}

    def apply(grads: Leaves, state: Values, momentum: Number) -> tuple[Leaves, Values]:
        mixed, moments = with_momentum(grads, state, momentum, nesterov)
        direction = partial(_orthogonalized, iteration)
        return mixed.map_whole(direction, stacked=True, may_raise=False), moments

    return Rule(
        init,
        apply,
        hyperparameters={"momentum": momentum},
        ranges={"momentum": (0, 1)},
        options={"momentum": "momentum"},
        backend=backend,
        fuse="static",
        needs_all_rows=True,
        needs_a_rate=True,
    )


def _orthogonalized(iteration: Iteration, stack: Tensor) -> Tensor:
    if stack.numel() == 0:
        return stack
    result = iteration.orthogonalized(iteration.matrices(stack)) * iteration.gain(stack)
    if stack.is_complex():
        return torch.complex(*result.reshape(*stack.shape, 2).unbind(-1))
    return result.reshape(stack.shape)


def with_momentum(
    grads: Leaves, state: Values, momentum: Number, nesterov: bool
) -> tuple[Leaves, Values]:
    """What is to be made orthogonal, and the next moving average."""
    mu = state["mu"].lerp(grads, 1 - momentum)
    return grads.lerp(mu, momentum) if nesterov else mu, {"mu": mu}
