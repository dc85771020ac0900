"""Whether a group's `lr` or `weight_decay` is a value or a multiplier, and the record of that.

A checkpoint's number is never loaded with another meaning than it had.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

from gradrail._base.checks import known_now
from gradrail._state import checkpoint
from gradrail._state.migrations import records_no_kinds
from gradrail._torch.groups import Groups

VALUE, COMMON_VALUE, MULTIPLIER = "value", "value for every part", "multiplier"
# A checkpoint records each key's kind as one digit, which is its place here.
_KINDS = None, VALUE, MULTIPLIER, COMMON_VALUE

MAY_MULTIPLY = "lr", "weight_decay"
# What torch's schedulers keep in a group.
SCHEDULER_KEYS = "initial_lr", "min_lr", "max_lr", "swa_lr"


class Meaning(NamedTuple):
    """What one key of the groups means.

    Attributes:
        default: The number in a group that does not set it.
        is_locked: Whether it can only be a multiplier, and `multipliers` does not name it.
        unrecorded: Its kind in a checkpoint that was written before kinds were recorded.
    """

    kind: str
    default: float
    is_locked: bool
    unrecorded: str


Meanings: TypeAlias = dict[str, Meaning]


def checked_multipliers(given: Any) -> tuple[str, ...]:
    if not isinstance(given, (list, tuple, set, frozenset)):
        raise TypeError(f"multipliers must be a list of keys, such as ['lr'], not {given!r}.")
    for key in [key for key in given if key not in MAY_MULTIPLY]:
        raise ValueError(f"multipliers may have only 'lr' and 'weight_decay', not {key!r}.")
    return tuple(key for key in MAY_MULTIPLY if key in given)


def require_unset(key: str, group: dict[str, Any]) -> None:
    """That a group leaves a locked key at 1, or turns the decay off."""
    if _is_set(key, group) or _is_scheduled(key, group):
        raise locked(key)


def locked(key: str) -> ValueError:
    return ValueError(
        f"a parameter group or a scheduler sets {key!r}, but tx has no single number for that to "
        f"replace: it has a schedule, a tensor, several such numbers or another library's "
        f"optimizer. To multiply what tx has, pass multipliers=[{key!r}] to Optimizer. To set the "
        f"value, give tx one number."
    )


def record_of(meanings: Meanings) -> int:
    """A checkpoint's version, with a further digit for `lr` and one for `weight_decay`.

    It is no entry of its own, since `torch.distributed.checkpoint` would miss that in an older one.
    """
    rate = _KINDS.index(meanings["lr"].kind)
    decay = _KINDS.index(meanings["weight_decay"].kind) if "weight_decay" in meanings else 0
    return 100 * checkpoint.VERSION + 10 * rate + decay


def recorded(record: Any, meanings: Meanings) -> dict[str, str | None]:
    """The kind that each key has in a checkpoint."""
    version = record if records_no_kinds(record) else record // 100
    checkpoint.stored_entries({"version": version, "state": {}})  # which refuses a newer one
    if records_no_kinds(record):
        return {key: meaning.unrecorded for key, meaning in meanings.items()}
    return {"lr": _KINDS[record // 10 % 10], "weight_decay": _KINDS[record % 10]}


def reconciled(
    saved: dict[str, Any], record: Any, group: dict[str, Any], meanings: Meanings
) -> dict[str, Any]:
    """A checkpoint's group, but with the numbers of `group` where its own say nothing.

    Such are a key that is missing, and a multiplier of 1 that `multipliers` does not name.
    """
    kinds = recorded(record, meanings)
    for key, meaning in meanings.items():
        if key in saved and records_no_kinds(record) and meaning.kind != MULTIPLIER:
            _require_no_doubt(key, saved, group)
        if key not in saved or not _is_to_be_loaded(key, saved, kinds[key], meaning):
            keys = (key, *SCHEDULER_KEYS) if key == "lr" else (key,)
            saved = {k: x for k, x in saved.items() if k not in keys}
            saved |= {k: group[k] for k in keys if k in group}
    return saved


def _is_to_be_loaded(key: str, saved: dict[str, Any], kind: str | None, meaning: Meaning) -> bool:
    """Whether a saved number means the same now. It raises unless it is then a multiplier of 1."""
    if kind is None or _start(key, saved) == 0:
        return True
    if kind == meaning.kind and not meaning.is_locked:
        return True
    # A scheduler's own checkpoint would put its copy of the 1 in place of a value.
    would_return = _is_scheduled(key, saved) and not meaning.is_locked
    if kind != MULTIPLIER or _is_set(key, saved) or would_return:
        raise _misread(key, kind)
    return False


def _require_no_doubt(key: str, saved: dict[str, Any], group: dict[str, Any]) -> None:
    """Without a record, a 1 may be the multiplier of a schedule that has since become a number."""
    if _start(key, saved) == 1 != _start(key, group):
        raise ValueError(
            f"the checkpoint does not record whether its {key} of 1 is a value or a multiplier. To "
            f"go on at a value of 1, give tx that value. {_how_to_drop(key)}"
        )


def require_same(groups: Groups, record: Any, meanings: Meanings) -> None:
    """For groups that a checkpoint has overwritten already."""
    kinds = recorded(record, meanings)
    for key, meaning in meanings.items():
        is_loaded = any(_start(key, group) not in (0, meaning.default) for group in groups)
        if kinds[key] not in (None, meaning.kind) and is_loaded:
            raise _misread(key, kinds[key])


def _misread(key: str, kind: str | None) -> ValueError:
    remedy = f"Resume with a tx that sets {key} in the same way, and no {key!r} in multipliers."
    if kind == MULTIPLIER:
        remedy = (
            f"Pass multipliers=[{key!r}] to Optimizer. If only some of the groups' own optimizers "
            f"had a multiplier, give that to those groups instead."
        )
    return ValueError(
        f"the checkpoint's {key} is a {kind}, but for this tx it is not. {remedy} "
        f"{_how_to_drop(key)}"
    )


def _how_to_drop(key: str) -> str:
    return (
        f"Or delete {key!r} from each of the checkpoint's param_groups, and do not load the state "
        f"of any scheduler."
    )


def _start(key: str, group: dict[str, Any]) -> Any:
    """A group's number before any scheduler changed it, or None if that is on a device."""
    return known_now(group.get("initial_lr", group[key]) if key == "lr" else group[key])


def _is_set(key: str, group: dict[str, Any]) -> bool:
    idle = (1,) if key == "lr" else (0, 1)
    return known_now(group[key]) not in idle or _start(key, group) not in idle


def _is_scheduled(key: str, group: dict[str, Any]) -> bool:
    return key == "lr" and "initial_lr" in group
