"""Where a function finds the tensors that it is not given, so that a new one there is noticed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

# How many references are followed from the function, and how many objects are looked at.
_DEEPEST = 6
_MOST_OBJECTS = 2000


class Bindings:
    """The way from a function to each of some tensors, through its variables and their contents."""

    def __init__(self, function: Callable[..., Any], tensors: list[Tensor]) -> None:
        self._function = function
        self._ways: list[tuple[tuple[Any, ...], Tensor]] = []
        wanted = set(map(id, tensors))
        level: list[tuple[tuple[Any, ...], Any]] = [((), function)] if tensors else []
        for _ in range(_DEEPEST):
            level = [((*way, k), x) for way, own in level for k, x in _contents(own).items()]
            self._ways += [(way, x) for way, x in level if id(x) in wanted]
            level = level[:_MOST_OBJECTS]
        self._are_all_found = wanted == {id(tensor) for _, tensor in self._ways}

    def are_unchanged(self) -> bool:
        """Whether the function is known to find the same tensors now."""
        return self._are_all_found and all(self._at(way) is tensor for way, tensor in self._ways)

    def _at(self, way: tuple[Any, ...]) -> Any:
        found: Any = self._function
        for key in way:
            found = _contents(found).get(key)
        return found


def reaches(function: Callable[..., Any], kinds: tuple[type, ...]) -> bool:
    """Whether a function's variables, or their contents, include an object of some kinds."""
    level: list[Any] = [function]
    for _ in range(_DEEPEST):
        level = [x for own in level for x in _contents(own).values()][:_MOST_OBJECTS]
        if any(isinstance(x, kinds) for x in level):
            return True
    return False


def _contents(given: Any) -> dict[Any, Any]:
    if isinstance(given, dict):
        return given
    if isinstance(given, (list, tuple)):
        return dict(enumerate(given))
    if isinstance(given, MethodType):
        return {"self": given.__self__, "function": given.__func__}
    if isinstance(given, functools.partial):
        return {"function": given.func, "args": given.args, "keywords": given.keywords}
    if isinstance(given, FunctionType):
        return _variables(given)
    is_opaque = isinstance(given, (Tensor, ModuleType, type))
    return {} if is_opaque else getattr(given, "__dict__", {})


def _variables(function: FunctionType) -> dict[Any, Any]:
    scope = function.__globals__
    found = {name: scope[name] for name in function.__code__.co_names if name in scope}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            found[name] = cell.cell_contents
    return {**found, 0: function.__defaults__}
