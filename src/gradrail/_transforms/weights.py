"""The last stage within `low_precision`, which fits each update to a half-precision weight."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradrail._backends.scalars import write_fields
from gradrail._base import checks, trees
from gradrail._base.numbers import Flag
from gradrail._base.trees import Path, State
from gradrail._core import moments, narrow
from gradrail._core.narrow import BYTES
from gradrail._core.rule import first_fields
from gradrail._core.stage import Run, Stage, unless_skipped
from gradrail._program.entries import HALVES, Entry, LeafSet, leaf_set, members
from gradrail._program.program import PARAMS, UnfitError
from gradrail._tensors import shards, stored
from gradrail._tensors.call import Settings
from gradrail._tensors.grouping import Present
from gradrail._tensors.leaves import Leaves
from gradrail._tensors.stored import Operate
from gradrail._tracing.inputs import DeclinedError
from gradrail._tracing.link import Link
from gradrail._tracing.traced import Traced

WAYS = "compensated", "stochastic"

_KEY = narrow.dither_field(narrow.WEIGHT)


def _whole(operate: Operate, half: str, weight: Any, *remainder: Any) -> Any:
    return operate(f"extended_{half}", weight, *remainder) if remainder else weight


def _fitted(
    operate: Operate, half: str, dither: Any, update: Any, weight: Any, *remainder: Any
) -> list[Any]:
    """The update that takes a weight exactly to its rounded next value, and any next remainder."""
    exact = operate("add", update, _whole(operate, half, weight, *remainder))
    if not remainder:
        return [operate("change", operate(f"rounded_{half}", exact, dither), weight)]
    nearest, *rest = (operate(f"{name}_{half}", exact) for name in ("nearest", "high", "low"))
    return [operate("change", nearest, weight), *rest]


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
        self.settings = settings

    def init(self, params: Leaves) -> State:
        notes = params._call.notes
        fields = {_KEY: narrow.first_key(notes, self._seed)}
        state: State = {self.name: first_fields(fields, params)}
        weights = notes.weights or params._flat()
        served = [index for index in params._present if self._served >> index & 1]
        for index in [index for index in served if _is_a_float8(weights[index])]:
            raise TypeError(
                f"weights= serves bf16 and fp16, but {params.name(index)} is "
                f"{weights[index].dtype}; freeze it, or keep it in one of those."
            )
        notes.changed(served, "another low_precision")
        notes.rounded.update(served)
        if self._compensated:
            own = [index for index in served if self._compensated >> index & 1]
            halves = [i for i in own if getattr(weights[i], "dtype", None) in HALVES]
            state["moments"] = {
                name: params._like({i: _zero_bytes(weights[i]) for i in halves})._as_tree()
                for name in BYTES
            }
        return state

    def _bytes(self, state: State) -> list[list[Any]]:
        """The leaves of the remainders' two trees, if there are any."""
        self.fields_of(state)
        if ("moments" in state) != bool(self._compensated):
            raise self.wrong_state(state)
        return [trees.flatten(state["moments"][name]) for name in BYTES if "moments" in state]

    # As torch operations

    def plan(self, leaves: Leaves, state: State) -> Run:
        olds = self._bytes(state)
        weights = _half_weights(leaves, self._compensated)
        for name, flat in zip(BYTES, olds, strict=False):
            checks.leaf_count(len(leaves), len(flat))
            moments.check_alike(leaves, state["moments"][name], "what init saw")
            for index in leaves._present:
                wanted = weights[index].shape if index in weights else None
                if getattr(flat[index], "shape", None) != wanted:
                    weight = leaves._flat_params()[index]
                    raise ValueError(
                        f"the weight for {leaves.name(index)} is {weight.dtype} of shape "
                        f"{tuple(weight.shape)}, but init saw another; call init again."
                    )
        return partial(self._run, state, olds)

    def _run(self, state: State, olds: list[list[Any]], leaves: Leaves) -> State:
        keep, fields = leaves._keep, state[self.name]
        if keep is False or not self._served:
            return state
        leaves._use(self.settings)
        updates = dict(leaves._wide())
        news: dict[str, Present] = {name: {} for name in BYTES}
        for index, weight in _half_weights(leaves, self._served).items():
            held = [own[index] for own in olds if own[index] is not None]
            given = [shards.local_like(updates[index], weight), weight, *held]
            function = partial(_fitted, stored.on_tensors, HALVES[weight.dtype])
            vectors = stored.in_stretches(function, given, None if held else fields[_KEY], index)
            updates[index], *remainder = (shards.cut_like(weight, x, weight.shape) for x in vectors)
            for name, tensor in zip(BYTES, remainder, strict=False):
                news[name][index] = tensor
        if updates:
            leaves._become(leaves._like(updates, fresh=leaves._is_fresh))
        if olds:
            state = {**state, "moments": moments.following(leaves, state["moments"], news, keep)}
        if not self._stochastic:
            return state
        written = write_fields(fields, narrow.next_keys(fields), on_host=False)
        written = unless_skipped(leaves._is_a_step(), written, fields)
        return {**state, self.name: unless_skipped(keep, written, fields)}

    def made_whole(self, leaves: Leaves, state: State) -> contextlib.AbstractContextManager[None]:
        """Within this context, the rules get each weight with its remainder."""
        olds = self._bytes(state)
        if not olds or leaves._keep is False:
            return contextlib.nullcontext()
        flat = list(leaves._flat_params())
        for index, weight in _half_weights(leaves, self._compensated).items():
            flat[index] = stored.extended(HALVES[weight.dtype], weight, [x[index] for x in olds])
        return leaves._call.with_params(flat)

    # As part of a program

    def open(self, leaves: Traced, path: Path) -> list[int]:
        """Gives the rules each weight with its remainder, and returns the remainders' slots."""
        link, graph = leaves.link, leaves.link.program.graph
        olds = self._bytes(link.state_at(path))
        if not olds:
            return []
        slots = [link.narrow_slot_at((*path, "moments", name), torch.uint8) for name in BYTES]
        sets = link.by_half(leaves.leaves & _with_tensors(olds))
        given = [link.params(leaves.leaves), *map(link.program.load, slots)]
        wholes = [(own, _whole(graph.entry, half, *given)) for half, own in sets.items()]
        link.weights = graph.either([(leaves.leaves & ~sum(sets.values()), given[0]), *wholes])
        return slots

    def trace(self, leaves: Traced, path: Path) -> None:
        if not self._served:
            raise UnfitError("it has nothing to do")
        leaves.link.begin_to_round()
        self.close(leaves, path, self.open(leaves, path))

    def close(self, leaves: Traced, path: Path, slots: list[int]) -> None:
        link, keep = leaves.link, leaves.keep
        program, graph = link.program, link.program.graph
        if not self._served:
            return
        link.weights = program.load(PARAMS)
        link.require_backend(self.settings.backend)
        link.has_arithmetic = True
        leaves.enter(self.settings)
        compensated = link.by_half(leaves.leaves & self._compensated)
        with_bytes = sum(compensated.values())
        if slots:
            misfits = with_bytes ^ (leaves.leaves & _with_tensors(self._bytes(link.state_at(path))))
            if any(link.flat[index] is not None for index in members(misfits)):
                raise DeclinedError
        given = [leaves.wide(), link.params(leaves.leaves)]
        results = [
            (own, _fitted(graph.entry, half, None, *given, *map(program.load, slots)))
            for half, own in (compensated.items() if slots else ())
        ]
        for place, slot in enumerate(slots, start=1):
            following = graph.either((own, x[place]) for own, x in results)
            link.write_slot(slot, with_bytes, following, keep, link.overwrites)
        if self._stochastic:
            dither = self._dither(link, path, keep)
            sets = link.by_half(leaves.leaves & self._stochastic)
            results += [(own, _fitted(graph.entry, x, dither, *given)) for x, own in sets.items()]
        others = leaves.leaves & ~sum(own for own, _ in results)
        updates = [(others, given[0]), *((own, x[0]) for own, x in results)]
        leaves.become(leaves.like(graph.either(updates)))

    def _dither(self, link: Link, path: Path, keep: Flag) -> Entry:
        fields = link.fields_at((*path, self.name))
        written = write_fields(fields, narrow.next_keys(fields), on_host=False)
        link.write_fields((*path, self.name), fields, written, keep)
        return link.dither(fields[_KEY])


def _is_a_float8(weight: Any) -> bool:
    return isinstance(weight, Tensor) and weight.is_floating_point() and weight.itemsize == 1


def _zero_bytes(weight: Tensor) -> Tensor:
    return torch.zeros_like(weight, dtype=torch.uint8, memory_format=torch.contiguous_format)


def _half_weights(leaves: Leaves, among: LeafSet) -> Present:
    """Those of some parameters that have a gradient and are in half precision."""
    own = [index for index in leaves._present if among >> index & 1]
    params = leaves._flat_params() if own else []
    halves = [index for index in own if getattr(params[index], "dtype", None) in HALVES]
    return {index: params[index].detach() for index in halves}


def _with_tensors(lists: list[list[Any]]) -> LeafSet:
    pairs = enumerate(zip(*lists, strict=True))
    return leaf_set(index for index, own in pairs if all(x is not None for x in own))
