"""A state as torch.optim keeps one: a dict for each parameter. docs/checkpoints.md has the format.

`torch.distributed.checkpoint` knows no other keys than parameters, and drops the state of one that
does not require grad. So what belongs to no parameter lodges with the first that does.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeAlias

from torch import Tensor

from gradrail._base.trees import State
from gradrail._core import checkpoint
from gradrail._core.entries import EMPTY, by_leaf, entries_of, map_entries
from gradrail._core.metrics import fields_by_leaf
from gradrail._core.torchopt_quirks import forgets
from gradrail._tensors import shards

ByParameter: TypeAlias = Mapping[Tensor, dict[str, Any]]

_SHARED = "shared/"
_VERSION = _SHARED + "version"


def _places(
    state: State, params: list[Any], names: list[str] | None
) -> dict[tuple[int | None, str], Any]:
    """Each entry under the index of its parameter, or None, and its key there."""
    entries = {path: x for path, x in entries_of(state).items() if x is not EMPTY}
    places: dict[tuple[int | None, str], Any] = {}
    keys = names or list(map(str, range(len(params))))
    for path, members in by_leaf(entries, keys, fields_by_leaf(state)).items():
        own = entries.pop(path).unbind() if members is None else map(entries.pop, members)
        places |= {(index, path): entry for index, entry in enumerate(own)}
    places |= {(None, _SHARED + path): entry for path, entry in entries.items()}
    return {
        (index, key): entry
        for (index, key), entry in places.items()
        if index is None or (params[index] is not None and entry is not None)
    }


def split(
    state: State, params: list[Tensor], active: list[Any], names: list[str] | None, version: Any
) -> defaultdict[Tensor, dict[str, Any]]:
    """The state's own tensors, by parameter. `active` has None for those that have no state."""
    found: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
    found.update({param: {} for param in active if param is not None})
    for host in [param for param in params if param.requires_grad][:1] or params[:1]:
        found[host][_VERSION] = version
        for (index, key), entry in _places(state, active, names).items():
            found[host if index is None else params[index]][key] = entry
    return found


def shared(entries: dict[str, Any]) -> dict[str, Any]:
    """Those of a parameter's entries that only lodge with it."""
    return {key: entry for key, entry in entries.items() if str(key).startswith(_SHARED)}


def version_in(given: ByParameter) -> Any:
    return next((own[_VERSION] for own in given.values() if _VERSION in own), None)


def has_own_entries(entries: dict[str, Any]) -> bool:
    return len(shared(entries)) < len(entries)


def fill(
    fresh: State, given: ByParameter, active: list[Any], names: list[str] | None, strict: bool
) -> State:
    """A fresh state, overwritten with what `split` gave. A parameter without entries starts anew.

    Unless `strict`, so does any entry that is missing or no longer fits.
    """
    common = {key: x for own in given.values() for key, x in shared(own).items()}
    common.pop(_VERSION, None)
    stored: dict[tuple[int | None, str], Any] = {(None, key): x for key, x in common.items()}
    for position, param in enumerate(active):
        own = given.get(param, {}).items() if param is not None else ()
        stored |= {(position, key): x for key, x in own if key not in common and key != _VERSION}
    wanted = _places(fresh, active, names)
    _deal_out(stored, wanted, len(active))
    known = {index for index, _ in stored}
    faults, others = [], {}
    for place, entry in {**stored, **wanted}.items():
        index, key = place
        what = (
            repr(key)
            if index is None
            else f"{key!r} of parameter {names[index] if names else index}"
        )
        if place not in wanted:
            faults.append(f"{what} is extra")
        elif place not in stored:
            if (index is None or index in known) and not forgets(key):
                faults.append(f"{what} is missing")
        elif not isinstance(entry, Tensor):
            others[key.removeprefix(_SHARED)] = stored[place]
        elif _shapes(stored[place]) == _shapes(entry):
            checkpoint.copy_entry(entry, stored[place])
        else:
            found, expected = checkpoint.describe(stored[place]), checkpoint.describe(entry)
            faults.append(f"{what} is {found}, not {expected}")
    checkpoint.refuse(faults if strict else [])
    return map_entries(others.get, fresh)


def _deal_out(stored: dict[Any, Any], wanted: dict[Any, Any], count: int) -> None:
    """A checkpoint may hold a vector for the leaves whole, if its name made it seem a history."""
    for key in {key for index, key in wanted if index is not None}:
        if getattr(stored.get((None, _SHARED + key)), "shape", None) == (count,):
            values = enumerate(stored.pop((None, _SHARED + key)))
            stored |= {(index, key): x for index, x in values if (index, key) in wanted}


def _shapes(entry: Any) -> tuple[Any, Any] | None:
    return (entry.shape, shards.local(entry).shape) if isinstance(entry, Tensor) else None
