"""First moments that take no memory until it is known how they are to be stored."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from numbers import Real
from typing import Any

import torch

from gradrail._base.checks import leaf_fault
from gradrail._base.devices import CPU
from gradrail._program.entries import leaf_set
from gradrail._program.operations import computed
from gradrail._tensors.grouping import Present
from gradrail._tensors.tensors import Tensors


class Thrifty(Tensors):
    """The parameters for an `init`, whose `zeros` are `Constant`."""

    def __init__(self, params: Tensors) -> None:
        super().__init__(params.origin, params.tensors, params.leaves)

    def zeros(self) -> Any:
        usable = {index: leaf for index, leaf in self.tensors.items() if not leaf_fault(leaf)}
        return Constant(self.like(usable), 0.0)


class Constant(Tensors):
    """Entries that all have one value. Their tensors are made only if something reads them.

    Attributes:
        model: Leaves of the same shapes.
    """

    def __init__(self, model: Tensors, value: float) -> None:
        super().__init__(model.origin, {}, model.leaves)
        del self.tensors
        self.model = model
        self.value = value

    @functools.cached_property
    def tensors(self) -> Present:  # type: ignore[override]
        return self.made_for(list(self.model.tensors))

    def made_for(self, indices: list[int]) -> Present:
        zeros = self.model.part(leaf_set(indices)).zeros()
        return (zeros.elementwise("add", [zeros, self.value]) if self.value else zeros).tensors

    def zeros(self) -> Constant:
        return Constant(self.model, 0.0)

    def elementwise(
        self, operation: str, operands: Sequence[Any], scopes: Collection[str] = ()
    ) -> Any:
        values = [x.value if isinstance(x, Constant) else x for x in operands]
        if not all(isinstance(value, Real) for value in values):
            return super().elementwise(operation, operands, scopes)
        numbers = [torch.tensor(value, dtype=torch.float64, device=CPU) for value in values]
        return Constant(self.model, computed(operation, numbers).item())
