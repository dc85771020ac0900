"""A transformation that is written as an `init` and one `apply`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from gradrail._base import checks
from gradrail._base.numbers import as_flag, as_tensor, both, either, is_zero, negate
from gradrail._base.trees import Path, State
from gradrail._rule import declaration, narrow, partners
from gradrail._rule.applying import Apply, Inner, signature_of
from gradrail._rule.arguments import Arguments
from gradrail._rule.context import Context, Flow
from gradrail._rule.fields import first_fields, next_fields
from gradrail._rule.hyperparameters import Schedulable
from gradrail._rule.labels import SELECTING, Mask
from gradrail._rule.leaves import Leaves, Turn, value_of
from gradrail._rule.notes import Notes
from gradrail._rule.stage import Stage
from gradrail._rule.states import owner_of
from gradrail._targets.choice import check_backend
from gradrail._tensors.constants import Constant, Thrifty
from gradrail._tensors.examples import count_examples, without_batch_axis
from gradrail._tensors.origin import Settings
from gradrail._tensors.tensors import Tensors
from gradrail._tensors.value import TreeValue
from gradrail._tensors.wholes import NoLeavesError

# A rule's state as the rule sees it: each value is a number, a tensor or `Leaves`.
Values: TypeAlias = dict[str, Any]


class Rule(Stage):
    """What a `factory` returns: an `init` and one `apply`. See [Write your own](write-your-own.md).

    Only its constructor is public.

    Args:
        init: `init(params) -> dict`, the first state. A value is a bool, a number, a tensor,
            `params.full(value)` for one value for each leaf, or `Leaves` for a tensor for each. The
            last two, and names that start with `_`, are working memory. The rest are metrics, and
            must be scalars. A step without any gradient changes neither the working memory
            nor the counts.
        apply: `apply(grads, state, **arguments) -> (updates, dict)`, where the dict holds the
            values that changed. `grads` and `updates` are `Leaves`, and may be the same object.
        fuse: True promises that `apply` is a pure function of its arguments. It is then traced
            once, with stand-ins whose values it cannot read, and runs in one kernel with its
            neighbours. `"static"` [promises more](write-your-own.md#fusing), and makes a new rule
            of the same code free.
        inner: A transformation to wrap. `apply` gets a function `inner(grads) -> updates`, which it
            may call once. The state of `inner` is kept for it, and stays as it was on a skip. If
            `inner` withholds the step, this rule's own state stays as it was.
        hyperparameters: By name, each a number, a 0-d tensor or a schedule. `apply` gets their
            values as keyword arguments. Schedules count the steps in `state["_step"]`, which goes
            up by 1 unless `apply` returns it.
        ranges: `(low, high)` for a hyperparameter that is not simply at least 0.
        per_leaf: The hyperparameters that may also be prefix trees, each with a mask or None.
            Outside the mask it is 0. `apply` can negate such a value and use it on `Leaves`.
        options: For a key of an `Optimizer`'s groups, the hyperparameter that it sets or, as for
            `"betas"`, a list of them. Where the groups differ, `apply` gets a vector with a value
            for each leaf. Without an entry for `"lr"`, it gets the largest rate instead, and each
            update is scaled to its own afterwards.
        shows: For a key of those groups, a field that the optimizer is to show under it.
        needs: The arguments of `update` that `apply` also gets: `"params"`, as `Leaves`, or any new
            name, such as `"loss"`. One for which `apply` has a default is optional. In a dict, each
            names a hyperparameter, and is needed only while that is not the number 0.
        precise: The moments that `low_precision` must leave as they are, such as weights that are
            kept as state. It also leaves any that does not start as a constant.
        check: `check(grads, state, **hyperparameters)` raises on a mistake. It runs before any rule
            of the chain, so it should look only at shapes and the like. It returns True if `apply`
            may still raise at this step, which is taken to be so unless the rule is static.
        skips: Whether `apply` calls `keep_if_`. A wrong place in the chain is then an error in
            `init`, and not only at the first step.
        needs_a_rate: Whether its updates are known not to descend. An optimizer that has only such
            rules is refused.
        comes_last: Whether it takes the updates for those that the parameters get, so that no rate
            may follow it.
        watches: Whether it changes nothing. First in a chain, it then also sees the steps that a
            `GradScaler` skips.
        waits: Whether `apply` reads a tensor where it can, and so makes the host wait for a device.
        needs_all_rows: Whether it is wrong on only some rows of a leaf, so that `lazy` refuses it.
        any_shard: Whether it is right on any piece of the gradients, such as FSDP1 gives a rank.
        batch_axis: For gradients that have one for the examples: `"kept"` or `"reduced"`, as it is
            in the updates.
        norm_type: The p of every norm that `apply` takes.
        process_group: Ranks that hold other leaves, which then count in the norm of the tree.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.
        python_numbers: Let hyperparameters arrive as Python numbers where that is free. `apply`
            must then work with numbers and tensors alike. With `fuse=True` it changes nothing.
    """

    may_be_positional = True

    def __init__(
        self,
        init: Callable[[Leaves], Values],
        apply: Callable[..., tuple[Leaves, Values]],
        *,
        fuse: bool | Literal["static"] = False,
        inner: Any = None,
        hyperparameters: Mapping[str, Schedulable] | None = None,
        ranges: Mapping[str, tuple[float, float]] | None = None,
        per_leaf: Mapping[str, Mask | None] | None = None,
        options: Mapping[str, str | Sequence[str]] | None = None,
        shows: Mapping[str, str] | None = None,
        needs: Sequence[str] | Mapping[str, str] = (),
        precise: Sequence[str] = (),
        check: Callable[..., bool | None] | None = None,
        skips: bool = False,
        needs_a_rate: bool = False,
        comes_last: bool = False,
        watches: bool = False,
        waits: bool = False,
        needs_all_rows: bool = False,
        any_shard: bool = False,
        batch_axis: Literal["kept", "reduced"] | None = None,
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
        self.shows = dict(shows or {})
        self.is_static = isinstance(fuse, str) and fuse == "static"
        fuses = self.is_static or checks.flag("fuse", fuse)
        self.barrier = None if fuses else "it does not have fuse=True"
        self.takes_numbers = self.is_static or (python_numbers and not fuses)
        self._init = init
        self.formula = Apply(apply, is_recorded=fuses and not self.is_static)
        self.own_check = check
        self._needs = dict(needs) if isinstance(needs, Mapping) else dict.fromkeys(needs, "")
        self._precise = tuple(precise)
        self.extras = tuple(name for name in needs if name != "params")
        self.wrapped = inner  # which `factory` makes a stage of
        self.skips = skips
        self.needs_a_rate = needs_a_rate
        self.comes_last = comes_last
        self.watches = watches
        self.waits = waits
        self._has_examples = batch_axis is not None
        self.needs_all_rows = needs_all_rows or self._has_examples
        self.reshapes = batch_axis == "reduced"
        p = checks.norm_order(norm_type)
        self.settings = Settings(
            check_backend(backend), p, checks.process_group(process_group), any_shard
        )

    def has_a_rate(self) -> bool:
        return "lr" in self.hyperparameters

    def may_descend(self) -> bool:
        return self.has_a_rate() or not self.needs_a_rate

    def has_moments(self, state: State, params: Tensors) -> bool:
        return "moments" in state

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
        functions = [signature_of(x, self.is_static) for x in (self.formula.apply, self.own_check)]
        forms = (
            tuple(own.varying),
            tuple(own.masks),
            tuple(own.per_leaf),
            tuple(self._needs.items()),
        )
        flags = self.is_static, self.own_check is None, self.waits
        return *super().signature(), *functions, *forms, *flags, *constants.items()

    # The first state

    def init(self, params: Tensors, notes: Notes) -> State:
        turn = Turn(self.settings)
        given = Leaves(Thrifty(params) if notes.storage else params.like(params.tensors), turn)
        values = {**self._init(given), **({"_step": 0} if self.hyperparameters else {})}
        own = {name: value_of(x) for name, x in values.items() if isinstance(x, Leaves)}
        by_leaf = self._fields_by_leaf(values, turn.by_leaf)
        record = declaration.record(self.name, by_leaf, [k for k in own if own[k].is_reshaped])
        scalars = declaration.as_stored(record, {k: x for k, x in values.items() if k not in own})
        for name in [name for name in self._precise if name not in own]:
            raise ValueError(
                f"precise names {name!r}, but the init of {self.name} has no such moment."
            )
        moments, keys = self._first_moments(own, params, notes)
        state: State = {self.name: first_fields(scalars | keys, params)}
        if own:
            state["moments"] = moments
        if self.inners:
            state["inner"] = self.inners[0].init(params, notes)
        if by_leaf or declaration.declared(record, "any_shape") or owner_of(state) != self.name:
            state |= record
        for mask in self.arguments.masks.values():
            mask.warn_of_unused(params, SELECTING)
        # Without a moment, nothing else records which leaf each value belongs to.
        if by_leaf and not own:
            notes.positional.append(self)
        if self.hyperparameters.keys() & {"lr", "step_size"}:
            notes.scaled(params.tensors)
        if self.comes_last:
            notes.finished |= dict.fromkeys(params.tensors, self.name)
        # One that comes last is taken to leave the updates alone, unless it has made them.
        if self.inners or not self.comes_last:
            notes.changed(params.tensors, self.name)
        return state

    def _fields_by_leaf(self, values: Values, made: list[Tensor]) -> list[str]:
        if not all(any(vector is value for value in values.values()) for vector in made):
            raise ValueError(
                f"the init of {self.name} must return what params.full made as it is, or it will "
                f"not be known to have a value for each leaf."
            )
        return [name for name, value in values.items() if any(value is x for x in made)]

    def _first_moments(
        self, values: dict[str, Tensors], params: Tensors, notes: Notes
    ) -> tuple[dict[str, Any], dict[str, int]]:
        """The trees for the moments that `init` returned, and the fields of the narrow ones."""
        found: dict[str, Any] = {}
        keys = {}
        held = dict.fromkeys(x for x in params.tensors.values() if isinstance(x, Tensor))
        for name, value in values.items():
            if notes.storage and name not in self._precise and isinstance(value, Constant):
                forms, seed = notes.storage
                found |= narrow.first(name, value, forms, notes.lazy)
                keys[narrow.dither_field(name)] = narrow.first_key(notes, seed)
            else:
                own = {i: x.clone() if x in held else x for i, x in value.wide().items()}
                held |= dict.fromkeys(own.values())
                found[name] = params.like(own).tree()
        return found, keys

    # A step

    def check(self, context: Any, flow: Flow, path: Path) -> Flow:
        updates: Tensors = flow.updates
        state = context.state_at(path)
        call = context.call
        arguments = context.evaluated(self, path, updates)
        if "params" in self._needs and call.params is not None:
            updates.origin.flat_params()  # which must pair with the updates, even at a weight of 0
        for name in [] if arguments is None else self._needed(arguments, context):
            if name != "params" and name not in call.extras:
                raise TypeError(f"{self.name} needs {name}; call update(..., {name}={name}).")
            if name == "params" and call.params is not None:
                partners.check_shapes(updates, updates.origin.flat_params(), "its parameter is")
                partners.check_places(updates, updates.origin.flat_params(), "params")
            elif name == "params" and updates.tensors:
                raise ValueError(f"{self.name} needs params; call update(updates, state, params).")
        if "moments" in state:
            partners.check_moments(updates, state, self.name)
        if self._has_examples:
            count_examples(updates)
        may_raise = arguments is None or self.checked_by_itself(updates, state, arguments)
        # A skip that comes after `inner` has run must also find the old state of that unwritten.
        if may_raise or self.inners or not self.is_static:
            context.may_fail(self)
        if self.inners:
            context.run(self.inners[0].row((*path, "inner")), flow)
        return flow.with_updates(without_batch_axis(updates)) if self.reshapes else flow

    def checked_by_itself(
        self, updates: Tensors, state: State, arguments: Values, fields: Any = None
    ) -> bool:
        """Calls the rule's own `check`, which says whether `apply` may still raise."""
        if self.own_check is None:
            return False
        values = narrow.without_keys(state[self.name] if fields is None else fields)
        grads = Leaves(updates, Turn(self.settings))
        given = self._as_taken(arguments, updates.device)
        return bool(self.own_check(grads, declaration.as_known(state, values), **given))

    def _needed(self, arguments: Values, context: Context) -> list[str]:
        """What it `needs` at a step with these hyperparameters."""
        call = context.call
        names = [name for name, own in self._needs.items() if not is_zero(arguments.get(own))]
        absent = [
            x for x in names if (call.params is None if x == "params" else x not in call.extras)
        ]
        return [name for name in names if name not in absent or not self._is_optional(name)]

    def _is_optional(self, name: str) -> bool:
        parameter = inspect.signature(self.formula.apply).parameters.get(name)
        has_a_default = parameter is not None and parameter.default is not parameter.empty
        return has_a_default and not self._needs[name]

    def _as_taken(self, arguments: Values, device: torch.device) -> Values:
        if self.takes_numbers:
            return arguments
        return {name: _as_tensor(value, device) for name, value in arguments.items()}

    def apply(self, context: Context, flow: Flow, path: Path) -> Flow:
        updates: TreeValue = flow.updates
        state = context.state_at(path)
        fields = context.fields_at((*path, self.name))
        context.seen |= updates.leaves
        turn = Turn(self.settings, flow.presence, context.is_in_doubt(flow))
        turn.lazy_rule = self.name if context.is_lazy_for(updates) else None
        if declaration.declared(state, "by_leaf"):
            turn.scopes.add("leaf")
        moments = {
            name: narrow.OpenMoment(context, path, moment, updates, fields)
            for name, moment in narrow.moments_in(state, self.name).items()
        }
        values = declaration.as_known(state, narrow.without_keys(fields))
        values |= {name: Leaves(moment.value, turn) for name, moment in moments.items()}
        given = dict(context.hyperparameters(self, path, updates, fields))
        for name in self._needed(given, context):
            given[name] = (
                narrow.whole_weights(context, flow)
                if name == "params"
                else context.need(name, updates)
            )
        arguments = {
            name: Leaves(x, turn) if isinstance(x, TreeValue) else x
            for name, x in self._as_taken(given, updates.device).items()
        }
        wrapping = _Wrapping(self.inners[0], context, flow, path, turn) if self.inners else None
        if wrapping:
            arguments["inner"] = Inner(wrapping.run)

        grads = Leaves(updates, turn)
        try:
            returned, read = context.call_apply(
                self, {"grads": grads, "state": values, "arguments": arguments}
            )
        except NoLeavesError:
            returned, read = (grads, {}), set()
        result, changed = self._checked_result(returned, state, values)

        if turn.has_decided:
            context.call.runner.admit_guard(self, context.call)
            context.cut_off(turn.presence.keep, turn.decision)
        presence = wrapping.finish() if wrapping else flow.presence
        for name in [name for name in moments if name in changed]:
            moments[name].write(value_of(changed.pop(name)), presence)
        news = next_fields(fields, changed | narrow.next_keys(fields), read)
        self._write_fields(context, (*path, self.name), news, presence.keep, updates)
        following = wrapping.flow if wrapping else flow
        # A value that has only been clipped is still the updates, and remembers its norms.
        is_clipped = result is value_of(grads) and not wrapping
        result = result if is_clipped else result.as_updates(updates)
        return following.with_updates(result, following.presence.unless_not(turn.decision))

    def _checked_result(self, returned: Any, state: State, values: Values) -> tuple[Any, Values]:
        """The updates that `apply` returned, and what it changed under the state's own keys."""
        is_a_pair = isinstance(returned, tuple) and len(returned) == 2
        if not (is_a_pair and isinstance(returned[0], Leaves) and isinstance(returned[1], dict)):
            raise TypeError(
                f"the apply of {self.name} must return the updates as Leaves, and a dict of the "
                f"values of its state that changed."
            )
        changed = declaration.as_stored(state, returned[1])
        for name in state.get("moments", {}):
            if name in changed and not isinstance(changed[name], Leaves):
                raise TypeError(f"init made {name!r} a moment, so apply must return it as Leaves.")
        if self.hyperparameters and "_step" not in changed:
            changed["_step"] = values["_step"] + 1
        return value_of(returned[0]), changed

    @staticmethod
    def _write_fields(
        context: Context, path: Path, news: Values, keep: Any, updates: TreeValue
    ) -> None:
        """A step without any gradient changes only the metrics that are no counts."""
        is_a_step = context.is_a_step(updates)
        if is_a_step is not True:
            learnt = {k: x for k, x in news.items() if k[0] == "_" or x.dtype == torch.int64}
            context.write_fields(path, learnt, both(keep, is_a_step))
            news = {key: new for key, new in news.items() if key not in learnt}
        context.write_fields(path, news, keep)


class _Wrapping:
    """A rule's `inner` during one step.

    Attributes:
        flow: What `inner` has passed on, or else what the rule was given.
    """

    def __init__(self, inner: Stage, context: Context, flow: Flow, path: Path, turn: Turn) -> None:
        self._row = inner.row((*path, "inner"))
        self._context = context
        self._given = self.flow = flow
        self._turn = turn
        self._undo = context.undoing((*path, "inner"))
        self._presence = flow.presence

    def run(self, updates: Leaves) -> Leaves:
        given = self._given
        turn = self._turn
        offered = given.presence.unless_not(turn.decision)
        value = value_of(updates)
        value = value if value is given.updates else value.as_updates(given.updates)
        self.flow = self._context.run(self._row, given.with_updates(value, offered))
        # The rule's own skip is no reason for it to keep its state, but one within `inner` is.
        if self.flow.presence.keep is not offered.keep:
            went_on = either(self.flow.presence.keep, negate(turn.decision))
            self._presence = given.presence.unless_not(went_on)
        turn.presence = self.flow.presence if turn.decision is True else self._presence
        turn.is_in_doubt = self._context.is_in_doubt(given.with_updates(value, turn.presence))
        return Leaves(self.flow.updates, turn)

    def finish(self) -> Any:
        """Returns the presence under which the rule's own state changes."""
        self._undo(self._turn.decision)
        return self._presence


def _as_tensor(value: Any, device: torch.device) -> Any:
    if isinstance(value, bool):
        return as_flag(value, device)
    return as_tensor(value, device) if isinstance(value, (int, float)) else value
