"""A transformation as a torch.optim optimizer."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.torch_internals import is_step_watched
from gradrail._base.trees import State
from gradrail._core.metrics import metrics
from gradrail._core.runner import Runner
from gradrail._core.transformation import Pair, stage_of
from gradrail._interop import by_parameter
from gradrail._interop.by_parameter import ByParameter
from gradrail._interop.dropins import gradients_of
from gradrail._interop.fixed_state import FixedState
from gradrail._interop.groups import Groups, Options, as_tree, parameters_of

_LOADED = "loaded"
_GRAD = operator.attrgetter("grad")


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that takes each step with `tx.step`, on all its groups together.

    Its state exists from the start, and all of it is in `state_dict()`. A parameter that does not
    require grad has none until it first has a gradient. See [Optimizers](optimizers.md#optimizer)
    for what a group can set.

    Args:
        params: Parameters, named parameters or groups. `tx` sees one list, or a dict by name.
        tx: The whole transformation, up to and including the optimizer.

    Examples:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> tx = gradrail.chain(gradrail.clip_by_global_norm(1.0), gradrail.sgd(0.5))
        >>> optimizer = gradrail.Optimizer([weight], tx)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> optimizer.step()
        >>> weight.data, optimizer.metrics()["clip_by_global_norm/norm"]
        (tensor([-0.3000, -0.4000]), tensor(5.))
    """

    def __init__(self, params: Iterable[Any], tx: Pair) -> None:
        # Lightning's wrapper is a subclass that reads our attributes, but would set its own.
        self._stepper = _Stepper(tx)
        super().__init__(params, dict(self._stepper.options.defaults))
        self._stepper.refresh(self.param_groups)

    def step(self, closure: Callable[[], Any] | None = None, **extras: Any) -> Any:
        """Takes a step, which may overwrite the gradients, and returns what `closure` did.

        Args:
            closure: Computes the gradients.
            extras: The further arguments that `tx` takes, such as the `weight=` of `accumulate`.
        """
        # torch's wrapper takes as long as a small model's whole step.
        return (_watched_step if is_step_watched(self) else _step)(self, closure, **extras)

    step.hooked = True  # type: ignore[attr-defined]

    def metrics(self) -> dict[str, Tensor]:
        """The metrics of the last step, as `gradrail.metrics` gives them."""
        return metrics(self._stepper.state)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, whose moments start at zero. The others keep theirs."""
        super().add_param_group(param_group)
        if self._stepper.state is not None:
            try:
                self._stepper.refresh(self.param_groups)
            except Exception:
                self.param_groups.pop()
                raise

    @property
    def state(self) -> Any:
        return self._stepper.shown(self.param_groups)

    @state.setter
    def state(self, given: ByParameter) -> None:
        self._stepper.view = given

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores what `state_dict` returned. After an error, everything is as it was."""
        # torch would cast each moment to its parameter's dtype, unless it is under another key.
        with self.register_load_state_dict_pre_hook(_set_aside):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "tx": self._stepper.tx}

    def __setstate__(self, state: dict[str, Any]) -> None:
        rest = dict(state)
        if "tx" in rest:
            self._stepper = _Stepper(rest.pop("tx"))
        given = rest.pop("state")
        self._stepper.adopt(rest["param_groups"], given.get(_LOADED, given), strict=True)
        super().__setstate__(rest)


def _step(optimizer: Optimizer, closure: Callable[[], Any] | None = None, **extras: Any) -> Any:
    loss = None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    optimizer._stepper.step(optimizer.param_groups, extras)
    return loss


_watched_step = torch.optim.Optimizer.profile_hook_step(_step)


