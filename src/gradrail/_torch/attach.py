"""Runs a transformation inside a torch.optim optimizer's `step`."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.optim import Optimizer

from gradrail._base import trees
from gradrail._base.torch_internals import TAKES_SCALER, is_eager, version_of
from gradrail._combinators.partition import Partition
from gradrail._program.entries import every_leaf, members
from gradrail._rule import pairing
from gradrail._rule.context import Output
from gradrail._rule.rule import Rule
from gradrail._rule.runner import Runner
from gradrail._rule.selecting import resolved
from gradrail._rule.stage import Stage
from gradrail._rule.states import states_in
from gradrail._rule.transformation import Pair, stage_of
from gradrail._state import checkpoint
from gradrail._state.metrics import metrics
from gradrail._torch import amp, by_parameter
from gradrail._torch.amp import Scaling
from gradrail._torch.dropins import gradients_of
from gradrail._torch.fixed_state import FixedState
from gradrail._torch.groups import Groups, distinct, parameters_of
from gradrail._torch.holder import Holder, first_state, has_no_rate
from gradrail._torch.hooks import Hooks
from gradrail._torch.layout import ByParameter
from gradrail._torch.names import comparable, names_in, names_of
from gradrail._torch.wrappers import layers_of


def attach(
    optimizer: Optimizer | Sequence[Optimizer], tx: Pair, *, model: nn.Module | None = None
) -> Attachment:
    """Runs `tx` on the gradients of all parameter groups together, at every `optimizer.step()`.

    It sees them after any closure has run, and unscaled if there is a `GradScaler`. On a skip, and
    between the steps of `accumulate`, the optimizer sees no gradients, so parameters, moments, step
    counts and weight decay stay as they are. On an accelerator, torch's optimizers with
    `fused=True` skip and clip in their own kernel. Any other makes the host wait for a guard's
    decision, once a step.

    Parameters may be added, removed, cast or reshaped later, and each keeps its own state unless
    its shape changes. `optimizer.step` passes on the further arguments that `tx` takes, such as the
    `weight=` and `flush=` of `accumulate`. A deep copy or pickle of the optimizer stays attached.

    Args:
        optimizer: A torch.optim optimizer, a wrapper of one, or a list of them, which then share
            one norm and one skip. [Some are refused](recipes.md#other-optimizers).
        tx: What to do to the gradients. It should not hold an optimizer itself. It sees a list or,
            given `model` or an optimizer built from `named_parameters()`, a dict by name.
        model: Names the parameters and, under FSDP1, gives the process group.

    Examples:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> optimizer = torch.optim.SGD([weight], lr=1.0)
        >>> handle = gradrail.attach(optimizer, gradrail.clip_by_global_norm(1.0))
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> optimizer.step()
        >>> weight.data, handle.metrics()["clip_by_global_norm/norm"]
        (tensor([-0.6000, -0.8000]), tensor(5.))
    """
    if not (model is None or isinstance(model, nn.Module)):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    handle = Attachment(tx, model, by_name=True)
    handle._move_to(list(optimizer) if isinstance(optimizer, (list, tuple)) else [optimizer])
    return handle


class Attachment:
    """The handle that `attach` returns."""

    def __init__(self, tx: Pair, model: nn.Module | None, by_name: bool) -> None:
        self._tx, self._model, self._by_name = _Portable(tx), model, by_name
        # A copy has these in place of the model, which may be large or not picklable.
        self._names: Mapping[Tensor, str] = {}
        self._holder = Holder(stage_of(tx, "tx"))
        for stage in [x for x in self._holder.runner.stage.walk() if x.comes_last]:
            raise ValueError(
                f"{stage.name} must follow the optimizer, but attach runs before it; put both in "
                f"one chain, for gradrail.Optimizer."
            )
        self._optimizers: list[Optimizer] = []
        self._hooks: list[Hooks] = []
        self._copied: ByParameter = {}
        self._is_a_copy = False
        # For each optimizer that has yet to take the step that was decided: its gradients then.
        self._due: dict[Hooks, list[Any]] = {}
        self._primed: dict[Hooks, list[Any]] = {}
        self._on_loan: dict[Tensor, Tensor | None] = {}

    @property
    def stepped(self) -> bool:
        """Whether the last step was applied, whoever skipped it. It waits for the device."""
        return self._holder.stepped()

    @property
    def param_groups(self) -> Groups:
        """Those of all the optimizers, so that a `GradScaler` can step the handle."""
        return [group for hooks in self._hooks for group in hooks.optimizer.param_groups]

    def step(self, closure: Callable[[], Any] | None = None, **extras: Any) -> Any:
        """Steps all the optimizers on one decision, and returns what `closure` did."""
        taken = amp.take(self)
        with torch.enable_grad():
            loss = closure() if closure else None
        self._due, self._hooks[0].scaling = {}, amp.scaling_in(taken)
        try:
            self._optimizers[0].step(**extras)
        finally:
            self._hooks[0].scaling = None
        for optimizer in self._optimizers[1:]:
            optimizer.step()
        vars(self).update(taken)
        return loss

    def metrics(self, *, labels: bool = False) -> dict[str, Tensor]:
        """The metrics of the last step, as `gradrail.metrics` gives them."""
        holder = self._holder if self._holder.fixed else self._refreshed()
        return metrics(holder.state, labels=labels)

    def culprits(self) -> list[tuple[str, float]]:
        """The parameters behind `monitor`'s peak, as `gradrail.culprits` gives them."""
        return self._refreshed().culprits()

    def state_dict(self) -> dict[str, Any]:
        """The transformation's state, to be saved beside the optimizer's."""
        return checkpoint.snapshot(self._refreshed().state, self._records())

    def load_state_dict(self, saved: Mapping[str, Any], *, strict: bool = True) -> None:
        """Restores what `state_dict` returned, as `gradrail.load_state_dict` does.

        Named parameters go by name. After an error the state is as it was.
        """
        holder = self._refreshed()
        fresh = first_state(holder.runner, holder.active, holder.keys, holder.names)
        state = checkpoint.restore(fresh, saved, strict, True, self._records())
        holder.fixed = FixedState(state)

    def remove(self) -> None:
        """Leaves the optimizer as it was before `attach`."""
        for hooks in self._hooks:
            hooks.leave(self)

    def __getstate__(self) -> dict[str, Any]:
        holder = self._holder
        state = {**vars(self), "_due": {}, "_primed": {}, "_on_loan": {}, "_holder": holder.applied}
        if self._model is not None:
            state |= {"_model": None, "_names": names_of(self._model)}
        inners = [hooks.optimizer for hooks in self._hooks]
        return {**state, "_optimizers": inners, "_copied": self._copied or dict(holder.split())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The optimizer may not be whole yet, so the state is taken up when it is first needed.
        vars(self).update(state, _holder=Holder(stage_of(state["_tx"].tx, "tx")))
        self._holder.applied = state["_holder"]
        self._is_a_copy = True

    # Following the optimizers

    def _move_to(self, optimizers: list[Any]) -> None:
        """Leaves any optimizers that it was attached to for these, and keeps its state."""
        nests = [layers_of(optimizer) for optimizer in optimizers]
        if len({layers[-1] for layers in nests}) < max(len(nests), 1):
            raise ValueError("the list of optimizers must not be empty, nor hold one twice.")
        others = {x for layers in nests for x in Hooks.guests_of(layers[-1]) if x is not self}
        stage = self._holder.runner.stage
        # Whoever attaches to a copy again may not know that it is guarded, or have its handle.
        replaced = {x for x in others if x._is_a_copy and _repeats(x._holder.runner.stage, stage)}
        for other in others - replaced:
            _check_stacking(other._refreshed(), stage)
        self._follow([group for layers in nests for group in layers[-1].param_groups])
        for handle in [self, *replaced]:
            handle.remove()
        self._optimizers, self._hooks, self._due = optimizers, list(map(Hooks.on, nests)), {}
        # FSDP1's scaler lets the ranks agree on an overflow only if it does the unscaling itself.
        hears = self._holder.flat_shards is None
        setattr(self, TAKES_SCALER, hears)
        for hooks in self._hooks:
            hooks.guests.append(self)
            if hears:
                hooks.hear_from_scalers()

    def _refreshed(self) -> Holder:
        self._follow(self.param_groups)
        return self._holder

    def _follow(self, groups: Groups) -> None:
        holder, (params, keys) = self._holder, parameters_of(groups)
        if holder.fixed is None or not holder.is_for(params):
            known = self._names if self._model is None else names_of(self._model)
            names = names_in(known, params, keys) if known or self._model is not None else keys
            given = self._copied if holder.fixed is None else holder.split()
            keys = names if self._by_name else keys
            holder.adopt(params, params, keys, given, names=names, model=self._model)
            self._copied = {}

    def _records(self) -> dict[str, str]:
        """The parameters' names for a checkpoint, if any has a state of its own."""
        names = self._holder.names
        if not (names and any(map(by_parameter.has_own_entries, self._holder.split().values()))):
            return {}
        return {"": pairing.joined([(name,) for name in comparable(names)])}

    # One step

    def _has_decided(self, hooks: Hooks) -> bool:
        return hooks in self._due

    def _before_step(self, hooks: Hooks, scaling: Scaling | None, extras: dict[str, Any]) -> None:
        holder = self._refreshed()
        own = holder.params if len(self._hooks) == 1 else _parameters(hooks)
        if hooks in self._due:
            self._require_unchanged(self._due.pop(hooks), own)
        elif scaling is None and self._is_primed(hooks.optimizer, own):
            self._primed[hooks] = _marks(own) if len(self._hooks) > 1 else []
            return
        else:
            # One that seemed primed with the gradients that it still has, has taken this step.
            others = [x for x in self._hooks if x is not hooks and not self._was_just_primed(x)]
            self._on_loan, self._primed = self._transform(hooks, scaling, extras), {}
            self._due = {other: _marks(_parameters(other)) for other in others}
        for param in own if self._on_loan else ():
            if param in self._on_loan:
                hooks.lend(param, self._on_loan[param])
        self._on_loan = self._on_loan if self._due else {}

    def _require_unchanged(self, marks: list[Any], params: list[Tensor]) -> None:
        if not _are_unchanged(marks, params):
            self._due = {}
            raise RuntimeError(
                "optimizers that are attached as a list take one step together, but the gradients "
                "have changed since the first of them stepped; attach to each on its own."
            )

    def _was_just_primed(self, hooks: Hooks) -> bool:
        return hooks in self._primed and _are_unchanged(self._primed[hooks], _parameters(hooks))

    def _is_primed(self, optimizer: Optimizer, params: list[Tensor]) -> bool:
        """Whether this is the step on zeros with which torch makes an optimizer's first state."""
        if not is_eager() or not has_no_rate(optimizer.param_groups) or optimizer.state:
            return False
        return bool(self._holder.largest(params) == 0)

    def _transform(
        self, hooks: Hooks, scaling: Scaling | None, extras: dict[str, Any]
    ) -> dict[Tensor, Tensor | None]:
        """Changes the gradients, and returns those that are to be others for this step alone."""
        holder, optimizer, is_alone = self._holder, hooks.optimizer, len(self._hooks) == 1
        params, has_graph = holder.params, bool(optimizer.defaults.get("differentiable"))
        grads = [param.grad for param in params] if has_graph else gradients_of(params)
        call = holder.call(grads, extras, inplace=not has_graph)
        is_last = is_alone and hooks.guests[-1] is self and not hooks.own_wrappers()
        hands_over = is_last and amp.takes_a_factor(optimizer, params) and hooks.is_last_hook()
        output: Output = "factor" if hands_over else "gradients"
        with torch.set_grad_enabled(has_graph):
            overflowed = holder.overflowed(call, scaling, is_alone) if scaling else False
            # Compiled, the host looks only at the end, since that breaks the graph.
            overflowed = overflowed if hands_over or is_compiling() else bool(overflowed)
            outcome = holder.run(call, output, scaling, overflowed)
        updates = trees.flatten(Runner.tree_of(outcome, call, output))
        presence = outcome.presence
        if hands_over and presence.keep is not False and not presence.exceptions:
            hooks.hand_over(
                amp.hand_over(optimizer, next(iter(outcome.exports), None), presence.keep)
            )
        else:
            presence = resolved(presence, lambda flag: flag.tolist() if flag.dim() else bool(flag))
            for case in presence.cases(every_leaf(len(params))):
                for index in [] if case.keep else members(case.leaves):
                    updates[index] = None
        if overflowed is True:
            hooks.has_overflowed()
        on_loan = {}
        for param, grad, update in zip(params, grads, updates, strict=True):
            if update is not grad and (update is None or grad is None):
                on_loan[param] = update
            elif update is not grad:
                param.grad = update
        return on_loan


def move(handle: Attachment, optimizers: list[Any]) -> None:
    """Takes a handle off its optimizers and attaches it to others, with the state that it has."""
    handle._move_to(optimizers)


def holds_pieces(handle: Attachment) -> bool:
    """Whether FSDP1 or ZeRO has left this rank only some of what the handle's state is for."""
    flat = handle._holder.flat_shards
    return flat is not None and flat.is_split


class _Portable:
    """A transformation that copies share."""

    def __init__(self, tx: Pair) -> None:
        self.tx = tx

    def __deepcopy__(self, memo: Any) -> _Portable:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickle.dumps(self.tx)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise pickle.PicklingError(
                f"the optimizer cannot be pickled with {self.tx!r} attached. Define the functions "
                f"in that at the top of a module, or save the state_dict() of the optimizer and of "
                f"the handle."
            ) from error
        return _Portable, (self.tx,)


def _repeats(first: Stage, second: Stage) -> bool:
    """Whether some leaves are sure to meet the same rule in both."""
    return repr(first) == repr(second) or bool(_rules_for_all(first) & _rules_for_all(second))


def _rules_for_all(stage: Stage) -> set[str]:
    """The names of the rules that no mask keeps from any leaf."""
    if isinstance(stage, Rule):
        return {stage.name}
    inners = () if isinstance(stage, Partition) else stage.inners
    return {name for inner in inners for name in _rules_for_all(inner)}


def _has_a_guard(stage: Stage) -> bool:
    return any(inner.skips for inner in stage.walk())


def _check_stacking(earlier: Holder, second: Stage) -> None:
    first = earlier.runner.stage
    if not any(isinstance(stage, Rule) for stage in first.walk()):
        return
    message = (
        f"{first!r} is already attached to this optimizer, and {second!r} would see only its "
        f"results. Remove the first handle, or attach one gradrail.chain of both."
    )
    has_moments = any("moments" in own for _, own in states_in(earlier.state))
    is_too_late = has_moments and _has_a_guard(second) and not _has_a_guard(first)
    if is_too_late or _repeats(first, second):
        raise ValueError(message)
    warnings.warn(message, stacklevel=4)


def _parameters(hooks: Hooks) -> list[Tensor]:
    return distinct(hooks.optimizer.param_groups)


def _marks(params: list[Tensor]) -> list[Any]:
    """Each gradient, and how often it has been written to."""
    grads = [param.grad for param in params] if is_eager() else []
    return [(grad, 0 if grad is None else version_of(grad)) for grad in grads]


def _are_unchanged(marks: list[Any], params: list[Tensor]) -> bool:
    now = _marks(params)
    pairs = zip(marks, now, strict=False)
    return len(marks) == len(now) and all(a is b and x == y for (a, x), (b, y) in pairs)
