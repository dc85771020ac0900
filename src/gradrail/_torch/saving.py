"""What an optimizer's `state_dict()` has that torch's own would not."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gradrail._torch import by_parameter
from gradrail._torch.groups import listed
from gradrail._torch.lineup import is_a_transformation

# A foreign state may have a large entry that belongs to no parameter.
_MOST_COPIED = 4096


def packed(saved: dict[str, Any]) -> dict[str, Any]:
    """With dicts of its own, and each group's optimizer as text, which `weights_only` can load."""
    state = {key: dict(x) if isinstance(x, dict) else x for key, x in saved["state"].items()}
    groups = [
        {**own, "optimizer": repr(own["optimizer"])}
        if is_a_transformation(own.get("optimizer"))
        else own
        for own in saved["param_groups"]
    ]
    return {**saved, "state": state, "param_groups": groups}


def copy_shared_entries(saved: dict[str, Any], most: float = _MOST_COPIED) -> None:
    """Gives the shared entries to each parameter that has a state, unless they are too large.

    `torch.distributed.checkpoint` will look for them with the first that the next run trains.
    """
    hosts = [saved["state"][key] for key in listed(saved["param_groups"]) if key in saved["state"]]
    shared = next(filter(None, map(by_parameter.shared, hosts)), {})
    if sum(x.numel() for x in shared.values() if isinstance(x, Tensor)) <= most:
        for entries in hosts:
            entries |= shared
