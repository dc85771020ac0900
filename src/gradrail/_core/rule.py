"""A transformation that is written as an `init` and one `apply`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from gradrail._backends.choice import check_backend
from gradrail._backends.scalars import Fields, read_fields, write_fields
from gradrail._base import checks, trees
from gradrail._base.devices import CPU
from gradrail._base.numbers import Number, as_tensor, detached, move, wide_dtype
from gradrail._base.trees import State
from gradrail._core import moments
from gradrail._core.hyperparameters import (
    Hyperparameter,
    HyperparameterTree,
    Schedulable,
    is_tree,
    where_selected,
)
from gradrail._core.labels import SELECTING, Labels, Mask, as_bool
from gradrail._core.stage import Recipe, Run, Stage, unless_skipped
from gradrail._tensors.arithmetic import ByLeaf, carries_grad, product
from gradrail._tensors.call import Call, Overrides, Settings
from gradrail._tensors.inspection import norm_dtype
from gradrail._tensors.leaves import Leaves

# A rule's state as the rule sees it: each value is a number, a tensor or `Leaves`.
Values: TypeAlias = dict[str, Any]

# The built-in rules that keep a value for each leaf and no moment. Steps of the others are spared
# the look for a record of the keys.
_WITH_VECTORS = "clip_by_leaf_ema", "monitor"


class Rule(Stage):
    """What a `factory` returns: an `init` and one `apply`. See [Write your own](write-your-own.md).

    Only its constructor is public.

    Args:
        init: `init(params) -> dict`, the first state. A value is a bool, a number, a tensor, or
            `Leaves` for a moment. Moments and names that start with `_` are working memory. The
            rest are metrics, and must be single values. A step without any gradient changes neither
            the working memory nor the counts.
        apply: `apply(grads, state, **arguments) -> (updates, dict)`, where the dict holds the
            values that changed. `grads` and `updates` are `Leaves`, and may be the same object.
        hyperparameters: By name, each a number, a 0-d tensor or a schedule. `apply` gets their
            values as keyword arguments. Schedules count the steps in `state["_step"]`, which goes
            up by 1 unless `apply` returns it.
        ranges: `(low, high)` for a hyperparameter that is not simply at least 0.
        per_leaf: The hyperparameters that may also be prefix trees, each with a mask or None.
            Outside the mask it is 0. `apply` can negate such a value and use it on `Leaves`.
        needs: The arguments of `update` that `apply` also gets: `"params"`, as `Leaves`, or any new
            name, such as `"loss"`.
        check: `check(grads, state, **hyperparameters)` raises on a mistake. It runs before any rule
            of the chain, so it should look only at shapes and the like. If `apply` may still raise
            at this step it returns True, and nothing is overwritten until `apply` has returned.
        norm_type: The p of every norm that `apply` takes.
        process_group: Ranks that hold other leaves, which then count in the norm of the tree.
        backend: `"auto"`, `"native"`, `"foreach"` or `"per_leaf"`.
        python_numbers: Let single values arrive as Python numbers where that is free, which is
            much quicker on a small tree. `apply` must then work with numbers and tensors alike.
    """

    def __init__(
        self,
        init: Callable[[Leaves], Values],
        apply: Callable[..., tuple[Leaves, Values]],
        *,
        hyperparameters: Mapping[str, Schedulable] | None = None,
        ranges: Mapping[str, tuple[float, float]] | None = None,
        per_leaf: Mapping[str, Mask | None] | None = None,
        needs: Sequence[str] = (),
        check: Callable[..., bool | None] | None = None,
        norm_type: float | str = 2.0,
        process_group: Any = None,
        backend: str = "auto",
        python_numbers: bool = False,
    ) -> None:
        if isinstance(needs, str):
            raise TypeError(f"needs must be a list of names, such as [{needs!r}].")
        given, ranges, per_leaf = hyperparameters or {}, ranges or {}, per_leaf or {}
        for option, names in [("ranges", list(ranges)), ("per_leaf", list(per_leaf))]:
            if any(name not in given for name in names):
                raise ValueError(f"{option} has {names}, but hyperparameters only {list(given)}.")
        self._init, self.apply, self._check = init, apply, check
        self.may_raise = check is not None
        self._needs = tuple(needs)
        self.extras = tuple(name for name in needs if name != "params")
        self.hyperparameters: dict[str, Hyperparameter | HyperparameterTree] = {}
        for name, value in given.items():
            kind = HyperparameterTree if name in per_leaf and is_tree(value) else Hyperparameter
            self.hyperparameters[name] = kind(name, value, *ranges.get(name, ()))
        self._masks = {k: Labels(x, "mask", as_bool) for k, x in per_leaf.items() if x is not None}
        each = self.hyperparameters.values()
        self.differs_by_leaf = bool(self._masks) or HyperparameterTree in map(type, each)
        varies = self.differs_by_leaf or any(x.varies for x in each)
        self.constants = None if varies else {x.name: x.given for x in each}
        self.settings = Settings(
            check_backend(backend),
            checks.norm_order(norm_type),
            checks.process_group(process_group),
            python_numbers,
        )

    def init(self, params: Leaves) -> State:
        values = {**self._init(params), **({"_step": 0} if self.hyperparameters else {})}
        first = {k: moments.first(v) for k, v in values.items() if isinstance(v, Leaves)}
        fields = first_fields({k: v for k, v in values.items() if k not in first}, params)
        for mask in self._masks.values():
            mask.warn_of_unused(params, SELECTING)
        notes = params._call.notes
        # Moments would have the keys.
        if not first and any(is_by_leaf(key, x, len(params)) for key, x in fields.items()):
            notes.positional.append(self)
        if "lr" in self.hyperparameters:
            notes.rated.update(params._present)
        elif "step_size" in self.hyperparameters or not self.is_built_in():
            notes.handled.update(params._present)
        return {self.name: fields, "moments": first} if first else {self.name: fields}

    def label(self, recipe: Recipe) -> None:
        super().label(recipe)
        self.may_be_positional = self.name in _WITH_VECTORS or not self.is_built_in()

    def is_optimizer(self, params: Leaves) -> bool:
        return "moments" in self.init(params)

    def plan(self, leaves: Leaves, state: State) -> Run:
        fields, call = self.fields_of(state), leaves._call
        leaves._use(self.settings)
        grouping = leaves._grouped()
        python_numbers = self.settings.python_numbers
        values: Values = read_fields(fields) if grouping.on_host and python_numbers else fields
        try:
            arguments = self.arguments(
                values, grouping.device, grouping.on_host, leaves, call.overrides
            )
        except LookupError as error:  # a schedule may be a list that ends at the last applied step
            call.holds += 1
            return partial(_raise_unless_skipped, error, state)
        if not python_numbers:
            arguments = {name: _as_tensor(x, grouping.device) for name, x in arguments.items()}
        if self.constants is None:
            call.differentiates |= any(map(carries_grad, arguments.values()))
        needs = self.needs_at(arguments)
        if needs or "moments" in state:
            self._check_arguments(leaves, state, needs)
        holds = bool(self._check and self._check(leaves, values, **arguments))
        call.holds += holds

        def run(leaves: Leaves) -> State:
            keep, following = leaves._keep, state
            if keep is not False:
                leaves._use(self.settings)
                following = self._run(leaves, state, values, arguments, grouping.on_host)
            call.holds -= holds
            return following

        return run

    def advance(self, state: State, grads: Any) -> State:
        """Both phases at once, on the host, for the fusion table. `grads` is a stand-in."""
        fields = self.fields_of(state)
        values, arguments = read_fields(fields), self.constants
        if arguments is None:
            arguments = self.arguments(values, CPU, True, grads, None)
        if self._check:
            self._check(grads, values, **arguments)
        return {self.name: write_fields(fields, self.apply(grads, values, **arguments)[1], True)}

    def advance_with(self, state: State, grads: Any, arguments: Values, on_host: bool) -> State:
        """The same anywhere, for a rule without a `check`, given its hyperparameters."""
        fields = self.fields_of(state)
        changed = self.apply(grads, read_fields(fields) if on_host else fields, **arguments)[1]
        return {self.name: write_fields(fields, changed, on_host)}

    def arguments(
        self,
        values: Values,
        device: torch.device,
        on_host: bool,
        leaves: Any,
        overrides: Overrides | None,
    ) -> Values:
        """The checked hyperparameters of this step. Only trees and masks look at `leaves`."""
        found: Values = dict(self.constants or {})
        for name, each in self.hyperparameters.items() if self.constants is None else ():
            if isinstance(each, HyperparameterTree):
                found[name] = each.over(leaves, values["_step"], device, on_host)
            else:
                found[name] = each.at(values["_step"], device, on_host)
        for name, (value, multiplies) in overrides.get(self, {}).items() if overrides else ():
            found[name] = product(found[name], value) if multiplies else value
        for name, mask in self._masks.items():
            found[name] = where_selected(found[name], mask.of(leaves))
        return found

    def needs_at(self, arguments: Values) -> tuple[str, ...]:
        """What it `needs` at a step with these hyperparameters."""
        return self._needs

    def _needed(self, leaves: Leaves, name: str) -> Any:
        return argument_for(leaves, name, treats_as_constants(leaves))

    def _check_arguments(self, leaves: Leaves, state: State, needs: tuple[str, ...]) -> None:
        call = leaves._call
        for name in self.extras:
            if name not in call.extras:
                raise TypeError(f"{self.name} needs {name}; call update(..., {name}={name}).")
        if "params" in needs and call.params is not None:
            moments.check_shapes(leaves, leaves._flat_params(), "its parameter is")
        elif "params" in needs and leaves._present:
            raise ValueError(f"{self.name} needs params; call update(updates, state, params).")
        for moment in state.get("moments", {}).values():
            checks.leaf_count(len(leaves), len(flat := trees.flatten(moment)))
            moments.check_alike(leaves, moment, "what init saw")
            moments.check_shapes(leaves, flat, "init saw")

    def _run(
        self, leaves: Leaves, state: State, values: Values, arguments: Values, on_host: bool
    ) -> State:
        keep, fields, old_moments = leaves._keep, state[self.name], state.get("moments")
        values = dict(values)
        if old_moments:
            # A moment that began as the parameters would otherwise grow a graph for ever.
            constant = treats_as_constants(leaves) and not leaves._call.differentiates
            values |= moments.opened(leaves, old_moments, constant)
        needed = {name: self._needed(leaves, name) for name in self.needs_at(arguments)}
        leaves._must_be_new = True
        returned = self.apply(leaves, values, **arguments, **needed)
        if not _is_a_result(returned):
            raise TypeError(
                f"the apply of {self.name} must return the updates as Leaves, and a dict of the "
                f"values of its state that changed."
            )
        updates, changed = returned[0], dict(returned[1])
        # Whatever is read from the old moments is copied before any of them is overwritten.
        moved = moments.take_out(changed, old_moments) if old_moments else {}
        if updates is not leaves:
            leaves._become(updates)
        if self.hyperparameters and "_step" not in changed:
            changed["_step"] = values["_step"] + 1
        written, is_a_step = write_fields(fields, changed, on_host), leaves._is_a_step()
        if is_a_step is not True:
            learnt = {k: x for k, x in fields.items() if k[0] == "_" or x.dtype == torch.int64}
            written |= unless_skipped(is_a_step, {key: written[key] for key in learnt}, learnt)
        following = {self.name: unless_skipped(keep, written, fields)}
        if old_moments:
            following["moments"] = moments.following(leaves, old_moments, moved, keep)
        return following


def _raise_unless_skipped(error: Exception, state: State, leaves: Leaves) -> State:
    if leaves._keep is not False:
        raise error
    leaves._call.holds -= 1
    return state


def is_by_leaf(name: str, field: Any, count: int) -> bool:
    """Whether a field is a vector with a value for each leaf, and not a window that is as long."""
    is_vector = isinstance(field, Tensor) and field.shape == (count,)
    return is_vector and name.startswith("_") and name != "_norms"


def _as_tensor(value: Number | ByLeaf, device: torch.device) -> Tensor | ByLeaf:
    return value if isinstance(value, ByLeaf) else as_tensor(value, device)


def _is_a_result(returned: Any) -> bool:
    pair = isinstance(returned, tuple) and len(returned) == 2
    return pair and isinstance(returned[0], Leaves) and isinstance(returned[1], dict)


def first_fields(values: Values, params: Leaves) -> Fields:
    """Each first value as a tensor of its own, on the device where the norms will be."""
    device, metric_dtype = params.device, norm_dtype(params)
    fields = {}
    for name, value in values.items():
        if not (isinstance(value, Tensor) or _is_number(value)):
            raise TypeError(
                f"init gave {name!r} a {type(value).__name__}; use a number or a tensor."
            )
        is_metric = not name.startswith("_")
        dtype = metric_dtype if is_metric else wide_dtype(device)
        if not isinstance(value, Tensor):
            kind = (
                dtype
                if isinstance(value, float)
                else torch.bool
                if type(value) is bool
                else torch.int64
            )
            # Not `full`: on XLA equal ones would share a buffer, and the second step recompile.
            zero = torch.zeros((), dtype=kind, device=device)
            fields[name] = zero.add_(value) if value else zero
        elif is_metric and value.dim():
            raise ValueError(f"the metric {name!r} must be a single value; or call it '_{name}'.")
        else:
            own = move(value.detach() if is_metric else value, device)
            fields[name] = own.to(dtype if own.is_floating_point() else own.dtype, copy=True)
    return fields


def treats_as_constants(leaves: Leaves) -> bool:
    """As in torchopt, a plain in-place update takes no graph from its other arguments."""
    return leaves._call.inplace and not leaves._grouped().differentiable


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float))


def argument_for(leaves: Leaves, name: str, constant: bool) -> Any:
    """The argument of `update` that a rule `needs`."""
    call = leaves._call
    if name != "params":
        value = detached(call.extras[name]) if constant else call.extras[name]
        value = value.item() if isinstance(value, np.generic) else value
        return move(leaves._shown(value) if _is_number(value) else value, leaves.device)
    # The parameters of the leaves that are present, on this rank or another.
    indices = sorted([*leaves._present, *leaves._elsewhere()])
    flat = leaves._flat_params() if indices else []
    params = moments.partners(leaves, flat, indices, constant)
    params._call = Call(root="params")
    return params
