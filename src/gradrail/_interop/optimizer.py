"""A transformation as a torch.optim optimizer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from gradrail._base.torch_internals import TAKES_SCALER, calling_zero, is_step_watched
from gradrail._core.metrics import metrics
from gradrail._core.transformation import Pair
from gradrail._interop import amp, loading
from gradrail._interop.by_parameter import ByParameter
from gradrail._interop.groups import Groups
from gradrail._interop.stepper import Stepper
from gradrail._tensors.flat_shards import FlatShards

_Step = TypeVar("_Step", bound=Callable[..., Any])


def _with_hooks(step: _Step) -> _Step:
    """Adds torch's wrapper only where it is noticed: it takes as long as a small model's step."""
    watched = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def either(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        return (watched if is_step_watched(optimizer) else step)(optimizer, *args, **kwargs)

    either.hooked = True  # type: ignore[attr-defined]
    return cast(_Step, either)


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
        self._stepper = Stepper(tx)
        super().__init__(params, dict(self._stepper.options.defaults))
        self._stepper.share = _share_of(self.param_groups)
        self._stepper.refresh(self.param_groups)
        # FSDP1's scaler lets the ranks agree on an overflow only if it does the unscaling itself.
        setattr(self, TAKES_SCALER, self._stepper.flat_shards is None)

    @_with_hooks
    def step(self, closure: Callable[[], Any] | None = None, **extras: Any) -> Any:
        """Takes a step, and returns what `closure` did. It may clip each `.grad` in place.

        Args:
            closure: Computes the gradients.
            extras: The further arguments that `tx` takes, such as the `weight=` of `accumulate`.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if "found_inf" not in vars(self):
            self._stepper.step(self.param_groups, extras)
            return loss
        taken = amp.take(self)
        scaling = amp.scaling_in(taken)
        if scaling is None or self._stepper.screen(self.param_groups, extras, scaling):
            self._stepper.step(self.param_groups, extras)
        else:
            amp.tell_accelerate(self)
        vars(self).update(taken)
        return loss

    @property
    def stepped(self) -> bool:
        """Whether the last step was applied, whoever skipped it. It waits for the device."""
        return self._stepper.stepped()

    def metrics(self, *, labels: bool = False) -> dict[str, Tensor]:
        """The metrics of the last step, as `gradrail.metrics` gives them."""
        return metrics(self._stepper.state, labels=labels)

    def culprits(self) -> list[tuple[str, float]]:
        """The parameters behind `monitor`'s peak, as `gradrail.culprits` gives them."""
        return self._stepper.culprits()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, whose moments start at zero. The others keep theirs."""
        tx = self._stepper.tx
        if isinstance(param_group, dict) and param_group.get("tx", tx) is not tx:
            raise ValueError(
                "a parameter group sets 'tx', but all groups share one; use gradrail.partition."
            )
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
        """Restores what `state_dict` returned, by name if the parameters had and have names.

        After an error, everything is as it was.
        """
        prepare = functools.partial(loading.prepared, self._stepper.options)
        with self.register_load_state_dict_pre_hook(prepare):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "tx": self._stepper.tx}

    def __setstate__(self, state: dict[str, Any]) -> None:
        rest = dict(state)
        if "tx" in rest:
            self._stepper = Stepper(rest.pop("tx"))
        given = rest.pop("state")
        self._stepper.start(rest["param_groups"], given.get(loading.LOADED, given), strict=True)
        super().__setstate__({**rest, TAKES_SCALER: self._stepper.flat_shards is None})
        self.defaults["lr"] = self._stepper.options.defaults["lr"]


def _share_of(groups: Groups) -> FlatShards | None:
    """How the ranks share the parameters, if a sharding optimizer has built this one."""
    zero = calling_zero()
    # Others of its kind, which name no group, also copy their keywords into the groups.
    is_wrapped = zero is not None or any("tx" in group for group in groups)
    ranks = None if zero is None else zero.process_group
    if not (is_wrapped and dist.is_initialized() and dist.get_world_size(ranks) > 1):
        return None
    return FlatShards(is_split=True, group=ranks, exempt=(), are_whole=True)
