"""What torch's classes share."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

from gradrail._base.devices import CPU
from gradrail._combinators.low_precision import Storage
from gradrail._program.entries import HALVES
from gradrail._state import kinds, migrations
from gradrail._torch import loading
from gradrail._torch.groups import listed
from gradrail._torch.lineup import Lineup
from gradrail._torch.optimizer import Optimizer
from gradrail.optim._layout import CLOCK
from gradrail.optim._lineup import Form, Group, TorchLineup

_KEYWORDS = (
    "max_grad_norm",
    "skip_nonfinite",
    "before",
    "process_group",
    "weights",
    "moments",
    "average",
)


class TorchClass(Optimizer):
    """An `Optimizer` with the options, the state and the checkpoints of one of torch's classes.

    Attributes:
        _peer: That class, or None for an optimizer that torch lacks.
        _options: The keys of a group that `_form` reads, beside `lr`.
        _extras: The options that `_peer` lacks, with their defaults. A group gets one only if it is
            used, so that no checkpoint must have it.
        _marks: The keys that its groups have had in every version of torch.
        _aliens: The keys by which the groups of a class that has those too are told from its own.
    """

    _peer: ClassVar[type[torch.optim.Optimizer] | None] = None
    _options: ClassVar[tuple[str, ...]]
    _extras: ClassVar[dict[str, Any]] = {}
    _marks: ClassVar[tuple[str, ...]]
    _aliens: ClassVar[tuple[str, ...]] = ()

    def __init__(self, arguments: dict[str, Any]) -> None:
        """Takes the `locals()` of a subclass's constructor."""
        options = {key: x for key, x in arguments.items() if key not in ("self", "__class__")}
        params = options.pop("params")
        lineup = self._lineup_from(options)
        extras = {key: options.pop(key) for key in self._extras}
        used = {key: x for key, x in extras.items() if x is not self._extras[key]}
        # torch's own constructor knows what it refuses, and the keys that its checkpoints have.
        peer: Any = self._peer
        defaults = peer([torch.zeros(1, 1, device=CPU)], **options).defaults if peer else options
        self._begin(params, lineup, defaults | used)

    @staticmethod
    def _form(group: Group) -> Form:
        """What a group's options come to."""
        raise NotImplementedError

    def rates(self) -> list[float]:
        """The learning rate that each group's next step will have.

        That is its `lr`, times Prodigy's estimate or the share of a schedule-free warm-up. Those
        two, and an `lr` that is a tensor, make the host wait for the device.
        """
        return [float(group["lr"]) * self._share_of_the_rate(group) for group in self.param_groups]

    def _share_of_the_rate(self, group: Group) -> float:
        return 1.0

    def _lineup_from(self, pickled: dict[str, Any]) -> Lineup:
        migrations.add_average(pickled)
        keywords = {key: pickled.pop(key) for key in _KEYWORDS}
        return TorchLineup(self._form, self._options, keywords)

    def _unscales_itself(self) -> bool:
        """Only where it must, since a trainer then refuses to clip."""
        stepper = self._stepper
        must = (
            bool(stepper.lineup.head.members())
            or stepper.runner.process_group is not None
            or any(group.get("fused") for group in self.param_groups)
            or any(x.dtype == torch.float16 and x.requires_grad for x in listed(self.param_groups))
        )
        return must and super()._unscales_itself()

    def _packed(self, saved: dict[str, Any]) -> dict[str, Any]:
        saved = super()._packed(saved)
        # torch keeps the counts on the host unless it is asked not to, and would wait for each.
        for group in saved["param_groups"]:
            for key in Storage._fields:  # a checkpoint loads into any setting
                group.pop(key, None)
            for key in () if group.get("fused") or group.get("capturable") else group["params"]:
                step = saved["state"].get(key, {}).get("step")
                if isinstance(step, Tensor) and not step.is_meta:
                    saved["state"][key]["step"] = step.to(CPU)
        return saved

    def _apart(self, shared: dict[str, Any]) -> dict[str, Any]:
        rounds = any(param.dtype in HALVES for param in self._stepper.params)
        return {key: entry for key, entry in shared.items() if rounds or key != CLOCK}

    def _prepared(self, saved: dict[str, Any], strict: bool) -> dict[str, Any]:
        """As in torch, the parameters go by position, and the options are the checkpoint's."""
        self._require_own_kind(saved)
        groups = self.param_groups
        if len(saved["param_groups"]) != len(groups):
            return saved  # which torch refuses
        pairs = zip(saved["param_groups"], groups, strict=True)
        olds = [self._loaded_group(old, own) for old, own in pairs]
        entries = loading.by_position(saved, olds, groups)
        keys = set(listed(olds))
        entries |= {key: x for key, x in saved["state"].items() if key not in keys}
        entries |= loading.apart(saved)
        state = {loading.LOADED: loading.Loaded(entries, strict, in_fp16=loading.in_fp16(saved))}
        return {**saved, "param_groups": olds, "state": state}

    def _loaded_group(self, saved: Group, present: Group) -> Group:
        """An older torch lacks some options, and `ZeroRedundancyOptimizer` adds the keywords."""
        lacking = {key: present[key] for key in [*self.defaults, *self._options] if key in present}
        loaded = {key: x for key, x in (lacking | saved).items() if key not in _KEYWORDS}
        return loaded | {key: present[key] for key in Storage._fields if key in present}

    def _require_own_kind(self, saved: dict[str, Any]) -> None:
        name = f"gradrail.optim.{type(self).__name__}"
        if not kinds.is_of_an_optimizer(saved):
            loading.refuse_kind(saved, name, "it has no param_groups")
        if kinds.is_of_our_optimizer(saved):
            loading.refuse_kind(saved, name, "it has other keys than torch's")
        for group in saved["param_groups"]:
            lacking = [key for key in self._marks if key not in group]
            if lacking:
                loading.refuse_kind(saved, name, f"its groups have no {lacking[0]!r}")
            for key in [key for key in self._aliens if key in group]:
                loading.refuse_kind(saved, name, f"its groups have {key!r}")
