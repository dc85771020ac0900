"""The parameters that a step's updates are added to."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.checks import leaf_fault
from gradrail._base.torch_internals import is_eager, is_transformed
from gradrail._base.trees import Tree
from gradrail._program.entries import leaf_set
from gradrail._tensors import aliasing, shards
from gradrail._tensors.call import Call
from gradrail._tensors.grouping import Present
from gradrail._tensors.tensors import Tensors
from gradrail._tensors.writing import copy_all


class Parameters:
    """Those of a call.

    Attributes:
        updates: The call's, with only one for a parameter that is listed twice. In place, none
            shares memory with a parameter, as the gradient of `w**2 / 2` might.
    """

    def __init__(self, call: Call) -> None:
        trees.require_alike(call.updates, call.root, call.params, "params")
        self._params = call.params
        self._inplace = call.inplace
        self._flat = trees.flatten(call.params)
        by_memory = call.inplace and is_eager()
        self._repeats = {} if call.are_grads else aliasing.repeats(self._flat, by_memory)
        given = call.tensors()
        flat = given.flat()
        for index, first in self._repeats.items():
            flat[first] = flat[index] if flat[first] is None else flat[first]
            flat[index] = None
        writes = call.inplace and not is_transformed()
        shared = aliasing.overlapping_any(flat, self._flat) if writes else []
        for index in shared:
            flat[index] = flat[index].clone()
        self.updates = given
        if self._repeats or shared:
            tensors = {index: leaf for index, leaf in enumerate(flat) if leaf is not None}
            leaves = given.leaves & ~leaf_set(self._repeats)
            self.updates = Tensors(given.origin, tensors, leaves, tensors)
            self.updates.norms = {} if self._repeats else given.norms

    def check(self, updates: Tensors) -> None:
        """That some updates can be added to them."""
        for index, update in updates.as_passed().items():
            fault = _misfit(self._flat[index], update)
            if fault:
                where = trees.spell(trees.paths(self._params)[index])
                raise ValueError(f"{updates.name(index)} does not fit params{where}: {fault}.")

    def replaced(self, news: Present, overwrites: bool) -> Tree:
        """The parameters with some new values, in their own tensors if it `overwrites`."""
        results = [news.get(index, param) for index, param in enumerate(self._flat)]
        with torch.no_grad():
            for index in self._overwritten(news) if overwrites and news else ():
                results[index] = self._flat[index]
        for index, first in self._repeats.items():
            if results[first] is not self._flat[first]:
                results[index] = results[first]
        unchanged = all(new is old for new, old in zip(results, self._flat, strict=True))
        return self._params if unchanged and self._inplace else trees.rebuild(self._params, results)

    def standing_alone(self, indices: list[int]) -> set[int]:
        """Those of some that may be overwritten, and share no memory with another."""
        writable = {index for index in indices if not aliasing.is_unwritable(self._flat[index])}
        return writable and writable - self._overlapping()

    def _overlapping(self) -> set[int]:
        distinct = [None if index in self._repeats else x for index, x in enumerate(self._flat)]
        return set(aliasing.overlapping_any(distinct, []))

    def _overwritten(self, news: Present) -> list[int]:
        olds = self._flat
        shared = self._overlapping()
        changed = [index for index, new in news.items() if new is not olds[index]]
        writable = [index for index in changed if not aliasing.is_unwritable(olds[index])]
        # Parameters that overlap must each add their own step.
        steps = {index: news[index] - olds[index] for index in writable if index in shared}
        copy_all([(olds[index], news[index]) for index in writable if index not in shared])
        for index, step in steps.items():
            olds[index].add_(step)
        return writable


def _misfit(param: Any, update: Tensor) -> str | None:
    if leaf_fault(param) or param.layout != torch.strided:
        return "that is not a dense floating-point tensor; pass None as its update"
    if param.shape != update.shape:
        return f"its shape is {tuple(update.shape)}, not {tuple(param.shape)}"
    if param.device != update.device:
        return f"it is on {update.device}, not {param.device}"
    if shards.is_dtensor(param) != shards.is_dtensor(update):
        return "only one of them is a DTensor"
    return "only it is complex" if update.is_complex() and not param.is_complex() else None
