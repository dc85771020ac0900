"""Records torch's operations on single values: numbers, and small tensors such as a history."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradrail._base.devices import CPU
from gradrail._base.torch_internals import (
    StandIn,
    assert_later,
    base_of,
    first_task,
    is_wrapped,
    without_overrides,
)

READS_A_VALUE = (
    "a rule with fuse=True is traced once, so it cannot read a value, as {} does. Choose with "
    "torch.where, or drop fuse=True."
)
_WRITES = (
    "a rule with fuse=True may write only to a tensor that it has made itself, and not to its "
    "state, its arguments or a view; clone it first."
)
# What may be asked of a value, since the answer does not depend on its entries.
_ABOUT_THE_FORM = {"__get__", "__hash__", "__len__", "dim", "numel", "size", "stride"}
_ABOUT_THE_FORM |= {"is_complex", "is_contiguous", "is_floating_point", "ndimension", "nelement"}
_SHAPED_BY_VALUES = {"argwhere", "masked_select", "nonzero", "unique", "unique_consecutive"}
_IN_PLACE_OPERATORS = {"__setitem__", "__iand__", "__ior__", "__ixor__", "__ipow__", "__idiv__"}
_IN_PLACE_OPERATORS |= {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__imod__"}


class Ref:
    """Stands for a recorded value among the arguments of a call."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


class Call(NamedTuple):
    """One recorded call.

    Attributes:
        results: The index of each value that it returns.
        condition: That of the flag without which its results are not used, if there is one.
        has_grad: Whether it was made outside `torch.no_grad()`.
    """

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[int]
    condition: int | None = None
    has_grad: bool = True

    def inputs(self) -> list[int]:
        given = (self.args, self.kwargs) if self.kwargs else self.args
        return [x.index for x in parts_of(given) if type(x) is Ref]

    def on(self, read: Callable[[int], Tensor], device: torch.device | None = None) -> list[Tensor]:
        """Makes the call on the tensors that `read` gives, and on another `device` if given one."""

        def resolved(part: Any) -> Any:
            if isinstance(part, Ref):
                return read(part.index)
            return device if device and isinstance(part, torch.device) else part

        args = [read(x.index) if type(x) is Ref else mapped(resolved, x) for x in self.args]
        found = self.function(*args, **(self.kwargs and mapped(resolved, self.kwargs)))
        if type(found) is Tensor:
            return [found]
        return [x for x in parts_of(found) if isinstance(x, Tensor)]


