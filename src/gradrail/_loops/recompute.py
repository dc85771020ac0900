"""A function that keeps only its inputs, and is run again in the backward pass.

Unlike `torch.utils.checkpoint`, it works under `torch.func`, and to any order.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from gradrail._base.torch_internals import has_history, is_transformed, vmap_levels

# It takes tensors, and may return anything among those that it returns.
Function: TypeAlias = Callable[[Sequence[Tensor]], Sequence[Any]]

_CLOSES_OVER = (
    "step uses a tensor that requires grad but is not in carry, xs or args, so its derivative "
    "would be lost. Pass it in args, or detach it. Take gradients inside step with torch.func."
)
_HOLDS_TASKS = (
    "step uses a tensor that differs between vmap's tasks but is not in carry, xs or args, and so "
    "cannot be run again for this derivative. Pass it in args."
)


class Circumstances:
    """The random generators and autocast as they are now, for a second run."""

    def __init__(self, leaves: Sequence[Any]) -> None:
        devices = {x.device for x in leaves if isinstance(x, Tensor)} | {torch.device("cpu")}
        owners = [x for x in leaves if isinstance(x, torch.Generator)] + [torch.default_generator]
        self._generators: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
            (random.getstate, random.setstate),
            (np.random.get_state, np.random.set_state),
            *((owner.get_state, owner.set_state) for owner in owners),
            *(_generator_of(x) for x in devices if x.type not in ("cpu", "meta")),
        ]
        self._states = [get() for get, _ in self._generators]
        self._autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {x.type for x in devices}
            if torch.amp.is_autocast_available(kind)
        ]

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for (get, put), state in zip(self._generators, self._states, strict=True):
                stack.callback(put, get())
                put(state)
            for arguments in self._autocasts:
                stack.enter_context(torch.autocast(*arguments))
            yield


def _generator_of(device: torch.device) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    module = torch.get_device_module(device)
    return lambda: module.get_rng_state(device), lambda state: module.set_rng_state(state, device)


def recomputed(
    function: Function, inputs: Sequence[Tensor], again: Function, holds_tasks: bool
) -> list[Any]:
    """What `function` returns. Its derivatives come from `again`, which must return the same.

    Args:
        holds_tasks: Whether they may close over a tensor that an enclosing vmap has batched.
    """
    # Only a tensor from elsewhere can give the results a history.
    with torch.enable_grad():
        results = list(function([x.detach() for x in inputs]))
    places = [index for index, x in enumerate(results) if _is_inexact(x)]
    if any(has_history(results[index]) for index in places):
        raise RuntimeError(_CLOSES_OVER)
    if places and any(map(has_history, inputs)):
        job = _Job(again, len(inputs), places, holds_tasks)
        attached = _Attach.apply(job, *inputs, *(results[index] for index in places))
        for index, result in zip(places, attached, strict=True):
            results[index] = result
    return results


def _is_inexact(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


class _Job:
    def __init__(
        self, function: Function, inputs: int, places: list[int], holds_tasks: bool
    ) -> None:
        self.function, self.inputs, self.places = function, inputs, places
        self.is_transformed, self.levels = is_transformed(), vmap_levels() if holds_tasks else []


class _Attach(torch.autograd.Function):
    """Makes results that are already known depend on the inputs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(job: _Job, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(result.detach() for result in tensors[job.inputs :])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: Any) -> None:
        ctx.job = job = inputs[0]
        ctx.save_for_backward(*inputs[1 : 1 + job.inputs])
        # Zeros for a result that is not used could meet a NaN. vmap's rule cannot do without them.
        ctx.set_materialize_grads(job.is_transformed)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        job, needs = ctx.job, ctx.needs_input_grad[1:]
        # Such a tensor knows its vmap only by its depth, which may now be another's.
        if job.levels and vmap_levels()[-len(job.levels) :] != job.levels:
            raise RuntimeError(_HOLDS_TASKS)
        wanted = [index for index in range(job.inputs) if needs[index]]
        given = {place: x for place, x in zip(job.places, cotangents, strict=True) if x is not None}

        def pull_back(tensors: Sequence[Tensor]) -> Sequence[Any]:
            inputs, own = list(tensors[: job.inputs]), list(tensors[job.inputs :])

            def chosen(*varied: Tensor) -> list[Tensor]:
                changed = dict(zip(wanted, varied, strict=True))
                results = job.function([changed.get(i, x) for i, x in enumerate(inputs)])
                return [results[place] for place in used]

            is_followed = any(map(has_history, tensors))
            return _vjp(chosen, [inputs[index] for index in wanted], own, is_followed)

        # torch.func.grad always asks for a graph of this pass, which would hold every step's.
        used, saved = list(given), ctx.saved_tensors
        if torch.is_grad_enabled():
            found = recomputed(pull_back, [*saved, *given.values()], pull_back, bool(job.levels))
        else:
            found = list(pull_back([*(x.detach() for x in saved), *given.values()]))
        derivatives = dict(zip(wanted, found, strict=True))
        return None, *map(derivatives.get, range(len(needs)))


def _vjp(
    function: Callable[..., list[Tensor]],
    inputs: list[Tensor],
    cotangents: list[Tensor],
    is_followed: bool,
) -> Sequence[Tensor | None]:
    with torch.enable_grad():
        if is_followed or is_transformed():
            pull_back = torch.func.vjp(function, *inputs)[1]
            return pull_back(cotangents, retain_graph=is_followed, create_graph=is_followed)
        inputs = [x.detach().requires_grad_() for x in inputs]
        pairs = [
            pair
            for pair in zip(function(*inputs), cotangents, strict=True)
            if pair[0].requires_grad
        ]
    if not pairs:
        return [None] * len(inputs)
    results, own = zip(*pairs, strict=True)
    return torch.autograd.grad(results, inputs, own, allow_unused=True)
