"""The last stage within `low_precision`, which fits each update to a half-precision weight."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradrail._base import checks, trees
from gradrail._base.numbers import both
from gradrail._base.trees import Path, State
from gradrail._program.entries import HALVES, LeafSet, has
from gradrail._rule import narrow, partners
from gradrail._rule.context import Context, Flow
from gradrail._rule.fields import first_fields, next_fields
from gradrail._rule.narrow import BYTES
from gradrail._rule.notes import Notes
from gradrail._rule.stage import Stage
from gradrail._tensors.call import Call
from gradrail._tensors.origin import Settings
from gradrail._tensors.stored import Operate
from gradrail._tensors.tensors import Tensors
from gradrail._tracing.inputs import Fixed

WAYS = "compensated", "stochastic"

_KEY = narrow.dither_field(narrow.WEIGHT)


def _compensated(
    half: str, operate: Operate, dither: None, weight: Any, update: Any, *remainder: Any
) -> list[Any]:
    """The update that takes a weight exactly to its nearest next value, and the next remainder."""
    exact = operate("add", update, operate(f"extended_{half}", weight, *remainder))
    nearest, *rest = (operate(f"{name}_{half}", exact) for name in ("nearest", "high", "low"))
    return [operate("change", nearest, weight), *rest]


def _stochastic(half: str, operate: Operate, dither: Any, weight: Any, update: Any) -> list[Any]:
    """The update that takes a weight exactly to its next value, which is rounded at random."""
    exact = operate("add", update, weight)
    return [operate("change", operate(f"rounded_{half}", exact, dither), weight)]


class Weights(Stage):
    """Its state is part of that of `low_precision`.

    Args:
        ways: The leaves that each of the `WAYS` serves. It leaves other updates as they are.
    """

    name = "low_precision"

    def __init__(self, ways: Mapping[str, LeafSet], seed: int, settings: Settings) -> None:
        self._compensated, self._stochastic = (ways.get(way, 0) for way in WAYS)
        self._served = self._compensated | self._stochastic
        self._seed = seed
        self.has_remainders = bool(self._compensated)
        self.settings = settings

    def signature(self) -> tuple[Hashable, ...]:
        return *super().signature(), self._compensated, self._stochastic

    def init(self, params: Tensors, notes: Notes) -> State:
        fields = {_KEY: narrow.first_key(notes, self._seed)}
        state: State = {self.name: first_fields(fields, params)}
        weights = notes.weights or params.flat()
        served = [index for index in params.tensors if has(self._served, index)]
        for index in [index for index in served if _is_a_float8(weights[index])]:
            raise TypeError(
                f"weights= serves bf16 and fp16, but {params.name(index)} is "
                f"{weights[index].dtype}; freeze it, or keep it in one of those."
            )
        notes.changed(served, "another low_precision")
        notes.rounded.update(served)
        if self._compensated:
            own = [index for index in served if has(self._compensated, index)]
            halves = [i for i in own if getattr(weights[i], "dtype", None) in HALVES]
            state["moments"] = {
                name: params.like({i: _zero_bytes(weights[i]) for i in halves}).tree()
                for name in BYTES
            }
        return state

    def check(self, context: Any, flow: Flow, path: Path) -> Flow:
        updates: Tensors = flow.updates
        halves = sum(context.halves(updates.part(self._compensated)).values())
        for tree in context.state_at(path).get("moments", {}).values():
            flat = trees.flatten(tree)
            checks.leaf_count(updates.count, len(flat))
            partners.check_alike(updates, tree, "what init saw")
            for index in updates.tensors:
                weight = updates.origin.flat_params()[index]
                if getattr(flat[index], "shape", None) != (
                    weight.shape if has(halves, index) else None
                ):
                    raise ValueError(
                        f"the weight for {updates.name(index)} is {weight.dtype} of shape "
                        f"{tuple(weight.shape)}, but init saw another; call init again."
                    )
        return flow

    def apply(self, context: Context, flow: Flow, path: Path) -> Flow:
        fields = context.fields_at((*path, self.name))
        if not self._served:
            return flow
        return context.sparsely(flow, partial(self._fitted, context, path, fields))

    def _fitted(self, context: Context, path: Path, fields: Any, flow: Flow) -> Flow:
        context.index_entries()
        updates = flow.updates
        context.seen |= updates.leaves
        weights = context.params(updates)
        parts = self._with_remainders(context, flow, path, weights) if self._compensated else []
        if self._stochastic:
            for half, own in context.halves(updates.part(self._stochastic)).items():
                operands = [weights.part(own), updates]
                formula = partial(_stochastic, half)
                parts += (
                    context.converted(formula, operands, fields[_KEY], [torch.float32])
                    if own
                    else []
                )
            keep = both(flow.presence.keep, context.is_a_step(updates))
            context.write_fields(
                (*path, self.name), next_fields(fields, narrow.next_keys(fields)), keep
            )
        rest = updates.part(~sum(part.leaves for part in parts))
        return flow.with_updates(weights.joined([rest, *parts]).as_updates(updates))

    def _with_remainders(self, context: Context, flow: Flow, path: Path, weights: Any) -> list[Any]:
        """The updates of the compensated weights, whose remainders it stores."""
        remainders, held = narrow.remainders(context, path, flow.updates)
        halves = context.halves(flow.updates.part(self._compensated))
        context.require_absent(flow.updates.part(sum(halves.values()) ^ held))
        if flow.updates.leaves & self._compensated & ~held:  # a kernel would not look at theirs
            context.read(self, partial(_without_remainders, path))
        kinds = [torch.float32, torch.uint8, torch.uint8]
        results = [
            context.converted(
                partial(_compensated, half),
                [weights.part(own & held), flow.updates, *remainders],
                None,
                kinds,
            )
            for half, own in halves.items()
            if own & held
        ]
        for place, name in enumerate(BYTES, start=1):
            following = weights.joined([own[place] for own in results])
            context.store((*path, "moments", name), following, flow.presence)
        return [own[0] for own in results]


def _without_remainders(path: Path, stage: Stage, call: Call, *_: Any) -> list[Fixed]:
    flat = trees.flatten(trees.at(call.state, path)["moments"][BYTES[0]])
    return [Fixed(list(map(operator.is_, flat, itertools.repeat(None))))]


def _is_a_float8(weight: Any) -> bool:
    return isinstance(weight, Tensor) and weight.is_floating_point() and weight.itemsize == 1


def _zero_bytes(weight: Tensor) -> Tensor:
    return torch.zeros_like(weight, dtype=torch.uint8, memory_format=torch.contiguous_format)
