"""What torch's classes share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from gradrail._base.devices import CPU
from gradrail._core import checkpoint, kinds
from gradrail._core.transformation import Pair
from gradrail._interop import loading
from gradrail._interop.groups import listed
from gradrail._interop.layout import SHARED
from gradrail._interop.lineup import Lineup
from gradrail._interop.optimizer import Optimizer
from gradrail.optim._lineup import Form, Group, TorchLineup

_KEYWORDS = "max_grad_norm", "skip_nonfinite", "before", "process_group"
# The key of a checkpoint for what torch's have no place for. torch's classes ignore it.
_OURS = "gradrail"


class TorchClass(Optimizer):
    """An `Optimizer` with the options, the state and the checkpoints of one of torch's classes.

    Attributes:
        _peer: That class.
        _options: The keys of a group that `_form` reads, beside `lr`.
        _marks: The keys that its groups have had in every version of torch.
    """

    _peer: ClassVar[type[torch.optim.Optimizer]]
    _options: ClassVar[tuple[str, ...]]
    _marks: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        params: Iterable[Any],
        options: dict[str, Any],
        max_grad_norm: float | None,
        skip_nonfinite: bool,
        before: Pair | None,
        process_group: Any,
    ) -> None:
        # torch's own constructor knows what it refuses, and the keys that its checkpoints have.
        peer: Any = self._peer
        defaults = peer([torch.zeros(1, 1, device=CPU)], **options).defaults
        values = max_grad_norm, skip_nonfinite, before, process_group
        self._begin(params, self._lineup_from(dict(zip(_KEYWORDS, values, strict=True))), defaults)

    @staticmethod
    def _form(group: Group) -> Form:
        """What a group's options come to."""
        raise NotImplementedError

    def _lineup_from(self, pickled: dict[str, Any]) -> Lineup:
        keywords = {key: pickled.pop(key) for key in _KEYWORDS}
        return TorchLineup(self._form, self._options, keywords)

    def _packed(self, saved: dict[str, Any]) -> dict[str, Any]:
        saved = super()._packed(saved)
        # torch keeps the counts on the host unless it is asked not to, and would wait for each.
        for group in saved["param_groups"]:
            for key in () if group.get("fused") or group.get("capturable") else group["params"]:
                step = saved["state"].get(key, {}).get("step")
                if isinstance(step, Tensor) and not step.is_meta:
                    saved["state"][key]["step"] = step.to(CPU)
        shared = {key.removeprefix(SHARED): x for key, x in self._stepper.split()[None].items()}
        return saved | ({_OURS: {"version": checkpoint.VERSION, "state": shared}} if shared else {})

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
        if _OURS in saved:
            entries[None] = {
                SHARED + k: x for k, x in checkpoint.stored_entries(saved[_OURS]).items()
            }
        state = {loading.LOADED: loading.Loaded(entries, strict)}
        return {**saved, "param_groups": olds, "state": state}

    def _loaded_group(self, saved: Group, present: Group) -> Group:
        """An older torch lacks some options, and `ZeroRedundancyOptimizer` adds the keywords."""
        lacking = {key: present[key] for key in [*self.defaults, *self._options] if key in present}
        return {key: x for key, x in (lacking | saved).items() if key not in _KEYWORDS}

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
