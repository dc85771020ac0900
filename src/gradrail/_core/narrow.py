"""Moments that a state keeps in a narrow format. docs/low-precision.md describes the formats.

A state says for itself how it is stored, so a rule needs to be told only in `init`. A narrow moment
has a field with the key of its next random bits. If it has codes, those and their scales are two
more trees beside it, and each leaf is None either in them or in the moment's own tree.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.hashing import key_of
from gradrail._base.trees import Path, State, Tree
from gradrail._program.entries import KEYS, Entry, LeafSet, leaf_set
from gradrail._tensors import stored
from gradrail._tensors.call import Notes
from gradrail._tensors.constants import Constant
from gradrail._tensors.grouping import Present
from gradrail._tensors.stored import Format
from gradrail._tracing.inputs import DeclinedError
from gradrail._tracing.link import Link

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


def first(name: str, start: Constant, wanted: Mapping[Format, LeafSet]) -> dict[str, Tree]:
    """The trees of a first moment, given the leaves that want each narrow format."""
    model = start.model
    forms: dict[int, Format] = dict.fromkeys(model._present, "wide")
    for form, leaves in wanted.items():
        forms |= {
            i: stored.format_for(x, form) for i, x in model._present.items() if leaves >> i & 1
        }
    parts = {i: [x] for i, x in start.made_for([i for i in forms if forms[i] == "wide"]).items()}
    for index in [index for index in forms if index not in parts]:
        parts[index] = stored.filled(forms[index], model._present[index], start.value or 0.0)
    found = _by_tree(name, parts, has_codes="8bit" in wanted)
    return {key: model._like(own)._as_tree() for key, own in found.items()}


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

    def widened(self, indices: list[int]) -> list[Any]:
        """`flat`, with float32 for these leaves if they are narrow."""
        flat = list(self.flat)
        for index in indices if self.key is not None else ():
            flat[index] = self._wide(index)
        return flat

    def _wide(self, index: int) -> Tensor:
        if self.format_of(index) == "8bit":
            return stored.decoded(self.flat[index], (self.scales or [])[index])
        return self.flat[index].float() if self.format_of(index) == "bf16" else self.flat[index]

    def narrowed(self, news: Present) -> dict[str, Present]:
        """Its next tensors for each of its trees."""
        if self.key is None:
            return {self.name: news}
        forms = {index: self.format_of(index) for index in news}
        parts = {index: [new] for index, new in news.items()}
        for index in [index for index in news if forms[index] != "wide"]:
            # Only codes depend on the old value.
            old = self._wide(index) if forms[index] == "8bit" else news[index]
            parts[index] = stored.encoded(forms[index], news[index], old, self.key, index)
        return _by_tree(self.name, parts, self.scales is not None)


class Slots:
    """A moment in a program.

    Attributes:
        entry: Its old entries.
    """

    def __init__(
        self, link: Link, path: Path, moment: Moment, leaves: LeafSet, fields: Any
    ) -> None:
        self._link = link
        self._key = fields.get(dither_field(moment.name))
        program = link.program
        own = (*path, "moments", moment.name)
        if moment.key is None:
            self._slot = link.slot_at(own, leaves)
            self.entry = program.load(self._slot)
            return
        if len(moment.flat) != program.count or moment.misfits():
            raise DeclinedError
        forms = list(map(moment.format_of, range(program.count)))
        self._sets: dict[Format, LeafSet] = {
            form: leaves & leaf_set(i for i, x in enumerate(forms) if x == form)
            for form in ("wide", "bf16", "8bit")
        }
        coded = self._sets["8bit"]
        self._slot = link.slot_at(own, leaves & ~coded, is_narrow=True)
        self.entry = program.load(self._slot)
        if coded:
            codes, scales = ((*path, "moments", moment.name + x) for x in (CODES, SCALES))
            self._codes = link.narrow_slot_at(codes, torch.uint8)
            self._scales = link.narrow_slot_at(scales, torch.float32, by_block=True)
            entry = program.graph.entry("decoded", *map(program.load, (self._codes, self._scales)))
            self.entry = program.graph.either([(leaves & ~coded, self.entry), (coded, entry)])

    def write(self, leaves: LeafSet, entry: Entry, keep: Any) -> None:
        link, graph = self._link, self._link.program.graph
        if self._key is None:
            link.write_slot(self._slot, leaves, entry, keep, link.overwrites)
            return
        dither = link.dither(self._key)
        parts = {x: stored.narrowed(graph.entry, x, entry, dither, self.entry) for x in self._sets}
        coded = leaves & self._sets["8bit"]
        rest = graph.either((x, parts[form][0]) for form, x in self._sets.items() if form != "8bit")
        link.write_slot(self._slot, leaves & ~coded, rest, keep, link.overwrites)
        if coded:
            link.write_slot(self._codes, coded, parts["8bit"][0], keep, link.overwrites)
            link.write_slot(self._scales, coded, parts["8bit"][1], keep, link.overwrites)
