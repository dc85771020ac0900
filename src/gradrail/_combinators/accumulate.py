"""Gradient accumulation."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from gradrail._base import checks, trees
from gradrail._base.checks import leaf_fault
from gradrail._base.numbers import Flag, Number, as_tensor, both, detached, where
from gradrail._base.torch_internals import on_host_if_shared
from gradrail._base.trees import Path, State
from gradrail._combinators import group_rows
from gradrail._program.entries import leaf_set
from gradrail._rule.context import Context, Flow, Row
from gradrail._rule.declaration import record
from gradrail._rule.fields import first_fields, next_fields
from gradrail._rule.hyperparameters import Hyperparameter
from gradrail._rule.leaves import Leaves, Turn, value_of
from gradrail._rule.notes import Notes
from gradrail._rule.partners import check_shapes
from gradrail._rule.series import Series
from gradrail._rule.stage import Stage
from gradrail._rule.transformation import Pair, factory, stage_of
from gradrail._targets.choice import check_backend
from gradrail._tensors.call import Call
from gradrail._tensors.origin import Settings
from gradrail._tensors.presence import Case, Presence
from gradrail._tensors.tensors import Tensors
from gradrail._tracing.inputs import Fixed

Every = int | Mapping[int, int] | Callable[[Tensor], "int | Tensor"]


@factory
def accumulate(inner: Pair, every: Every, *, backend: str = "auto") -> Stage:
    """Runs `inner`, and the rest of the chain, on the mean of `every` micro-batches.

    In between, the step is withheld: every later stage keeps its state, and the updates are zeros.
    The mean is kept in float32 at least, with no buffer at `every=1`. It is reset after each
    group, so one bad micro-batch never spoils the next. A guard inside skips a whole bad group; a
    guard before drops only the bad micro-batch.

    `update` takes two more arguments, through any of gradrail's combinators. `weight` is this
    micro-batch's share of the mean, such as its number of examples. `flush=True` ends the group
    with this micro-batch. A guard before `accumulate` drops the flush along with a bad one.
    After another `accumulate`, each of that one's groups weighs as much as its micro-batches do.

    A `None` leaf adds nothing, and one that was `None` for a whole group takes no part in the step.
    For a later `lazy`, the mean of sparse gradients lists the rows that any of them has listed.

    Metrics: `emitted`, `emitted_steps`, `pending` (micro-batches in the open group).

    Args:
        inner: What to run on each mean.
        every: An int, a schedule over the emitted steps, or `{first_step: n}` (1 before the first).
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx = gradrail.accumulate(torchopt.sgd(1.0), every=4)
        >>> state = tx.init([torch.zeros(1)])
        >>> updates, state = tx.update([torch.tensor([1.0])], state, weight=3)
        >>> tx.update([torch.tensor([5.0])], state, weight=1, flush=True)[0]
        [tensor([-2.])]
    """
    return Accumulate(stage_of(inner, "inner"), every, backend)


def _group_size(every: Every) -> Callable[[Number, torch.device, bool], Number]:
    """`every` as a checked function of the number of emitted steps."""
    if isinstance(every, Mapping):
        phases = sorted(
            (checks.integer("a key of every", start, 0), checks.integer(f"every[{start}]", size, 1))
            for start, size in every.items()
        )

        def by_phase(step: Number, device: torch.device, on_host: bool) -> Number:
            current: Number = 1
            for start, size in phases:
                current = where(step >= start, size, current)
            return current

        return by_phase
    if callable(every):
        return Hyperparameter("every", lambda step: _whole(every(step)), low=1).at
    if isinstance(every, (Tensor, float, str, type(None))):
        raise TypeError(
            f"every must be an int, a schedule or a dict {{first_step: n}}, "
            f"not {type(every).__name__}."
        )
    constant = checks.integer("every", every, 1)
    return lambda step, device, on_host: constant


def _whole(size: Any) -> Any:
    """A schedule's value, rounded: a linear schedule passes between the ints."""
    if isinstance(size, Real):
        return round(float(size), 0)
    return size.round() if isinstance(size, Tensor) and size.is_floating_point() else size


class Accumulate(Series):
    """A `_Mean`, with the state of `inner` inside its own."""

    name = "accumulate"
    may_be_positional = True

    def __init__(self, inner: Stage, every: Every, backend: str) -> None:
        self._mean = _Mean(every, backend)
        self._inner = inner
        self.inners = self._mean, inner
        self.settings = self._mean.settings
        if any(stage.reshapes for stage in inner.walk()):
            raise ValueError(
                "accumulate cannot hold a transformation that drops the batch axis; "
                "use chain(clip_per_example(...), accumulate(...))."
            )

    def init(self, params: Tensors, notes: Notes) -> State:
        notes.positional += [self] * self._mean.is_buffered
        return {**self._mean.init(params, notes), "inner": self._inner.init(params, notes)}

    def check_state(self, state: State) -> None:
        super().check_state(state)
        if self._mean.is_buffered != ("means" in state):
            raise self.wrong_state(state)

    def nested(self) -> list[tuple[Path, Stage]]:
        return [(("inner",), self._inner)]

    def row(self, path: Path) -> Row:
        return [(self._mean, path), *self._inner.row((*path, "inner"))]


