"""How `attach` gets into an optimizer's `step`, and into the copies that are made of it."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable
from types import MethodType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradrail._base.torch_internals import (
    HAS_STEPPED,
    HOOKS_AFTER,
    HOOKS_BEFORE,
    TAKES_SCALER,
    TELLS_SCHEDULERS,
    hooks_after,
    is_eager,
    unscale_once,
    version_of,
)
from gradrail._torch import amp, wrappers
from gradrail._torch.amp import Scaling
from gradrail._torch.callers import calling_scaler, tell_accelerate
from gradrail._torch.groups import Groups, distinct

_KEY = "_gradrail"


class Guest(Protocol):
    """What runs in the hooks."""

    _holder: Any
    _hooks: list[Hooks]

    def _before_step(self, hooks: Hooks, scaling: Scaling | None, extras: dict[str, Any]) -> None:
        """Changes the gradients, for this step alone through `lend` and `hand_over`."""

    def _refreshed(self) -> Any:
        """Its holder, once that has followed the parameters."""

    def _has_decided(self, hooks: Hooks) -> bool:
        """Whether this step's gradients were transformed when another optimizer stepped."""


class Hooks:
    """The one pair of hooks on an optimizer, which runs each attached transformation in turn.

    Attributes:
        outers: The wrappers around the optimizer that `attach` has seen.
        open_steps: How many `_Step`s are under way.
        reached: How many steps have reached the optimizer.
        has_run: Whether one of those has run the transformations already.
        extras, scaling: What the `step` of a wrapper was given for the step under way.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.guests: list[Guest] = []
        self.outers: list[Optimizer] = []
        self.extras: dict[str, Any] = {}
        self.scaling: Scaling | None = None
        self._flagged: list[Optimizer] = []
        self._is_custom, self._depth = wrappers.has_a_step_of_its_own(optimizer), 0
        self.open_steps = self.reached = 0
        self.has_run = False
        self._loss: Any = None
        self._lent: list[tuple[Tensor, Tensor | None]] = []
        self._taken: list[tuple[Optimizer, dict[str, Any]]] = []
        self._handed: dict[str, Any] = {}

    @staticmethod
    def on(layers: list[Optimizer]) -> Hooks:
        """Those of the innermost optimizer, put in place if need be."""
        optimizer = layers[-1]
        if _KEY not in vars(optimizer):
            hooks = Hooks(optimizer)
            vars(optimizer).update(hooks._attributes(vars(optimizer)))
        hooks = vars(optimizer)[_KEY]
        for outer in [x for x in layers[:-1] if x not in hooks.outers]:
            hooks.outers.append(outer)
            vars(outer)["step"] = _Step(outer, hooks)
        return hooks

    @staticmethod
    def guests_of(optimizer: Optimizer) -> list[Any]:
        return vars(optimizer)[_KEY].guests if _KEY in vars(optimizer) else []

    def _attributes(self, old: dict[str, Any]) -> dict[str, Any]:
        """What an optimizer needs, beside those that it has, for its steps to come here."""
        new = {_KEY: self, "__getstate__": self._state_of_a_copy}
        for name, hook in [(HOOKS_BEFORE, self._before), (HOOKS_AFTER, self._after)]:
            new[name] = old.get(name, OrderedDict())
            new[name][_KEY] = hook  # type: ignore[index]
        return {**new, "step": _Step(self.optimizer, self)} if self._is_custom else new

    def _state_of_a_copy(self) -> dict[str, Any]:
        state = type(self.optimizer).__getstate__(self.optimizer)
        flag = {TAKES_SCALER: _ScalerFlag(self)} if self.optimizer in self._flagged else {}
        return {**state, **self._attributes(state), **flag}

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the optimizer does not bring its wrappers along.
        flagged = [x for x in self._flagged if x is self.optimizer]
        return {**vars(self), "outers": [], "_flagged": flagged}

    def leave(self, guest: Guest) -> None:
        self.guests = [other for other in self.guests if other is not guest]
        attributes = vars(self.optimizer)
        if self.guests or attributes.get(_KEY) is not self:
            return
        self._forget(self.optimizer)
        self._unflag()
        del attributes[_KEY], attributes["__getstate__"]
        del attributes[HOOKS_BEFORE][_KEY], attributes[HOOKS_AFTER][_KEY]
        for layer in [*self.outers, self.optimizer]:
            step = vars(layer).get("step")
            if isinstance(step, _Step):
                del vars(layer)["step"]
                vars(layer).update({"step": step.previous} if step.previous else {})

    def hear_from_scalers(self) -> None:
        """Lets the guests count the overflows, which a `GradScaler` would keep to itself."""
        for layer in [*self.own_wrappers(), self.optimizer]:
            # With that argument the scaler would not set its attributes.
            is_old = "grad_scaler" in inspect.signature(type(layer).step).parameters
            if not (layer in self._flagged or getattr(layer, TAKES_SCALER, False) or is_old):
                vars(layer)[TAKES_SCALER] = _ScalerFlag(self)
                self._flagged.append(layer)

    def hear(self, scaler: Any, optimizer: Optimizer, kwargs: dict[str, Any]) -> None:
        """Learns what a scaler is about to do. On an overflow, no step and no hook will follow."""
        scale, overflowed = unscale_once(scaler, optimizer)
        scaling = Scaling(scale, overflowed, is_undone=True)
        if overflowed:
            self._forget(self.optimizer)
            self.run_guests(scaling, {key: kwargs[key] for key in self.takes() & kwargs.keys()})
            self.end_step()
        else:
            self.scaling = scaling

    def _unflag(self) -> None:
        for layer in self._flagged:
            vars(layer).pop(TAKES_SCALER, None)
        self._flagged = []

    def is_last_hook(self) -> bool:
        """Whether no hook of the user's will look at the gradients after the guests."""
        return next(reversed(vars(self.optimizer)[HOOKS_BEFORE])) == _KEY

    def own_wrappers(self) -> list[Optimizer]:
        return [outer for outer in self.outers if not wrappers.is_a_trainers(outer)]

    def takes(self) -> set[str]:
        """The further arguments of `step`."""
        return {name for guest in self.guests for name in guest._holder.runner.extras}

    # One step

    def lend(self, param: Tensor, grad: Tensor | None) -> None:
        """Gives a parameter another gradient until the step ends."""
        self._lent.append((param, param.grad))
        param.grad = grad

    def hand_over(self, attributes: dict[str, Any]) -> None:
        """Gives the optimizer some attributes until the step ends."""
        self._handed = attributes

    def has_overflowed(self) -> None:
        for layer in self._flagged:
            tell_accelerate(layer)

    def _before(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if self._is_custom and self._depth:  # a subclass's step is calling its parent's
            self._depth += 1
            return None
        if not self.has_run:
            self._forget(optimizer)
        self.reached += 1
        self._taken = [(x, amp.take(x)) for x in [*self.own_wrappers(), optimizer]]
        taken = {name: value for _, own in self._taken for name, value in own.items()}
        extras = {**self.extras, **{key: kwargs[key] for key in self.takes() & kwargs.keys()}}
        kwargs = {key: value for key, value in kwargs.items() if key not in extras}
        rest, kwargs, self._loss = self.with_closure_run(args[1:], kwargs)
        if not self.has_run:
            scaling = self.scaling or amp.scaling_in(taken)
            self.scaling = None
            self.run_guests(scaling, extras)
        self._depth = 1
        vars(optimizer).update(self._handed)
        return (args[0], *rest), kwargs

    def break_off_if_skipped(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """A last hook before the step. On a skip it leaves the step out, but not the hooks."""
        params = distinct(optimizer.param_groups) if self._lent else []
        if params and all(param.grad is None for param in params):
            loss = self._loss
            for hook in hooks_after(optimizer):
                hook(optimizer, args, kwargs)
            raise _SkippedError(loss)

    def run_guests(self, scaling: Scaling | None, extras: dict[str, Any]) -> None:
        for guest in self.guests:
            guest._before_step(self, scaling, extras)
            scaling = scaling and scaling._replace(is_undone=True)

    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._depth -= 1
        if self._depth > 0:
            return
        self.give_back()
        taken = self._taken
        self._forget(optimizer)
        for layer, attributes in taken:
            vars(layer).update(attributes)
        if not self.open_steps:
            self.end_step()

    def give_back(self) -> None:
        for param, grad in reversed(self._lent):
            param.grad = grad
        self._lent = []

    def end_step(self) -> None:
        self.give_back()
        self._depth = 0
        self.extras = {}
        self.scaling = None
        self.has_run = False
        self._loss = None

    def _forget(self, optimizer: Optimizer) -> None:
        """Drops what a step has left, as a failed one does. A scaler may have set it anew since."""
        for name, value in self._handed.items():
            if name in vars(optimizer) and vars(optimizer)[name] is value:
                del vars(optimizer)[name]
        self._lent, self._taken, self._handed = [], [], {}

    def with_closure_run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        """Runs any closure, since the gradients may not exist until then, as in Lightning.

        It returns the arguments of `step` with a closure that only gives the loss, and that loss.
        """
        closure = kwargs.get("closure") or (args[0] if args and callable(args[0]) else None)
        if closure is None:
            return args, kwargs, None
        with torch.enable_grad():
            loss = closure()
        if kwargs.get("closure"):
            return args, {**kwargs, "closure": self._replaying(loss)}, loss
        return (self._replaying(loss), *args[1:]), kwargs, loss

    def _replaying(self, loss: Any) -> Callable[[], Any]:
        name, versions, losses = type(self.optimizer).__name__, self._versions(), [loss]

        def replay() -> Any:
            if not losses:
                raise RuntimeError(wrappers.REEVALUATES.format(name))
            if self._versions() != versions:
                raise RuntimeError(wrappers.MOVES_FIRST.format(name))
            return losses.pop()

        return replay

    def _versions(self) -> list[int]:
        if not ((self._is_custom or self.own_wrappers()) and is_eager()):
            return []
        return list(map(version_of, distinct(self.optimizer.param_groups)))


class _ScalerFlag:
    """Answers whether an optimizer unscales its own gradients, and so learns of a scaler's step.

    A plain True would also report the overflows. But then the user's hooks would see scaled
    gradients, and Lightning and Fabric would refuse to clip.
    """

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks

    def __bool__(self) -> bool:
        # Optimizers that share one norm must be unscaled together, which no scaler does.
        if any(len(guest._hooks) > 1 for guest in self._hooks.guests):
            return True
        step = calling_scaler()
        if step is not None:
            self._hooks.hear(*step)
        return False


class _SkippedError(Exception):
    """Breaks a step off before it has begun. Its argument is the closure's loss."""


class _Step:
    """Stands in for a `step` that is not torch's, so as to see it end, or to leave it out."""

    def __init__(self, optimizer: Optimizer, hooks: Hooks) -> None:
        self._optimizer, self._hooks = optimizer, hooks
        previous = vars(optimizer).get("step")
        self.previous: Any = previous.previous if isinstance(previous, _Step) else previous
        setattr(self, TELLS_SCHEDULERS, True)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "previous": None}  # a scheduler's wrapper steps the original

    def __getattr__(self, name: str) -> Any:
        """Lets it be inspected like the method that it stands for."""
        if name not in ("__name__", "__qualname__", "__self__", "__func__", "__wrapped__"):
            raise AttributeError(name)
        method = MethodType(type(self._optimizer).step, self._optimizer)
        return method if name == "__wrapped__" else getattr(method, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        optimizer, hooks = self._optimizer, self._hooks
        setattr(optimizer, HAS_STEPPED, True)
        hooks.extras |= {key: kwargs.pop(key) for key in hooks.takes() & kwargs.keys()}
        hooks.open_steps += 1
        try:
            if optimizer is hooks.optimizer:
                return self._step_unless_skipped(args, kwargs)
            return self._step_around(args, kwargs) if hooks.guests else self._step(args, kwargs)
        finally:
            hooks.open_steps -= 1
            if not hooks.open_steps:
                hooks.end_step()

    def _step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.previous:
            return self.previous(*args, **kwargs)
        return type(self._optimizer).step(self._optimizer, *args, **kwargs)

    def _step_unless_skipped(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_eager():
            return self._step(args, kwargs)
        try:
            with self._optimizer.register_step_pre_hook(self._hooks.break_off_if_skipped):
                return self._step(args, kwargs)
        except _SkippedError as skip:
            return skip.args[0]

    def _step_around(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        wrapper, hooks, result = self._optimizer, self._hooks, None
        holders = [guest._refreshed() for guest in hooks.guests]
        for guest in [guest for guest in hooks.guests if not guest._has_decided(hooks)]:
            guest._holder.applied = False  # unless the wrapper passes the step on
        if wrappers.is_a_trainers(wrapper):
            return self._step(args, kwargs)
        groups = getattr(wrapper, "param_groups", hooks.optimizer.param_groups)
        old_groups = [dict(group) for group in groups]
        reached = hooks.reached
        taken = amp.take(wrapper)
        scaling = amp.scaling_in(taken)
        if not (hooks.has_run or wrappers.makes_its_gradients(wrapper)):
            # The wrapper may read the gradients, so it gets neither scaled ones nor a skipped NaN.
            args, kwargs, result = hooks.with_closure_run(args, kwargs)
            if not holders[0].largest(distinct(groups)).isfinite():
                hooks.run_guests(scaling, hooks.extras)
                hooks.has_run = True
            elif scaling and not hooks.guests[0]._has_decided(hooks):
                holders[0].undo(scaling)
                scaling = scaling._replace(is_undone=True)
        hooks.scaling = scaling or hooks.scaling
        is_left_out = hooks.has_run and not all(holder.stepped() for holder in holders)
        if not is_left_out:
            result = self._step(args, kwargs)
        vars(wrapper).update(taken)
        was_passed_on = hooks.reached != reached
        if is_left_out or (was_passed_on and not all(holder.stepped() for holder in holders)):
            self._undo_a_skip(groups, old_groups, holders[0])
        return result

    def _undo_a_skip(self, groups: Groups, old_groups: Groups, holder: Any) -> None:
        # Lookahead counts its steps in the groups.
        for group, old in zip(groups, old_groups, strict=False):
            group |= {key: value for key, value in old.items() if type(value) is int}
        # Some wrappers clear or replace the gradients in `step`, which a NaN would never reach.
        self._hooks.give_back()
        params = distinct(groups)
        if not holder.largest(params).isfinite():
            for param in params:
                param.grad = None
