"""Applies a function of `map_whole` to real tensors, one bounded batch of leaves at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradrail._base.checks import flag
from gradrail._base.numbers import as_tensor, move
from gradrail._base.torch_internals import StandIn, base_of
from gradrail._tensors import dealing, shards
from gradrail._tensors.arithmetic import working_dtype
from gradrail._tensors.dealing import Arguments
from gradrail._tensors.grouping import Present
from gradrail._tensors.operations import Operations

# For each rank. Larger batches are no quicker, and a function makes several copies of each.
_MOST_ENTRIES = 1 << 21


class NoLeavesError(TypeError):
    """`map_whole` met no leaf, so it cannot know how many results its function has."""


class Job(NamedTuple):
    """The arguments of `map_whole`, but for the leaves that its function gets.

    Attributes:
        otherwise: A value for each result, if there is a `due_in`.
    """

    function: Callable[..., Any]
    stacked: bool
    may_raise: bool
    due_in: Any = None
    otherwise: Sequence[Any] = ()


def checked_job(
    leaves: Any,
    function: Callable[..., Any],
    others: Sequence[Any],
    stacked: bool = False,
    may_raise: bool = True,
    due_in: Any = None,
    otherwise: Any = None,
) -> tuple[Job, list[Any]]:
    """The arguments of `map_whole` as a job, and all the operands of its function."""
    shapes = (), (len(leaves),)
    given = [as_tensor(x, leaves.device) if isinstance(x, (int, float)) else x for x in others]
    if not all(isinstance(x, Operations) or getattr(x, "shape", None) in shapes for x in given):
        raise TypeError(
            "the others given to map_whole must be Leaves, scalars, or vectors with a value "
            "for each leaf; close over the rest."
        )
    if (due_in is None) != (otherwise is None):
        raise TypeError("map_whole takes due_in and otherwise together, or else neither.")
    is_a_count = isinstance(due_in, Tensor) and due_in.dtype != torch.bool
    if due_in is not None and not (is_a_count and due_in.shape in shapes):
        raise TypeError("due_in must be a number of steps, as a 0-d tensor or one for each leaf.")
    results = [] if otherwise is None else otherwise
    results = list(results) if isinstance(results, (tuple, list)) else [results]
    if otherwise is not None and not (results and all(isinstance(x, Operations) for x in results)):
        raise TypeError("otherwise must be Leaves, or a tuple of them.")
    job = Job(function, stacked, flag("may_raise", may_raise), due_in, results)
    return job, [leaves, *given]


def batches_of(leaves: Present, others: Sequence[Any], by_shape: bool) -> list[list[int]]:
    """The indices of some leaves in batches.

    Args:
        others: More tensors for each index. The largest of all counts as the leaf's size.
    """
    indices = sorted(leaves, key=lambda index: tuple(leaves[index].shape)) if by_shape else leaves
    batches: list[list[int]] = []
    filled = 0
    for index in indices:
        leaf: Any = leaves[index]
        ranks = leaf.device_mesh.size() if shards.is_dtensor(leaf) else 1
        size = max([leaf.numel(), *(other[index].numel() for other in others)]) // ranks
        filled += size
        if not batches or (filled > _MOST_ENTRIES and len(batches[-1]) >= ranks):
            batches.append([])
            filled = size
        batches[-1].append(index)
    return batches


class Mapper:
    """Calls the function of a job, and checks what it returns.

    Args:
        name: How an error should refer to a leaf.

    Attributes:
        count: How many results it has for a leaf, once that is known.
        are_several: Whether they are a tuple.
    """

    def __init__(self, job: Job, name: Callable[[int], str]) -> None:
        self._job = job
        self._name = name
        self.count = len(job.otherwise)
        self.are_several = False

    def results(self, given: Arguments) -> Arguments:
        """Those for one batch of wide leaves."""
        if not self._job.stacked:  # every rank does all the work
            return {index: self._of_one_leaf(index, row) for index, row in given.items()}
        given = dict(given)
        results: Arguments = {}
        for indices in dealing.sets_of(given):
            deal = dealing.Deal({index: given.pop(index) for index in indices})
            own = self._of_stacks(deal.collected())
            if not self.count:  # this rank was dealt no leaf
                self._applied_to_stacks(indices, deal.empty_stacks())
            results |= deal.returned(own, self.count)
        return results | self._of_stacks(given)

    def _called(self, indices: list[int], tensors: list[Tensor]) -> list[Tensor]:
        try:
            returned = self._job.function(*tensors)
        except torch.linalg.LinAlgError as error:  # type: ignore[attr-defined]
            raise type(error)(
                f"a decomposition failed for {' or '.join(map(self._name, indices))}. If the "
                f"gradient may be NaN or inf, put skip_nonfinite() first. {error}"
            ) from error
        self.are_several = isinstance(returned, (tuple, list))
        results = list(returned) if self.are_several else [returned]
        self.count = self.count or len(results)
        if len(results) != self.count or not all(isinstance(x, Tensor) for x in results):
            raise TypeError(
                "the function given to map_whole must return a tensor, or as many tensors for "
                "one leaf as for another, and as many as there are in otherwise."
            )
        if any(isinstance(result, StandIn) for result in results):
            raise TypeError(
                "the function given to map_whole uses a value that changes from step to step; "
                "pass that to map_whole among the others."
            )
        return results

    def _of_one_leaf(self, index: int, row: list[Tensor]) -> list[Tensor]:
        held = list(map(shards.whole, row))
        results = []
        for tensor in self._called([index], list(held)):
            is_held = any(base_of(tensor) is base_of(other) for other in held)
            held.append(tensor)
            wide = tensor.to(working_dtype(tensor), copy=is_held)
            results.append(shards.spread_like(wide, row[0]))
        return results

    def _of_stacks(self, given: Arguments) -> Arguments:
        alike: dict[Any, list[int]] = {}
        for index, row in given.items():
            alike.setdefault((*((x.shape, x.dtype) for x in row), row[0].device), []).append(index)
        results: Arguments = {}
        for indices in alike.values():
            rows = [given[index] for index in indices]
            columns = zip(*rows, strict=True)
            stacks = [
                move(torch.stack([*map(shards.whole, x)]), rows[0][0].device) for x in columns
            ]
            first, *others = self._applied_to_stacks(indices, stacks)
            # The others may become a state, which should hold no views.
            pieces = [first.unbind(), *([x.clone() for x in own.unbind()] for own in others)]
            for index, row, *own in zip(indices, rows, *pieces, strict=True):
                results[index] = list(map(shards.spread_like, own, row))
        return results

    def _applied_to_stacks(self, indices: list[int], stacks: list[Tensor]) -> list[Tensor]:
        results = self._called(indices, stacks)
        shapes = [tuple(stack.shape) for stack in stacks[: len(results)]]
        if [result.shape for result in results] != shapes:
            raise ValueError(
                f"with stacked=True, the function given to map_whole must return tensors of the "
                f"shapes that it got, {', '.join(map(str, shapes))}."
            )
        return [result.to(stack.dtype) for result, stack in zip(results, stacks, strict=False)]


def like_the_others(
    results: list[Tensor], others: list[Tensor], index: int, name: Callable[[int], str]
) -> list[Tensor]:
    """A leaf's results, in the dtypes of those that it would have if it were not due."""
    for result, other in zip(results, others, strict=True):
        if result.shape != other.shape:
            raise ValueError(
                f"the function given to map_whole made a tensor of shape {tuple(result.shape)} "
                f"for {name(index)}, but otherwise has one of shape {tuple(other.shape)}."
            )
    return [result.to(other.dtype) for result, other in zip(results, others, strict=True)]


def by_leaf(value: Tensor, count: int) -> Present:
    """A 0-d tensor or a vector with a value for each leaf, as each leaf's own."""
    return dict(enumerate(value.unbind())) if value.dim() else dict.fromkeys(range(count), value)
