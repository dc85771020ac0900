"""An optimizer's step on an accelerator: torch's fused kernels, or a few foreach operations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradrail._backends.foreach import DEVICE_PIECE, Foreach, copies, with_number
from gradrail._backends.formula import ADAM, LION, RMS, TRACE, Formula, for_fused_kernels
from gradrail._backends.norm import Factor
from gradrail._backends.per_leaf import PerLeaf
from gradrail._base.numbers import Flag, Number, cast, is_zero, move, where
from gradrail._base.torch_internals import foreach, fused, has_fused

# torch's Adam rounds its decays to float32, where a larger one is too close to 1.
_LARGEST_DECAY = 0.99999


class _Batch(NamedTuple):
    """Tensors that pair up. A list that the step does not need is empty."""

    grads: list[Tensor]
    params: list[Tensor]
    first: list[Tensor]
    second: list[Tensor]
    counts: list[Tensor]


def refusal(formula: Formula, device: torch.device) -> str | None:
    """Adam needs torch's kernel, since no foreach operation takes a count for each leaf."""
    if formula.kind != ADAM:
        return None
    if not has_fused(device):
        return f"torch has no fused Adam for {device.type}"
    numbers: list[Any] = [formula.b1, formula.b2, formula.eps]
    if not (is_zero(formula.eps_root) and all(type(number) is float for number in numbers)):
        return "torch's kernel takes only numbers for b1, b2 and eps, and no eps_root"
    return "a decay is too close to 1 for float32" if max(numbers[:2]) > _LARGEST_DECAY else None


def step(
    group: PerLeaf,
    partners: list[list[Any] | None],
    indices: Sequence[int],
    formula: Formula,
    apply: bool,
    factor: Factor | None,
    keep: Flag,
    counts: Tensor | None,
) -> None:
    """Overwrites the moments, and the parameters if `apply`, or else the gradients."""
    dtype, device = group.tensors[0].dtype, group.tensors[0].device
    each = () if counts is None else move(counts, device).float().unbind()
    own = [each[index] for index in indices] if each else []
    whole = _Batch(group.tensors, *(tensors or [] for tensors in partners), own)  # type: ignore[call-arg]
    stepper = _Stepper(type(group), apply, factor, move(keep, device), device)
    for batch, rates in _by_rates(whole, indices, formula):
        if dtype.itemsize >= 4:
            stepper.run(batch, rates)
            continue
        # Half precision steps in float32, a bounded part at a time, and is rounded once.
        for part in _parts(batch):
            grads, params = (x and copies(x, torch.float32) for x in part[:2])
            stepper.run(part._replace(grads=grads, params=params), rates, are_copies=True)
            foreach("copy_")(*((part.params, params) if apply else (part.grads, grads)))


def _by_rates(
    batch: _Batch, indices: Sequence[int], formula: Formula
) -> Iterator[tuple[_Batch, Formula]]:
    """The leaves that share their rate and decays, as a parameter group of torch's does."""
    differing = {name: x for name, x in formula._asdict().items() if isinstance(x, dict)}
    if not differing:
        yield batch, formula
        return
    members: dict[tuple[Number, ...], list[int]] = {}
    for position, index in enumerate(indices):
        members.setdefault(tuple(x[index] for x in differing.values()), []).append(position)
    for values, positions in members.items():
        own = _Batch._make(tensors and [tensors[i] for i in positions] for tensors in batch)
        yield own, formula._replace(**dict(zip(differing, values, strict=True)))  # type: ignore[arg-type]


def _parts(batch: _Batch) -> Iterator[_Batch]:
    part, size = _Batch([], [], [], [], []), 0
    for position, grad in enumerate(batch.grads):
        is_cut = grad.numel() > DEVICE_PIECE and grad.is_contiguous()
        for start in range(0, grad.numel(), DEVICE_PIECE) if is_cut else [0]:
            if size >= DEVICE_PIECE:
                yield part
                part, size = _Batch([], [], [], [], []), 0
            for pieces, tensors in zip(part, batch, strict=True):
                for x in tensors[position : position + 1]:
                    pieces.append(
                        x.view(-1)[start : start + DEVICE_PIECE] if is_cut and x.dim() else x
                    )
            size += part.grads[-1].numel()
    yield part


