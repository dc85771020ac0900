"""Runs a transformation inside a torch.optim optimizer's `step`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from gradrail._base import trees
from gradrail._base.numbers import Flag, negate
from gradrail._base.trees import State, Tree
from gradrail._core import checkpoint
from gradrail._core.entries import entries_of, map_entries
from gradrail._core.metrics import metrics
from gradrail._core.runner import Runner
from gradrail._core.transformation import Pair, stage_of
from gradrail._interop import amp
from gradrail._interop.dropins import gradients_of
from gradrail._interop.fixed_state import FixedState
from gradrail._interop.groups import as_tree, parameters_of
from gradrail._tensors.call import Call
from gradrail._tensors.leaves import Leaves

_REEVALUATES = (
    "{} evaluates its closure several times in one step, so there is no one gradient to transform "
    "or skip. Call gradrail.clip_grad_norm_ inside the closure instead."
)


def attach(optimizer: Optimizer, tx: Pair) -> Attachment:
    """Runs `tx` on the gradients of all parameter groups together, at every `optimizer.step()`.

    It sees them after any closure has run, and unscaled if there is a `GradScaler`. On a skip, and
    between the steps of `accumulate`, the optimizer sees no gradients, so parameters, moments, step
    counts and weight decay stay as they are. On an accelerator, torch's optimizers with
    `fused=True` skip and clip in their own kernel. Any other makes the host wait for a guard's
    decision, once a step.

    `tx` sees the parameters as one list, or as a dict by name if the optimizer was built from
    `named_parameters()`. Groups may be added later. `optimizer.step` passes on the further
    arguments that `tx` takes, such as the `weight=` and `flush=` of `accumulate`.

    Args:
        optimizer: Any torch.optim optimizer but LBFGS, which re-evaluates its closure.
        tx: What to do to the gradients. It should not hold an optimizer itself.

    Examples:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> optimizer = torch.optim.SGD([weight], lr=1.0)
        >>> handle = gradrail.attach(optimizer, gradrail.clip_by_global_norm(1.0))
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> optimizer.step()
        >>> weight.data, handle.metrics()["clip_by_global_norm/norm"]
        (tensor([-0.6000, -0.8000]), tensor(5.))
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}; "
            f"with torchopt, use gradrail.chain."
        )
    # The wrappers of Accelerate and Lightning hand their steps to the real optimizer.
    for attribute in ("optimizer", "_optimizer"):
        while isinstance(vars(optimizer).get(attribute), Optimizer):
            optimizer = vars(optimizer)[attribute]
    if isinstance(optimizer, LBFGS):
        raise TypeError(_REEVALUATES.format(type(optimizer).__name__))
    return Attachment(optimizer, tx)


