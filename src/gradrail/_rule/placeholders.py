"""What stands in a state for the moment that a leaf lacks, where None cannot.

`vmap` takes and returns only tensors. No stage reads the moment of a leaf that it is not given.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.devices import CPU
from gradrail._base.trees import State
from gradrail._rule.narrow import MARK
from gradrail._rule.stage import Stage

# The keys of a stage's trees that have an entry for each leaf.
_BY_LEAF = "moments", "means", "dtypes"


def with_placeholders(top: Stage, state: State) -> State:
    for path in dict.fromkeys(path for path, stage in top.located() if stage.name):
        own = trees.at(state, path)
        if any(map(MARK.search, own.get("moments", ()))):  # no step on narrow ones can be vmapped
            continue
        for key in [key for key in _BY_LEAF if key in own]:
            flat = trees.flatten(own[key])
            if any(entry is None for entry in flat):
                nothing = torch.empty(0, dtype=torch.bool, device=CPU)
                filled = trees.rebuild(own[key], [nothing if x is None else x for x in flat])
                state = trees.with_entry(state, (*path, key), filled)
    return state


def is_a_placeholder(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dtype == torch.bool and entry.shape[-1:] == (0,)
