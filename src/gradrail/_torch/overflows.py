"""Lets a guard count the steps that a `GradScaler` skips, which never reach it."""

from __future__ import annotations

from typing import Any

from gradrail._base.numbers import Flag, as_flag, move
from gradrail._base.trees import State
from gradrail._rule.fields import Fields
from gradrail._rule.series import Guarded
from gradrail._rule.stage import Stage
from gradrail._rule.states import states_in
from gradrail._tensors.tensors import Tensors
from gradrail._torch.amp import Scaling
from gradrail._transforms.guards import require_patience

_DEFAULT_SCALE = 2.0**16
_MOST_EXCUSED = 32  # halvings, for a scale that the scaler does not tell


class Overflows:
    """The first guard with a `max_consecutive` counts them, or else the first guard."""

    def __init__(self, stage: Stage) -> None:
        guards = [x.rule for x in stage.walk() if isinstance(x, Guarded)]
        limits = [x.recipe and x.recipe.kwargs.get("max_consecutive") for x in guards]
        self._names = {guard.name for guard in guards}
        self._place = next((i for i, most in enumerate(limits) if most is not None), 0)
        self._most: Any = limits[self._place] if guards else None
        self._has_settled, self._excused = False, 0

    def judge(self, overflowed: Flag, scaling: Scaling, leaves: Tensors, state: State) -> Flag:
        """Whether this step counts towards `max_consecutive`. It raises if that is one too many."""
        if self._most is None:
            return overflowed
        if not self._has_settled:
            self._has_settled = not overflowed
            if overflowed and self._is_backing_off(scaling, leaves):
                self._excused += 1
                return False
        if overflowed is not False:
            count = self._fields(state)["consecutive"]
            require_patience(
                count + move(overflowed, count.device) <= self._most, self._most, leaves
            )
        return overflowed

    def record(self, overflowed: Flag, counts: Flag, state: State) -> None:
        """Writes into the state's own tensors."""
        fields = {} if overflowed is False else self._fields(state)
        if fields:
            device = fields["skipped"].device
            skipped, counted = (move(as_flag(x, device), device) for x in (overflowed, counts))
            fields["skipped"].logical_or_(skipped)
            fields["skipped_steps"].add_(skipped)
            fields["consecutive"].add_(counted)

    def _fields(self, state: State) -> Fields:
        guards = [node[name] for name, node in states_in(state) if name in self._names]
        guards = [fields for fields in guards if "consecutive" in fields]
        return guards[self._place] if guards else {}

    def _is_backing_off(self, scaling: Scaling, leaves: Tensors) -> bool:
        """Whether a lower scale may yet cure the overflows that a run starts with."""
        scale = None if scaling.scale is None else scaling.scale.item()
        if self._excused >= _MOST_EXCUSED if scale is None else scale <= 1:
            return False
        # The ranks would not agree on what their entries say.
        if (scale or 0) > _DEFAULT_SCALE or leaves.spans_ranks():
            return True
        # A NaN loss leaves only NaN and 0. An overflow leaves an inf, or spares some entry.
        return any(((x != 0) & ~x.isnan()).any() for x in leaves.grouping().dense().values())
