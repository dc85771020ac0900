"""Between a state and the form in which torch.optim keeps one: a dict for each parameter."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor

from gradrail._base.torch_internals import is_immutable
from gradrail._base.trees import State
from gradrail._rule.states import fields_by_leaf
from gradrail._rule.torchopt_quirks import forgets
from gradrail._state import checkpoint, migrations, salvage
from gradrail._state.entries import EMPTY, by_leaf, entries_of, map_entries, may_be_unmatched
from gradrail._state.recoding import Recoding
from gradrail._tensors import shards
from gradrail._tensors.grouping import form_of
from gradrail._torch.layout import (
    GROUP_VERSION,
    SHARED,
    VERSION,
    ByParameter,
    Layout,
    Place,
    starting_with,
)


class Filling(NamedTuple):
    """How a fresh state takes the entries that it is given.

    Attributes:
        is_loaded: Whether they are a checkpoint's, and so are copied. Otherwise the state takes
            the tensors themselves where it can, and any that does not fit starts anew.
        strict: Whether a checkpoint must fit whole. If not, each rule that fits gets its state.
        edited: The parameters whose entries a user has set, so that a misfit is an error.
    """

    is_loaded: bool = False
    strict: bool = True
    edited: Collection[Tensor] = ()


class _Slot(NamedTuple):
    """An entry of a state, and its path. A leaf's value in a vector is a view, and has none."""

    entry: Any
    path: str | None


def _slots(
    state: State, active: list[Any], names: list[str] | None, layout: Layout
) -> dict[Place, _Slot]:
    entries = {path: x for path, x in entries_of(state).items() if x is not EMPTY}
    found: list[tuple[int | None, str, _Slot]] = []
    keys = names or list(map(str, range(len(active))))
    for path, members in by_leaf(entries, keys, fields_by_leaf(state)).items():
        if members is None:
            own = [_Slot(view, None) for view in entries.pop(path).unbind()]
        else:
            own = [_Slot(entries.pop(member), member) for member in members]
        found += [(index, path, slot) for index, slot in enumerate(own) if slot.entry is not None]
    found += [(None, path, _Slot(entry, path)) for path, entry in entries.items()]
    return {
        place: slot
        for index, path, slot in found
        for place in layout.places(index, path)
        if place[0] is None or active[place[0]] is not None
    }


def split(state: State, active: list[Any], names: list[str] | None, layout: Layout) -> ByParameter:
    """The state's own tensors by parameter, and under None those that belong to no parameter.

    `active` has the parameters, with None for those that have no state.
    """
    found: dict[Any, dict[str, Any]] = {param: {} for param in [*active, None]}
    slots = _slots(state, active, names, layout)
    entries = layout.records() | {place: slot.entry for place, slot in slots.items()}
    for (index, key), entry in entries.items():
        if index is None or active[index] is not None:
            found[None if index is None else active[index]][key] = entry
    return found


def shared(entries: dict[str, Any]) -> dict[str, Any]:
    """Those of a parameter's entries that only lodge with it."""
    return starting_with(SHARED, entries)


def version_in(given: ByParameter) -> Any:
    return next((own[VERSION] for own in given.values() if VERSION in own), None)


def has_own_entries(entries: dict[str, Any]) -> bool:
    return len(shared(entries)) < len(entries)


def fill(
    fresh: State,
    given: ByParameter,
    active: list[Any],
    names: list[str] | None,
    layout: Layout,
    how: Filling,
) -> State:
    """A fresh state with the entries that `split` gave. A parameter without any starts anew."""
    slots = _slots(fresh, active, names, layout)
    recoding = Recoding(_stored(given, active), {place: x.entry for place, x in slots.items()})
    stored, wanted = recoding.stored, recoding.wanted
    migrations.regroup_vectors(stored, wanted, len(active))
    if how.is_loaded and not how.strict:
        stored = _salvaged(stored, wanted, layout)
    # Without a parameter to lodge with, the shared entries may not have been saved.
    faults = _gaps(stored, wanted, layout) if how.is_loaded and how.strict and active else {}
    for place in [x for x in wanted if x in stored and not _fits(stored[x], wanted[x])]:
        found, expected = map(checkpoint.describe, (stored.pop(place), wanted[place]))
        if how.is_loaded or (place[0] is not None and active[place[0]] in how.edited):
            faults[place] = f"is {found}, not {expected}"
    _refuse([f"{_named(place, names)} {fault}" for place, fault in faults.items()], how)
    if how.is_loaded:
        checkpoint.require_counts((place[1], entry) for place, entry in stored.items())
    replacements = {}
    held: set[int] = set()
    for place, source in recoding.unfolded(stored):
        entry, path = slots[place]
        if not isinstance(entry, Tensor):
            replacements[path] = source
        elif not isinstance(source, Tensor):
            entry.fill_(source)
        elif path and not how.is_loaded and _can_stand_for(source, entry, held):
            replacements[path] = source
        else:
            checkpoint.copy_entry(entry, source)
    return map_entries(replacements.get, fresh)