class Value(StandIn):
    """A stand-in whose operations go on its tape. Its own entries are only an example."""

    tape: Tape
    index: int  # type: ignore[assignment]  # torch's stubs list a method that nobody calls

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not all(issubclass(kind, Tensor) for kind in types):
            return NotImplemented
        tape = next(x.tape for x in parts_of((args, kwargs)) if isinstance(x, Value))
        return tape.call(function, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        example = self.tape.examples[self.index]
        with without_overrides():
            return f"<a stand-in for a {example.dtype} tensor of shape {tuple(example.shape)}>"

    def __format__(self, spec: str) -> str:
        return repr(self)


class Tape:
    """The calls that have been made, in order.

    Args:
        is_on_the_cpu: Whether its examples are, even for tensors that are on a device.

    Attributes:
        examples: For each value, a tensor of its shape and dtype.
        condition: What the calls from now on get as theirs.
        obeys_no_grad: Whether the results of a call under `torch.no_grad()` are to be detached.
    """

    def __init__(self, is_on_the_cpu: bool = True) -> None:
        self._is_on_the_cpu = is_on_the_cpu
        self.calls: list[Call] = []
        self.examples: list[Any] = []
        self.condition: int | None = None
        self.obeys_no_grad = False
        self._made: set[int] = set()

    def new_index(self, example: Any = None) -> int:
        self.examples.append(example)
        return len(self.examples) - 1

    def new_value(self, example: Tensor) -> Value:
        """A value that comes from outside, or that a call is about to be recorded for."""
        return self.value_at(self.new_index(example))

    def value_at(self, index: int) -> Value:
        with without_overrides():
            value = self.examples[index].detach().as_subclass(Value)
        value.tape = self
        value.index = index
        return value

    def record(self, function: Any, args: Any, kwargs: Any, results: list[Any]) -> None:
        indices = [result.index for result in results]
        args, kwargs = self.encoded((args, kwargs))
        self.calls.append(
            Call(function, args, kwargs, indices, self.condition, torch.is_grad_enabled())
        )

    def encoded(self, given: Any) -> Any:
        """Some arguments, with a `Ref` for each stand-in."""
        return mapped(self._encoded, given)

    def _encoded(self, given: Any) -> Any:
        tape = vars(given).get("tape") if hasattr(given, "__dict__") else None
        if not isinstance(tape, Tape):
            return given
        if tape is not self:
            raise TypeError("a rule with fuse=True must keep what it needs later in its state.")
        return Ref(given.index)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Records a torch function, whose results' forms come from running it on the examples."""
        name = function.__name__
        with without_overrides():
            if function is assert_later:
                return self.record(function, args, kwargs, [])
            if name in _IN_PLACE_OPERATORS or (name[-1] == "_" and name[0] != "_"):
                return self._write(function, args, kwargs)
            self._require_a_fixed_shape(name, args)
            own_args, own_kwargs = mapped(self._example, (args, kwargs))
            result = _on_examples(function, own_args, own_kwargs)
            examples = [x for x in parts_of(result) if isinstance(x, Tensor)]
            if not examples:
                has_tensors = any(isinstance(x, Tensor) for x in parts_of((args, kwargs)))
                if has_tensors and name not in _ABOUT_THE_FORM:
                    raise TypeError(READS_A_VALUE.format(_as_written(name)))
                return result
            if own_args and result is own_args[0] and isinstance(args[0], Value):
                return args[0]
            values = list(map(self.new_value, examples))
            self._made.update(
                x.index for x, y in zip(values, examples, strict=True) if base_of(y) is y
            )
            # A hyperparameter that differs by leaf is no tensor, but can be negated.
            self.record(operator.neg if name == "neg" else function, args, kwargs, values)
        remaining = iter(values if name == "detach" else map(self.as_grad_mode_says, values))
        return mapped(lambda x: next(remaining) if isinstance(x, Tensor) else x, result)

    def as_grad_mode_says(self, value: Value) -> Any:
        is_cut_off = self.obeys_no_grad and not torch.is_grad_enabled()
        return self.call(Tensor.detach, (value,), {}) if is_cut_off else value

    def _example(self, given: Any) -> Any:
        if not isinstance(given, Tensor):
            return given
        if isinstance(given, Value):
            given = self.examples[given.index]
        elif given.requires_grad or is_wrapped(given):
            given = first_task(given)
        return ones_like(given) if self._is_on_the_cpu and not given.is_cpu else given

    def _write(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        target = args[0]
        if not (isinstance(target, Value) and target.index in self._made):
            raise TypeError(_WRITES)
        target.index = self.call(_OnACopy(function), args, kwargs).index
        return target

    def _require_a_fixed_shape(self, name: str, args: tuple[Any, ...]) -> None:
        index = args[1] if name == "__getitem__" else ()
        parts = index if isinstance(index, tuple) else (index,)
        masks = [x for x in parts if isinstance(x, Tensor) and x.dtype == torch.bool]
        ends = [
            x for x in parts_of([x for x in parts if type(x) is slice]) if isinstance(x, Tensor)
        ]
        if masks or ends or name in _SHAPED_BY_VALUES:
            raise TypeError(READS_A_VALUE.format("a result whose shape depends on it"))


@dataclasses.dataclass(frozen=True)
class _OnACopy:
    """An operation in place, as a function that returns its result."""

    __name__ = "on a copy"

    _function: Callable[..., Any]

    def __call__(self, target: Tensor, *args: Any, **kwargs: Any) -> Any:
        for value in parts_of((target, args, kwargs)):
            if isinstance(value, Value):
                return value.tape.call(self, (target, *args), kwargs)
        copy = target.clone()
        self._function(copy, *args, **kwargs)
        return copy


def ones_like(tensor: Tensor, device: torch.device = CPU) -> Tensor:
    """An example for a tensor whose own values the host would have to wait for."""
    return torch.ones(tensor.shape, dtype=tensor.dtype, device=device)


def _on_examples(function: Any, args: Any, kwargs: Any) -> Any:
    """Examples of a call's results, even if it fails on made-up values, as an inverse may."""
    try:
        return function(*args, **kwargs)
    except (RuntimeError, IndexError):
        devices = [x.device for x in parts_of((args, kwargs)) if isinstance(x, Tensor)]
        with contextlib.suppress(RuntimeError, IndexError):
            args, kwargs = _with_ones((args, kwargs), torch.device("meta"))
            return _with_ones(function(*args, **kwargs), devices[0])
        raise


def _with_ones(given: Any, device: torch.device) -> Any:
    return mapped(lambda x: ones_like(x, device) if isinstance(x, Tensor) else x, given)


def _as_written(name: str) -> str:
    return "an if" if name == "__bool__" else f"{name.strip('_')}()"


def parts_of(given: Any) -> list[Any]:
    """Whatever some nested arguments hold."""
    if isinstance(given, slice):
        return [given.start, given.stop, given.step]
    if not isinstance(given, (tuple, list, dict)):
        return [given]
    parts = []
    for part in given.values() if isinstance(given, dict) else given:
        parts += parts_of(part) if isinstance(part, (tuple, list, dict, slice)) else [part]
    return parts


def mapped(function: Callable[[Any], Any], given: Any) -> Any:
    """Nested arguments, with a function applied to each of their `parts_of`."""
    if isinstance(given, dict):
        return {key: mapped(function, part) for key, part in given.items()}
    if isinstance(given, (tuple, list)):
        parts = [mapped(function, part) for part in given]
        # Not `_make`, whose result makes torch 2.9 crash at a break in the graph.
        return type(given)(*parts) if hasattr(given, "_make") else type(given)(parts)
    if type(given) is slice:
        return slice(*map(function, (given.start, given.stop, given.step)))
    return function(given)