def _set_aside(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    if "param_groups" not in saved:
        raise ValueError("state_dict has no param_groups; pass what Optimizer.state_dict returned.")
    pairs = zip(_listed(saved["param_groups"]), _listed(optimizer.param_groups), strict=False)
    entries = {param: saved["state"][key] for key, param in pairs if key in saved["state"]}
    return {**saved, "state": {_LOADED: entries}}


def _listed(groups: Groups) -> list[Any]:
    return groups[0]["params"] if len(groups) == 1 else [p for x in groups for p in x["params"]]


def _forms(params: list[Tensor]) -> list[Any]:
    return [(param.device, param.dtype, param.shape) for param in params]


class _Stepper:
    """Holds the state, and keeps it in line with the parameters.

    Attributes:
        view: The state by parameter, if anyone has asked for it since the last step. Trainers move
            it between devices by editing that, so edits are taken over.
    """

    def __init__(self, tx: Pair) -> None:
        self.tx, self.options = tx, Options(stage_of(tx, "tx"))
        self._runner = Runner(self.options.stage)
        self._fixed: Any = None
        self.view: ByParameter | None = None
        self._unedited: list[Any] | None = None
        self._members: list[Tensor] = []

    @property
    def state(self) -> State:
        return self._fixed and self._fixed.state

    def step(self, groups: Groups, extras: dict[str, Any]) -> None:
        if self.view is not None or not _are_same(_listed(groups), self._members):
            self.refresh(groups)
        grads = as_tree(list(map(_GRAD, self._params)), self._names)
        overrides = self.options.overrides(groups, self._params)
        # The kernel checks every leaf anyway, so only if it declines are they looked at here.
        parts = list(self._fixed.parts)
        if not extras and self._runner.fused_step(self._tree, grads, parts, overrides):
            self._fixed.become_parts(parts)
            return
        self.refresh(groups)
        grads, parts = as_tree(gradients_of(self._params), self._names), list(self._fixed.parts)
        with torch.no_grad():
            moved, state = self._runner.checked_step(
                self._tree, grads, parts, True, extras, overrides
            )
            for param, result in zip(self._params, trees.flatten(moved), strict=True):
                if result is not None and result is not param:
                    param.copy_(result)
            self._fixed.become(state)

    def refresh(self, groups: Groups) -> None:
        """Follows any change to the parameters or the view."""
        if not self._is_current(groups):
            self.adopt(groups, self._split() if self.view is None else self.view, strict=False)
        self.view = self._unedited = None

    def shown(self, groups: Groups) -> ByParameter:
        if self.view is None or not self._is_current(groups):
            self.refresh(groups)
            self.view = self._split()
            self._unedited = _contents(self.view)
        return self.view

    def adopt(self, groups: Groups, given: ByParameter, strict: bool) -> None:
        """Starts a state for the groups' parameters, and fills it from another."""
        params, names = parameters_of(groups)
        self.options.forget()
        self.options.overrides(groups, params)
        active = [
            param
            if param.requires_grad
            or param.grad is not None
            or by_parameter.has_own_entries(given.get(param, {}))
            else None
            for param in params
        ]
        tree = as_tree(active, names)
        state = by_parameter.fill(self._runner.bare_init(tree)[0], given, active, names, strict)
        self._fixed = FixedState(self._runner.stage, state)
        self._members, self._params, self._names = list(_listed(groups)), params, names
        self._active, self._tree, self._forms = active, tree, _forms(params)
        self.view = self._unedited = None

    def _is_current(self, groups: Groups) -> bool:
        if self.state is None or not _are_same(_listed(groups), self._members):
            return False
        if self.view is not None and not (
            self._unedited and _are_same(_contents(self.view), self._unedited)
        ):
            return False
        pairs = zip(self._params, self._active, strict=True)
        woken = any(own is None and (p.requires_grad or p.grad is not None) for p, own in pairs)
        return not woken and _forms(self._params) == self._forms

    def _split(self) -> ByParameter:
        return by_parameter.split(self.state, self._params, self._active, self._names)


def _are_same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _contents(view: ByParameter) -> list[Any]:
    return [
        x for param, entries in view.items() for entry in entries.values() for x in (param, entry)
    ]
