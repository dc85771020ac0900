"""A whole in-place clip in one call into C.

On a small tree the general path spends most of its time in Python. These functions serve the usual
case, with the same arithmetic: writable dense CPU leaves in dicts, lists and tuples, a limit that
is a float and a finite norm. For anything else they write nothing and return None.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradrail._backends import native
from gradrail._base.protocol import Tree
from gradrail._base.torch_internals import is_eager

if not native.MISSING:
    from gradrail._backends.native import _kernels


def shrink(
    tree: Tree, p: float, limit: float | Callable[[float], Any]
) -> tuple[float, float, bool, bool] | None:
    """Clips the norm to a limit, or to a function of the norm.

    Returns the norm, the factor, whether it clipped and whether a leaf is float64.
    """
    return None if native.MISSING or not is_eager() else _kernels.express_shrink(tree, p, limit)


def clamp(tree: Tree, bound: float) -> bool | None:
    """Clamps to `[-bound, bound]`, and says whether any entry was outside."""
    if native.MISSING or not is_eager():
        return None
    return _kernels.express_clamp(tree, native.bounds_by_dtype(-bound, bound))


def shrink_gradients(params: list[Any], p: float, limit: float) -> Tensor | None:
    """`shrink` on the parameters' gradients. Returns the norm."""
    if native.MISSING or not is_eager():
        return None
    found = _kernels.express_shrink(_kernels.gradients(params), p, limit)
    return None if found is None else _kernels.scalar(found[0], found[3])


def clamp_gradients(params: list[Any], bound: float) -> bool:
    """`clamp` on the parameters' gradients. Says whether it could serve them."""
    if native.MISSING or not is_eager():
        return False
    bounds = native.bounds_by_dtype(-bound, bound)
    return _kernels.express_clamp(_kernels.gradients(params), bounds) is not None
