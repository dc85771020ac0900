"""The operations that a formula may use, whether it is being run or traced."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

import torch
from torch import Tensor

from gradrail._program.operations import OPERATIONS

Scope: TypeAlias = Literal["tree", "leaf", "unit"]
Self = TypeVar("Self", bound="Operations")

_METHODS = [name for name, row in OPERATIONS.items() if row.method]
_COMPOSED = "square", "rsqrt", "pow", "clamp", "where", "lerp"
_SUPPORTED = (
    f"arithmetic, comparisons, {', '.join([*_METHODS, *_COMPOSED])}, and the methods sum, mean, "
    f"max, min and norm"
)


class UnsupportedError(TypeError, AttributeError):
    """A function of torch's that `Leaves` lack. As a missing method it is an AttributeError too."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"Leaves do not support {name}. They support {_SUPPORTED}; for anything else, use "
            f"map_whole."
        )


class Operations(ABC):
    """What `Leaves` and their stand-ins share: every operation, in terms of a few primitives."""

    __array_ufunc__ = None  # so that a NumPy number on the left leaves the operation to us

    @abstractmethod
    def _elementwise(self: Self, operation: str, *operands: Any) -> Self:
        """A torch function by its name. This object is one of the operands."""

    @abstractmethod
    def _reduced(self, operation: str, per: Scope) -> Any:
        """The sum, mean or max of the tree, of each leaf or of each unit."""

    @abstractmethod
    def _along(self: Self, operation: str, axis: int) -> Self:
        """The sum, mean or max along one axis of each leaf."""

    @abstractmethod
    def _random(self: Self, distribution: str, seed: Any, step: Any) -> Self: ...

    # The functions that are made of others. The table of operations adds the rest.

    def square(self: Self) -> Self:
        """The square."""
        return self * self

    def rsqrt(self: Self) -> Self:
        """One over the square root."""
        return 1.0 / self.sqrt()

    def pow(self: Self, exponent: Any) -> Self:
        """The same as `**`."""
        return self**exponent

    def clamp(self: Self, min: Any = None, max: Any = None) -> Self:
        """New leaves between the bounds. `clamp_` changes these ones, and rounds its bounds.

        An element that equals a bound keeps its whole derivative.
        """
        return _clamp(self, self, min, max)

    def where(self: Self, condition: Any, other: Any) -> Self:
        """These leaves where `condition` holds, and `other` elsewhere."""
        return self._elementwise("where", condition, self, other)

    def lerp(self: Self, other: Any, weight: Any) -> Self:
        """`self + weight * (other - self)`, without the difference that could overflow."""
        return _lerp(self, self, other, weight)

    # Reductions

    def sum(self, per: Scope = "tree", *, axis: int | None = None) -> Any:
        """The sum, with `per` as in `norm`.

        Given an `axis`, it is `Leaves` in which that axis has length 1, so that they broadcast.
        A leaf that lacks a negative axis counts as having one of length 1.
        """
        return self._reduce("sum", per, axis)

    def mean(self, per: Scope = "tree", *, axis: int | None = None) -> Any:
        """The mean, with the arguments of `sum`. That of no elements is 0."""
        return self._reduce("mean", per, axis)

    def max(self, per: Scope = "tree", *, axis: int | None = None) -> Any:
        """The largest element or NaN, with the arguments of `sum`. That of no elements is 0."""
        return self._reduce("max", per, axis)

    def min(self, per: Scope = "tree", *, axis: int | None = None) -> Any:
        """The smallest element, as `max` gives the largest."""
        return 0.0 - (-self).max(per, axis=axis)

    def _reduce(self, operation: str, per: Scope, axis: int | None) -> Any:
        if axis is None:
            return self._reduced(operation, checked_scope(per))
        if per != "tree":
            raise ValueError(f"{operation} takes either per or axis, but got both.")
        return self._along(operation, axis)

    # Random elements

    def uniform(self: Self, seed: int | Tensor, step: int | Tensor) -> Self:
        """Leaves like these, with random elements between 0 and 1.

        Each depends only on the seed, the step, the leaf's index and the element's. So all ranks
        agree, a resumed run is exact, and torch's generator is not touched.
        """
        return self._random("uniform", seed, step)

    def normal(self: Self, seed: int | Tensor, step: int | Tensor) -> Self:
        """As `uniform`, but from the standard normal distribution."""
        return self._random("normal", seed, step)

    # Operators

    def __add__(self: Self, other: Any) -> Self:
        return self._elementwise("add", self, other)

    def __sub__(self: Self, other: Any) -> Self:
        return self._elementwise("sub", self, other)

    def __mul__(self: Self, other: Any) -> Self:
        return self._elementwise("mul", self, other)

    def __truediv__(self: Self, other: Any) -> Self:
        return self._elementwise("div", self, other)

    def __pow__(self: Self, exponent: Any) -> Self:
        return _power(self, self, exponent)

    def __neg__(self: Self) -> Self:
        return self * -1.0

    def __abs__(self: Self) -> Self:
        return self.abs()

    def __rsub__(self: Self, other: Any) -> Self:
        return -self + other

    def __rtruediv__(self: Self, other: Any) -> Self:
        return self._elementwise("div", other, self)

    def __rpow__(self: Self, base: Any) -> Self:
        return _power(self, base, self)

    def __lt__(self: Self, other: Any) -> Self:
        return self._elementwise("lt", self, other)

    def __le__(self: Self, other: Any) -> Self:
        return self._elementwise("le", self, other)

    def __gt__(self: Self, other: Any) -> Self:
        return self._elementwise("gt", self, other)

    def __ge__(self: Self, other: Any) -> Self:
        return self._elementwise("ge", self, other)

    def __eq__(self: Self, other: Any) -> Self:  # type: ignore[override]
        return NotImplemented if other is None else self._elementwise("eq", self, other)

    def __ne__(self: Self, other: Any) -> Self:  # type: ignore[override]
        return NotImplemented if other is None else self._elementwise("ne", self, other)

    def __and__(self: Self, other: Any) -> Self:
        return self._elementwise("logical_and", self, other)

    def __or__(self: Self, other: Any) -> Self:
        return self._elementwise("logical_or", self, other)

    def __invert__(self: Self) -> Self:
        return self._elementwise("eq", self, 0.0)

    def __hash__(self) -> int:
        return id(self)

    __radd__ = __add__
    __rmul__ = __mul__
    __rand__ = __and__
    __ror__ = __or__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        name = function.__name__
        if name not in _FUNCTIONS:
            raise UnsupportedError(f"torch.{name}")
        kwargs = kwargs or {}
        leaves, *_ = [x for x in [*args, *kwargs.values()] if isinstance(x, Operations)]
        if function is Tensor.where:
            args = args[1], args[0], *args[2:]
        return _FUNCTIONS[name](leaves, *args, **kwargs)

    if TYPE_CHECKING:

        def __getattr__(self: Self, name: str) -> Callable[..., Self]: ...

    else:

        def __getattr__(self, name: str) -> Any:
            if name[0] != "_" and hasattr(Tensor, name):
                raise UnsupportedError(name)
            raise AttributeError(f"'Leaves' object has no attribute {name!r}")


