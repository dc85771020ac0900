"""A rule's step as part of a program. `Rule.plan` is the same step as torch operations."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradrail._backends.scalars import read_fields, write_fields
from gradrail._backends.targets import Target
from gradrail._base import trees
from gradrail._base.devices import CPU
from gradrail._base.numbers import as_flag, as_tensor, detached, is_zero
from gradrail._base.trees import Path
from gradrail._core import declaration, device_arguments, narrow
from gradrail._core.applying import Inner
from gradrail._core.stage import trace_each
from gradrail._program.entries import Entry, LeafSet, leaf_set
from gradrail._program.program import UnfitError
from gradrail._tracing.inputs import DeclinedError, Given, LeafValues
from gradrail._tracing.traced import Traced


def trace(rule: Any, leaves: Traced, path: Path) -> None:
    link, keep = leaves.link, leaves.keep
    state = link.state_at(path)
    rule.fields_of(state)
    _require_fusible(rule, state, leaves)
    leaves.enter(rule.settings)
    fields = link.fields_at((*path, rule.name))
    slots = {
        name: narrow.Slots(link, path, moment, leaves.leaves, fields)
        for name, moment in narrow.moments_in(state, rule.name).items()
    }
    values = declaration.as_known(state, narrow.without_keys(fields))
    values |= {name: leaves.like(slot.entry) for name, slot in slots.items()}
    arguments = _hyperparameters(rule, leaves, path, values)
    for name in rule.needs_at(arguments):
        arguments[name] = _needed(name, leaves)
    if not rule.settings.python_numbers:
        arguments = {name: _as_tensor(value) for name, value in arguments.items()}
    since = link.written_so_far() if rule.inners else None
    if rule.inners:
        arguments["inner"] = Inner(partial(_trace_inner, rule, leaves, path))

    returned = rule.apply.trace(leaves, values, arguments, link.place_of(rule))
    updates, changed = rule.result_of(returned, state, values, Traced)
    moved = {slots[name]: changed.pop(name).wide() for name in slots if name in changed}
    routed = leaves.leaves
    if any(isinstance(value, Traced) for value in changed.values()):
        raise DeclinedError  # so that the error speaks of Leaves
    if updates is not leaves:
        leaves.become(updates)
    if leaves.keep is not keep:
        link.drop_unless(keep, leaves.keep)
        if since:
            link.only_if(leaves.keep, since)
    for slot, entry in moved.items():
        slot.write(routed, entry, keep)
    changed |= narrow.next_keys(fields)
    link.write_fields((*path, rule.name), fields, write_fields(fields, changed, False), keep)


def _require_fusible(rule: Any, state: Any, leaves: Traced) -> None:
    if not rule.fuses:
        raise UnfitError("it does not have fuse=True")
    leaves.link.require_backend(rule.settings.backend)
    if rule.waits and not leaves.link.target.on_host:
        raise UnfitError("it waits for the device")
    if declaration.declared(state, "any_shape"):
        raise UnfitError("its state has other shapes than the parameters")
    for name, tensors in rule.arguments.tensors().items():
        if not leaves.link.is_pure and any(tensor.dim() for tensor in tensors):
            raise UnfitError(f"{name} differs by entry")


def _hyperparameters(
    rule: Any, leaves: Traced, path: Path, state: dict[str, Any]
) -> dict[str, Any]:
    """The numbers as they are, and stand-ins for whatever may change from step to step."""
    link, own, routed = leaves.link, rule.arguments, leaves.leaves
    overridden = (link.given.overrides or {}).get(rule, ())
    names = list(dict.fromkeys([*own.varying, *overridden]))
    read = partial(_read, link.place_of(rule), path, routed, names)
    found = own.numbers | link.numbers.get(link.place_of(rule), {})
    # A user's check is given real values. Ours can be part of the program.
    if not link.target.on_host and (rule.is_built_in() or not rule.check):
        if names:
            found |= device_arguments.traced(rule, leaves, path, names, state["_step"])
        if rule.check:
            rule.check(link.given.leaves(routed), state, **found)
    # A pure program also serves other rules like this one, which it must check too.
    elif names or (rule.check and link.is_pure):
        is_steady = not (own.varying or link.is_pure)
        for name, value in zip(names, link.feed(read, is_steady), strict=True):
            found[name] = leaves.like(value) if isinstance(value, Entry) else value
    else:
        read(link.given)
    for name, mask in own.masks.items():
        labels = link.labels(rule, mask, routed)
        found[name] = _where_selected(found[name], leaf_set(filter(labels.get, labels)), leaves)
    return own.with_vectors(found, len(leaves), CPU)


def _read(place: int, path: Path, routed: LeafSet, names: list[str], given: Given) -> list[Any]:
    """The checked values of some hyperparameters at one step."""
    rule = given.stages[place]
    own = rule.arguments
    state = trees.at(given.state, path)
    step = given.count(state[rule.name]["_step"]) if own.varying else 0
    overrides = given.overrides and given.overrides.get(rule)
    shown = partial(given.leaves, routed)
    known = None if isinstance(step, Tensor) else given.known
    found = own.at(step, given.target.device, given.target.on_host, shown, overrides, known)
    if rule.check:
        leaves = shown()
        _check(rule, leaves, state, own.masked(found, leaves), given.target)
    return [found[name] for name in names]


def _check(rule: Any, leaves: Any, state: Any, arguments: dict[str, Any], target: Target) -> None:
    fields = state[rule.name]
    if not rule.settings.python_numbers:
        arguments = {name: _as_tensor(value, target.device) for name, value in arguments.items()}
    elif target.on_host:
        fields = read_fields(fields)
    rule.check(leaves, declaration.as_known(state, narrow.without_keys(fields)), **arguments)


def _where_selected(value: Any, selected: LeafSet, leaves: Traced) -> Any:
    if is_zero(value):
        return value
    if isinstance(value, Traced):
        graph, routed = leaves.link.program.graph, leaves.leaves
        choices = (routed & selected, value.entry), (routed & ~selected, graph.zero)
        return leaves.like(graph.either(choices))
    own = value if isinstance(value, LeafValues) else LeafValues(as_tensor(value, CPU), 0)
    return LeafValues(leaves.link.within(selected, own.vector, 0.0), own.zeros | ~selected)


def _needed(name: str, leaves: Traced) -> Any:
    link = leaves.link
    if name == "params":
        return leaves.like(link.params(leaves.leaves))
    is_pure = link.is_pure

    def read(given: Given) -> list[Any]:
        value = given.extras[name]
        value = detached(value) if given.inplace and not is_pure else value
        return [value.item() if isinstance(value, np.generic) else value]

    if not isinstance(read(link.given)[0], (Tensor, int, float)):
        raise UnfitError(f"its {name} is no number or tensor")
    return link.feed(read)[0]


def _as_tensor(value: Any, device: torch.device = CPU) -> Any:
    if isinstance(value, (int, float)):
        return as_flag(value, device) if isinstance(value, bool) else as_tensor(value, device)
    return value


def _trace_inner(rule: Any, leaves: Traced, path: Path, updates: Traced) -> Traced:
    part = updates.part(updates.leaves)
    part.keep = leaves.keep
    part.are_updates = True
    trace_each(rule.inners, [(*path, "inner")], part)
    part.end_skip(leaves.keep)
    part.enter(leaves.settings)
    return part
