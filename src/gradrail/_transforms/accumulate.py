"""Gradient accumulation."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from gradrail._backends.choice import check_backend
from gradrail._backends.scalars import read_fields, write_fields
from gradrail._base import checks, trees
from gradrail._base.devices import CPU
from gradrail._base.numbers import Flag, Number, as_tensor, detached, negate, where
from gradrail._base.trees import Path, State
from gradrail._core.declaration import record
from gradrail._core.hyperparameters import Hyperparameter
from gradrail._core.moments import check_shapes
from gradrail._core.rule import Values, first_fields
from gradrail._core.stage import Run, Stage, trace_each, unless_skipped
from gradrail._core.transformation import Pair, factory, stage_of
from gradrail._tensors.call import Settings
from gradrail._tensors.leaves import Leaves
from gradrail._tracing.inputs import Given
from gradrail._tracing.traced import Traced
from gradrail._transforms import running_mean

Every = int | Mapping[int, int] | Callable[[Tensor], "int | Tensor"]


@factory
def accumulate(inner: Pair, every: Every, *, backend: str = "auto") -> Stage:
    """Runs `inner` on the mean of `every` micro-batches, and gives zeros in between.

    The mean is kept in float32 at least, with no buffer at `every=1`. It is reset after each
    group, so one bad micro-batch never spoils the next. A guard inside skips a whole bad group; a
    guard before drops only the bad micro-batch. The optimizer belongs inside: after `accumulate`
    it would step on the zeros.

    `update` takes two more arguments, through any of gradrail's combinators. `weight` is this
    micro-batch's share of the mean, such as its number of examples. `flush=True` ends the group
    with this micro-batch. A guard before `accumulate` drops the flush along with a bad one.
    Inside another `accumulate`, each of that one's groups weighs as much as its micro-batches do.

    A `None` leaf adds nothing. One that was `None` for a whole group reaches `inner` as `None` on
    eager CPU and under `attach`. Elsewhere the host cannot know that, so it arrives as zeros: use
    `masked` to keep weight decay off frozen leaves there.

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


