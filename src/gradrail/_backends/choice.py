"""Which backend serves a leaf."""

from __future__ import annotations

from torch import Tensor

from gradrail._backends.foreach import Foreach
from gradrail._backends.native import Native
from gradrail._backends.per_leaf import PerLeaf

# In order of preference. The last refuses nothing.
BACKENDS: dict[str, type[PerLeaf]] = {kind.name: kind for kind in (Native, Foreach, PerLeaf)}


def check_backend(backend: str) -> str:
    if backend != "auto" and backend not in BACKENDS:
        names = ", ".join(map(repr, ["auto", *BACKENDS]))
        raise ValueError(f"backend must be one of {names}, but is {backend!r}.")
    return backend


def choose(leaf: Tensor) -> tuple[type[PerLeaf], str]:
    """The backend that "auto" picks for a leaf, and why."""
    reasons = []
    for kind in BACKENDS.values():
        refusal = kind.refusal(leaf, forced=False)
        if refusal is None:
            break
        reasons.append(f"not {kind.name}: {refusal}")
    return kind, "; ".join([kind.description, *reasons])
