"""First moments that take no memory until it is known how they are to be stored."""

from __future__ import annotations

import functools
from numbers import Real
from typing import Any

import torch

from gradrail._base.checks import leaf_fault
from gradrail._base.devices import CPU
from gradrail._program.operations import computed
from gradrail._tensors.grouping import Present
from gradrail._tensors.leaves import Leaves


class Thrifty(Leaves):
    """The parameters for an `init`, whose `zeros` are `Constant`."""

    def __init__(self, params: Leaves) -> None:
        vars(self).update(vars(params))

    def zeros(self) -> Leaves:
        usable = {i: leaf for i, leaf in self._present.items() if not leaf_fault(leaf)}
        return Constant(self._like(usable, fresh=False), 0.0)


class Constant(Leaves):
    """Entries that all have one value. Their tensors are made only if something reads them.

    Attributes:
        model: Leaves of the same shapes.
    """

    def __init__(self, model: Leaves, value: float) -> None:
        vars(self).update(vars(model))
        del self._present
        self.model = model
        self._value = value
        self._made: Present | None = None

    @functools.cached_property
    def _present(self) -> Present:  # type: ignore[override]
        self._made = self.made_for(list(self.model._present))
        return self._made

    @property
    def value(self) -> float | None:
        """None once a method has changed the entries."""
        return self._value if vars(self).get("_present") is self._made else None

    def made_for(self, indices: list[int]) -> Present:
        zeros = self.model._part(indices).zeros()
        return (zeros + self._value if self._value else zeros)._present

    def zeros(self) -> Leaves:
        return Constant(self.model, 0.0)

    def _entrywise(self, operation: str, *given: Any) -> Any:
        values = [x.value if isinstance(x, Constant) else x for x in given]
        if not all(isinstance(value, Real) for value in values):
            return super()._entrywise(operation, *given)
        numbers = [torch.tensor(value, dtype=torch.float64, device=CPU) for value in values]
        return Constant(self.model, computed(operation, numbers).item())
