"""An argument that is a number, a 0-d tensor or a schedule, or a prefix tree of those."""

from __future__ import annotations

import contextvars
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling

from gradrail._base import checks, trees
from gradrail._base.devices import LAZY_DEVICES
from gradrail._base.numbers import INF, Number, as_tensor, is_zero
from gradrail._base.torch_internals import (
    has_history,
    in_forward_mode,
    is_batched,
    of_every_task,
    require,
)
from gradrail._base.trees import Tree
from gradrail._program.operations import computed
from gradrail._rule.labels import Labels
from gradrail._targets.rounding import round_inward
from gradrail._tensors import shards
from gradrail._tensors.arithmetic import ByLeaf, Operand
from gradrail._tensors.tensors import Tensors

Schedulable: TypeAlias = float | Tensor | Callable[[Tensor], float | Tensor]


class Schedule(ABC):
    """One that depends only on the step and on its own attributes.

    It also takes a Python int, which saves the host a dozen torch operations.
    """

    @abstractmethod
    def __call__(self, step: Number) -> Number: ...


def value_at(given: Any, step: Number) -> Any:
    """The unchecked value of a number, a tensor or a schedule."""
    if not callable(given):
        return given
    if isinstance(step, Tensor) or isinstance(given, Schedule):
        return given(step)
    # As in torchopt, any other schedule gets an int64 tensor.
    return given(torch.full((), int(step), device="cpu"))


# Set while a function runs on detached copies of tensors that are being learnt.
DETACHED_FOR_NOW = contextvars.ContextVar("detached_for_now", default=False)


def _is_learnt(value: Tensor) -> bool:
    if is_compiling():
        return value.requires_grad
    return has_history(value) or DETACHED_FOR_NOW.get() or in_forward_mode()


class Hyperparameter:
    """One that lies in `[low, high]`.

    Args:
        is_a_rate: Whether a value that is being learnt may be negative, as in MAML++.

    Attributes:
        varies: Whether it is a tensor or a schedule, whose value is only known at each step.
        outliner: What a program on a device asks in place of its schedule, once one has.
    """

    outliner: Any = None

    def __init__(
        self,
        name: str,
        given: Schedulable,
        low: float = 0.0,
        high: float = INF,
        is_a_rate: bool = False,
    ) -> None:
        self.name = name
        self.low = low
        self.high = high
        self._is_a_rate = is_a_rate and low == 0
        self.varies = isinstance(given, Tensor) or callable(given)
        self.given: Any = given if self.varies else checks.real(name, given, low, high)
        if isinstance(given, Tensor):
            self._check_form(given)
            known = checks.known_now(given)
            if known is not None:
                checks.real(name, known, self._low_for(given), high)

    def _low_for(self, value: Tensor) -> float:
        return -self.high if self._is_a_rate and _is_learnt(value) else self.low

    def unchecked(self, step: Number) -> Any:
        if not (self._is_a_rate and callable(self.given)) or torch.is_grad_enabled():
            return value_at(self.given, step)
        with torch.enable_grad():  # or a learnt rate would look like a constant at test time
            return value_at(self.given, step)

    def at(self, step: Number, device: torch.device, on_host: bool) -> Number:
        """The checked value after `step` applied steps, as a float if that is free."""
        return self.checked(self.unchecked(step), device, on_host) if self.varies else self.given

    def checked(
        self, value: Any, device: torch.device, on_host: bool, widens: bool = True
    ) -> Number:
        if not isinstance(value, Tensor):
            return checks.real(self.name, value, self.low, self.high)
        self._check_form(value)
        if on_host and value.is_cpu:
            for number in of_every_task(value):
                if not self.low <= number <= self.high:
                    checks.real(self.name, number, self._low_for(value), self.high)
            if not ((torch.is_grad_enabled() and has_history(value)) or is_batched(value)):
                return float(number)
            return as_tensor(value, device) if widens else value
        least = self._low_for(value)
        value = as_tensor(value, device)
        # Without float64, a bound such as the largest float could not even be compared with.
        low, high = round_inward(least, self.high, value.dtype)
        if device.type in LAZY_DEVICES:  # an assert would stall these
            return computed("hold", [value, float(low), float(high)])
        within = value >= low
        require(
            within if high == INF else within & (value <= high),
            f"{self.name} must be {checks.describe_range(least, self.high)}.",
        )
        return value

    def _check_form(self, value: Tensor) -> None:
        if value.dim() != 0:
            raise ValueError(
                f"{self.name} must be a 0-d tensor, but has shape {tuple(value.shape)}; "
                f"use .reshape(()) on a scalar."
            )
        if value.is_complex() or value.dtype == torch.bool:
            raise TypeError(f"{self.name} must be a real number, not {value.dtype}.")