class _Stepper:
    """Steps batches of float32 or float64 tensors under one pending factor and skip."""

    def __init__(
        self,
        kind: type[PerLeaf],
        apply: bool,
        factor: Factor | None,
        keep: Flag,
        device: torch.device,
    ) -> None:
        self._kind, self._apply, self._factor, self._keep = kind, apply, factor, keep
        self._device, self._pending = device, for_fused_kernels(factor, keep, device)

    def run(self, batch: _Batch, formula: Formula, are_copies: bool = False) -> None:
        # torch takes the factor, and a rate that is a tensor, only in float32.
        is_single = batch.grads[0].dtype == torch.float32
        is_whole = self._torch_has(formula) and (is_single or type(formula.rate) is float)
        pending = self._pending
        # A step leaves the gradients as they are or clipped, so the rest works on copies.
        spares = self._apply and not (is_whole or are_copies)
        if self._factor and not (is_whole and is_single):
            scaled = self._kind(batch.grads).scale(self._factor, "tree", not spares)
            batch = batch._replace(grads=scaled)
            pending = {**pending, "grad_scale": None}
        elif spares:
            batch = batch._replace(grads=copies(batch.grads, batch.grads[0].dtype))
        if is_whole:
            _fused(batch, formula, pending)
            return
        _add(batch.grads, batch.params, formula.coupled)
        updates = self._directions(batch, formula, pending)
        _add(updates, batch.params, formula.decoupled)
        _compute("mul_", updates, formula.rate)
        self._zero_if_skipped(updates)
        if self._apply:
            Foreach.add(batch.params, updates)
        elif updates is not batch.grads:
            Foreach.copy(batch.grads, updates)

    def _torch_has(self, formula: Formula) -> bool:
        """Whether one of torch's kernels takes the whole step."""
        numbers = formula.b1, formula.coupled, formula.decoupled
        if not (self._apply and has_fused(self._device) and all(type(x) is float for x in numbers)):
            return False
        if formula.kind == ADAM:
            return not (formula.coupled and formula.decoupled)
        return not formula.decoupled and formula.kind == (TRACE if formula.b1 else 0)

    def _directions(
        self, batch: _Batch, formula: Formula, pending: dict[str, Tensor | None]
    ) -> list[Tensor]:
        """Updates the moments. With zeros for gradients and decays of 1, a skip leaves them be."""
        grads, _, first, second, _ = batch
        kind, b1, b2 = formula[:3]
        if kind == ADAM:  # whose direction is where it moves zeros at a rate of 1
            moved = self._kind(grads).zero(inplace=False)
            plain = formula._replace(coupled=0.0, decoupled=0.0, rate=1.0)
            _fused(batch._replace(params=moved), plain, pending)
            return moved
        if kind & RMS:
            self._zero_if_skipped(grads)
            _compute("mul_", second, where(self._keep, b2, 1.0))
            foreach("addcmul_")(second, _compute("mul", grads, 1 - b2), grads)
            roots = foreach("sqrt")(second)
            _compute("add_", roots, formula.eps)
            foreach("div_")(grads, roots)
        if kind & (TRACE | LION):
            self._zero_if_skipped(grads)
        if kind & TRACE:
            _compute("mul_", first, where(self._keep, b1, 1.0))
            Foreach.add(first, grads)
            if formula.nesterov:
                _add(grads, first, b1)
            else:
                Foreach.copy(grads, first)
        if kind != LION:
            return grads
        mixed = _compute("mul", first, b1)
        _add(mixed, grads, 1 - b1)
        foreach("sign_")(mixed)
        _compute("mul_", first, where(self._keep, b2, 1.0))
        _add(first, grads, 1 - b2)
        return mixed

    def _zero_if_skipped(self, tensors: list[Tensor]) -> None:
        if isinstance(self._keep, Tensor):
            self._kind(tensors).select(self._keep, 0.0, True)


def _fused(batch: _Batch, formula: Formula, pending: dict[str, Tensor | None]) -> None:
    # CUDA's kernels compare the strides even of empty tensors, which may differ.
    filled = [position for position, grad in enumerate(batch.grads) if grad.numel()]
    if not filled:
        return
    grads, params, first, second, counts = (x and [x[i] for i in filled] for x in batch)
    lr = move(cast(-formula.rate, torch.float32), grads[0].device)
    decay = formula.coupled or formula.decoupled
    common = {"lr": lr, "weight_decay": decay, "maximize": False, **pending}
    if formula.kind == ADAM:
        own = {"beta1": formula.b1, "beta2": formula.b2, "eps": formula.eps, "amsgrad": False}
        kernel = fused("adam" if formula.coupled else "adamw")
        kernel(params, grads, first, second, [], counts, **own, **common)
    else:
        # A trace that starts at zero needs no first step of its own, which a skip would spoil.
        own = {"momentum": formula.b1, "nesterov": bool(formula.nesterov), "is_first_step": False}
        fused("sgd")(params, grads, first, dampening=0.0, **own, **common)


def _compute(operation: str, tensors: list[Tensor], number: Number) -> list[Tensor]:
    return with_number(operation, tensors, move(number, tensors[0].device))


def _add(targets: list[Tensor], terms: list[Tensor], weight: Number) -> None:
    if isinstance(weight, Tensor):
        Foreach.add(targets, _compute("mul", terms, weight))
    elif weight:
        foreach("add_")(targets, terms, alpha=weight)