def _method(name: str) -> Callable[..., Any]:
    def of_one(self: Operations) -> Any:
        return self._elementwise(name, self)

    def of_two(self: Operations, other: Any) -> Any:
        return self._elementwise(name, self, other)

    method = of_one if len(OPERATIONS[name].slopes) == 1 else of_two
    method.__doc__ = OPERATIONS[name].method
    return method


for _name in _METHODS:
    setattr(Operations, _name, _method(_name))


def checked_scope(per: Any) -> Scope:
    if per not in ("tree", "leaf", "unit"):
        raise ValueError(f"per must be 'tree', 'leaf' or 'unit', but is {per!r}.")
    return per


def checked_flag(condition: Any) -> bool | Tensor:
    if not isinstance(condition, Tensor):
        return bool(condition)
    if condition.dim() or condition.dtype != torch.bool:
        raise TypeError("condition must be a bool or a 0-d tensor of one; use .all() or .any().")
    return condition


# In each of these, `leaves` is whichever of the operands is `Leaves`.


def _clamp(leaves: Self, input: Any, min: Any = None, max: Any = None) -> Self:
    if min is None and max is None:
        raise ValueError("clamp needs one or both of min and max.")
    raised = input if min is None else leaves._elementwise("clamp_min", input, min)
    return raised if max is None else leaves._elementwise("clamp_max", raised, max)


def _lerp(leaves: Self, input: Any, end: Any, weight: Any) -> Self:
    start = leaves._elementwise("mul", input, 1 - weight)
    return start + (
        end * weight if isinstance(end, (Real, Tensor)) else leaves._elementwise("mul", end, weight)
    )


def _power(leaves: Self, input: Any, exponent: Any) -> Self:
    if isinstance(exponent, (int, float)) and exponent in (0.5, 2):
        return input.square() if exponent == 2 else input.sqrt()
    return leaves._elementwise("pow", input, exponent)


def _where(leaves: Self, condition: Any, input: Any, other: Any) -> Self:
    return leaves._elementwise("where", condition, input, other)


def _of_two(operation: str, is_reflected: bool = False) -> Callable[..., Any]:
    def function(leaves: Operations, input: Any, other: Any) -> Any:
        operands = (other, input) if is_reflected else (input, other)
        return leaves._elementwise(operation, *operands)

    return function


def _of_one(method: str) -> Callable[..., Any]:
    return lambda leaves, input: getattr(leaves, method)()


_OF_ONE = "square", "rsqrt", "__neg__", "__invert__", "sum", "mean", "max", "min"
_OF_TWO = (
    "add",
    "sub",
    "mul",
    "div",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "logical_and",
    "logical_or",
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name.strip("_"): _of_one(name) for name in _OF_ONE},
    **{name: _of_two(name) for name in _OF_TWO},
    **{name: (_of_one, _of_two)[len(OPERATIONS[name].slopes) - 1](name) for name in _METHODS},
    **{"r" + name: _of_two(name, is_reflected=True) for name in ("sub", "div", "pow")},
    "clamp": _clamp,
    "lerp": _lerp,
    "pow": _power,
    "where": _where,
}
_ALIASES = {
    "and": "logical_and",
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "clip": "clamp",
    "logical_not": "invert",
    "or": "logical_or",
    "radd": "add",
    "rmul": "mul",
    "rtruediv": "rdiv",
    "truediv": "div",
}
_FUNCTIONS |= {alias: _FUNCTIONS[name] for alias, name in _ALIASES.items()}
_FUNCTIONS |= {f"__{name}__": function for name, function in _FUNCTIONS.items()}
