"""Muon's direction."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradrail._base import checks
from gradrail._base.checks import LARGEST
from gradrail._base.numbers import Number
from gradrail._core.hyperparameters import Schedulable
from gradrail._core.rule import Rule, Values
from gradrail._core.transformation import factory
from gradrail._tensors.leaves import Leaves

# The quintic of Jordan et al. 2024, as in torch.optim.Muon.
QUINTIC = 3.4445, -4.7750, 2.0315


@factory
def scale_by_muon(
    momentum: Schedulable = 0.95,
    nesterov: bool = True,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    *,
    ns_coefficients: Sequence[float] = QUINTIC,
    eps: float = 1e-7,
    backend: str = "auto",
) -> Rule:
    """Each leaf's momentum, with its singular values moved near 1 (Jordan et al. 2024).

    A leaf is the matrix whose rows are its slices along axis 0. The iteration runs in float32 at
    least, where torch's runs in bf16.

    Args:
        momentum: The decay of the moving average.
        nesterov: Whether to mix this step's gradient in once more.
        ns_steps: How many Newton-Schulz steps to take.
        adjust_lr_fn: `None` or `"original"` multiplies by `sqrt(max(1, rows / columns))`, and
            `"match_rms_adamw"` by `0.2 * sqrt(max(rows, columns))`.
        ns_coefficients: The `(a, b, c)` of each step, which takes a singular value `s` to
            `a * s + b * s**3 + c * s**5`.
        eps: The least norm that the momentum is divided by before those steps.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, grads = gradrail.scale_by_muon(), torch.tensor([[10.0, 0.0], [0.0, 1.0]])
        >>> tx.update(grads, tx.init(grads))[0].round(decimals=1)
        tensor([[0.7000, 0.0000],
                [0.0000, 0.7000]])
    """
    nesterov = checks.flag("nesterov", nesterov)
    polynomials = (_coefficients(ns_coefficients),) * checks.integer("ns_steps", ns_steps, 0)
    # Even with an eps of 0, a matrix of zeros must stay one.
    least = max(checks.real("eps", eps, 0, LARGEST), torch.finfo(torch.float32).tiny)
    if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
        raise ValueError(
            f"adjust_lr_fn must be None, 'original' or 'match_rms_adamw', but is {adjust_lr_fn!r}."
        )

    def direction(leaf: Tensor) -> Tensor:
        if leaf.numel() == 0:
            return leaf.clone()
        rows, columns = len(leaf), leaf.numel() // len(leaf)
        if adjust_lr_fn == "match_rms_adamw":
            gain = 0.2 * math.sqrt(max(rows, columns))
        else:
            gain = math.sqrt(max(1, rows / columns))
        reals = torch.view_as_real(leaf) if leaf.is_complex() else leaf
        with _without_autocast(leaf.device.type):
            matrix = _orthogonalized(reals.flatten(1), polynomials, least)
            result = (matrix * gain).reshape(reals.shape)
        return torch.complex(*result.unbind(-1)) if leaf.is_complex() else result

    def init(params: Leaves) -> Values:
        _require_matrices(params)
        return {"mu": params.zeros()}

    def apply(grads: Leaves, state: Values, momentum: Number) -> tuple[Leaves, Values]:
        mu = state["mu"].lerp(grads, 1 - momentum)
        return (grads.lerp(mu, momentum) if nesterov else mu).map_whole(direction), {"mu": mu}

    return Rule(
        init,
        apply,
        hyperparameters={"momentum": momentum},
        ranges={"momentum": (0, 1)},
        backend=backend,
        fuse=True,
        python_numbers=True,
    )


def _without_autocast(device: str) -> contextlib.AbstractContextManager[object]:
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else contextlib.nullcontext()


def _coefficients(given: Sequence[float]) -> tuple[float, ...]:
    if not hasattr(given, "__len__") or len(given) != 3:
        raise ValueError(f"ns_coefficients must be three numbers, but is {given!r}.")
    return tuple(checks.real("each of ns_coefficients", x, -LARGEST, LARGEST) for x in given)


def _orthogonalized(matrix: Tensor, polynomials: Sequence[Sequence[float]], least: float) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:  # the Gram matrix of the shorter side is the cheaper
        return _orthogonalized(matrix.T, polynomials, least).T
    # The norm is taken relative to the largest entry, so that it cannot overflow. XLA's amax
    # reduces nothing unless it is given the axes.
    peak = matrix.detach().abs().amax((0, 1)).clamp(min=least)
    x = matrix / peak
    x = x / x.square().sum().maximum((least / peak).square()).sqrt()
    for linear, cubic, quintic in polynomials:
        gram = x @ x.T
        x = linear * x + (cubic * gram + quintic * (gram @ gram)) @ x
    return x


def _require_matrices(params: Leaves) -> None:
    for index, leaf in params.items():
        if isinstance(leaf, Tensor) and leaf.dim() < 2:
            raise ValueError(
                f"Muon is for matrices, but {params.name(index)} has shape {tuple(leaf.shape)}. "
                f"Give such leaves another optimizer: "
                f"partition({{True: muon(), False: adamw()}}, lambda path, leaf: leaf.dim() >= 2)."
            )
