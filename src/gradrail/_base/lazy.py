"""`functools.cached_property` without its lock, which torch.compile cannot enter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic

from torch.compiler import is_compiling

from gradrail._base.numbers import Value


class lazy(Generic[Value]):
    """An attribute that is computed when it is first read."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute

    def __get__(self, owner: Any, kind: Any = None) -> Value:
        if owner is None:
            return self  # type: ignore[return-value]
        value = self._compute(owner)
        if not is_compiling():  # where a write would make the second call compile again
            setattr(owner, self._compute.__name__, value)
        return value
