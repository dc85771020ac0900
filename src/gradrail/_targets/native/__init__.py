"""The target for dense CPU tensors: a C extension that takes a whole step in one call."""

from __future__ import annotations

from typing import Any

from gradrail._base.torch_internals import is_eager
from gradrail._targets.native import loader

# Why the extension cannot be used, or None.
MISSING = loader.MISSING
DESCRIPTION = loader.DESCRIPTION
if not MISSING:
    from gradrail._targets.native import _kernels as _kernels

    scalar = _kernels.scalar


def are_writable(leaves: list[Any]) -> bool:
    """Whether all but the Nones are known to be dense CPU tensors with memory of their own."""
    return not MISSING and is_eager() and _kernels.are_writable(leaves)
