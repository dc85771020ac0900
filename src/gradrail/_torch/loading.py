"""Matches a checkpoint's parameters and groups to those of an `Optimizer`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from gradrail._base.checks import known_now
from gradrail._state import checkpoint, kinds
from gradrail._torch import by_parameter, meanings
from gradrail._torch.groups import Groups, listed
from gradrail._torch.layout import GROUP_VERSION, SHARED, ByParameter
from gradrail._torch.lineup import Lineup
from gradrail._torch.names import comparable
from gradrail._torch.options import Options
from gradrail._torch.remainders import IN_FP16
from gradrail._torch.unheeded import TORCHS_OPTIONS

# torch would cast each moment to its parameter's dtype, unless it is under another key.
LOADED = "loaded"
# The key of a checkpoint for what stands with no parameter. torch's classes ignore it.
APART = "gradrail"

_NAMES = "param_names"
# The keys of a group with its own optimizer that a checkpoint does not replace.
_OF_THIS_RUN = "optimizer", "multipliers"


class Loaded(NamedTuple):
    """What goes past torch's `load_state_dict` untouched.

    Attributes:
        entries: The state by parameter.
        kept: For each group, the keys that stay as they are now. torch would copy their values.
        in_fp16: Whether its remainders are recorded to be those of fp16 weights.
    """

    entries: ByParameter
    strict: bool
    kept: Sequence[dict[str, Any]] = ()
    in_fp16: bool = False


def refuse_kind(saved: Any, name: str, fault: str) -> NoReturn:
    advice = f"Pass what {name}.state_dict returned."
    raise ValueError(
        f"{name} cannot load this checkpoint: {fault}. {kinds.described(saved) or advice}"
    )


def by_position(saved: dict[str, Any], olds: Groups, groups: Groups) -> dict[Any, dict[str, Any]]:
    """The saved entries of each of the groups' parameters."""
    pairs = zip(listed(olds), listed(groups), strict=False)
    return {param: saved["state"][key] for key, param in pairs if key in saved["state"]}


def apart(saved: dict[str, Any]) -> dict[Any, dict[str, Any]]:
    """The saved entries that stand with no parameter, under None."""
    paths = checkpoint.stored_entries(saved[APART]) if APART in saved else {}
    return {None: {SHARED + path: entry for path, entry in paths.items()}} if paths else {}


def in_fp16(saved: dict[str, Any]) -> bool:
    return bool(saved.get(APART, {}).get(IN_FP16))


def prepared(lineup: Lineup, groups: Groups, saved: dict[str, Any], strict: bool) -> dict[str, Any]:
    """A checkpoint as torch's `load_state_dict` is to see it, which pairs all by position."""
    if not kinds.is_of_an_optimizer(saved):
        refuse_kind(saved, "Optimizer", "it has no param_groups")
    if not kinds.is_of_our_optimizer(saved) and listed(groups):
        refuse_kind(saved, "Optimizer", "it has no known format version")
    if len(saved["param_groups"]) != len(groups):
        return saved  # which torch refuses
    olds = _by_parameter_names(_by_group_names(saved["param_groups"], groups), groups)
    entries = by_position(saved, olds, groups) | apart(saved)
    # Without names of its own, a group keeps those of the one that it replaces.
    olds = [{key: x for key, x in own.items() if key != _NAMES} for own in olds]
    olds = _reconciled(lineup, olds, groups, entries, strict)
    kept = [{k: own[k] for k in _OF_THIS_RUN if k in own and lineup.own(own)} for own in groups]
    return {
        **saved,
        "param_groups": olds,
        "state": {LOADED: Loaded(entries, strict, kept, in_fp16(saved))},
    }


def _reconciled(
    lineup: Lineup, olds: Groups, groups: Groups, entries: ByParameter, strict: bool
) -> Groups:
    """The saved groups, without what would mean something else to the present transformations."""
    record = by_parameter.version_in(entries)
    found = list(olds)
    for position, group in enumerate(groups):
        own = lineup.own(group)
        own_record = _record_of(group, entries)
        gone = list(_OF_THIS_RUN) if own or own_record else ["multipliers"]
        if not strict:  # a rule that has gone takes its options with it
            gone += [key for key in TORCHS_OPTIONS if key not in group]
        found[position] = {key: x for key, x in olds[position].items() if key not in gone}
        if own is None:
            found[position] = _with_meanings(lineup.options, found[position], record, group)
            continue
        if "optimizer" not in olds[position]:
            checkpoint.refuse([f"its group {position} has no 'optimizer'"] if strict else [])
            own_record = record
        found[position] = _with_meanings(own, found[position], own_record, group)
    return found


def _with_meanings(
    options: Options, saved: dict[str, Any], record: Any, group: dict[str, Any]
) -> dict[str, Any]:
    """A checkpoint without parameters has had no place for a record."""
    record = record or meanings.record_of(options.meanings)
    return meanings.reconciled(saved, record, group, options.meanings)


def _record_of(group: dict[str, Any], entries: ByParameter) -> Any:
    """The record of the meanings for a group's own optimizer, if it had one."""
    held = (entries.get(param, {}).get(GROUP_VERSION) for param in group["params"])
    return next(filter(None, held), None)


def _by_group_names(saved: Groups, groups: Groups) -> Groups:
    """The saved groups in the present order, if each has a `"name"` of its own in both."""
    by_name = {own["name"]: own for own in saved if isinstance(own.get("name"), str)}
    names = [own["name"] for own in groups if isinstance(own.get("name"), str)]
    is_named = len(by_name) == len(saved) and sorted(by_name) == sorted(names)
    return [by_name[name] for name in names] if is_named else saved


def _by_parameter_names(saved: Groups, groups: Groups) -> Groups:
    """For each present group, the saved keys of its parameters and the options that they had."""
    keys = listed(saved)
    old = comparable([name for own in saved for name in own.get(_NAMES, ())])
    new = comparable([name for own in groups for name in own.get(_NAMES, ())])
    # `torch.distributed.checkpoint` has matched the names already, and uses them as the keys.
    is_named = len(set(old)) == len(keys) == len(set(new)) and all(type(x) is int for x in keys)
    if not is_named:
        return saved
    owners = [own for own in saved for _ in own["params"]]
    places = {name: place for place, name in enumerate(old)}
    checkpoint.refuse([f"it has no parameter {name!r}" for name in new if name not in places])
    remaining = iter(new)
    matched = []
    for group, in_its_place in zip(groups, saved, strict=True):
        names = [next(remaining) for _ in group["params"]]
        sources = [owners[places[name]] for name in names] or [in_its_place]
        checkpoint.refuse(
            [
                f"{name!r} was in a group with other options than {names[0]!r}"
                for name, source in zip(names, sources, strict=False)
                if source is not sources[0] and _options(source) != _options(sources[0])
            ]
        )
        matched.append({**sources[0], "params": [keys[places[name]] for name in names]})
    return matched


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return {key: known_now(x) for key, x in group.items() if key not in ("params", "name", _NAMES)}
