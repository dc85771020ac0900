"""A rule's step as part of a program. `Rule.plan` is the same step as torch operations."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from gradrail._backends.scalars import read_fields, write_fields
from gradrail._base import trees
from gradrail._base.devices import CPU
from gradrail._base.numbers import as_flag, as_tensor, detached, is_zero
from gradrail._base.trees import Path
from gradrail._core import declaration
from gradrail._core.applying import Inner
from gradrail._core.stage import trace_each
from gradrail._program.entries import LeafSet, leaf_set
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
        x: link.slot_at((*path, "moments", x), leaves.leaves) for x in state.get("moments", {})
    }
    values = declaration.as_known(state, fields)
    values |= {name: leaves.like(link.program.load(slot)) for name, slot in slots.items()}
    arguments = _hyperparameters(rule, leaves, path)
    for name in rule.needs_at(arguments):
        arguments[name] = _needed(name, leaves)
    if not rule.settings.python_numbers:
        arguments = {name: _as_tensor(value) for name, value in arguments.items()}
    since = link.written_so_far() if rule.inners else None
    if rule.inners:
        arguments["inner"] = Inner(partial(_trace_inner, rule, leaves, path))

    updates, changed = rule.result_of(
        rule.apply.trace(leaves, values, arguments), state, values, Traced
    )
    moved = {slots[name]: changed.pop(name).wide() for name in slots if name in changed}
    routed = leaves.leaves
    if any(isinstance(value, Traced) for value in changed.values()):
        raise DeclinedError  # so that the error speaks of Leaves
    if updates is not leaves:
        leaves.become(updates)
    if since and leaves.keep is not keep:
        link.only_if(leaves.keep, since)
    for slot, entry in moved.items():
        link.write_slot(slot, routed, entry, keep, link.overwrites)
    link.write_fields((*path, rule.name), fields, write_fields(fields, changed, False), keep)


def _require_fusible(rule: Any, state: Any, leaves: Traced) -> None:
    if not rule.fuses:
        raise UnfitError("it does not have fuse=True")
    leaves.link.require_backend(rule.settings.backend)
    if declaration.declared(state, "any_shape"):
        raise UnfitError("its state has other shapes than the parameters")
    for name, tensors in rule.arguments.tensors().items():
        if any(tensor.dim() for tensor in tensors):
            raise UnfitError(f"{name} differs by entry")


def _hyperparameters(rule: Any, leaves: Traced, path: Path) -> dict[str, Any]:
    """The numbers as they are, and stand-ins for whatever may change from step to step."""
    link, own, routed = leaves.link, rule.arguments, leaves.leaves
    overridden = (link.given.overrides or {}).get(rule, ())
    names = list(dict.fromkeys([*own.varying, *overridden]))

    def read(given: Given) -> list[Any]:
        state = trees.at(given.state, path)
        step = state[rule.name]["_step"].item() if own.varying else 0
        shown = given.leaves(routed) if own.has_trees or rule.check else None
        found = own.at(
            step, CPU, True, shown, given.overrides and given.overrides.get(rule), given.known
        )
        if rule.check:
            _check(rule, shown, state, own.masked(found, shown))
        return [found[name] for name in names]

    found = dict(own.numbers)
    if names:
        found |= zip(names, link.feed(read, is_steady=not own.varying), strict=True)
    else:
        read(link.given)
    for name, mask in own.masks.items():
        selected = leaf_set(index for index, chosen in link.labels(mask, routed).items() if chosen)
        found[name] = _where_selected(found[name], selected, leaves)
    return found


def _check(rule: Any, leaves: Any, state: Any, arguments: dict[str, Any]) -> None:
    fields = state[rule.name]
    if rule.settings.python_numbers:
        fields = read_fields(fields)
    else:
        arguments = {name: _as_tensor(value) for name, value in arguments.items()}
    rule.check(leaves, declaration.as_known(state, fields), **arguments)


def _where_selected(value: Any, selected: LeafSet, leaves: Traced) -> Any:
    if is_zero(value):
        return value
    own = value if isinstance(value, LeafValues) else LeafValues(as_tensor(value, CPU), 0)
    return LeafValues(leaves.link.within(selected, own.vector, 0.0), own.zeros | ~selected)


def _needed(name: str, leaves: Traced) -> Any:
    link = leaves.link
    if name == "params":
        return leaves.like(link.params(leaves.leaves))

    def read(given: Given) -> list[Any]:
        value = detached(given.extras[name]) if given.inplace else given.extras[name]
        return [value.item() if isinstance(value, np.generic) else value]

    if not isinstance(read(link.given)[0], (Tensor, int, float)):
        raise UnfitError(f"its {name} is no number or tensor")
    return link.feed(read)[0]


def _as_tensor(value: Any) -> Any:
    if isinstance(value, (int, float)):
        return as_flag(value, CPU) if isinstance(value, bool) else as_tensor(value, CPU)
    return value


def _trace_inner(rule: Any, leaves: Traced, path: Path, updates: Traced) -> Traced:
    part = updates.part(updates.leaves)
    part.keep = leaves.keep
    part.are_updates = True
    trace_each(rule.inners, [(*path, "inner")], part)
    part.end_skip(leaves.keep)
    part.enter(leaves.settings)
    return part
