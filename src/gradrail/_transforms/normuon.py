"""NorMuon."""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from gradrail import toolkit
from gradrail._transforms.muon import with_momentum
from gradrail._transforms.newton_schulz import QUINTIC, Coefficients, Iteration, iteration_of
from gradrail._transforms.parts import real_leaves
from gradrail._transforms.scaling import add_decayed_weights, scale_by_learning_rate
from gradrail.toolkit import (
    LARGEST,
    GradientTransformation,
    Leaves,
    Mask,
    Number,
    Rule,
    Schedulable,
    Tree,
    Values,
    chain,
    factory,
)


@factory
def normuon(
    lr: Schedulable | Tree = 1e-3,
    *,
    momentum: Schedulable = 0.95,
    beta2: Schedulable = 0.95,
    weight_decay: Schedulable | Tree = 0.1,
    nesterov: bool = True,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = "match_rms_adamw",
    ns_coefficients: Coefficients = QUINTIC,
    eps: float = 1e-7,
    row_eps: float = 1e-10,
    ns_dtype: torch.dtype | None = None,
    batch_dims: int = 0,
    row_blocks: int = 1,
    mask: Mask | None = None,
    backend: str = "auto",
) -> GradientTransformation:
    """NorMuon (Li et al. 2025): Muon's direction, with each row over its own root mean square.

    Each matrix's step then has a root mean square of `0.2 * lr`, so AdamW's rate is a good start.
    A leaf of under two dimensions, or a complex one, is an error.

    Args:
        lr: The rate, in any form that `scale_by_learning_rate` takes.
        momentum: The decay of the gradients' moving average.
        beta2: The decay of each row's mean square.
        weight_decay: Each step shrinks the parameters by `lr` times this.
        nesterov: Whether to mix this step's gradient in once more. The paper's formulas do not.
        ns_steps: How many Newton-Schulz steps to take.
        adjust_lr_fn: With `None` or `"original"`, a step is as large as that of `muon` by default,
            as in the authors' code. It then wants Muon's rate.
        ns_coefficients: The polynomial of those steps, one for each, or `"polar_express"`.
        eps: The least norm that the momentum is divided by before them.
        row_eps: Is added to each row's root mean square.
        ns_dtype: What the steps compute in. By default that is float32 at least.
        batch_dims: How many leading axes of a leaf only count its matrices, as for experts.
        row_blocks: Take each matrix as this many matrices of consecutive rows.
        mask: What decays, as in `masked`. By default everything does.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, params = gradrail.normuon(1.0), torch.zeros(2, 1)
        >>> tx.step(params, torch.tensor([[10.0], [-1.0]]), tx.init(params))[0]
        tensor([[-0.2000],
                [ 0.2000]])
    """
    iteration = iteration_of(
        ns_steps=ns_steps,
        ns_coefficients=ns_coefficients,
        eps=eps,
        ns_dtype=ns_dtype,
        batch_dims=batch_dims,
        row_blocks=row_blocks,
        adjust_lr_fn=adjust_lr_fn,
    )
    return chain(
        scale_by_normuon(momentum, beta2, nesterov, row_eps, iteration, backend=backend),
        add_decayed_weights(weight_decay, mask, backend=backend),
        scale_by_learning_rate(lr, backend=backend),
    )


@factory
def scale_by_normuon(
    momentum: Schedulable,
    beta2: Schedulable,
    nesterov: bool,
    row_eps: float,
    iteration: Iteration,
    *,
    backend: str,
) -> Rule:
    nesterov = toolkit.flag("nesterov", nesterov)
    row_eps = toolkit.real("row_eps", row_eps, 0, LARGEST)

    def one_for_each_row(leaf: Tensor) -> Tensor:
        rows = leaf.shape[: 1 + iteration.batch_dims]
        return leaf.new_zeros(*rows, *[1] * (leaf.dim() - len(rows)))

    def init(params: Leaves) -> Values:
        real_leaves(params, "NorMuon")
        iteration.require_matrices(params)
        return {"mu": params.zeros(), "rows": params.map_whole(one_for_each_row)}

    def apply(
        grads: Leaves, state: Values, momentum: Number, beta2: Number
    ) -> tuple[Leaves, Values]:
        mixed, moments = with_momentum(grads, state, momentum, nesterov)
        direction = partial(_normalized, iteration, row_eps)
        updates, rows = mixed.map_whole(
            direction, state["rows"], beta2, stacked=True, may_raise=False
        )
        return updates, moments | {"rows": rows}

    return Rule(
        init,
        apply,
        hyperparameters={"momentum": momentum, "beta2": beta2},
        ranges={"momentum": (0, 1), "beta2": (0, toolkit.BELOW_ONE)},
        options={"momentum": "momentum", "beta2": "beta2"},
        backend=backend,
        fuse="static",
        needs_all_rows=True,
        needs_a_rate=True,
    )


def _normalized(
    iteration: Iteration, row_eps: float, stack: Tensor, rows: Tensor, decays: Tensor
) -> tuple[Tensor, Tensor]:
    """The direction for a stack of leaves, and the next mean squares of its rows."""
    if stack.numel() == 0:
        return stack, rows
    matrices = iteration.orthogonalized(iteration.matrices(stack))
    squares = matrices.square().mean(2).reshape(rows.shape)
    weights = (1 - decays).to(rows.dtype).reshape(-1, *[1] * (rows.dim() - 1))
    rows = rows * (1 - weights) + squares * weights
    matrices = matrices / (_root(iteration.matrices(rows)) + row_eps)
    # An orthogonal matrix has this norm, which Muon multiplies by the same gain.
    size = math.sqrt(min(matrices.shape[1:])) * iteration.gain(stack)
    norms = _root(matrices.square().sum((1, 2), keepdim=True))
    return (matrices * (size / norms)).reshape(stack.shape), rows


def _root(squares: Tensor) -> Tensor:
    """To divide by. Elements whose squares are all 0 stay as they are, and have a finite slope."""
    return torch.where(squares == 0, 1.0, squares).sqrt()