class _Mean(Stage):
    """Passes on the mean of a group of micro-batches, and withholds the steps in between.

    A mean is kept, and not a sum, so that it stays in range whenever its terms are.
    """

    name = "accumulate"
    extras = ("weight", "flush")

    def __init__(self, every: Every, backend: str) -> None:
        self.size = _group_size(every)
        self.is_buffered = not (isinstance(every, int) and every == 1)
        self.settings = Settings(check_backend(backend))

    def signature(self) -> tuple[Hashable, ...]:
        return *super().signature(), self.is_buffered

    def init(self, params: Tensors, notes: Notes) -> State:
        values: dict[str, Any] = {"emitted": False, "emitted_steps": 0, "pending": 0}
        if not self.is_buffered:
            return {self.name: first_fields(values, params)}
        seen = torch.zeros(params.count, dtype=torch.bool, device=params.device)
        # These are empty, and give a leaf that is `None` in the last micro-batch its dtype back.
        dtypes = [
            None if leaf_fault(x) else torch.empty(0, dtype=x.dtype, device=x.device)
            for x in params.flat()
        ]
        rows, counts = group_rows.first_record(params, notes.lazy)
        return {
            self.name: first_fields(values | {"_weight": 0.0, "_seen": seen} | counts, params),
            "means": params.zeros().flat(),
            "dtypes": dtypes,
            **rows,
            **record(self.name, ["_seen", *counts]),
        }

    def check(self, context: Any, flow: Flow, path: Path) -> Flow:
        if self.is_buffered:
            check_shapes(flow.updates, context.state_at(path)["means"], "init saw")
        context.read(self, partial(_read, path))
        return flow

    def apply(self, context: Context, flow: Flow, path: Path) -> Flow:
        old = context.fields_at((*path, self.name))
        device = flow.updates.device
        keep = flow.presence.keep
        context.seen |= flow.updates.leaves
        weight, flush, size, is_weighty = context.read(self, partial(_read, path))
        if flow.weight is not None:
            weight, is_weighty = flow.weight, True
        weight = as_tensor(weight, device)
        total = old["_weight"] + weight if self.is_buffered else weight
        is_closing = (old["pending"] + 1 >= size) | flush
        emits = is_closing & (total > 0)
        context.cut_off(keep, weight > 0)
        new = {
            "emitted": emits,
            "emitted_steps": old["emitted_steps"] + emits,
            "pending": (old["pending"] + 1) * ~is_closing,
        }
        updates = flow.updates.rounded()
        presence = flow.presence.unless_not(emits)
        if self.is_buffered:
            given = flow.presence.restricted(updates.present(), updates)
            counts_for = given & (weight > 0)
            seen = old["_seen"] | counts_for
            new |= {"_weight": total * ~is_closing, "_seen": seen & ~is_closing}
            share = weight / torch.where(total > 0, total, 1.0)
            run = partial(self._with_this_one, context, path, share, is_closing)
            if group_rows.ROWS in context.state_at(path):
                means, rows = group_rows.on_the_groups_rows(
                    context, flow, path, old, counts_for, run
                )
                new |= {name: value * ~is_closing for name, value in rows.items()}
            else:
                means = run(flow)
            absent = leaf_set(means.updates.forms().keys() - updates.forms().keys())
            updates = means.updates
            # A leaf that has a gradient with some weight just now is known to have been seen.
            unsure = absent if is_weighty and not flow.presence.exceptions else updates.leaves
            presence = _of_a_group(both(keep, emits), unsure, seen, updates)
        context.write_fields((*path, self.name), next_fields(old, new), keep)
        return Flow(updates, presence, total, flow.remainders)

    def _with_this_one(
        self, context: Context, path: Path, share: Tensor, is_closing: Tensor, flow: Flow
    ) -> Flow:
        """The means after a micro-batch that has `share` of the weight."""
        old = context.load_all((*path, "means"), flow.updates)
        context.require_absent(flow.updates.part(~old.leaves))
        given = flow.presence.masked(flow.updates.rounded())
        given = given.completed(old, context.state_at(path)["dtypes"])
        turn = Turn(self.settings)
        # A micro-batch without weight, such as an empty one, may well be NaN.
        term = Leaves(given.kept(context.known(share > 0)), turn)
        mean = value_of(Leaves(old, turn) * (1 - share) + term * share)
        following = mean.kept(context.known(~is_closing))
        context.store((*path, "means"), following, Presence(flow.presence.keep), is_a_moment=False)
        return flow.with_updates(mean.as_updates(given).rounded())


def _of_a_group(emits: Flag, unsure: int, seen: Tensor, updates: Any) -> Presence:
    """Only the leaves that a group has seen take part in its step."""
    if not unsure:
        return Presence(emits)
    if not updates.spans_ranks():
        emits = both(emits, seen.any())
    return Presence(emits, (Case(unsure, emits, seen),))


def _read(path: Path, stage: _Mean, call: Call, device: torch.device, on_host: bool) -> list[Any]:
    """The weight, whether to flush, the size of the group, and whether the weight is above 0."""
    weight = call.extras.get("weight")
    flush = call.extras.get("flush", False)
    if not (isinstance(flush, Tensor) and flush.dtype == torch.bool):
        flush = checks.flag("flush", flush)
    if weight is not None:
        weight = detached(
            Hyperparameter("weight", weight, high=checks.LARGEST).at(0, device, on_host)
        )
    emitted = trees.at(call.state, path)[stage.name]["emitted_steps"]
    size = stage.size(
        on_host_if_shared(emitted) if on_host and emitted.is_cpu else emitted, device, on_host
    )
    is_weighty = weight is None or (type(weight) is float and weight > 0)
    return [1.0 if weight is None else weight, flush, size, Fixed(is_weighty)]
