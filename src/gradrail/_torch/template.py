"""What a load has left as it was, in the dict that `torch.distributed.checkpoint` gave it to fill.

That dict holds the state's own tensors. With `allow_partial_load`, or from a full checkpoint, any
that the checkpoint lacks comes back to `load_state_dict` as if it had been saved.
"""

from __future__ import annotations

from torch import Tensor

from gradrail._base.torch_internals import version_of
from gradrail._state.entries import is_a_count, may_be_unmatched
from gradrail._tensors import shards
from gradrail._torch import by_parameter
from gradrail._torch.layout import SHARED, ByParameter


def versions_in(found: ByParameter) -> dict[Tensor, int]:
    """How often each moment of a state has been written to."""
    moments = [
        entry
        for own in found.values()
        for key, entry in own.items()
        if isinstance(entry, Tensor) and entry.dim() and shards.local(entry).numel()
        if not (key.startswith(SHARED) or may_be_unmatched(key))
    ]
    return {moment: version_of(shards.local(moment)) for moment in moments}


def require_filled(given: ByParameter, versions: dict[Tensor, int]) -> None:
    """That no rule has a count of steps from the checkpoint, but moments that are still fresh."""
    for own in given.values() if versions else ():
        counts = {"/".join(key.split("/")[:-2]): x for key, x in own.items() if is_a_count(key)}
        for key, entry in own.items():
            if not (isinstance(entry, Tensor) and entry in versions) or entry.is_meta:
                continue
            rule = key.rpartition("moments/")[0].removesuffix("/")
            if versions[entry] == version_of(shards.local(entry)) and counts.get(rule, 0) > 0:
                raise ValueError(
                    f"the checkpoint has a count of steps but no {key!r}, so the next steps would "
                    f"be too long. Load it into a new optimizer with the moments= that saved it, "
                    f"and pass that one's state_dict() to one with the new setting."
                )


def with_loaded_copies_first(given: ByParameter, held: ByParameter) -> ByParameter:
    """Of the parameters that have the shared entries, those with the state's own come last."""

    def is_unfilled(entries: dict[str, object]) -> bool:
        shared = by_parameter.shared(entries).items()
        return any(isinstance(x, Tensor) and x is held[None].get(key) for key, x in shared)

    return dict(sorted(given.items(), key=lambda pair: is_unfilled(pair[1])))
