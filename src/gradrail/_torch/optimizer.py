"""A transformation as a torch.optim optimizer."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from gradrail._base import checks
from gradrail._base.torch_internals import TAKES_SCALER, is_step_watched
from gradrail._rule.transformation import Pair
from gradrail._state import checkpoint, migrations
from gradrail._state.metrics import metrics
from gradrail._state.migrations import is_optional
from gradrail._tensors.flat_shards import FlatShards
from gradrail._torch import amp, loading, saving
from gradrail._torch.by_parameter import Filling
from gradrail._torch.callers import (
    calling_scaler,
    calling_zero,
    is_for_a_full_checkpoint,
    is_for_distributed_checkpoint,
    tell_accelerate,
)
from gradrail._torch.groups import Groups, listed
from gradrail._torch.layout import SHARED
from gradrail._torch.lineup import Lineup
from gradrail._torch.loading import Loaded
from gradrail._torch.remainders import IN_FP16, in_float32
from gradrail._torch.stepper import Stepper

_Step = TypeVar("_Step", bound=Callable[..., Any])
_RATE = re.compile(r"scale_by_learning_rate(_\d+)?/lr$")


def _with_hooks(step: _Step) -> _Step:
    """Adds torch's wrapper only where it is noticed: it takes as long as a small model's step."""
    watched = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def either(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # it is one kernel already, and reads the groups anew
            return torch.compiler.disable(either)(optimizer, *args, **kwargs)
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
        tx: The whole transformation, up to and including the optimizer. A group may also have an
            `"optimizer"` of its own, which follows `tx` for its parameters alone.
        multipliers: Those of `"lr"` and `"weight_decay"` that multiply what `tx` has, and start at
            1. Otherwise a group's number replaces that of `tx`, and is an error where `tx` has no
            single one, as with a schedule.

    Examples:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> tx = gradrail.chain(gradrail.clip_by_global_norm(1.0), gradrail.sgd(0.5))
        >>> optimizer = gradrail.Optimizer([weight], tx)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> optimizer.step()
        >>> weight.data, optimizer.metrics()["clip_by_global_norm/norm"]
        (tensor([-0.3000, -0.4000]), tensor(5.))
    """

    def __init__(self, params: Iterable[Any], tx: Pair, *, multipliers: Sequence[str] = ()) -> None:
        lineup = Lineup(tx, multipliers)
        self._begin(params, lineup, lineup.defaults([]))
        self.defaults = lineup.defaults(self.param_groups)

    def _begin(self, params: Iterable[Any], lineup: Lineup, defaults: dict[str, Any]) -> None:
        # Lightning's wrapper is a subclass that reads our attributes, but would set its own.
        self._stepper = Stepper(lineup)
        super().__init__(params, defaults)
        self._stepper.share = _share_of(self.param_groups, lineup) or lineup.share
        self._stepper.refresh(self.param_groups)

    def _unscales_itself(self) -> bool:
        """Whether a `GradScaler` is to leave unscaling and skipping to `step`."""
        # FSDP1's scaler lets the ranks agree on an overflow only if it does the unscaling itself.
        pieces = self._stepper.flat_shards
        return pieces is None or pieces.are_whole

    @_with_hooks
    def step(self, closure: Callable[[], Any] | None = None, **extras: Any) -> Any:
        """Takes a step, and returns what `closure` did. It may clip each `.grad` in place.

        Args:
            closure: Computes the gradients.
            extras: The further arguments that `tx` takes, such as the `weight=` of `accumulate`.
        """
        if self._stepper.evaluation.is_on:
            raise RuntimeError(
                "the parameters hold averaged weights, so a step would be undone. Call "
                "optimizer.train() before the forward pass, also after loading a checkpoint that "
                "was saved in eval mode."
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if "found_inf" not in vars(self):
            self._stepper.step(self.param_groups, extras)
            return loss
        taken = amp.take(self)
        scaling = amp.scaling_in(taken)
        if scaling is None:
            self._stepper.step(self.param_groups, extras)
        elif not self._stepper.step_scaled(self.param_groups, extras, scaling):
            tell_accelerate(self)
        vars(self).update(taken)
        return loss

    @property
    def stepped(self) -> bool:
        """Whether the last step was applied, whoever skipped it. It waits for the device."""
        return self._stepper.stepped()

    def metrics(self, *, labels: bool = False) -> dict[str, Tensor]:
        """The metrics of the last step, as `gradrail.metrics` gives them.

        There is no rate among them while groups that share one rule differ in theirs.
        """
        found = metrics(self._stepper.state, labels=labels)
        if self._stepper.rates_differ():
            return {key: x for key, x in found.items() if not _RATE.search(key)}
        return found

    def culprits(self) -> list[tuple[str, float]]:
        """The parameters behind `monitor`'s peak, as `gradrail.culprits` gives them."""
        return self._stepper.culprits()

    def master_weights(self) -> Iterator[Tensor]:
        """A float32 copy of each distinct parameter, in the order of the groups, one at a time.

        A compensated weight comes with the 16 bits that its parameter lacks. In eval mode the
        copies are those of the averages. A parameter that is wider or complex keeps its dtype.

        Examples:
            >>> weight = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
            >>> optimizer = gradrail.optim.SGD([weight], lr=1e-3, weights="compensated")
            >>> weight.grad = torch.ones_like(weight)
            >>> optimizer.step()
            >>> weight.item(), list(optimizer.master_weights())
            (1.0, [tensor([0.9990])])
        """
        stepper = self._stepper
        stepper.refresh(self.param_groups)
        entries = {} if stepper.evaluation.is_on else stepper.split()
        return (in_float32(param, entries.get(param, {})) for param in stepper.params)

    def eval(self) -> None:
        """Puts the weights that `gradrail.eval_params` gives into the parameters.

        It keeps a copy of the training weights, which a checkpoint then holds too, and a step is an
        error until `train`. It does nothing without an average, or in eval mode.
        """
        self._stepper.begin_to_evaluate(self.param_groups)

    def train(self) -> None:
        """Puts the training weights back, bit for bit, if `eval` has replaced them."""
        self._stepper.end_evaluating()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Calls `eval`, and at the end `train`, unless the optimizer was in eval mode already.

        Examples:
            >>> weight = torch.zeros(1, requires_grad=True)
            >>> tx = gradrail.chain(gradrail.sgd(1.0), gradrail.average_params(0.75))
            >>> optimizer = gradrail.Optimizer([weight], tx)
            >>> weight.grad = torch.tensor([4.0])
            >>> optimizer.step()
            >>> with optimizer.evaluating():
            ...     weight.item()
            -1.0
        """
        was_evaluating = self._stepper.evaluation.is_on
        try:
            self.eval()
            yield
        finally:
            if not was_evaluating:
                self.train()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, whose moments start at zero. The others keep theirs."""
        lineup = self._stepper.lineup
        given = list(param_group) if isinstance(param_group, dict) else []
        super().add_param_group(param_group)
        try:
            lineup.require_shared(param_group)
            lineup.complete(param_group, given)
            if self._stepper.state is not None:
                self._stepper.admit(self.param_groups)
        except Exception:
            self.param_groups.pop()
            raise

    @property
    def state(self) -> Any:
        return self._stepper.shown(self.param_groups)

    @state.setter
    def state(self, given: dict[Any, Any]) -> None:
        if self._stepper.state is not None:  # before that, it is torch's constructor
            self._stepper.live.replace(given)

    def state_dict(self) -> dict[str, Any]:
        """The groups and the state, in torch.optim's form. It holds the live tensors."""
        stepper = self._stepper
        stepper.refresh(self.param_groups)
        was_out = stepper.live.is_out
        stepper.show()
        with self.register_state_dict_post_hook(lambda _, saved: self._packed(saved), prepend=True):
            saved = super().state_dict()
        stepper.live.is_out = was_out or stepper.live.has_edits()
        return saved

    def _packed(self, saved: dict[str, Any]) -> dict[str, Any]:
        stepper = self._stepper
        saved = saving.packed(saved)
        for position, key in stepper.estimates.paths:  # which the state has
            saved["param_groups"][position].pop(key, None)
        shared = self._apart(stepper.split()[None])
        notes = {IN_FP16: True} if stepper.has_remainders_in_fp16() else {}
        if shared or notes:
            paths = {key.removeprefix(SHARED): entry for key, entry in shared.items()}
            saved[loading.APART] = {"version": checkpoint.VERSION, "state": paths, **notes}
        is_distributed = is_for_distributed_checkpoint()
        keys = dict(zip(listed(self.param_groups), listed(saved["param_groups"]), strict=True))
        for param, entries in stepper.beside_the_state(is_distributed).items():
            if param in keys:
                saved["state"].setdefault(keys[param], {}).update(entries)
        if is_distributed and is_for_a_full_checkpoint():  # which fails on any key that this lacks
            saving.copy_shared_entries(saved, most=math.inf)
        elif is_distributed:
            stepper.note_the_template()
            # The same dict may be what a load fills, and must then ask for no key that was not
            # saved. So it has no copies before a step, nor after it was once given out without.
            stepper.has_one_host |= not stepper.has_stepped
            if not stepper.has_one_host:
                saving.copy_shared_entries(saved)
        return saved

    def _apart(self, shared: dict[str, Any]) -> dict[str, Any]:
        """Those of the shared entries that a checkpoint holds beside the parameters' states."""
        if not self._stepper.params:
            return shared
        optional = {key: entry for key, entry in shared.items() if is_optional(key)}
        return {key: x for key, x in optional.items() if not checkpoint.is_unused(key, x)}

    def load_state_dict(self, state_dict: dict[str, Any], strict: bool = True) -> None:
        """Restores what `state_dict` returned, by name if the parameters had and have names.

        After an error, everything is as it was.

        Args:
            state_dict: The checkpoint.
            strict: If False, a rule may have been added or removed since. Each rule whose state
                still fits gets it, and a warning names the rest.
        """
        strict = checks.flag("strict", strict)
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, not {type(state_dict).__name__}.")
        with self.register_load_state_dict_pre_hook(lambda _, saved: self._prepared(saved, strict)):
            super().load_state_dict(state_dict)

    def _prepared(self, saved: dict[str, Any], strict: bool) -> dict[str, Any]:
        return loading.prepared(self._stepper.lineup, self.param_groups, saved, strict)

    def __getstate__(self) -> dict[str, Any]:
        stepper = self._stepper
        stepper.refresh(self.param_groups)
        stepper.show()
        state = {**stepper.live.entries, None: stepper.split()[None]}
        for param, entries in stepper.beside_the_state().items():
            state[param] = state.get(param, {}) | entries
        own = {"defaults": self.defaults, "state": state, "param_groups": self.param_groups}
        return own | stepper.lineup.keywords

    def __setstate__(self, state: dict[str, Any]) -> None:
        rest = dict(state)
        loaded = rest["state"].get(loading.LOADED)
        if loaded is None:
            loaded = Loaded(rest["state"], strict=True)
            self._stepper = Stepper(self._lineup_from(rest))
        del rest["state"]
        for group, kept in zip(rest["param_groups"], loaded.kept, strict=False):
            group |= kept
        stepper = self._stepper
        stepper.load(
            rest["param_groups"], loaded.entries, Filling(True, loaded.strict), loaded.in_fp16
        )
        super().__setstate__(rest)

    def _lineup_from(self, pickled: dict[str, Any]) -> Lineup:
        """Takes the lineup's keywords out of what `__getstate__` returned."""
        if "multipliers" not in pickled:
            migrations.add_multipliers(pickled, Lineup(pickled["tx"]))
        return Lineup(pickled.pop("tx"), pickled.pop("multipliers"))


class _TakesScaler:
    """The attribute that a `GradScaler` reads just before it steps. `attach` may shadow it."""

    def __get__(self, optimizer: Optimizer | None, owner: type) -> bool:
        if optimizer is None or optimizer._unscales_itself():
            return True
        if calling_scaler():
            optimizer._stepper.applied = False  # since on an overflow no `step` will follow
        return False


setattr(Optimizer, TAKES_SCALER, _TakesScaler())


def _share_of(groups: Groups, lineup: Lineup) -> FlatShards | None:
    """How the ranks share the parameters, if a sharding optimizer has built this one."""
    zero = calling_zero()
    # Others of its kind, which name no group, also copy their keywords into the groups.
    is_wrapped = zero is not None or any(key in x for x in groups for key in lineup.of_all_groups)
    ranks = None if zero is None else zero.process_group
    if not (is_wrapped and dist.is_initialized() and dist.get_world_size(ranks) > 1):
        return None
    return FlatShards(is_split=True, group=ranks, are_whole=True)
