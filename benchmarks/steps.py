"""Each way of taking a whole step: guard, clip and AdamW. Each has parameters of its own."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torchopt
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

import gradrail
from benchmarks.contenders import Gradients, guarded_clip
from benchmarks.measure import Contender

# Small, so that the parameters stay where they are over thousands of steps.
RATE = 1e-6
SETTINGS = "constant", "scheduled", "two groups, scheduled"


def _own_parameters(grads: Gradients) -> list[Tensor]:
    params = [torch.nn.Parameter(source.clone()) for source in grads.source]
    for param, grad in zip(params, grads.grads, strict=True):
        param.grad = grad
    return params


def functional(grads: Gradients, limit: float) -> Contender:
    tx, params = guarded_clip(limit).chain(gradrail.adamw(RATE)), _own_parameters(grads)
    state = tx.init(params)

    def call() -> None:
        nonlocal state
        _, state = tx.step(params, grads.grads, state)

    return grads.contender(call)


def guarded_adamw(grads: Gradients, limit: float, backend: str = "auto") -> gradrail.Optimizer:
    tx = guarded_clip(limit).chain(gradrail.adamw(RATE, backend=backend))
    return gradrail.Optimizer(_own_parameters(grads), tx)


def optimizer(grads: Gradients, limit: float, backend: str = "auto") -> Contender:
    return grads.contender(guarded_adamw(grads, limit, backend).step)


def with_chain(grads: Gradients, tx: Any) -> Contender:
    return grads.contender(gradrail.Optimizer(_own_parameters(grads), tx).step)


def beside_the_class(grads: Gradients, limit: float, setting: str) -> dict[str, Contender]:
    """`Optimizer` and `gradrail.optim.AdamW`, in one of the `SETTINGS`."""
    tx = guarded_clip(limit).chain(gradrail.adamw(RATE))
    makers: dict[str, Callable[[Any], torch.optim.Optimizer]] = {
        "Optimizer": lambda groups: gradrail.Optimizer(groups, tx),
        "AdamW": lambda groups: gradrail.optim.AdamW(
            groups, RATE, max_grad_norm=limit, skip_nonfinite=True
        ),
    }
    return {name: _scheduled(grads, make, setting) for name, make in makers.items()}


def _scheduled(grads: Gradients, make: Callable[[Any], Any], setting: str) -> Contender:
    """The scheduler's own step is not timed, but the optimizer must read each new rate."""
    params = _own_parameters(grads)
    halves = [{"params": params[::2]}, {"params": params[1::2], "weight_decay": 0.0}]
    optimizer = make(halves if setting == "two groups, scheduled" else params)
    if setting == "constant":
        return grads.contender(optimizer.step)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99999)
    optimizer.step()
    call, reset = grads.contender(optimizer.step)
    return Contender(call, lambda: (reset(), scheduler.step()))


def attached(grads: Gradients, limit: float) -> Contender:
    adamw = torch.optim.AdamW(_own_parameters(grads), RATE, fused=True)
    gradrail.attach(adamw, guarded_clip(limit))
    return grads.contender(adamw.step)


def of_torch(grads: Gradients, limit: float, compiled: bool = False) -> dict[str, Contender]:
    """The clip and fused AdamW, with no guard."""
    params = _own_parameters(grads)
    adamw = torch.optim.AdamW(params, RATE, fused=True)

    def call(foreach: bool) -> None:
        clip_grad_norm_(params, limit, foreach=foreach)
        adamw.step()

    if compiled:
        return {"compiled": grads.contender(torch.compile(functools.partial(call, False)))}
    return {f"torch/{x}": grads.contender(functools.partial(call, x)) for x in (True, False)}


def unclipped(grads: Gradients) -> dict[str, Contender]:
    """AdamW alone: ours, torch's fused one and, if it is installed, DeepSpeed's."""
    makers = {
        "ours": gradrail.optim.AdamW,
        "torch": functools.partial(torch.optim.AdamW, fused=True),
    }
    if importlib.util.find_spec("deepspeed"):
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        makers["DeepSpeed"] = functools.partial(DeepSpeedCPUAdam, weight_decay=0.01)
    return {
        name: Contender(make(_own_parameters(grads), RATE).step) for name, make in makers.items()
    }


def of_torchopt(grads: Gradients, limit: float) -> Contender:
    """With no guard, since it has none."""
    params = [param.detach() for param in _own_parameters(grads)]
    tx = torchopt.chain(torchopt.clip_grad_norm(limit), torchopt.adamw(RATE))
    state = tx.init(params)

    def call() -> None:
        nonlocal state
        updates, state = tx.update(grads.grads, state, params=params)
        torchopt.apply_updates(params, updates)

    return grads.contender(call)


def of_optax(grads: Gradients, limit: float) -> Contender:
    """Jitted, with the parameters and the state donated. With no guard, which would slow it."""
    import jax

    init, step = _jitted_step()
    source, bound = grads.jax_source, jax.numpy.float32(limit)
    params = [jax.numpy.copy(leaf) for leaf in source]
    carry = params, init(params)

    def call() -> None:
        nonlocal carry
        carry = step(carry, source, bound)
        carry[0][-1].block_until_ready()

    return Contender(call)


@functools.cache
def _jitted_step() -> tuple[Any, Any]:
    import jax
    import optax

    adamw = optax.adamw(RATE, weight_decay=0.01)

    def step(carry: Any, grads: list[Any], limit: Any) -> Any:
        clipped, _ = optax.clip_by_global_norm(limit.astype(grads[0].dtype)).update(grads, ())
        updates, state = adamw.update(clipped, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return adamw.init, jax.jit(step, donate_argnums=0)


def memory_limit(grads: Gradients) -> dict[str, Contender]:
    """Two bare reads of the gradients' bytes, and a read-write of the parameters' and moments'."""
    entries = sum(grad.numel() for grad in grads.grads)
    rest = torch.ones(grads.bytes // 4 + 2 * entries)
    return {
        name: Contender(lambda read=read: (read(), read(), rest.mul_(-1.0)), refill)
        for name, (read, refill) in grads.memory_limit(read=True, write=False).items()
    }
