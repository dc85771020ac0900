"""The further arguments of a call, which a rule asks for by `needs`."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from gradrail._base import trees
from gradrail._base.checks import leaf_fault
from gradrail._tensors.tensors import Tensors


def as_python(value: Any) -> Any:
    """NumPy's numbers as Python's."""
    return value.item() if isinstance(value, np.generic) else value


def leaves_like(given: Any, updates: Tensors) -> list[Any] | None:
    """The leaves of an argument, if it has the keys of the updates and tensors of their shapes."""
    if isinstance(given, (int, float, str)) or (isinstance(given, Tensor) and not given.dim()):
        return None
    paths = trees.paths(updates.origin.tree)
    given = trees.in_order(given, paths)
    if trees.paths(given) != paths:
        return None
    flat = trees.flatten(given)
    pairs = [(flat[index], leaf) for index, leaf in updates.tensors.items()]
    fit = all(not leaf_fault(own) and own.shape == leaf.shape for own, leaf in pairs)
    return flat if fit and any(isinstance(own, Tensor) for own in flat) else None
