"""All that is known of what earlier releases saved. It is translated as it is loaded.

docs/formats.md has the formats, and the tests keep files that each release wrote.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from gradrail._rule.runner import remade
from gradrail._rule.transformation import chain

# Checkpoints


def is_optional(path: Any) -> bool:
    """Whether an entry is a metric that only some checkpoints of format 1 have."""
    return str(path).endswith("scale_by_learning_rate/lr")


def was_added(path: Any) -> bool:
    """Whether some checkpoints lack a field, whose first value is then the right one."""
    return str(path).endswith("average_params/_missed")


def has_an_earlier_dtype(path: str, stored: Tensor, fresh: Tensor) -> bool:
    """A 0-d buffer of `accumulate` was once in float64, and some working memory in float32."""
    *outer, name = path.split("/")
    if "means" in outer:
        return not fresh.dim() and stored.dtype == torch.float64
    is_working_memory = name.startswith("_") and "moments" not in outer
    return is_working_memory and (stored.dtype, fresh.dtype) == (torch.float32, torch.float64)


def regroup_vectors(stored: dict[Any, Any], wanted: Collection[Any], count: int) -> None:
    """An optimizer once guessed from a vector's name and length whether it was for the leaves.

    Both arguments go by a parameter's index, or else None, and a key.
    """
    for key in {key for index, key in wanted if index is not None}:
        if getattr(stored.get((None, f"shared/{key}")), "shape", None) == (count,):
            values = enumerate(stored.pop((None, f"shared/{key}")))
            stored |= {(index, key): x for index, x in values if (index, key) in wanted}
    for place in [x for x in wanted if x[0] is None and x not in stored and count]:
        members = [(index, place[1].removeprefix("shared/")) for index in range(count)]
        if all(getattr(stored.get(member), "shape", None) == () for member in members):
            stored[place] = torch.stack([stored.pop(member) for member in members])


def records_no_kinds(record: Any) -> bool:
    """Whether an optimizer's version lacks the digits that say which keys were multipliers."""
    return not isinstance(record, int) or record < 100


# Pickles


def add_multipliers(pickled: dict[str, Any], lineup: Any) -> None:
    """An `Optimizer` once had no such argument, and only its records say which keys those were."""

    def record(key: str, entries: list[dict[str, Any]]) -> Any:
        return next((own[key] for own in entries if key in own), None)

    state = pickled["state"]
    for group in pickled["param_groups"]:
        if own := lineup.own(group):
            entries = [state.get(param, {}) for param in group["params"]]
            group["multipliers"] = own.multipliers_in(record("group/optimizer/version", entries))
    version = record("shared/version", list(state.values()))
    pickled["multipliers"] = lineup.options.multipliers_in(version)


def _remake(maker: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A factory of this package went by its bare name."""
    return remade(f"gradrail:{maker}" if isinstance(maker, str) else maker, args, kwargs)


def _went_ahead(flags: Any) -> Any:
    """A handle had a flag for each guard, and a list of such lists for a partition."""
    if not isinstance(flags, list):
        return flags
    return all(any(map(_went_ahead, x)) if isinstance(x, list) else bool(x) for x in flags)


def _with_state(kind: type, translated: Callable[[dict[str, Any]], dict[str, Any]]) -> type:
    """A class that takes an earlier state, and whose objects then become those of `kind`."""

    def take(self: Any, state: dict[str, Any]) -> None:
        self.__class__ = kind
        getattr(self, "__setstate__", vars(self).update)(translated(state))

    return type(kind.__name__, (kind,), {"__setstate__": take})


# By its name, what a pickle gets in place of a class or a function.
_TRANSLATIONS: dict[str, Callable[[Any], Any]] = {
    "_remake": lambda _: _remake,
    # It held None for a transformation that could not be pickled.
    "_Portable": lambda kind: lambda tx: kind(chain() if tx is None else tx),
    "Attachment": lambda kind: _with_state(
        kind, lambda old: {"_names": {}, **old, "_holder": _went_ahead(old["_holder"])}
    ),
    "Hooks": lambda kind: _with_state(kind, lambda old: {"reached": 0, **old}),
}

# The modules that pickles name, and where their contents are now.
_MOVED = {
    "_base.protocol": "_rule.transformation",
    "_rules.rule": "_rule.runner",
    "_core.runner": "_rule.runner",
    "_core.transformation": "_rule.transformation",
    "_interop.attach": "_torch.attach",
    "_interop.hooks": "_torch.hooks",
    "_interop.optimizer": "_torch.optimizer",
    "_optimizers.curves": "_schedules.curves",
    "_optimizers.schedules": "_schedules.curves",
}


class _Moved(ModuleType):
    """Stands where a module was."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        home = importlib.import_module("gradrail." + _MOVED[self.__name__.partition(".")[2]])
        if name in _TRANSLATIONS:
            return _TRANSLATIONS[name](getattr(home, name, None))
        return getattr(home, name)


sys.modules.update({f"gradrail.{name}": _Moved(f"gradrail.{name}") for name in _MOVED})


def add_average(pickled: dict[str, Any]) -> None:
    """Completes the keywords of a class of `gradrail.optim` that was pickled without this one."""
    pickled.setdefault("average", None)
