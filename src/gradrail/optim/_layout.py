"""A state under the keys that torch's class has for it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.devices import CPU
from gradrail._base.trees import Path, State
from gradrail._rule.narrow import CODES, MARK, WEIGHT
from gradrail._rule.rule import Rule
from gradrail._rule.stage import Stage
from gradrail._state.entries import map_entries
from gradrail._torch import by_parameter
from gradrail._torch.layout import SHARED, ByParameter, Layout, Place, is_a_path, starting_with

# What the keys start with for the states of the two keywords that add to a checkpoint.
BEFORE, AVERAGE = _ADDED = "before/", "average/"
COUNTS = "_counts"
# The key of a parameter's number of steps, where torch keeps none. It is seldom shown.
_HIDDEN_COUNT = "gradrail/step"
# The key of the optimizer's own number of steps, which weights are rounded by if torch keeps none.
CLOCK = SHARED + "rounding/step"
# torch keeps these in its default dtype.
_SCALARS = COUNTS, "_products"


class Lodging(NamedTuple):
    """Where one parameter's entries are in the state, and what torch calls them.

    Attributes:
        home: What the paths of its optimizer's state start with.
        label: That of its part, if the optimizer is itself a partition.
        keys: torch's keys by the names of the rules' fields.
    """

    home: str
    label: str
    keys: Mapping[str, str]

    def has(self, path: str) -> bool:
        return path.startswith(self.home) and self.label in ("", *path.split("/"))


class TorchLayout(Layout):
    """The guard's and the clip's entries are not shown, since torch's checkpoints lack them.

    Args:
        prefixes: For each stage, what its paths start with, and what its keys do. That is None for
            the stages of the optimizer.
        lodgings: One for each parameter.
        clock: The path of a count of all the steps.
    """

    is_torchs = True

    def __init__(
        self, prefixes: dict[str, str | None], lodgings: list[Lodging], clock: Path
    ) -> None:
        super().__init__()
        # A guard's path is also the start of those of the stages after it.
        self._prefixes = sorted(prefixes.items(), key=lambda pair: -len(pair[0]))
        self._lodgings = lodgings
        self._keys = [lodging.keys for lodging in lodgings]
        self._all_keys = {key for own in self._keys for key in own.values()}
        self._clock = None if all(COUNTS in own for own in self._keys) else clock

    def counts(self, stage: Stage, state: State) -> list[Path]:
        """Each parameter's `step` if there is one, since every kind of checkpoint holds that."""
        if self._clock:
            return [self._clock]
        fields = [(*path, own.name) for path, own in stage.located() if isinstance(own, Rule)]
        paths = [(*path, COUNTS) for path in fields if COUNTS in trees.at(state, path)]
        return [path for path in paths if self._renamed(_joined(path)) is None]

    def _renamed(self, path: str) -> str | None:
        old, new = next(pair for pair in self._prefixes if f"{path}/".startswith(pair[0]))
        return None if new is None else (new + path[len(old) :]).removesuffix("/")

    def places(self, index: int | None, path: str) -> list[Place]:
        renamed = self._renamed(path)
        if renamed is not None:
            return super().places(index, renamed)
        if index is None and self._clock and path == _joined(self._clock):
            return [(None, CLOCK)]
        name = path.rpartition("/")[2]
        if MARK.search(name):
            return self._narrow_places(index, path, name)
        if index is None:
            sharing = [
                i for i, own in enumerate(self._lodgings) if name in own.keys and own.has(path)
            ]
            return [(member, self._keys[member][name]) for member in sharing]
        # Each part of a partition has a vector of counts with a place for every leaf.
        if not self._lodgings[index].has(path):
            return []
        return [(index, self._keys[index].get(name, _HIDDEN_COUNT))]

    def _narrow_places(self, index: int | None, path: str, name: str) -> list[Place]:
        """An entry of `low_precision` keeps its mark, after torch's key for its moment."""
        stem, at, mark = name.removeprefix("_").partition("@")
        members = range(len(self._lodgings)) if index is None else [index]
        lodgings = {member: self._lodgings[member] for member in members}
        if stem.startswith(WEIGHT):
            return [(i, stem + at + mark) for i, x in lodgings.items() if path.startswith(x.home)]
        owners = {i: x.keys for i, x in lodgings.items() if x.has(path) and stem in x.keys}
        return [(member, keys[stem] + at + mark) for member, keys in owners.items()]

    def records(self) -> dict[Place, int]:
        return {}

    def section(self, place: Place) -> tuple[Hashable, str] | None:
        family = self.family(place[1])
        return (family, place[1].partition(family)[2]) if family in _ADDED else None

    def family(self, key: str) -> str:
        for family in _ADDED:
            if str(key).startswith((family, SHARED + family)):
                return family
        return key.rpartition("/")[0] if str(key).startswith(SHARED) else ""

    def is_stray(self, key: Any) -> bool:
        return is_a_path(key) and self.family(key) in _ADDED

    def first_state(self, fresh: State) -> State:
        """torch counts steps in a float, which its fused and foreach kernels insist on."""
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)

        def cast(path: str, entry: Any) -> Any:
            is_torchs = path.rpartition("/")[2] in _SCALARS and self._renamed(path) is None
            return entry.to(dtype) if is_torchs else entry

        return map_entries(cast, fresh)

    def taken(self, given: ByParameter, params: list[Tensor], is_loaded: bool) -> ByParameter:
        if by_parameter.version_in(given) is not None:
            raise ValueError(
                "optimizer.state holds the entries of a gradrail.Optimizer; load those into a "
                "gradrail.Optimizer(params, tx) that has the same tx."
            )
        found = dict(given)
        if is_loaded and self._clock:
            found[None] = {CLOCK: _most_steps(given)} | found.get(None, {})
        for index, (param, keys) in enumerate(zip(params, self._keys, strict=True)):
            own = {key: x for key, x in given.get(param, {}).items() if x is not None}
            # torch's momentum is sparse if the gradients are.
            own |= {key: x.to_dense() for key, x in own.items() if getattr(x, "is_sparse", False)}
            held = _keys_of(own)
            missing = [key for key in keys.values() if key not in held]
            if 0 < len(missing) < len(keys) and not is_loaded:
                raise KeyError(
                    f"the state of parameter {index} lacks {missing[0]!r}, which its group's "
                    f"options need; set it, or delete the parameter's state to start it afresh."
                )
            if keys and not missing and COUNTS not in keys:
                own.setdefault(_HIDDEN_COUNT, 1)
            found[param] = own
        return found

    def waiting(self, found: ByParameter, shown: ByParameter) -> list[Tensor]:
        moments = self._all_keys - {"step"}
        with_moments = [p for p, own in found.items() if not moments.isdisjoint(_keys_of(own))]
        return [p for p in with_moments if moments.isdisjoint(_keys_of(shown.get(p, {})))]

    def shown(
        self, found: ByParameter, params: list[Tensor], held: ByParameter, primed: set[Tensor]
    ) -> dict[Tensor, dict[str, Any]]:
        """As in torch, a parameter has no entries until it has taken a step."""
        pairs = zip(params, self._keys, strict=True)
        # One that `before` has frozen has no moments.
        keys = {
            p: own for p, own in pairs if p in found and set(own.values()) <= _keys_of(found[p])
        }
        shown = {p: starting_with(_ADDED, own) for p, own in found.items() if p is not None}
        # To torch, a parameter with any entry has them all.
        counts = {
            param: found[param][own.get(COUNTS, _HIDDEN_COUNT)]
            for param, own in keys.items()
            if own and param not in primed and not shown[param]
            if _keys_of(held.get(param, {})).isdisjoint(own.values())
        }
        waiting = _with_no_step(counts)
        begun = [param for param in keys if param not in waiting]
        for param in begun:
            if shown[param]:  # then only its count says whether it has stepped
                shown[param] |= starting_with(_HIDDEN_COUNT, found[param])
            own = found[param]
            shown[param] |= {key: own[key] for key in keys[param].values() if key in own}
            shown[param] |= {key: x for key, x in own.items() if MARK.search(key)}
        for host in [param for param in begun if param.requires_grad][:1]:
            shown[host] |= starting_with(tuple(SHARED + x for x in _ADDED), found[None])
        return {param: own for param, own in shown.items() if own}


def _joined(path: Path) -> str:
    return "/".join(map(str, path))


def _most_steps(given: ByParameter) -> int:
    """The optimizer's number of steps, as far as a checkpoint without `CLOCK` shows it."""
    counts = [own.get(key) for own in given.values() for key in ("step", _HIDDEN_COUNT)]
    known = [x for x in counts if x is not None and not getattr(x, "is_meta", False)]
    return max((int(x) for x in known if 0 <= x < math.inf), default=0)


def _keys_of(entries: Mapping[Any, Any]) -> set[str]:
    """torch's keys for the entries that a parameter has, in whatever format."""
    return {str(key).removesuffix(CODES) for key, entry in entries.items() if entry is not None}


def _with_no_step(counts: dict[Tensor, Tensor]) -> set[Tensor]:
    """It waits for the device."""
    if not counts or any(count.is_meta for count in counts.values()):
        return set()
    steps = torch.stack(list(counts.values())).to(CPU).tolist()
    return {param for param, count in zip(counts, steps, strict=True) if not count}
