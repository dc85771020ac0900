"""Moves the singular values of matrices toward 1, with matrix products alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradrail import toolkit
from gradrail._transforms.parts import without_autocast
from gradrail.toolkit import LARGEST, Leaves

Polynomial: TypeAlias = Sequence[float]
Coefficients: TypeAlias = Polynomial | Sequence[Polynomial] | str

# The quintic of Jordan et al. 2024, as in torch.optim.Muon.
QUINTIC = 3.4445, -4.7750, 2.0315
# From Algorithm 1 of Amsel et al. 2025, The Polar Express. All later steps take the classic one.
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
)
_CLASSIC = 1.875, -1.25, 0.375
_FLOATS = torch.float32, torch.float64, torch.bfloat16, torch.float16


class Iteration(NamedTuple):
    """Which matrices a leaf holds, and the steps that each of them takes.

    Attributes:
        least: The least norm that a matrix is divided by.
        is_like_adamw: Whether a result is to have AdamW's usual root mean square.
    """

    polynomials: tuple[Polynomial, ...]
    least: float
    dtype: torch.dtype | None
    batch_dims: int
    row_blocks: int
    is_like_adamw: bool

    def require_matrices(self, params: Leaves) -> None:
        for index, leaf in [(i, x) for i, x in params.items() if isinstance(x, Tensor)]:
            if leaf.dim() < 2 + self.batch_dims:
                raise ValueError(
                    f"Muon is for matrices, but {params.name(index)} has shape "
                    f"{tuple(leaf.shape)}. Give such leaves another optimizer: partition("
                    f"{{True: muon(), False: adamw()}}, lambda path, leaf: leaf.dim() >= 2)."
                )
            if leaf.shape[self.batch_dims] % self.row_blocks:
                raise ValueError(
                    f"row_blocks={self.row_blocks} does not divide the "
                    f"{leaf.shape[self.batch_dims]} rows of {params.name(index)}. Give that leaf "
                    f"a parameter group, or a part of a partition, with its own row_blocks."
                )

    def matrices(self, stack: Tensor) -> Tensor:
        """All those in a stack of leaves, along axis 0. A complex element takes two columns."""
        reals = torch.view_as_real(stack) if stack.is_complex() else stack
        rows = reals.flatten(2 + self.batch_dims).flatten(0, self.batch_dims)
        return rows.unflatten(1, (self.row_blocks, -1)).flatten(0, 1)

    def gain(self, stack: Tensor) -> float:
        """What the orthogonal matrices of a stack of leaves are multiplied by."""
        rows = stack.shape[1 + self.batch_dims] // self.row_blocks
        columns = math.prod(stack.shape[2 + self.batch_dims :])
        if self.is_like_adamw:
            return 0.2 * math.sqrt(max(rows, columns))
        return math.sqrt(max(1, rows / columns))

    def orthogonalized(self, matrices: Tensor) -> Tensor:
        start = _normalized(matrices, self.least).to(self.dtype or matrices.dtype)
        return _iterated(start, self.polynomials).to(matrices.dtype)


def iteration_of(
    *,
    ns_steps: int,
    ns_coefficients: Coefficients,
    eps: float,
    ns_dtype: torch.dtype | None,
    batch_dims: int,
    row_blocks: int,
    adjust_lr_fn: str | None,
) -> Iteration:
    """Checks the options of `scale_by_muon`."""
    if ns_dtype is not None and ns_dtype not in _FLOATS:
        raise ValueError(f"ns_dtype must be None or a float dtype of torch's, but is {ns_dtype!r}.")
    if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
        raise ValueError(
            f"adjust_lr_fn must be None, 'original' or 'match_rms_adamw', but is {adjust_lr_fn!r}."
        )
    return Iteration(
        _polynomials(ns_coefficients, toolkit.integer("ns_steps", ns_steps, 0)),
        # Even with an eps of 0, a matrix of zeros must stay one.
        max(toolkit.real("eps", eps, 0, LARGEST), torch.finfo(torch.float32).tiny),
        ns_dtype,
        toolkit.integer("batch_dims", batch_dims, 0),
        toolkit.integer("row_blocks", row_blocks, 1),
        adjust_lr_fn == "match_rms_adamw",
    )


def _polynomials(given: Any, steps: int) -> tuple[Polynomial, ...]:
    """The coefficients of each step."""
    if isinstance(given, str):
        if given != "polar_express":
            raise ValueError(f"ns_coefficients must be numbers or 'polar_express', not {given!r}.")
        return _polar_express(steps)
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


def _polar_express(steps: int) -> tuple[Polynomial, ...]:
    # The paper divides the matrix by 1.01 at the start, and again before each of its own steps, so
    # that no rounding error takes a singular value out of a polynomial's range.
    margins = 1.01**2, *[1.01] * (len(_POLAR_EXPRESS) - 1)
    pairs = zip(_POLAR_EXPRESS, margins, strict=True)
    safe = [(a / margin, b / margin**3, c / margin**5) for (a, b, c), margin in pairs]
    return (*safe, *[_CLASSIC] * steps)[:steps]


def _normalized(matrices: Tensor, least: float) -> Tensor:
    # The norm is taken relative to the largest entry, so that it cannot overflow.
    peak = matrices.detach().abs().amax((1, 2), keepdim=True).clamp(min=least)
    x = matrices / peak
    return x * x.square().sum((1, 2), keepdim=True).maximum((least / peak).square()).rsqrt()


@without_autocast
def _iterated(x: Tensor, polynomials: Sequence[Polynomial]) -> Tensor:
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
