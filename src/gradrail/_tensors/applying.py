"""Adds updates to parameters."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradrail._backends import choice
from gradrail._base import trees
from gradrail._base.checks import COMMON_DTYPES, leaf_fault
from gradrail._base.torch_internals import is_computed, is_eager, is_transformed, needs_grad
from gradrail._base.trees import Tree
from gradrail._program.entries import HALVES
from gradrail._tensors import aliasing, shards, sparse
from gradrail._tensors.arithmetic import working_dtype
from gradrail._tensors.call import Call
from gradrail._tensors.grouping import Present
from gradrail._tensors.leaves import Leaves
from gradrail._tensors.stochastic import key_from, rounded_sum


def apply_updates(params: Tree, updates: Tree, *, inplace: bool = True) -> Tree:
    """Adds the updates to the parameters, and returns them. The sum is rounded once.

    A `None` update leaves its parameter alone, and a parameter that is listed twice moves once.

    Args:
        inplace: Overwrite the parameters, unless that would cut a graph. If an update or a
            parameter has autograd history, or under `torch.func`, the sums are new tensors.

    Examples:
        >>> gradrail.apply_updates({"w": torch.ones(2)}, {"w": torch.tensor([0.5, -1.0])})
        {'w': tensor([1.5000, 0.0000])}
    """
    try:
        target = Target(params, updates, "updates", inplace)
    except trees.ReorderedError:
        target = Target(params, trees.in_order(updates, trees.paths(params)), "updates", inplace)
    leaves = Leaves(target.updates, Call())
    leaves._check_leaves()
    return target.add(leaves)


class Target:
    """The parameters that some updates are for.

    Attributes:
        updates: Those updates, with only one for a parameter that is listed twice. In place, none
            shares memory with a parameter, as the gradient of `w**2 / 2` might.
    """

    def __init__(
        self, params: Tree, updates: Tree, name: str, inplace: bool, are_distinct: bool = False
    ) -> None:
        trees.require_alike(updates, name, params, "params")
        self._params, self._flat, self._inplace = params, trees.flatten(params), inplace
        by_memory = inplace and is_eager()
        self._repeats = {} if are_distinct else aliasing.repeats(self._flat, by_memory)
        flat = trees.flatten(updates)
        for index, first in self._repeats.items():
            flat[first] = flat[index] if flat[first] is None else flat[first]
            flat[index] = None
        writes = inplace and not is_transformed()
        shared = aliasing.overlapping_any(flat, self._flat) if writes else []
        for index in shared:
            flat[index] = flat[index].clone()
        self.updates = trees.rebuild(updates, flat) if self._repeats or shared else updates

    def positions(self) -> list[int] | None:
        """The indices of the leaves that may get an update, or None if all may."""
        if not self._repeats:
            return None
        return [index for index in range(len(self._flat)) if index not in self._repeats]

    def check(self, leaves: Leaves) -> None:
        for index, update in leaves._present.items():
            fault = _misfit(self._flat[index], update)
            if fault:
                where = trees.spell(trees.paths(self._params)[index])
                raise ValueError(f"{leaves.name(index)} does not fit params{where}: {fault}.")

    def add(self, leaves: Leaves) -> Tree:
        """The parameters after settled updates."""
        self.check(leaves)
        updates = {**leaves._present, **sparse.made_dense(leaves._present)}
        results = list(self._flat)
        inplace = self._inplace and not self._has_history(updates)
        in_batches: dict[Any, tuple[list[Tensor], list[Tensor]]] = {}
        # A multi-tensor kernel would race on parameters that share memory.
        shared = set(aliasing.overlapping_any(self._flat, []) if inplace else ())
        are_writable = inplace and choice.are_known_writable(self._flat)
        chosen = leaves._call.rounding.leaves if leaves._call.rounding else 0
        rounded = {i for i in updates if chosen >> i & 1 and self._flat[i].dtype in HALVES}
        key: Any = key_from(leaves._call.counts) if rounded else None
        with torch.set_grad_enabled(torch.is_grad_enabled() and not inplace):
            for index, update in updates.items():
                param = results[index]
                add = partial(rounded_sum, key=key, index=index) if index in rounded else _sum
                is_plain = add is _sum and {param.dtype, update.dtype}.issubset(COMMON_DTYPES)
                if not (are_writable or (inplace and not aliasing.is_unwritable(param))):
                    results[index] = add(param, update)
                elif index not in shared and is_plain:
                    traits = type(param), type(update), param.device, param.dtype, update.dtype
                    targets, terms = in_batches.setdefault(traits, ([], []))
                    targets.append(param)
                    terms.append(update)
                else:
                    param.copy_(add(param, update))
            for targets, terms in in_batches.values():
                choice.choose(targets[0])[0].add(targets, terms)
        for index, first in self._repeats.items():
            if results[first] is not self._flat[first]:
                results[index] = results[first]
        unchanged = all(new is old for new, old in zip(results, self._flat, strict=True))
        return self._params if unchanged and self._inplace else trees.rebuild(self._params, results)

    def _has_history(self, updates: Present) -> bool:
        # All or none: an update that happens to be constant must not overwrite a meta-parameter.
        if is_transformed() or any(needs_grad(update) for update in updates.values()):
            return True
        return any(is_computed(self._flat[i]) for i in updates)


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


def _sum(param: Tensor, update: Tensor) -> Tensor:
    return (param.to(working_dtype(param)) + update.to(working_dtype(update))).to(param.dtype)
