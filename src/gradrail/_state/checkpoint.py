"""States as flat, versioned dicts. docs/formats.md has the format."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import optree
import torch
from torch import Tensor

from gradrail._base.numbers import move, wide_dtype
from gradrail._base.trees import State
from gradrail._rule import pairing
from gradrail._rule.placeholders import is_a_placeholder
from gradrail._rule.states import fields_by_leaf, owner_of
from gradrail._rule.torchopt_quirks import forgets, holds_momentum
from gradrail._state import kinds, salvage
from gradrail._state.entries import (
    Entries,
    by_leaf,
    entries_of,
    is_a_count,
    is_within,
    keys_in,
    map_entries,
    may_be_unmatched,
)
from gradrail._state.migrations import has_an_earlier_dtype, is_optional
from gradrail._state.recoding import Recoding
from gradrail._tensors import shards

VERSION = 1

_MOST_NAMED = 6
_OF_A_MOMENT = {torch.float32, torch.bfloat16, torch.uint8}


def state_dict(state: State) -> dict[str, Any]:
    """A snapshot of any state, torchopt's included, as a versioned dict keyed by path.

    Examples:
        >>> saved = gradrail.state_dict(gradrail.skip_nonfinite().init([torch.zeros(2)]))
        >>> saved["version"], saved["state"]["skip_nonfinite/skipped_steps"]
        (1, tensor(0))
    """
    return snapshot(state, keys_in(state))


def snapshot(state: State, records: Mapping[str, str]) -> dict[str, Any]:
    entries = {path: x for path, x in entries_of(state).items() if not is_unused(path, x)}
    for path, entry in entries.items():
        if is_a_placeholder(entry) and "/_" not in path:
            entries[path] = None
        elif isinstance(entry, Tensor):
            entries[path] = entry.detach().clone()
        elif type(entry) not in (bool, int, float, str, type(None)):
            raise TypeError(
                f"the state's {path!r} is {type(entry).__name__}, which a checkpoint cannot hold; "
                f"keep tensors, numbers and strings in a state."
            )
    keys = {f"/{path}": record for path, record in records.items()}
    return {"version": VERSION, "state": entries, **({"keys": keys} if keys else {})}


def is_unused(path: str, entry: Any) -> bool:
    """Whether a checkpoint leaves an entry out, because it is optional and still 0.

    `torch.distributed.checkpoint` fills that of a fresh state, and needs each of its keys.
    """
    return is_optional(path) and (entry.is_meta or not entry.any())


def load_state_dict(fresh_state: State, saved: Mapping[str, Any], *, strict: bool = True) -> State:
    """Restores a state, so that the run goes on bit for bit as if it had never stopped.

    Args:
        fresh_state: What `init` returns for the same transformation and parameters. It gives the
            structure and the devices, and is not written to.
        saved: What `state_dict` returned.
        strict: If False, a rule may have been added or removed since. Each rule whose state still
            fits gets it, wherever in the chain it now stands, and a warning names the rest.

    Raises:
        ValueError: If the format is newer, an entry is missing, extra or misshapen, or the
            parameters have other keys. The same keys in another order are fine.

    Examples:
        >>> tx = gradrail.skip_nonfinite(torchopt.adam(0.1))
        >>> _, state = tx.update([torch.tensor([torch.nan])], tx.init([torch.zeros(1)]))
        >>> state = gradrail.load_state_dict(tx.init([torch.zeros(1)]), gradrail.state_dict(state))
        >>> gradrail.metrics(state)["skip_nonfinite/skipped_steps"]
        tensor(1)
    """
    state = restore(fresh_state, saved, strict, False, keys_in(fresh_state))
    if holds_momentum(optree.tree_map(_unless_ours, state, is_leaf=lambda n: bool(owner_of(n)))):
        raise ValueError(
            "a newly built torchopt optimizer would mistreat restored momentum on its first step. "
            "Wrap it, as in gradrail.chain(tx), and load into that one's state with strict=False."
        )
    return state


def restore(
    fresh: State, saved: Mapping[str, Any], strict: bool, casts: bool, records: Mapping[str, str]
) -> State:
    """`load_state_dict`, given `keys_in(fresh)`. With `casts`, any float dtype fits another."""
    entries = entries_of(fresh)
    recoding = Recoding(stored_entries(saved), entries)
    stored, wanted = recoding.stored, recoding.wanted

    def fits(path: str, old: Any, new: Any) -> bool:
        is_recoded = recoding.is_narrow and "moments/" in path
        return _fits(path, old, new, casts, is_recoded)

    old_records = {path[1:]: record for path, record in saved.get("keys", {}).items()}
    faults = []
    for outer, old in old_records.items():
        # A record moves with its rule, but the leaves are the same throughout a chain.
        new = records.get(outer) or ("" if strict else next(iter(records.values()), ""))
        if new and new != old:
            faults += _rearrange(stored, outer, old, new, fields_by_leaf(fresh))
    if not strict:
        stored, lost = salvage.matched(stored, wanted, fits)
        warn_of_losses(faults + lost)
    elif not faults:
        missing = [path for path in wanted if path not in stored and not may_be_unmatched(path)]
        faults += [f"{path!r} is missing" for path in missing]
        extra = [path for path in stored if path not in wanted and not may_be_unmatched(path)]
        faults += [f"{path!r} is extra" for path in extra]
        for path in wanted.keys() & stored.keys():
            if not fits(path, stored[path], wanted[path]):
                faults.append(f"{path!r} is {describe(stored[path])}, not {describe(wanted[path])}")
    refuse(faults if strict else [])
    require_counts(stored.items())
    found = {path: _restored(entry, entries[path]) for path, entry in recoding.unfolded(stored)}
    return map_entries(lambda path, x: found[path] if path in found else _restored(x, x), fresh)


def _rearrange(
    stored: dict[str, Any], outer: str, old: str, new: str, vectors: set[tuple[str, str]]
) -> list[str]:
    """Puts the entries that go by position in a new order, or says why not and spoils them."""
    places, count = pairing.positions(new, old), pairing.count(old)
    own: Entries = {path: x for path, x in stored.items() if is_within(path, outer)}
    for path, members in by_leaf(own, [str(index) for index in range(count)], vectors).items():
        if places is None:
            stored |= dict.fromkeys(members or [path], salvage.MISFIT)
        elif members is None:
            stored[path] = own[path][places]
        else:
            stored |= {member: own[members[i]] for member, i in zip(members, places, strict=True)}
    return [] if places else [pairing.difference(old, "the checkpoint", new, "the parameters")]


def require_counts(entries: Iterable[tuple[str, Any]]) -> None:
    """That no number of steps is negative or NaN."""
    for path, entry in [(path, entry) for path, entry in entries if is_a_count(path)]:
        is_known = isinstance(entry, Real) or (isinstance(entry, Tensor) and not entry.is_meta)
        if is_known and not torch.as_tensor(entry).ge(0).all():
            raise ValueError(
                f"the checkpoint is damaged: {path!r} counts steps, but is {entry}. Resume from "
                f"another."
            )


def listed(faults: list[str]) -> str:
    more = f"; and {len(faults) - _MOST_NAMED} more" if len(faults) > _MOST_NAMED else ""
    return "; ".join(faults[:_MOST_NAMED]) + more


def warn_of_losses(lost: list[str]) -> None:
    if lost:
        warnings.warn(f"not all was restored: {listed(lost)}.", stacklevel=4)


def refuse(faults: list[str]) -> None:
    if faults:
        raise ValueError(
            f"the checkpoint does not fit this state: {listed(faults)}. "
            f"Build the same transformation, and call init on the same parameters."
        )


def _unless_ours(node: Any) -> Any:
    return None if owner_of(node) else node


def stored_entries(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    version = saved.get("version") if isinstance(saved, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"the checkpoint has format version {version}, but this gradrail reads up to version "
            f"{VERSION}; upgrade gradrail."
        )
    if version != VERSION or not isinstance(saved.get("state"), Mapping):
        advice = "Pass what gradrail.state_dict returned: load_state_dict(fresh_state, saved)."
        raise ValueError(f"saved has no known format version. {kinds.described(saved) or advice}")
    return saved["state"]


def _fits(path: str, stored: Any, fresh: Any, casts: bool, is_recoded: bool) -> bool:
    if not (isinstance(stored, Tensor) and isinstance(fresh, Tensor)):
        forgotten = stored is None and forgets(path)
        return (
            forgotten or type(stored) is type(fresh) or {type(stored), type(fresh)} == {int, float}
        )
    narrowed = stored.dtype == torch.float64 and fresh.dtype == wide_dtype(fresh.device)
    is_cast = casts and stored.is_floating_point() and fresh.is_floating_point()
    is_cast |= is_recoded and {stored.dtype, fresh.dtype} <= _OF_A_MOMENT
    is_cast |= narrowed or has_an_earlier_dtype(path, stored, fresh)
    return (
        stored.shape == fresh.shape
        and (stored.dtype == fresh.dtype or is_cast)
        and shards.local(stored).shape == shards.local(fresh).shape
    )


def describe(entry: Any) -> str:
    if not isinstance(entry, Tensor):
        return repr(entry)
    shard = (
        f" with a shard of {tuple(shards.local(entry).shape)}" if shards.is_dtensor(entry) else ""
    )
    return f"{entry.dtype} of shape {tuple(entry.shape)}{shard}"


def copy_entry(target: Tensor, stored: Tensor) -> None:
    """Copies from any device and dtype. MPS cannot change both at once where float64 is one."""
    with torch.no_grad():
        own = shards.local(target)
        own.copy_(move(shards.local(stored), own.device))


def _restored(stored: Any, fresh: Any) -> Any:
    if not isinstance(stored, Tensor):
        return stored
    restored = torch.empty_like(fresh)
    copy_entry(restored, stored)
    return restored.requires_grad_(fresh.requires_grad)