def checked(name: str, value: Schedulable, low: float = 0.0, high: float = INF) -> Schedulable:
    """A hyperparameter that a factory passes on, so that an error has the caller's name for it.

    A number comes back as a float. A schedule's values are checked by the rule that gets it.
    """
    return Hyperparameter(name, value, low, high).given


def is_tree(given: Any) -> bool:
    """Whether a hyperparameter differs by leaf or by entry."""
    if isinstance(given, Tensor):
        return given.dim() > 0
    return type(given) is not float and trees.paths(given) != [()]


class HyperparameterTree:
    """A prefix tree of hyperparameters. An entry may also be a tensor of its leaf's shape.

    The values in such a tensor are not checked: Meta-SGD learns negative rates.
    """

    varies = True

    def __init__(
        self, name: str, given: Tree, low: float = 0.0, high: float = INF, is_a_rate: bool = False
    ) -> None:
        def entry(value: Any, where: str) -> Hyperparameter | Tensor:
            if not (isinstance(value, Tensor) and value.dim()):
                return Hyperparameter(where, value, low, high, is_a_rate)
            if not value.is_floating_point():
                raise TypeError(f"{where} must hold real numbers, not {value.dtype}.")
            return value

        self.name = name
        self.given = given
        self.low = low
        self.high = high
        self.entries = Labels(given, name, entry)

    def over(self, leaves: Tensors, step: Number, device: torch.device, on_host: bool) -> ByLeaf:
        entries = [x for x in self.entries.prefixes.values() if isinstance(x, Hyperparameter)]
        # Widening each would cost an autograd node, and each is cast to its leaf's dtype anyway.
        known = {x: x.checked(x.unchecked(step), device, on_host, widens=False) for x in entries}
        values = {}
        for index, entry in self.entries.of(leaves).items():
            if isinstance(entry, Tensor) and index in leaves.tensors:
                self._check_fit(entry, leaves, index)
            values[index] = entry if isinstance(entry, Tensor) else known[entry]
        return ByLeaf(values)

    def _check_fit(self, entry: Tensor, leaves: Tensors, index: int) -> None:
        leaf = leaves.tensors[index]
        if entry.shape != leaf.shape or shards.is_dtensor(entry) != shards.is_dtensor(leaf):
            raise ValueError(
                f"{self.name} for {leaves.name(index)} must be a scalar, or shaped "
                f"{tuple(leaf.shape)} and sharded like it, but has shape {tuple(entry.shape)}."
            )


def of_an_override(value: Any) -> Any:
    """The value that a parameter group has set. A tensor on a device comes unchecked."""
    if isinstance(value, Hyperparameter):
        return value.at(0, value.given.device, on_host=False)
    if not (isinstance(value, ByLeaf) and Hyperparameter in set(map(type, value.values.values()))):
        return value
    checked = {x: of_an_override(x) for x in dict.fromkeys(value.values.values())}
    return ByLeaf({index: checked[x] for index, x in value.values.items()})


def where_selected(value: Operand, selected: dict[int, bool]) -> Operand:
    """The value for the leaves that a mask selects, and 0 for the others."""
    if is_zero(value):
        return value
    values = value.values if isinstance(value, ByLeaf) else dict.fromkeys(selected, value)
    return ByLeaf({index: values[index] if chosen else 0.0 for index, chosen in selected.items()})
