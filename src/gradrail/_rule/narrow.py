"""Moments that a state keeps in a narrow format. docs/formats.md describes the formats.

A state says for itself how it is stored, so a rule needs to be told only in `init`. A narrow moment
has a field with the key of its next random bits. If it has codes, those and their scales are two
more trees beside it, and each leaf is None either in them or in the moment's own tree.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.hashing import key_of
from gradrail._base.trees import Path, State, Tree
from gradrail._program.entries import KEYS, LeafSet, has, leaf_set
from gradrail._rule.context import Context, Flow
from gradrail._rule.notes import Notes
from gradrail._tensors import stored
from gradrail._tensors.constants import Constant
from gradrail._tensors.grouping import Present
from gradrail._tensors.presence import Presence
from gradrail._tensors.stored import Format
from gradrail._tensors.value import TreeValue

# What the keys of the state end in. The number is the version of the format.
CODES, SCALES, REMAINDERS, DITHER = "@codes1", "@scales1", "@remainders1", "@dither1"
MARK = re.compile(r"@(codes|scales|remainders|dither)\d+")
# What the keys that serve the weights start with.
WEIGHT = "weight"
# A remainder is two bytes in two trees, since neither NCCL nor Gloo can send an int16.
BYTES = [f"{WEIGHT}_{name}{REMAINDERS}" for name in ("high", "low")]


def dither_field(name: str) -> str:
    return f"_{name}{DITHER}"


def first_key(notes: Notes, seed: int) -> int:
    """Each tensor that is rounded gets bits of its own."""
    notes.dithers += 1
    return key_of([seed, notes.dithers]) % KEYS


def next_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: (key + 1) % KEYS for name, key in fields.items() if name.endswith(DITHER)}


def without_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in fields.items() if not name.endswith(DITHER)}


def moments_in(state: State, owner: str) -> dict[str, Moment]:
    """Those of a rule's state, by the names that the rule knows."""
    names = [name for name in state.get("moments", ()) if not name.endswith((CODES, SCALES))]
    return {name: Moment(state, owner, name) for name in names}


def first(
    name: str, start: Constant, wanted: Mapping[Format, LeafSet], lazy: LeafSet
) -> dict[str, Tree]:
    """The trees of a first moment, given the leaves that want each narrow format."""
    leaves = start.model.tensors
    forms: dict[int, Format] = dict.fromkeys(leaves, "wide")
    for form, own in wanted.items():
        forms |= {
            i: stored.format_for(x, form, has(lazy, i)) for i, x in leaves.items() if has(own, i)
        }
    parts = {i: [x] for i, x in start.made_for([i for i in forms if forms[i] == "wide"]).items()}
    for index in [index for index in forms if index not in parts]:
        parts[index] = stored.filled(forms[index], leaves[index], start.value)
    found = _by_tree(name, parts, has_codes="8bit" in wanted)
    return {key: start.model.like(own).tree() for key, own in found.items()}


def _by_tree(name: str, parts: dict[int, list[Tensor]], has_codes: bool) -> dict[str, Present]:
    found = {name: {index: own[0] for index, own in parts.items() if len(own) == 1}}
    for place, suffix in enumerate([CODES, SCALES] * has_codes):
        found[name + suffix] = {index: own[place] for index, own in parts.items() if own[1:]}
    return found


