"""Keeps a group's `lr` or `weight_decay` from being taken for what it is not.

Each is a value for some transformations, and a multiplier for others.
"""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple, TypeAlias

from gradrail._base.checks import known_now
from gradrail._core import checkpoint
from gradrail._interop.groups import Groups

VALUE, COMMON_VALUE, MULTIPLIER = "value", "value for every part", "multiplier"
# A checkpoint records each key's kind as one digit, which is its place here.
_KINDS = None, VALUE, MULTIPLIER, COMMON_VALUE

# What torch's schedulers keep in a group. Those that add the last two take absolute rates.
SCHEDULER_KEYS = "initial_lr", "min_lr", "max_lr", "swa_lr"
# A multiplier that falls to this share of what it was, in one go, is more likely a value.
_STEEPEST_FALL = {"lr": 0.01, "weight_decay": 0.1}
# From here on, a number is likely enough as a multiplier whatever else it resembles.
_LIKELY_MULTIPLIER = 0.5


class Meaning(NamedTuple):
    """What one key of the groups means.

    Attributes:
        default: The number in a group that does not set it.
        may_differ: Whether a transformation with the same state could give it another meaning.
    """

    kind: str
    default: float
    may_differ: bool = True


Meanings: TypeAlias = dict[str, Meaning]


def record_of(meanings: Meanings) -> int:
    """A checkpoint's version, with a further digit for `lr` and one for `weight_decay`.

    It is no entry of its own, since `torch.distributed.checkpoint` would miss that in an older one.
    """
    rate = _KINDS.index(meanings["lr"].kind)
    decay = _KINDS.index(meanings["weight_decay"].kind) if "weight_decay" in meanings else 0
    return 100 * checkpoint.VERSION + 10 * rate + decay


def recorded(record: Any) -> dict[str, str | None]:
    """The kind of each key, or nothing for a checkpoint that holds a bare version."""
    has_digits = isinstance(record, int) and record >= 100
    checkpoint.stored_entries({"version": record // 100 if has_digits else record, "state": {}})
    if not has_digits:
        return {}
    return {"lr": _KINDS[record // 10 % 10], "weight_decay": _KINDS[record % 10]}


def reconciled(saved: Groups, record: Any, groups: Groups, meanings: Meanings) -> Groups:
    """A checkpoint's groups, but with the numbers of `groups` where its own say nothing.

    Such are a key that is missing, and a multiplier that was left at 1 where there is now a value.
    Any other change of meaning is refused, since a scheduler may hold copies of the number.
    """
    kinds = recorded(record)
    for key, meaning in meanings.items():
        if all(key in group for group in saved):
            kind = kinds[key] if kinds else _inferred(key, saved, groups, meaning)
            if kind in (None, meaning.kind) or all(_start(key, x) == 0 for x in saved):
                continue
            if kind != MULTIPLIER or any(_is_set(key, group) for group in saved):
                raise _misread(key, kind, meaning)
            if not kinds:
                _warn(f"the checkpoint's {key} of 1 seems to be a multiplier, and is not loaded.")
        keys = (key, *SCHEDULER_KEYS) if key == "lr" else (key,)
        saved = [
            {k: x for k, x in old.items() if k not in keys} | {k: own[k] for k in keys if k in own}
            for old, own in zip(saved, groups, strict=True)
        ]
    return saved


def require_same(groups: Groups, record: Any, defaults: Groups, meanings: Meanings) -> None:
    """For groups that a checkpoint has overwritten already."""
    kinds = recorded(record)
    for key, meaning in meanings.items():
        kind = kinds[key] if kinds else _inferred(key, groups, defaults, meaning)
        is_loaded = any(_start(key, group) not in (0, meaning.default) for group in groups)
        if kind not in (None, meaning.kind) and is_loaded:
            raise _misread(key, kind, meaning)


def _misread(key: str, kind: str | None, meaning: Meaning) -> ValueError:
    return ValueError(
        f"the checkpoint's {key} is a {kind}, but for this tx it would be a {meaning.kind}. Resume "
        f"with a tx that sets {key} in the same way. Or delete {key!r} from each of the "
        f"checkpoint's param_groups, and do not load the state of any scheduler."
    )


def _start(key: str, group: dict[str, Any]) -> Any:
    """A group's number before any scheduler changed it, or None if that is on a device."""
    return known_now(group.get("initial_lr", group[key]) if key == "lr" else group[key])


def _is_set(key: str, group: dict[str, Any]) -> bool:
    return known_now(group[key]) != 1 or (key == "lr" and "initial_lr" in group)


def _inferred(key: str, saved: Groups, groups: Groups, meaning: Meaning) -> str:
    """The kind in a checkpoint without a record, from where its numbers differ from ours."""
    pairs = [(_start(key, old), _start(key, own)) for old, own in zip(saved, groups, strict=True)]
    pairs = [(old, own) for old, own in pairs if old and own is not None and old != own]
    if not (pairs and meaning.may_differ):
        return meaning.kind
    if meaning.kind != MULTIPLIER and any(old == 1 for old, _ in pairs):
        return MULTIPLIER
    # A value that has only been lowered is as it should be, and so is a multiplier of 1.
    doubts = [old for old, own in pairs if (old != 1 if meaning.kind == MULTIPLIER else old > own)]
    if doubts:
        _warn(
            f"the checkpoint does not record whether its {key} of {doubts[0]:g} is a value or a "
            f"multiplier, and it is read as a {meaning.kind}. If tx has changed since, set {key} "
            f"in optimizer.param_groups after loading."
        )
    return meaning.kind


class MultiplierWatch:
    """Warns once if a multiplier is evidently set to an absolute value.

    Args:
        numbers: The constants that it multiplies.
    """

    def __init__(self, key: str, numbers: list[float]) -> None:
        self._key = key
        self._numbers = numbers
        self._last: dict[int, float] = {}  # by group, the last multiplier other than 0
        self._has_warned = False

    def accept(self, groups: Groups) -> None:
        """Takes the groups' numbers to be meant as multipliers."""
        for index, group in enumerate(groups):
            self._last[index] = _start(self._key, group) or self._last.get(index, 1.0)

    def look_at(self, groups: Groups) -> None:
        found = [self._absolute(group, self._last.get(i, 1.0)) for i, group in enumerate(groups)]
        self.accept(groups)
        if any(found) and not self._has_warned:
            self._has_warned = True
            _warn(
                f"a parameter group or a scheduler sets {self._key} to {max(found):g}, but tx has "
                f"no one number for that, so it is a multiplier of what tx has. Set it relative to "
                f"1, or give tx the value."
            )

    def _absolute(self, group: dict[str, Any], last: float) -> float:
        """The number in a group that looks absolute, or 0."""
        peaks = [known_now(group.get(key)) for key in SCHEDULER_KEYS[2:] if self._key == "lr"]
        for peak in filter(None, peaks):
            return peak if peak < _LIKELY_MULTIPLIER else 0.0
        number = _start(self._key, group) or 0.0
        has_fallen = number <= _STEEPEST_FALL[self._key] * last
        is_repeated = last == 1 and number < _LIKELY_MULTIPLIER and number in self._numbers
        return number if has_fallen or is_repeated else 0.0


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)