class Attachment:
    """The handle that `attach` returns."""

    def __init__(self, optimizer: Optimizer, tx: Pair) -> None:
        self._optimizer, self._runner = optimizer, Runner(stage_of(tx, "tx"))
        self._members: list[int] = []
        self._fixed: Any = None
        self._refresh()
        self._hidden: list[tuple[Tensor, Tensor | None]] = []
        self._step_frame: FrameType | None = None
        self._hooks = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        ]

    def metrics(self) -> dict[str, Tensor]:
        """The metrics of the last step, as `gradrail.metrics` gives them."""
        return metrics(self._fixed.state)

    def state_dict(self) -> dict[str, Any]:
        """The transformation's state, to be saved beside the optimizer's."""
        self._refresh()
        return checkpoint.state_dict(self._fixed.state)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restores what `state_dict` returned. After an error the state is as it was."""
        state = checkpoint.load_state_dict(self._runner.bare_init(self._refresh()[1])[0], saved)
        self._fixed = FixedState(self._runner.stage, state)

    def remove(self) -> None:
        """Leaves the optimizer as it was before `attach`."""
        for hook in self._hooks:
            hook.remove()
        amp.restore(self._optimizer, self)

    def _refresh(self) -> tuple[list[Tensor], Tree]:
        """The distinct parameters, flat and as a tree. The state grows to take in new ones."""
        params, names = parameters_of(self._optimizer.param_groups)
        tree = as_tree(params, names)
        members = list(map(id, params))
        if members != self._members or self._fixed is None:
            fresh = self._runner.bare_init(tree)[0]
            state = fresh if self._fixed is None else _grown(self._fixed.state, fresh)
            self._fixed, self._members = FixedState(self._runner.stage, state), members
        return params, tree

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        caller = sys._getframe(1)
        if self._is_within_step(caller):  # a subclass's step is calling its parent's
            return None
        amp.restore(self._optimizer, self)  # if the last step failed
        self._hidden, self._step_frame = [], caller
        extras = {key: kwargs[key] for key in self._runner.extras & kwargs.keys()}
        kwargs = {key: value for key, value in kwargs.items() if key not in extras}
        # The gradients may not exist until the closure has run, as in Lightning.
        if kwargs.get("closure") is not None:
            kwargs["closure"] = self._evaluated(kwargs["closure"])
        elif len(args) > 1 and callable(args[1]):
            args = (args[0], self._evaluated(args[1]), *args[2:])
        with torch.no_grad():
            self._transform(extras)
        return args, kwargs

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if sys._getframe(1) is self._step_frame:
            for param, grad in self._hidden:
                param.grad = grad
            amp.restore(self._optimizer, self)
            self._hidden, self._step_frame = [], None

    def _is_within_step(self, frame: FrameType | None) -> bool:
        # The stack is asked because a counter would stay raised after a step that failed.
        while frame is not None and self._step_frame is not None:
            if frame is self._step_frame:
                return True
            frame = frame.f_back
        return False

    def _evaluated(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        with torch.enable_grad():
            losses = [closure()]

        def replay() -> Any:
            if not losses:
                raise RuntimeError(_REEVALUATES.format(type(self._optimizer).__name__))
            return losses.pop()

        return replay

    def _transform(self, extras: dict[str, Any]) -> None:
        params, tree = self._refresh()
        grads, waits = gradients_of(params), not amp.takes_pending(self._optimizer, params)
        overflowed = amp.overflowed(self._optimizer, waits)
        results: list[Any] = [None] * len(params)
        if overflowed is not True:
            call = Call(tree, True, extras, "grads", skips_as_none=True)
            call.waits = waits
            results = self._run(Leaves(trees.rebuild(tree, grads), call), negate(overflowed))
        for param, grad, result in zip(params, grads, results, strict=True):
            if result is not grad:
                if result is None or grad is None:
                    self._hidden.append((param, param.grad))
                param.grad = result

    def _run(self, leaves: Leaves, keep: Flag) -> list[Any]:
        run = self._runner.plan(leaves, self._fixed.state)
        leaves._factor = amp.unscaling(self._optimizer, leaves.device)
        leaves.keep_if_(keep)
        if leaves._call.waits and leaves._factor:
            leaves._apply_factor()
            amp.replace(self._optimizer, {"grad_scale": None}, self)
        state = run(leaves)
        if not leaves._call.waits and leaves._keep is not False:
            amp.hand_over(self._optimizer, leaves, self)
        results = trees.flatten(leaves._finish())
        self._fixed.become(state)
        return results


def _grown(old: State, fresh: State) -> State:
    """A fresh state for more parameters, holding all that the old one had learnt."""
    known = entries_of(old)

    def carried(path: str, entry: Any) -> Any:
        kept = known.get(path, entry)
        if not (isinstance(entry, Tensor) and isinstance(kept, Tensor)):
            return kept
        if kept.shape == entry.shape:
            return kept.to(entry.device, entry.dtype)
        # A vector with one value for each leaf grows at its end.
        longer = kept.dim() == entry.dim() == 1 and len(kept) < len(entry)
        return torch.cat([kept.to(entry.device), entry[len(kept) :]]) if longer else entry

    return map_entries(carried, fresh)
