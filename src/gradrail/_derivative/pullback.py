"""The reverse rule for any call on single values that has none of its own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradrail._base.torch_internals import without_saving_hooks
from gradrail._program.tape import Call


class Pullback:
    """The backward pass of a call such as a sort, as torch derives it.

    It takes the call's `inputs`, and then the derivatives by its results at `positions`.
    """

    __name__ = "pullback"

    def __init__(
        self, call: Call, inputs: list[int], wanted: list[int], positions: list[int]
    ) -> None:
        self._call = call
        self._inputs = inputs
        self._wanted = wanted
        self._positions = positions

    @without_saving_hooks()
    def __call__(self, *given: Tensor) -> Any:
        known = dict(zip(self._inputs, given, strict=False))

        def forward(*varied: Tensor) -> list[Tensor]:
            values = known | dict(zip(self._wanted, varied, strict=True))
            results = self._call.on(values.__getitem__)
            return [results[position] for position in self._positions]

        results, pull_back = torch.func.vjp(forward, *(known[index] for index in self._wanted))[:2]
        ons = given[len(self._inputs) :]
        return pull_back([on.to(result.dtype) for on, result in zip(ons, results, strict=True)])