def _stored(given: ByParameter, active: list[Any]) -> dict[Place, Any]:
    """Of two copies of a shared entry, the first counts."""
    stored: dict[Place, Any] = {}
    for own in given.values():
        for key, entry in shared(own).items():
            stored.setdefault((None, key), entry)
    for index, param in enumerate(active):
        own = {} if param is None else given.get(param, {})
        stored |= {(index, key): x for key, x in own.items() if (None, key) not in stored}
    return {place: x for place, x in stored.items() if place[1] not in (VERSION, GROUP_VERSION)}


def _gaps(stored: Collection[Place], wanted: Collection[Place], layout: Layout) -> dict[Place, str]:
    extra = [place for place in stored if place not in wanted and layout.is_stray(place[1])]
    known = {(index, layout.family(key)) for index, key in stored} | {(None, "")}
    absent = [(index, key) for index, key in wanted if (index, key) not in stored]
    missing = [
        (i, key) for i, key in absent if (i, layout.family(key)) in known and not forgets(key)
    ]
    faults = dict.fromkeys(extra, "is extra") | dict.fromkeys(missing, "is missing")
    return {place: fault for place, fault in faults.items() if not may_be_unmatched(place[1])}


def _salvaged(
    stored: dict[Place, Any], wanted: dict[Place, Any], layout: Layout
) -> dict[Place, Any]:
    """The entries of each rule that still fits, in the places that the rule has now."""

    def fits(path: str, old: dict[Any, Place], new: dict[Any, Place]) -> bool:
        common = old.keys() & new.keys()
        return all(_fits(stored[old[index]], wanted[new[index]]) for index in common)

    olds = _by_section(stored, layout)
    news = _by_section(wanted, layout)
    found = {place: entry for place, entry in stored.items() if layout.section(place) is None}
    lost = []
    for section in dict.fromkeys(itertools.chain(olds, news)):
        matched, own_lost = salvage.matched(olds[section], news[section], fits)
        lost += own_lost
        for path, old in matched.items():
            new = news[section][path]
            found |= {new[index]: stored[old[index]] for index in old.keys() & new.keys()}
    checkpoint.warn_of_losses(lost)
    return found


def _by_section(places: Collection[Place], layout: Layout) -> dict[Hashable, dict[str, Any]]:
    """For each transformation and each path in its state, the places by their index."""
    found: dict[Hashable, dict[str, Any]] = defaultdict(dict)
    for place in places:
        section = layout.section(place)
        if section is not None:
            found[section[0]].setdefault(section[1], {})[place[0]] = place
    return found


def _fits(stored: Any, entry: Any) -> bool:
    if not isinstance(entry, Tensor):
        return True
    if not isinstance(stored, Tensor):
        return isinstance(stored, Real) and not entry.dim()
    return stored.shape == entry.shape and shards.local(stored).shape == shards.local(entry).shape


def _can_stand_for(given: Tensor, entry: Tensor, held: set[int]) -> bool:
    """Whether a step may write to it. `held` has the addresses of those that have been taken."""
    if given.requires_grad or is_immutable(given) or type(given) is not type(entry):
        return False
    if form_of(given) != form_of(entry) or given.device != entry.device:
        return False
    if not (given.is_contiguous() or given.stride() == entry.stride()):
        return False
    address = shards.local(given).data_ptr()
    is_free = not address or address not in held
    held.add(address)
    return is_free


def _named(place: Place, names: list[str] | None) -> str:
    index, key = place
    return (
        repr(key) if index is None else f"{key!r} of parameter {names[index] if names else index}"
    )


def _refuse(faults: list[str], how: Filling) -> None:
    if faults and not how.is_loaded:
        raise ValueError(
            f"in optimizer.state, {checkpoint.listed(faults)}. Give each entry the shape that it "
            f"should have, or delete the parameter's state to start it afresh."
        )
    checkpoint.refuse(faults)