class Moment:
    """One moment of a state, however it is kept.

    Attributes:
        key: That of its random bits, if it is narrow.
        flat: For each leaf its tensor or its codes, which have the same shape.
    """

    def __init__(self, state: State, owner: str, name: str) -> None:
        self.name = name
        self.key = state[owner].get(dither_field(name))
        moments = state["moments"]
        self.flat = trees.flatten(moments[name])
        self.scales: list[Any] | None = None
        if name + CODES in moments:
            pairs = zip(self.flat, trees.flatten(moments[name + CODES]), strict=True)
            self.flat = [codes if own is None else own for own, codes in pairs]
            self.scales = trees.flatten(moments[name + SCALES])

    def format_of(self, index: int) -> Format:
        dtype = None if self.key is None else getattr(self.flat[index], "dtype", None)
        is_coded = dtype == torch.uint8 and self.scales is not None
        return "8bit" if is_coded else "bf16" if dtype == torch.bfloat16 else "wide"

    def misfits(self) -> list[int]:
        """The leaves whose scales are not those of their codes."""
        pairs = enumerate(zip(self.flat, self.scales, strict=True)) if self.scales else ()
        return [
            i for i, own in pairs if self.format_of(i) == "8bit" and not stored.scales_fit(*own)
        ]

    def leaves_in(self, form: Format) -> LeafSet:
        return leaf_set(index for index in range(len(self.flat)) if self.format_of(index) == form)


class OpenMoment:
    """A moment during one step.

    Attributes:
        value: What it holds for the leaves of some updates, in float32 at least.
    """

    def __init__(
        self, context: Context, path: Path, moment: Moment, updates: TreeValue, fields: Any
    ) -> None:
        self._context = context
        self._path = (*path, "moments", moment.name)
        self._key = fields.get(dither_field(moment.name))
        if self._key is None:
            self.value = context.load(self._path, updates)
            return
        context.index_entries()
        self._halved = moment.leaves_in("bf16") & updates.leaves
        self._coded = moment.leaves_in("8bit") & updates.leaves
        self._coded_paths = [(*path, "moments", moment.name + x) for x in (CODES, SCALES)]
        parts = [context.load(self._path, updates.part(~self._coded), torch.bfloat16)]
        if self._coded:
            pairs = zip(self._coded_paths, stored.KINDS["8bit"], strict=True)
            operands = [context.load(own, updates.part(self._coded), kind) for own, kind in pairs]
            parts += context.converted(stored.decoding, operands, None, [torch.float32])
        self.value = parts[0].joined(parts)

    def write(self, new: TreeValue, presence: Presence) -> None:
        context = self._context
        if self._key is None:
            context.store(self._path, new, presence)
            return
        parts = [new.part(~(self._halved | self._coded))]
        if self._halved:
            parts += self._narrowed("bf16", new.part(self._halved))
        context.store(self._path, new.joined(parts), presence)
        if self._coded:
            results = self._narrowed("8bit", new.part(self._coded))
            for path, result in zip(self._coded_paths, results, strict=True):
                context.store(path, result, presence)

    def _narrowed(self, form: Format, new: TreeValue) -> list[Any]:
        formula = partial(stored.narrowed, form)
        return self._context.converted(formula, [new, self.value], self._key, stored.KINDS[form])


def remainders(context: Context, path: Path, updates: TreeValue) -> tuple[list[Any], LeafSet]:
    """The two trees of bytes in the state of a `low_precision`, and the leaves that have them."""
    paths = [(*path, "moments", name) for name in BYTES]
    pairs = zip(*(trees.flatten(context.state_at(own[:-1])[own[-1]]) for own in paths), strict=True)
    held = leaf_set(i for i, own in enumerate(pairs) if all(x is not None for x in own))
    return [context.load(own, updates.part(held), torch.uint8) for own in paths], held


def whole_weights(context: Context, flow: Flow) -> Any:
    """The parameters as the rules see them: a compensated one together with its remainder."""
    params = context.params(flow.updates)
    if flow.remainders is None:
        return params
    context.index_entries()
    loaded, held = remainders(context, flow.remainders, flow.updates)
    halves = context.halves(flow.updates.part(held))
    parts = [params.part(~sum(halves.values()))]
    for half, own in [(half, own) for half, own in halves.items() if own]:
        operands = [params.part(own), *loaded]
        parts += context.converted(partial(stored.extending, half), operands, None, [torch.float32])
    return params.joined(parts)
