"""SOAP."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from gradrail import toolkit
from gradrail._transforms.moments import average_square, counted
from gradrail._transforms.parts import is_a_row, real_leaves, without_autocast
from gradrail.toolkit import (
    BELOW_ONE,
    INF,
    Leaves,
    Mask,
    Number,
    Rule,
    Schedulable,
    Tree,
    Values,
    factory,
    is_zero,
    widen,
)

_FAILURE = torch.linalg.LinAlgError  # type: ignore[attr-defined]


@factory
def soap(
    lr: Schedulable = 3e-3,
    betas: Sequence[Schedulable] = (0.95, 0.95),
    eps: Schedulable = 1e-8,
    weight_decay: Schedulable | Tree = 0.01,
    *,
    precondition_frequency: int = 10,
    max_precond_dim: int = 10_000,
    mask: Mask | None = None,
    backend: str = "auto",
) -> Rule:
    """SOAP (Vyas et al. 2024): AdamW in the eigenbases of each gradient's Gram matrices.

    A leaf keeps a Gram matrix and a basis for each of its axes. One of under two dimensions has
    none. As in the authors' code, a leaf's first step only sets up its bases, and the weights decay
    after the step. A derivative takes the bases as constants.

    Args:
        lr: The rate: a number, a 0-d tensor or a schedule.
        betas: The decays of the two moments. The second is also that of the Gram matrices.
        eps: Is added to the root of the second moment, before that is corrected for its start.
        weight_decay: Each step shrinks the parameters by `lr` times this.
        precondition_frequency: After this many of its steps, a leaf's bases are refined by one
            power iteration.
        max_precond_dim: A longer axis, such as a vocabulary, is not rotated and has no matrices.
        mask: What decays, as in `masked`. By default everything does.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, params = gradrail.soap(0.5), torch.zeros(1, 2)
        >>> state = tx.init(params)
        >>> for grads in ([[3.0, 0.0]], [[2.0, -1.0]]):
        ...     params, state = tx.step(params, torch.tensor(grads), state)
        >>> params
        tensor([[-0.4975,  0.4975]])
    """
    if not is_a_row(betas, 2):
        raise ValueError(f"betas must be a pair, such as (0.95, 0.95), but is {betas!r}.")
    period = toolkit.integer("precondition_frequency", precondition_frequency, 1)
    longest = toolkit.integer("max_precond_dim", max_precond_dim, 0)

    def init(params: Leaves) -> Values:
        real_leaves(params, "SOAP")
        grams = params.map_whole(partial(_zeros, longest))
        matrices = {"grams": grams, "bases": grams.zeros()}
        return {"mu": params.zeros(), "nu": params.zeros(), "_counts": params.full(0), **matrices}

    def apply(
        grads: Leaves,
        state: Values,
        lr: Number,
        b1: Number,
        b2: Number,
        eps: Number,
        weight_decay: Number,
        params: Leaves | None = None,
    ) -> tuple[Leaves, Values]:
        count, bases = state["_counts"], state["bases"]
        has_bases = count > 0
        rotated, grams = grads.map_whole(
            partial(_taken_in, longest), state["grams"], bases, b2, may_raise=False
        )
        first_bases = grads.map_whole(
            partial(_eigenvectors, longest),
            grams,
            due_in=torch.where(has_bases, INF, 0.0),
            otherwise=bases,
        )
        mu = state["mu"].lerp(rotated, 1 - b1).where(has_bases, 0.0)
        nu = average_square(state["nu"], rotated, b2).where(has_bases, 0.0)
        direction = (mu / (nu.sqrt() + eps)).map_whole(
            partial(_rotated_back, longest), bases, may_raise=False
        )
        steps = widen(count).clamp(min=1)
        updates = direction * (-lr * (1 - b2**steps) ** 0.5 / (1 - b1**steps))
        if not is_zero(weight_decay):
            updates = updates + (params + updates) * -weight_decay * lr
        mu, nu, bases = mu.map_whole(
            partial(_refined, longest),
            nu,
            bases,
            grams,
            may_raise=False,
            due_in=torch.where(has_bases, -count % period, period),
            otherwise=(mu, nu, first_bases),
        )
        moments = {"mu": mu, "nu": nu, "grams": grams, "bases": bases}
        return updates.where(has_bases, 0.0), moments | counted(state, grads)

    return Rule(
        init,
        apply,
        hyperparameters={
            "lr": lr,
            "b1": betas[0],
            "b2": betas[1],
            "eps": eps,
            "weight_decay": weight_decay,
        },
        ranges={"b1": (0, BELOW_ONE), "b2": (0, BELOW_ONE)},
        per_leaf={"weight_decay": mask},
        options={"lr": "lr", "betas": ["b1", "b2"], "eps": "eps", "weight_decay": "weight_decay"},
        needs={"params": "weight_decay"},
        backend=backend,
        fuse="static",
        needs_all_rows=True,
    )


# A leaf's square matrices lie one after another in a vector. `longest` is `max_precond_dim`.


def _axes(longest: int, leaf: Tensor) -> list[int]:
    """Those that are rotated."""
    is_rotated = leaf.dim() > 1 and leaf.numel() > 0
    return [axis for axis, length in enumerate(leaf.shape) if is_rotated and length <= longest]


def _zeros(longest: int, leaf: Tensor) -> Tensor:
    return leaf.new_zeros(sum(leaf.shape[axis] ** 2 for axis in _axes(longest, leaf)))


def _by_axis(longest: int, leaf: Tensor, vector: Tensor) -> dict[int, Tensor]:
    lengths = {axis: leaf.shape[axis] for axis in _axes(longest, leaf)}
    parts = vector.split([length**2 for length in lengths.values()]) if lengths else ()
    pairs = zip(lengths.items(), parts, strict=True)
    return {axis: part.view(length, length) for (axis, length), part in pairs}


def _joined(matrices: list[Tensor], like: Tensor) -> Tensor:
    return torch.cat([matrix.flatten() for matrix in matrices]) if matrices else like


def _rotated(leaf: Tensor, bases: dict[int, Tensor]) -> Tensor:
    """Its coordinates in the bases, whose rows are the eigenvectors."""
    for axis, basis in bases.items():
        if axis == leaf.dim() - 1:
            leaf = leaf @ basis.mT.to(leaf.dtype)
        else:
            rows = leaf.movedim(axis, 0)
            leaf = (basis.to(leaf.dtype) @ rows.flatten(1)).view(rows.shape).movedim(0, axis)
    return leaf


@without_autocast
def _rotated_back(longest: int, leaf: Tensor, bases: Tensor) -> Tensor:
    return _rotated(leaf, {k: basis.mT for k, basis in _by_axis(longest, leaf, bases).items()})


@without_autocast
def _taken_in(
    longest: int, grad: Tensor, grams: Tensor, bases: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradient in the bases, and the next Gram matrices."""
    slices = [grad.detach().movedim(axis, 0).flatten(1) for axis in _axes(longest, grad)]
    own = _joined([rows @ rows.mT for rows in slices], grams).to(grams.dtype)
    following = grams.lerp(own, (1 - decay.detach()).to(grams.dtype))
    return _rotated(grad, _by_axis(longest, grad, bases)), following


