"""Five differentiated steps of a guard, a clip and an optimizer, with no model around them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torchopt
from torch import Tensor

import gradrail
from benchmarks.chains import adabelief
from benchmarks.contenders import guarded_clip, plain_clip
from benchmarks.measure import Contender
from benchmarks.workloads import Shapes

STEPS = 5
TASKS = 8
RATE = 0.01
DECAY = 0.01

# From the parameters, each step's gradients and what is learnt, to the last parameters.
Loop = Callable[[list[Tensor], list[list[Tensor]], Any], list[Tensor]]


def _stepped(tx: Any, params: Any, steps: Any, learnt: Any) -> list[Tensor]:
    state = tx.init(params)
    for grads in steps:
        params, state = tx.step(params, grads, state, inplace=False)
    return params


def _updated(tx: Any, params: Any, steps: Any, learnt: Any) -> list[Tensor]:
    state = tx.init(params)
    for grads in steps:
        updates, state = tx.update(grads, state, inplace=False)
        params = [param + update for param, update in zip(params, updates, strict=True)]
    return params


def ours(optimizer: Any, loop: Any = _stepped) -> Loop:
    return partial(loop, guarded_clip(1.0).chain(optimizer))


def ours_learning(rate_in: Callable[[Any], Any]) -> Loop:
    """The chain is built in every call, as it must be around a rate that `func.grad` follows."""
    return lambda params, steps, learnt: ours(gradrail.adam(rate_in(learnt)))(params, steps, learnt)


def our_clip(params: Any, steps: Any, learnt: Any) -> list[Tensor]:
    tx = gradrail.clip_by_global_norm(1.0)
    return [x for grads in steps for x in tx.update(grads, tx.init(grads), inplace=False)[0]]


def compiled(loop: Loop) -> Loop:
    return torch.compile(lambda *inputs: loop(*inputs), fullgraph=True)


# The same loops, as one would write them


def _guarded_and_clipped(grads: list[Tensor]) -> list[Tensor]:
    """This guard only zeroes the gradients, which is cheaper than a skip."""
    norm = torch.stack([grad.square().sum() for grad in grads]).sum().sqrt()
    factor = (1 / norm).clamp(max=1.0)
    finite = norm.isfinite()
    return [torch.where(finite, grad * factor, 0.0) for grad in grads]


def plain_adam(
    rate_at: Callable[[Any, int], Any], params: Any, steps: Any, learnt: Any, decay: float = 0.0
) -> list[Tensor]:
    """`rate_at(learnt, step)` gives one rate, or a list with one for each leaf."""
    means = squares = [torch.zeros_like(param) for param in params]
    for step, grads in enumerate(map(_guarded_and_clipped, steps)):
        means = [0.9 * m + 0.1 * g for m, g in zip(means, grads, strict=True)]
        squares = [0.999 * v + 0.001 * g * g for v, g in zip(squares, grads, strict=True)]
        first = 1 - 0.9 ** (step + 1)
        second = 1 - 0.999 ** (step + 1)
        rate = rate_at(learnt, step)
        rates = [x / first for x in rate] if isinstance(rate, list) else [rate / first] * len(grads)
        if decay:
            params = [p * (1 - rate * decay) for p in params]
        each = zip(params, rates, means, squares, strict=True)
        params = [p - r * m / ((v / second).sqrt() + 1e-8) for p, r, m, v in each]
    return params


def plain_momentum(params: Any, steps: Any, learnt: Any) -> list[Tensor]:
    traces = [torch.zeros_like(param) for param in params]
    for grads in map(_guarded_and_clipped, steps):
        traces = [0.9 * t + g for t, g in zip(traces, grads, strict=True)]
        params = [p - RATE * t for p, t in zip(params, traces, strict=True)]
    return params


def plain_adabelief(params: Any, steps: Any, learnt: Any) -> list[Tensor]:
    means = spreads = [torch.zeros_like(param) for param in params]
    for count, grads in enumerate(map(_guarded_and_clipped, steps), start=1):
        means = [0.9 * m + 0.1 * g for m, g in zip(means, grads, strict=True)]
        triples = zip(spreads, grads, means, strict=True)
        spreads = [0.999 * s + 0.001 * (g - m) ** 2 for s, g, m in triples]
        rate = RATE / (1 - 0.9**count)
        second = 1 - 0.999**count
        each = zip(params, means, spreads, strict=True)
        params = [
            p * (1 - RATE * DECAY) - rate * m / ((s / second).sqrt() + 1e-8) for p, m, s in each
        ]
    return params


def of_torchopt(params: Any, steps: Any, learnt: Any) -> list[Tensor]:
    """With no guard, and a plain clip, since its own has the wrong derivative and no vmap."""
    tx = torchopt.adam(RATE, eps_root=1e-8)
    state = tx.init(steps[0])  # under vmap, its state must be batched
    for grads in steps:
        updates, state = tx.update(plain_clip(grads, 1.0), state, inplace=False)
        params = torchopt.apply_updates(params, updates, inplace=False)
    return params


class Pair(NamedTuple):
    """Two loops with the same result. `learnt` makes their rates for a number of leaves."""

    ours: Loop
    plain: Loop
    learnt: Callable[[int], list[Tensor]] = lambda leaves: []


_constant = partial(plain_adam, lambda learnt, step: RATE)

LOOPS = {
    "step": Pair(ours(gradrail.adam(RATE)), _constant),
    "update and an add": Pair(ours(gradrail.adam(RATE), _updated), _constant),
    "a learnt rate": Pair(
        ours_learning(lambda learnt: learnt[0]),
        partial(plain_adam, lambda learnt, step: learnt[0]),
        lambda leaves: [torch.tensor(RATE)],
    ),
    "a rate for each leaf": Pair(
        ours_learning(lambda learnt: learnt),
        partial(plain_adam, lambda learnt, step: learnt),
        lambda leaves: [torch.tensor(RATE) for _ in range(leaves)],
    ),
    "a schedule": Pair(
        ours(gradrail.adam(gradrail.linear_schedule(RATE, 0.0, 10))),
        partial(plain_adam, lambda learnt, step: RATE * (1 - step / 10)),
    ),
    "decay": Pair(ours(gradrail.adamw(RATE, weight_decay=DECAY)), partial(_constant, decay=DECAY)),
    "SGD and momentum": Pair(ours(gradrail.sgd(RATE, 0.9)), plain_momentum),
    "a user's rule": Pair(ours(adabelief(RATE)), plain_adabelief),
}


class Inputs:
    """Parameters, gradients and rates that need their derivatives, for one task or for several."""

    def __init__(self, shapes: Shapes, batched: bool, learnt: list[Tensor] | None = None) -> None:
        tasks = (TASKS,) * batched
        self.batched = batched
        self.learnt = [rate.requires_grad_() for rate in learnt or []]
        self.params = [torch.randn(shape, requires_grad=True) for shape in shapes]
        self.steps = [
            [torch.randn(*tasks, *shape, requires_grad=True) for shape in shapes]
            for _ in range(STEPS)
        ]
        self.cotangents = [torch.randn(*tasks, *shape) for shape in shapes]

    def _mapped(self, loop: Loop) -> Loop:
        return torch.vmap(loop, (None, 0, None)) if self.batched else loop

    def forward(self, loop: Loop) -> list[Tensor]:
        return self._mapped(loop)(self.params, self.steps, self.learnt)

    def contender(self, loop: Loop) -> Contender:
        inputs = [*self.params, *(grad for grads in self.steps for grad in grads), *self.learnt]
        return Contender(lambda: torch.autograd.grad(self.forward(loop), inputs, self.cotangents))

    def under_grad(self, loop: Loop) -> Contender:
        """With `torch.func.grad` in place of autograd's own."""
        params = [param.detach() for param in self.params]
        steps = [[grad.detach() for grad in grads] for grads in self.steps]
        learnt = [rate.detach() for rate in self.learnt]

        def loss(*inputs: Any) -> Any:
            pairs = zip(self._mapped(loop)(*inputs), self.cotangents, strict=True)
            return sum((x * y).sum() for x, y in pairs)

        slopes = torch.func.grad(loss, (0, 1, 2) if learnt else (0, 1))
        return Contender(lambda: slopes(params, steps, learnt))

    def saved(self, loop: Loop) -> float:
        """The bytes saved for the backward pass, over those of the gradients."""
        sizes: dict[int, int] = {}

        def note(tensor: Tensor) -> Any:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            results = self.forward(loop)
        del results
        return sum(sizes.values()) / sum(x.nbytes for grads in self.steps for x in grads)