class Accumulate(Stage):
    """Between groups, it is a guard that skips."""

    extras = ("weight", "flush")
    may_be_positional = True

    def __init__(self, inner: Stage, every: Every, backend: str) -> None:
        self._size, self.settings = _group_size(every), Settings(check_backend(backend))
        self._buffered = not (isinstance(every, int) and every == 1)
        self.inners = (inner,)
        if any(stage.reshapes and not stage.only_drops for stage in inner.walk()):
            raise ValueError(
                "accumulate cannot hold a transformation that drops the batch axis; "
                "use chain(clip_per_example(...), accumulate(...))."
            )

    def init(self, params: Leaves) -> State:
        values: Values = {"emitted": False, "emitted_steps": 0, "pending": 0}
        if self._buffered:
            values |= {"_weight": 0.0, "_seen": params.full(False)}
            params._call.notes.positional.append(self)
        means = running_mean.start(params) | record(self.name, ["_seen"]) if self._buffered else {}
        return {
            self.name: first_fields(values, params),
            "inner": self.inners[0].init(params),
            **means,
        }

    def plan(self, leaves: Leaves, state: State) -> Run:
        fields = self.fields_of(state)
        if self._buffered != ("means" in state):
            raise self.wrong_state(state)
        leaves._use(self.settings)
        grouping = leaves._grouped()
        if self._buffered:
            check_shapes(leaves, state["means"], "init saw")
        old: Values = read_fields(fields) if grouping.on_host else fields
        weight, flush = _weight_and_flush(leaves._call.extras, grouping.device, grouping.on_host)
        size = self._size(old["emitted_steps"], grouping.device, grouping.on_host)
        run_inner = self.inners[0].plan(leaves, state["inner"])

        def run(leaves: Leaves) -> State:
            outer, own = leaves._keep, {key: state[key] for key in state if key != "inner"}
            call, following, enclosing = leaves._call, own, leaves._call.group_weight
            if outer is not False:
                leaves._use(self.settings)
                share = weight if enclosing is None else enclosing
                call.group_weight, closing = self._progress(old, share, size, flush)
                following = self._add(leaves, own, old, share, call.group_weight, closing)
            inner, call.group_weight = run_inner(leaves), enclosing
            leaves._end_skip(outer)
            return {**state, **unless_skipped(outer, following, own), "inner": inner}

        return run

    def _add(
        self, leaves: Leaves, own: State, old: Values, weight: Number, total: Number, closing: Flag
    ) -> State:
        """Takes in a micro-batch, and makes the leaves the mean or skips them."""
        leaves._settle()
        on_host = leaves._grouped().on_host
        emit = closing & (total > 0)
        if on_host or leaves._call.skips_as_none:
            emit, closing = bool(emit), bool(closing)
        new = self._counted(old, leaves, weight, total, emit, closing)
        if self._buffered:
            means = running_mean.add(leaves, own["means"], _part(weight, total))
            if emit is not False:
                known = _seen(old, leaves, weight).tolist() if emit is True else None
                running_mean.hand_over(leaves, means, own["dtypes"], known)
            own = {**own, "means": running_mean.kept_if(means, negate(closing))}
        leaves.keep_if_(emit)
        return {**own, self.name: write_fields(own[self.name], new, on_host)}

    def _progress(
        self, old: Values, weight: Number, size: Number, flush: Flag
    ) -> tuple[Number, Flag]:
        """The weight of the group with this micro-batch, and whether that closes it."""
        total = old["_weight"] + weight if self._buffered else weight
        return total, (old["pending"] + 1 >= size) | flush

    def _counted(
        self, old: Values, leaves: Any, weight: Number, total: Number, emit: Flag, closing: Flag
    ) -> Values:
        staying = negate(closing)
        new = {
            "emitted": emit,
            "emitted_steps": old["emitted_steps"] + emit,
            "pending": (old["pending"] + 1) * staying,
        }
        if self._buffered:
            new |= {"_weight": total * staying, "_seen": _seen(old, leaves, weight) & staying}
        return new

    def trace(self, leaves: Traced, path: Path) -> None:
        link, outer = leaves.link, leaves.keep
        self.fields_of(link.state_at(path))
        if self._buffered != ("means" in link.state_at(path)):
            raise self.wrong_state(link.state_at(path))
        link.require_backend(self.settings.backend)
        leaves.enter(self.settings)

        old = link.fields_at((*path, self.name))
        weight, flush, size = link.feed(partial(Accumulate._read, link.place_of(self), path))
        enclosing = link.group_weight
        weight = as_tensor(weight if enclosing is None else enclosing, CPU)
        total, closing = self._progress(old, weight, size, flush)
        emit = closing & (total > 0)
        leaves.settle()
        link.drop_unless(outer, weight > 0)
        if self._buffered:
            running_mean.trace(leaves, (*path, "means"), _part(weight, total), negate(closing))
        new = self._counted(old, leaves, weight, total, emit, closing)
        link.write_fields((*path, self.name), old, write_fields(old, new, False), outer)
        leaves.keep_if_(emit)
        link.group_weight = total
        trace_each(self.inners, [(*path, "inner")], leaves)
        link.group_weight = enclosing
        leaves.end_skip(outer)

    @staticmethod
    def _read(place: int, path: Path, given: Given) -> list[Any]:
        """The weight, whether to flush, and the size of the group."""
        stage = given.stages[place]
        emitted = given.count(trees.at(given.state, path)[stage.name]["emitted_steps"])
        where_to = given.target.device, given.target.on_host
        return [*_weight_and_flush(given.extras, *where_to), stage._size(emitted, *where_to)]

    def signature(self) -> tuple[Hashable, ...]:
        return *super().signature(), self._buffered


def _part(weight: Number, total: Number) -> Number:
    return weight / where(total > 0, total, 1.0)


def _seen(old: Values, leaves: Any, weight: Number) -> Tensor:
    return old["_seen"] | (leaves.present() & (weight > 0))


def _weight_and_flush(
    extras: dict[str, Any], device: torch.device, on_host: bool
) -> tuple[Number, Flag]:
    weight, flush = extras.get("weight"), extras.get("flush", False)
    if not (isinstance(flush, Tensor) and flush.dtype == torch.bool):
        flush = checks.flag("flush", flush)
    if weight is None:
        return 1.0, flush
    checked = Hyperparameter("weight", weight, high=checks.LARGEST)
    return detached(checked.at(0, device, on_host)), flush
