"""Gradient accumulation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradrail._backends.choice import check_backend
from gradrail._base import checks
from gradrail._base.numbers import INF, Number, constants, detach, negate, where
from gradrail._base.protocol import GradientTransformation, Pair, State, Tree
from gradrail._base.thresholds import Threshold, call_schedule
from gradrail._core.chain import inner_rule
from gradrail._core.conditional import run_if, skips_as_none
from gradrail._core.fields import Blanks, read, written
from gradrail._core.rule import Rule, factory
from gradrail._tensors import running_mean
from gradrail._tensors.leaves import Leaves

Every = int | Mapping[int, int] | Callable[[Tensor], "int | Tensor"]


@factory
def accumulate(inner: Pair, every: Every, *, backend: str = "auto") -> GradientTransformation:
    """Runs `inner` on the mean of `every` micro-batches, and gives zeros in between.

    The mean is kept in float32 at least, with no buffer at `every=1`. It is reset after each
    group, so one bad micro-batch never spoils the next. A guard inside skips a whole bad group; a
    guard before drops only the bad micro-batch. The optimizer belongs inside: after `accumulate`
    it would step on the zeros.

    `update` takes two more arguments, through any of gradrail's combinators. `weight` is this
    micro-batch's share of the mean, such as its number of examples. `flush=True` ends the group
    with this micro-batch. A guard before `accumulate` drops the flush along with a bad one.

    A `None` leaf adds nothing. One that was `None` for a whole group reaches `inner` as `None` on
    eager CPU and under `attach`. Elsewhere the host cannot know that, so it arrives as zeros: use
    `masked` to keep weight decay off frozen leaves there.

    Metrics: `emitted`, `emitted_steps`, `pending` (micro-batches in the open group).

    Args:
        inner: What to run on each mean.
        every: An int, a schedule over the emitted steps, or `{first_step: n}` (1 before the first).
        backend: `"auto"`, `"native"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx = gradrail.accumulate(torchopt.sgd(1.0), every=4)
        >>> state = tx.init([torch.zeros(1)])
        >>> updates, state = tx.update([torch.tensor([1.0])], state, weight=3)
        >>> tx.update([torch.tensor([5.0])], state, weight=1, flush=True)[0]
        [tensor([-2.])]
    """
    return Accumulate(inner_rule(inner, "inner"), every, backend).transformation()


def _group_size(every: Every) -> Callable[[Leaves, Number], Number]:
    """`every` as a checked function of the number of emitted steps."""
    if isinstance(every, Mapping):
        phases = sorted(
            (checks.integer("a key of every", start, 0), checks.integer(f"every[{start}]", size, 1))
            for start, size in every.items()
        )

        def by_phase(leaves: Leaves, step: Number) -> Number:
            current = 1
            for start, size in phases:
                current = where(step >= start, size, current)
            return current

        return by_phase
    if callable(every):
        schedule = Threshold("every", lambda step: _whole(call_schedule(every, step)), least=1)
        return lambda leaves, step: leaves.threshold(schedule, step)
    if isinstance(every, (Tensor, float, str, type(None))):
        raise TypeError(
            f"every must be an int, a schedule or a dict {{first_step: n}}, "
            f"not {type(every).__name__}."
        )
    constant = checks.integer("every", every, 1)
    return lambda leaves, step: constant


def _whole(size: Any) -> Any:
    """A schedule's value, rounded: a linear schedule passes between the ints."""
    if isinstance(size, float):
        return round(size, 0)
    return size.round() if isinstance(size, Tensor) and size.is_floating_point() else size


class Accumulate(Rule):
    extras = ("weight", "flush")

    def __init__(self, inner: Rule, every: Every, backend: str) -> None:
        self._size, self._backend = _group_size(every), check_backend(backend)
        self._buffered = not (isinstance(every, int) and every == 1)
        self._inner, self.may_fail = inner, callable(every)
        self.wrap(inner)
        if inner.reshapes:
            raise ValueError(
                "accumulate cannot hold a transformation that drops the batch axis; "
                "use chain(clip_per_example(...), accumulate(...))."
            )

    def init(self, params: Tree) -> State:
        new = Blanks(params)
        fields = {"emitted": new.flag(), "emitted_steps": new.count(), "pending": new.count()}
        if self._buffered:
            fields |= {"_weight": new.statistic(), "_seen": new.flag(new.leaf_count)}
        means = running_mean.start(params) if self._buffered else {}
        return {self.name: fields, "inner": self._inner.init(params), **means}

    def check(self, leaves: Leaves, state: State) -> None:
        super().check(leaves, state)
        if self._buffered != ("means" in state):
            raise self._wrong_state(state)
        leaves.bind(self._backend)
        self._arguments(leaves)
        if self._buffered:
            running_mean.check(leaves, state)
        self._inner.check(leaves, state["inner"])

    @staticmethod
    def _arguments(leaves: Leaves) -> tuple[Number, Number]:
        """This call's weight and flush."""
        extras = leaves.extras or {}
        weight, flush = extras.get("weight"), extras.get("flush", False)
        if not (type(flush) is bool or (isinstance(flush, Tensor) and flush.dtype == torch.bool)):
            raise TypeError(f"flush must be a bool, not {type(flush).__name__}.")
        if weight is None:
            return 1.0, flush
        if isinstance(weight, float) and weight == INF:
            raise ValueError("weight must be finite.")
        return detach(leaves.threshold(Threshold("weight", weight), 0)), flush

    def apply(self, leaves: Leaves, state: State) -> State:
        fields, host = state[self.name], leaves.bind(self._backend).host
        old = read(fields, host)
        weight, flush = self._arguments(leaves)
        total = old["_weight"] + weight if self._buffered else weight
        closing = (old["pending"] + 1 >= self._size(leaves, old["emitted_steps"])) | flush
        emit = closing & (total > 0)
        if isinstance(emit, Tensor) and (host or skips_as_none(leaves)):
            emit, closing = bool(emit), bool(closing)
        staying = negate(closing)
        new = {
            "emitted": emit,
            "emitted_steps": old["emitted_steps"] + emit,
            "pending": (old["pending"] + 1) * staying,
        }
        means = {}
        work = leaves.draft() if self._inner.may_fail or isinstance(emit, Tensor) else leaves
        if self._buffered:
            present = constants([leaf is not None for leaf in leaves.flat], leaves.layout.device)
            seen = old["_seen"] | ((present > 0) & (weight > 0))
            new |= {"_weight": total * staying, "_seen": seen & staying}
            means = running_mean.add(leaves, state, weight / where(total > 0, total, 1.0))
            if emit is not False:
                running_mean.hand_over(work, means, seen.tolist() if emit is True else None)
            means = running_mean.kept_if(means, staying)
        inner = run_if(emit, self._inner, work, state["inner"])
        if work is not leaves:
            leaves.commit(work)
        return {self.name: written(fields, new, host), "inner": inner, **means}
