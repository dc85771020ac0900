"""Matches a checkpoint's parameters and groups to those of an `Optimizer`."""

from __future__ import annotations

from typing import Any

import torch

from gradrail._base.checks import known_now
from gradrail._core import checkpoint
from gradrail._interop import by_parameter
from gradrail._interop.groups import Groups, listed
from gradrail._interop.meanings import reconciled
from gradrail._interop.names import comparable
from gradrail._interop.options import Options

# torch would cast each moment to its parameter's dtype, unless it is under another key.
LOADED = "loaded"

_NAMES = "param_names"


def prepared(
    options: Options, optimizer: torch.optim.Optimizer, saved: dict[str, Any]
) -> dict[str, Any]:
    """A checkpoint as torch's `load_state_dict` is to see it, which pairs all by position."""
    if "param_groups" not in saved:
        raise ValueError("state_dict has no param_groups; pass what Optimizer.state_dict returned.")
    groups = optimizer.param_groups
    if len(saved["param_groups"]) != len(groups):
        return saved  # which torch refuses
    olds = _by_parameter_names(_by_group_names(saved["param_groups"], groups), groups)
    pairs = zip(listed(olds), listed(groups), strict=False)
    entries = {param: saved["state"][key] for key, param in pairs if key in saved["state"]}
    # Without names of its own, a group keeps those of the one that it replaces.
    olds = [{key: x for key, x in own.items() if key != _NAMES} for own in olds]
    record = by_parameter.version_in(entries)
    resumed = options.resumed_from(record)
    if resumed is not options:  # then the present numbers mean something else
        groups = [{**own, "lr": resumed.defaults["lr"]} for own in groups]
    olds = reconciled(olds, record, groups, resumed.meanings)
    return {**saved, "param_groups": olds, "state": {LOADED: entries}}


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
