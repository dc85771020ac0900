"""States as flat, versioned dicts. docs/checkpoints.md has the format."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import optree
import torch
from torch import Tensor

from gradrail._base.numbers import wide_dtype
from gradrail._base.trees import State
from gradrail._core.metrics import owner_of
from gradrail._core.torchopt_quirks import forgets, holds_momentum
from gradrail._tensors import shards

VERSION = 1

EMPTY = "<empty>"
_MOST_NAMED = 6


def map_entries(function: Callable[[str, Any], Any], node: Any, path: str = "") -> Any:
    """Rebuilds a state from `function(path, entry)`. A container without children is an entry."""
    if node is None or optree.tree_is_leaf(node):
        return function(path, node)
    children, metadata, keys, unflatten = optree.tree_flatten_one_level(node)[:4]
    if not children:
        function(path, EMPTY)
        return node
    if optree.is_namedtuple(node):
        names = [f"{type(node).__name__}.{field}" for field in node._fields]
    else:
        names = [escaped(key) for key in keys]
    paths = [f"{path}/{name}" if path else name for name in names]
    return unflatten(
        metadata, [map_entries(function, *pair) for pair in zip(children, paths, strict=True)]
    )


def escaped(key: object) -> str:
    """A key as it stands in a path."""
    return str(key).replace("%", "%25").replace("/", "%2F")


def entries_of(state: State) -> dict[str, Any]:
    entries: dict[str, Any] = {}

    def note(path: str, entry: Any) -> Any:
        if path in entries:
            raise ValueError(f"two entries of the state have the path {path!r}; rename a key.")
        entries[path] = entry
        return entry

    map_entries(note, state)
    return entries


def state_dict(state: State) -> dict[str, Any]:
    """A snapshot of any state, torchopt's included, as a versioned dict keyed by path.

    Examples:
        >>> saved = gradrail.state_dict(gradrail.skip_nonfinite().init([torch.zeros(2)]))
        >>> saved["version"], saved["state"]["skip_nonfinite/skipped_steps"]
        (1, tensor(0))
    """
    entries = entries_of(state)
    for path, entry in entries.items():
        if isinstance(entry, Tensor):
            entries[path] = entry.detach().clone()
        elif type(entry) not in (bool, int, float, str, type(None)):
            raise TypeError(
                f"the state's {path!r} is {type(entry).__name__}, which a checkpoint cannot hold; "
                f"keep tensors, numbers and strings in a state."
            )
    return {"version": VERSION, "state": entries}


def load_state_dict(fresh_state: State, saved: Mapping[str, Any]) -> State:
    """Restores a state, so that the run goes on bit for bit as if it had never stopped.

    Args:
        fresh_state: What `init` returns for the same transformation and parameters. It gives the
            structure and the devices, and is not written to.
        saved: What `state_dict` returned.

    Raises:
        ValueError: If the format is newer, or an entry is missing, extra or misshapen.

    Examples:
        >>> tx = gradrail.skip_nonfinite(torchopt.adam(0.1))
        >>> _, state = tx.update([torch.tensor([torch.nan])], tx.init([torch.zeros(1)]))
        >>> state = gradrail.load_state_dict(tx.init([torch.zeros(1)]), gradrail.state_dict(state))
        >>> gradrail.metrics(state)["skip_nonfinite/skipped_steps"]
        tensor(1)
    """
    stored, wanted = stored_entries(saved), entries_of(fresh_state)
    faults = [f"{path!r} is missing" for path in wanted if path not in stored]
    faults += [f"{path!r} is extra" for path in stored if path not in wanted]
    for path in wanted.keys() & stored.keys():
        if not _fits(path, stored[path], wanted[path]):
            faults.append(f"{path!r} is {describe(stored[path])}, not {describe(wanted[path])}")
    refuse(faults)
    state = map_entries(lambda path, fresh: _restored(stored[path], fresh), fresh_state)
    if holds_momentum(optree.tree_map(_unless_ours, state, is_leaf=lambda n: bool(owner_of(n)))):
        warnings.warn(
            "a newly built torchopt optimizer mistreats restored momentum on its first step. Put "
            "it inside gradrail.chain, or first make one throw-away update on a scratch state.",
            stacklevel=2,
        )
    return state


def refuse(faults: list[str]) -> None:
    if faults:
        more = f"; and {len(faults) - _MOST_NAMED} more" if len(faults) > _MOST_NAMED else ""
        raise ValueError(
            f"the checkpoint does not fit this state: {'; '.join(faults[:_MOST_NAMED])}{more}. "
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
        raise ValueError(
            "saved has no known format version; pass what gradrail.state_dict returned, as in "
            "load_state_dict(fresh_state, saved)."
        )
    return saved["state"]


def _fits(path: str, stored: Any, fresh: Any) -> bool:
    if not (isinstance(stored, Tensor) and isinstance(fresh, Tensor)):
        forgotten = stored is None and forgets(path)
        return (
            forgotten or type(stored) is type(fresh) or {type(stored), type(fresh)} == {int, float}
        )
    # Some devices have no float64, and a 0-d buffer of `accumulate` may have been saved as one.
    is_mean = "means/" in path and not fresh.dim()
    narrowed = stored.dtype == torch.float64 and (
        is_mean or fresh.dtype == wide_dtype(fresh.device)
    )
    return (
        stored.shape == fresh.shape
        and (stored.dtype == fresh.dtype or narrowed)
        and shards.local(stored).shape == shards.local(fresh).shape
    )


def describe(entry: Any) -> str:
    if not isinstance(entry, Tensor):
        return repr(entry)
    shard = (
        f" with a shard of {tuple(shards.local(entry).shape)}" if shards.is_dtensor(entry) else ""
    )
    return f"{entry.dtype} of shape {tuple(entry.shape)}{shard}"


def _restored(stored: Any, fresh: Any) -> Any:
    if not isinstance(stored, Tensor):
        return stored
    restored = torch.empty_like(fresh)
    shards.local(restored).copy_(shards.local(stored.detach()))
    return restored.requires_grad_(fresh.requires_grad)