def _eigenvectors(longest: int, leaf: Tensor, grams: Tensor) -> Tensor:
    """The bases, with the largest eigenvalue's vector first."""
    # Depending on the size, eigh would raise or return NaN. Under a compiler it must do neither.
    if toolkit.may_wait_for(grams) and not grams.isfinite().all():
        raise _FAILURE("Its Gram matrices are not finite.")
    bases = []
    for gram in _by_axis(longest, leaf, grams.nan_to_num(0, 0, 0)).values():
        try:
            vectors = torch.linalg.eigh(gram).eigenvectors
        except _FAILURE:  # it may yet converge in float64
            vectors = torch.linalg.eigh(gram.double()).eigenvectors.to(gram.dtype)
        bases.append(vectors.mT.flip(0))
    return _joined(bases, grams)


@without_autocast
def _refined(
    longest: int, mu: Tensor, nu: Tensor, bases: Tensor, grams: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """One power iteration. The vectors are sorted anew, and the moments follow them."""
    olds = _by_axis(longest, mu, bases)
    news = {}
    for axis, gram in _by_axis(longest, mu, grams).items():
        images = olds[axis] @ gram
        order = (olds[axis] * images).sum(1).argsort(descending=True, stable=True)
        nu = nu.index_select(axis, order)
        news[axis] = torch.linalg.qr(images.index_select(0, order).mT).Q.mT
    mu = _rotated(_rotated_back(longest, mu, bases), news)
    return mu, nu, _joined(list(news.values()), bases)
