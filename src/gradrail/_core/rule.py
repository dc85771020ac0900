"""A transformation that is written as an `init` and one `apply`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from gradrail._backends.choice import check_backend
from gradrail._backends.scalars import Fields, read_fields, write_fields
from gradrail._base import checks
from gradrail._base.numbers import Number, as_tensor, detached, move, wide_dtype
from gradrail._base.trees import Path, State
from gradrail._core import declaration, moments, narrow, rule_tracing
from gradrail._core.applying import Apply, Inner
from gradrail._core.arguments import Arguments
from gradrail._core.hyperparameters import Schedulable
from gradrail._core.labels import SELECTING, Mask
from gradrail._core.metrics import owner_of
from gradrail._core.stage import Recipe, Run, Stage, plan_each, unless_skipped
from gradrail._tensors.arithmetic import ByLeaf, carries_grad
from gradrail._tensors.call import Call, Settings
from gradrail._tensors.constants import Thrifty
from gradrail._tensors.inspection import norm_dtype
from gradrail._tensors.leaves import Leaves, NoLeavesError
from gradrail._tracing.traced import Traced

# A rule's state as the rule sees it: each value is a number, a tensor or `Leaves`.
Values: TypeAlias = dict[str, Any]


class Rule(Stage):
    """What a `factory` returns: an `init` and one `apply`. See [Write your own](write-your-own.md).

    Only its constructor is public.

    Args:
        init: `init(params) -> dict`, the first state. A value is a bool, a number, a tensor,
            `params.full(value)` for one value for each leaf, or `Leaves` for a tensor for each. The
            last two, and names that start with `_`, are working memory. The rest are metrics, and
            must be single values. A step without any gradient changes neither the working memory
            nor the counts.
        apply: `apply(grads, state, **arguments) -> (updates, dict)`, where the dict holds the
            values that changed. `grads` and `updates` are `Leaves`, and may be the same object.
        fuse: Promises that `apply` is a pure function of its arguments. It is then traced once,
            with stand-ins whose values it cannot read, and runs in one kernel with its neighbours.
        inner: A transformation to wrap. `apply` gets a function `inner(grads) -> updates`, which it
            may call once. The state of `inner` is kept for it, and stays as it was on a skip.
        hyperparameters: By name, each a number, a 0-d tensor or a schedule. `apply` gets their
            values as keyword arguments. Schedules count the steps in `state["_step"]`, which goes
            up by 1 unless `apply` returns it.
        ranges: `(low, high)` for a hyperparameter that is not simply at least 0.
        per_leaf: The hyperparameters that may also be prefix trees, each with a mask or None.
            Outside the mask it is 0. `apply` can negate such a value and use it on `Leaves`.
        options: For a key of an `Optimizer`'s groups, the hyperparameter that it sets or, as for
            `"betas"`, a list of them. `"lr"` needs no entry. Where the groups differ, `apply` gets
            a vector with a value for each leaf.
        needs: The arguments of `update` that `apply` also gets: `"params"`, as `Leaves`, or any new
            name, such as `"loss"`.
        precise: The moments that `low_precision` must leave as they are, such as weights that are
            kept as state. It also leaves any that does not start as a constant.
        check: `check(grads, state, **hyperparameters)` raises on a mistake. It runs before any rule
            of the chain, so it should look only at shapes and the like. It returns True if `apply`
            may still raise at this step, which is always taken to be so for a rule of your own.
        norm_type: The p of every norm that `apply` takes.
        process_group: Ranks that hold other leaves, which then count in the norm of the tree.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.
        python_numbers: Let single values arrive as Python numbers where that is free, which is
            much quicker on a small tree. `apply` must then work with numbers and tensors alike.
            With `fuse` there is no need for it.
    """

    waits = False  # whether it reads a value on a device, which no program there can

    def __init__(
        self,
        init: Callable[[Leaves], Values],
        apply: Callable[..., tuple[Leaves, Values]],
        *,
        fuse: bool = False,
        inner: Any = None,
        hyperparameters: Mapping[str, Schedulable] | None = None,
        ranges: Mapping[str, tuple[float, float]] | None = None,
        per_leaf: Mapping[str, Mask | None] | None = None,
        options: Mapping[str, str | Sequence[str]] | None = None,
        needs: Sequence[str] = (),
        precise: Sequence[str] = (),
        check: Callable[..., bool | None] | None = None,
        norm_type: float | str = 2.0,
        process_group: Any = None,
        backend: str = "auto",
        python_numbers: bool = False,
    ) -> None:
        for argument, names in [("needs", needs), ("precise", precise)]:
            if isinstance(names, str):
                raise TypeError(f"{argument} must be a list of names, such as [{names!r}].")
        self.arguments = Arguments(hyperparameters or {}, ranges or {}, per_leaf or {})
        self.hyperparameters = self.arguments.each
        self.options = self.arguments.checked_options(options or {})
        self.fuses = checks.flag("fuse", fuse)
        self._init = init
        self.apply = Apply(apply, is_recorded=self.fuses)
        self.check = check
        self._needs = tuple(needs)
        self._precise = tuple(precise)
        self.extras = tuple(name for name in needs if name != "params")
        self.wrapped = inner  # which `factory` makes a stage of
        self.settings = Settings(
            check_backend(backend),
            checks.norm_order(norm_type),
            checks.process_group(process_group),
            python_numbers,
        )

    def label(self, recipe: Recipe) -> None:
        super().label(recipe)
        if self.is_built_in():
            # Ours are as quick to call as to play, and quicker where they get Python numbers.
            self.apply.is_recorded = False
            return
        self.may_be_positional = True
        if self.fuses:
            self.settings = self.settings._replace(python_numbers=False)

    def has_a_rate(self) -> bool:
        return "lr" in self.hyperparameters

    def may_descend(self) -> bool:
        if "step_size" in self.hyperparameters and self.is_built_in():
            return self.arguments.numbers.get("step_size", 0) <= 0
        return self.has_a_rate() or not self.is_built_in()

    def tensors(self) -> list[Tensor]:
        return [tensor for own in self.arguments.tensors().values() for tensor in own]

    def labels(self) -> list[Any]:
        return list(self.arguments.masks.values())

    def numbers(self) -> dict[str, float]:
        # 0 and 1 stay constants, since a rule may take them as a flag.
        return {name: x for name, x in self.arguments.numbers.items() if x not in (0, 1)}

    def signature(self) -> tuple[Hashable, ...]:
        own = self.arguments
        constants = own.numbers | dict.fromkeys(self.numbers())
        apply = self.apply.signature() if self.fuses else None
        rest = tuple(own.varying), tuple(own.masks), self._needs, self.check is None
        return *super().signature(), apply, *rest, *constants.items()

    def needs_at(self, arguments: Values) -> tuple[str, ...]:
        """What it `needs` at a step with these hyperparameters."""
        return self._needs

    def trace(self, leaves: Traced, path: Path) -> None:
        rule_tracing.trace(self, leaves, path)

    # The first state

    def init(self, params: Leaves) -> State:
        params._call.by_leaf = []
        notes = params._call.notes
        given = Thrifty(params) if notes.storage else params
        values = {**self._init(given), **({"_step": 0} if self.hyperparameters else {})}
        own = {name: value for name, value in values.items() if isinstance(value, Leaves)}
        by_leaf = self._fields_by_leaf(values, params)
        record = declaration.record(self.name, by_leaf, [k for k in own if own[k]._is_reshaped])
        singles = declaration.as_stored(record, {k: x for k, x in values.items() if k not in own})
        for name in [name for name in self._precise if name not in own]:
            raise ValueError(
                f"precise names {name!r}, but the init of {self.name} has no such moment."
            )
        first_moments, keys = moments.first(own, self._precise, notes)
        state: State = {self.name: first_fields(singles | keys, params)}
        if self.apply.may_skip():
            notes.guard(params._present, self.name)
        if own:
            state["moments"] = first_moments
            notes.keep_moments(params._present, self.name)
        if self.inners:
            state["inner"] = self.inners[0].init(params)
        if by_leaf or declaration.declared(record, "any_shape") or not self._is_known_by(state):
            state |= record
        for mask in self.arguments.masks.values():
            mask.warn_of_unused(params, SELECTING)
        # Without a moment, nothing else records which leaf each value belongs to.
        if by_leaf and not own:
            notes.positional.append(self)
        if self.hyperparameters.keys() & {"lr", "step_size"}:
            notes.scaled(params._present)
        if self.comes_last:
            notes.finished |= dict.fromkeys(params._present, self.name)
        else:
            notes.changed(params._present, self.name)
        return state

    def _is_known_by(self, state: State) -> bool:
        return self.is_built_in() or owner_of(state) == self.name

    def _fields_by_leaf(self, values: Values, params: Leaves) -> list[str]:
        made = params._call.by_leaf
        if not all(any(vector is value for value in values.values()) for vector in made):
            raise ValueError(
                f"the init of {self.name} must return what params.full made as it is, or it will "
                f"not be known to have a value for each leaf."
            )
        names = [name for name, value in values.items() if any(value is x for x in made)]
        if self.fuses:
            return names
        # Without fuse=True, any working memory that is as long as the leaves is taken to be theirs.
        shapes = {name: getattr(value, "shape", None) for name, value in values.items()}
        return [k for k in values if k in names or (k[0] == "_" and shapes[k] == (len(params),))]

    # A step as torch operations

    def plan(self, leaves: Leaves, state: State) -> Run:
        fields, call = self.fields_of(state), leaves._call
        leaves._use(self.settings)
        grouping = leaves._grouped()
        python_numbers = self.settings.python_numbers
        values: Values = read_fields(fields) if grouping.on_host and python_numbers else fields
        values = declaration.as_known(state, narrow.without_keys(values))
        try:
            arguments = self.arguments_at(values, grouping.device, grouping.on_host, leaves)
        except LookupError as error:  # a schedule may be a list that ends at the last applied step
            call.holds += 1
            return partial(_raise_unless_skipped, error, state)
        if not python_numbers:
            arguments = {name: _as_tensor(x, grouping.device) for name, x in arguments.items()}
        if self.arguments.constants is None:
            call.differentiates |= any(map(carries_grad, arguments.values()))
        needs = self.needs_at(arguments)
        if needs or "moments" in state:
            self._check_arguments(leaves, state, needs)
        may_raise = bool(self.check and self.check(leaves, values, **arguments))
        wrapping = _Wrapping(self.inners[0], leaves, state["inner"]) if self.inners else None
        # A skip that comes after `inner` has run must also find its old state unwritten.
        holds = int(may_raise or wrapping is not None or not self.is_built_in())
        call.holds += holds

        def run(leaves: Leaves) -> State:
            if leaves._keep is False:
                call.holds -= holds
                return state
            leaves._use(self.settings)
            return self._run(leaves, state, values, arguments, wrapping, holds, grouping.on_host)

        return run

    def arguments_at(
        self, values: Values, device: torch.device, on_host: bool, leaves: Leaves
    ) -> Values:
        """The checked hyperparameters of this step."""
        call, step = leaves._call, values.get("_step", 0)
        overrides = call.overrides.get(self) if call.overrides else None
        found = self.arguments.at(step, device, on_host, lambda: leaves, overrides, call.known)
        if overrides:
            found = self.arguments.with_vectors(found, len(leaves), device)
        return self.arguments.masked(found, leaves)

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
        moments.check(leaves, state, self.name)

    def _run(
        self,
        leaves: Leaves,
        state: State,
        values: Values,
        arguments: Values,
        wrapping: _Wrapping | None,
        holds: int,
        on_host: bool,
    ) -> State:
        keep, call = leaves._keep, leaves._call
        fields, old_moments = state[self.name], state.get("moments", {})
        # A moment that began as the parameters would otherwise grow a graph for ever.
        constant = bool(old_moments) and treats_as_constants(leaves) and not call.differentiates
        kept = narrow.moments_in(state, self.name)
        given = values | moments.opened(leaves, state, kept, constant)
        call.scopes = {"leaf"} if declaration.declared(state, "by_leaf") else set()
        needed = {name: self._needed(leaves, name) for name in self.needs_at(arguments)}
        if wrapping:
            needed["inner"] = Inner(partial(wrapping.run, leaves))
        leaves._must_be_new = True
        try:
            returned = self.apply.run(leaves, given, arguments | needed)
        except NoLeavesError:
            returned = leaves, {}
        updates, changed = self.result_of(returned, state, values, Leaves)
        # Whatever is read from the old moments is copied before any of them is overwritten.
        moved = moments.take_out(changed, kept, leaves)
        changed |= narrow.next_keys(fields)
        if updates is not leaves:
            leaves._become(updates)
        written, is_a_step = write_fields(fields, changed, on_host), leaves._is_a_step()
        if is_a_step is not True:
            learnt = {k: x for k, x in fields.items() if k[0] == "_" or x.dtype == torch.int64}
            written |= unless_skipped(is_a_step, {key: written[key] for key in learnt}, learnt)
        call.holds -= holds
        following = {**state, self.name: unless_skipped(keep, written, fields)}
        if old_moments:
            following["moments"] = moments.following(leaves, old_moments, moved, keep)
        if wrapping:
            following["inner"] = unless_skipped(leaves._keep, wrapping.state, state["inner"])
        return following

    def result_of(
        self, returned: Any, state: State, values: Values, kind: type
    ) -> tuple[Any, Values]:
        """The updates that `apply` returned, and what it changed under the state's own keys."""
        is_a_pair = isinstance(returned, tuple) and len(returned) == 2
        if not (is_a_pair and isinstance(returned[0], kind) and isinstance(returned[1], dict)):
            raise TypeError(
                f"the apply of {self.name} must return the updates as Leaves, and a dict of the "
                f"values of its state that changed."
            )
        changed = declaration.as_stored(state, returned[1])
        for name in state.get("moments", {}):
            if name in changed and not isinstance(changed[name], kind):
                raise TypeError(f"init made {name!r} a moment, so apply must return it as Leaves.")
        if self.hyperparameters and "_step" not in changed:
            changed["_step"] = values["_step"] + 1
        return returned[0], changed


class _Wrapping:
    """A rule's `inner` during one step. It holds nothing back until it is called."""

    def __init__(self, stage: Stage, leaves: Leaves, state: State) -> None:
        self._planned = plan_each([stage], leaves._part(leaves._routed()), [state])[0]
        leaves._call.holds -= self._planned.holds
        self.state = state

    def run(self, leaves: Leaves, updates: Leaves) -> Leaves:
        # Its rule may go on using what it passed, so neither may overwrite that.
        updates._is_fresh = updates._is_writable = False
        part = updates._part(leaves._routed())
        part._keep = leaves._keep
        leaves._call.holds += self._planned.holds
        self.state = self._planned.run(part)
        part._end_skip(leaves._keep)
        part._use(leaves._settings)
        return part


def _raise_unless_skipped(error: Exception, state: State, leaves: Leaves) -> State:
    if leaves._keep is not False:
        raise error
    leaves._call.holds -= 1
    return state


def _as_tensor(value: Number | ByLeaf, device: torch.device) -> Tensor | ByLeaf:
    return value if isinstance(value, ByLeaf) else as_tensor(value, device)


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
    params._call.scopes = call.scopes
    return params
