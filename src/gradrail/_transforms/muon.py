"""Muon's direction."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradrail import toolkit
from gradrail.toolkit import LARGEST, Leaves, Number, Rule, Schedulable, Values, factory

# The quintic of Jordan et al. 2024, as in torch.optim.Muon.
_FLOATS = torch.float32, torch.float64, torch.bfloat16, torch.float16
QUINTIC = 3.4445, -4.7750, 2.0315


Polynomial: TypeAlias = Sequence[float]


@factory
def scale_by_muon(
    momentum: Schedulable = 0.95,
    nesterov: bool = True,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    *,
    ns_coefficients: Polynomial | Sequence[Polynomial] = QUINTIC,
    eps: float = 1e-7,
    ns_dtype: torch.dtype | None = None,
    batch_dims: int = 0,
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
            `a * s + b * s**3 + c * s**5`. Or one such triple for each step, as in Polar Express.
        eps: The least norm that the momentum is divided by before those steps.
        ns_dtype: What the steps compute in. By default that is float32 at least, and in torch it is
            `torch.bfloat16`.
        batch_dims: How many leading axes of a leaf only count its matrices, as for experts.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, grads = gradrail.scale_by_muon(), torch.tensor([[10.0, 0.0], [0.0, 1.0]])
        >>> tx.update(grads, tx.init(grads))[0].round(decimals=1)
        tensor([[0.7000, 0.0000],
                [0.0000, 0.7000]])
    """
    nesterov = toolkit.flag("nesterov", nesterov)
    polynomials = _polynomials(ns_coefficients, toolkit.integer("ns_steps", ns_steps, 0))
    # Even with an eps of 0, a matrix of zeros must stay one.
    least = max(toolkit.real("eps", eps, 0, LARGEST), torch.finfo(torch.float32).tiny)
    batch_dims = toolkit.integer("batch_dims", batch_dims, 0)
    if ns_dtype is not None and ns_dtype not in _FLOATS:
        raise ValueError(f"ns_dtype must be None or a float dtype of torch's, but is {ns_dtype!r}.")
    if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
        raise ValueError(
            f"adjust_lr_fn must be None, 'original' or 'match_rms_adamw', but is {adjust_lr_fn!r}."
        )

    def direction(stack: Tensor) -> Tensor:
        if stack.numel() == 0:
            return stack
        rows = stack.shape[1 + batch_dims]
        columns = math.prod(stack.shape[2 + batch_dims :])
        if adjust_lr_fn == "match_rms_adamw":
            gain = 0.2 * math.sqrt(max(rows, columns))
        else:
            gain = math.sqrt(max(1, rows / columns))
        reals = torch.view_as_real(stack) if stack.is_complex() else stack
        matrices = _normalized(reals.flatten(2 + batch_dims).flatten(0, batch_dims), least)
        with _without_autocast(stack.device.type):
            matrices = _orthogonalized(matrices.to(ns_dtype or reals.dtype), polynomials)
        result = (matrices.to(reals.dtype) * gain).reshape(reals.shape)
        return torch.complex(*result.unbind(-1)) if stack.is_complex() else result

    def init(params: Leaves) -> Values:
        _require_matrices(params, batch_dims)
        return {"mu": params.zeros()}

    def apply(grads: Leaves, state: Values, momentum: Number) -> tuple[Leaves, Values]:
        mu = state["mu"].lerp(grads, 1 - momentum)
        return grads.lerp(mu, momentum) if nesterov else mu, {"mu": mu}

    return Rule(
        init,
        apply,
        then=lambda updates: updates.map_whole(direction, stacked=True),
        hyperparameters={"momentum": momentum},
        ranges={"momentum": (0, 1)},
        options={"momentum": "momentum"},
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )


def _without_autocast(device: str) -> contextlib.AbstractContextManager[object]:
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else contextlib.nullcontext()


def _polynomials(given: Any, steps: int) -> tuple[Polynomial, ...]:
    """The coefficients of each step."""
    given = given.tolist() if isinstance(given, Tensor) else given
    has_rows = hasattr(given, "__len__") and all(hasattr(row, "__len__") for row in given)
    rows = given if has_rows else [given]
    if not all(hasattr(row, "__len__") and len(row) == 3 for row in rows):
        raise ValueError(f"ns_coefficients must be three numbers, or such triples, not {given!r}.")
    if has_rows and len(rows) != steps:
        raise ValueError(f"ns_coefficients has {len(rows)} triples; pass ns_steps={len(rows)} too.")
    name = "each of ns_coefficients"
    checked = tuple(tuple(toolkit.real(name, x, -LARGEST, LARGEST) for x in row) for row in rows)
    return checked if has_rows else checked * steps


def _normalized(matrices: Tensor, least: float) -> Tensor:
    # The norm is taken relative to the largest entry, so that it cannot overflow.
    peak = matrices.detach().abs().amax((1, 2), keepdim=True).clamp(min=least)
    x = matrices / peak
    return x * x.square().sum((1, 2), keepdim=True).maximum((least / peak).square()).rsqrt()


def _orthogonalized(x: Tensor, polynomials: Sequence[Polynomial]) -> Tensor:
    """Each step multiplies by a polynomial in the Gram matrix of the shorter side.

    The next Gram matrix follows from the last, so several steps can be taken on those small
    matrices alone (Gram Newton-Schulz).
    """
    is_tall = x.shape[1] > x.shape[2]
    for (linear, cubic, quintic), *later in _runs(polynomials, x):
        gram = x.mT @ x if is_tall else x @ x.mT
        # The run's product is `scale` times the identity, plus `rest`. Added, half precision
        # would lose the small terms.
        scale = linear
        rest = terms = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        for following, cubic, quintic in later:
            gram = torch.baddbmm(gram, terms, gram, beta=linear)
            gram = torch.baddbmm(gram, gram, terms, beta=linear)
            linear = following
            terms = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
            rest = torch.baddbmm(rest, terms, rest, beta=linear).add(terms, alpha=scale)
            scale *= linear
        x = torch.baddbmm(x, *((x, rest.mT) if is_tall else (rest, x)), beta=scale)
    return x


def _runs(polynomials: Sequence[Polynomial], x: Tensor) -> list[Sequence[Polynomial]]:
    """The steps, divided where the Gram matrix is to be made anew from `x`.

    Its rounding errors grow twelvefold in each step, so a run has at most three, and in half
    precision one. Unless one side is half as long again as the other, a run saves no products.
    """
    short, long = sorted(x.shape[1:])
    length = 3 if x.itemsize >= 4 and long > 1.5 * short else 1
    ends = range(len(polynomials), 0, -length)
    return [polynomials[max(end - length, 0) : end] for end in reversed(ends)]


def _require_matrices(params: Leaves, batch_dims: int) -> None:
    for index, leaf in params.items():
        if isinstance(leaf, Tensor) and leaf.dim() < 2 + batch_dims:
            raise ValueError(
                f"Muon is for matrices, but {params.name(index)} has shape {tuple(leaf.shape)}. "
                f"Give such leaves another optimizer: "
                f"partition({{True: muon(), False: adamw()}}, lambda path, leaf: leaf.dim() >= 2)."
            )
