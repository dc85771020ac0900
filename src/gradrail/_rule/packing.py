"""Gives a kernel each moment that has a value for each row or column as one field of the state."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.torch_internals import PLAIN_TYPES, foreach, undisturbed
from gradrail._base.trees import Path, State
from gradrail._program.axes import Axes
from gradrail._targets import bulk
from gradrail._tracing.inputs import DeclinedError
from gradrail._tracing.link import Link

_DEVICE = operator.attrgetter("device")


class Packing:
    """The moments that one program holds as vectors. Their shapes have been checked for it."""

    def __init__(self, link: Link) -> None:
        self._device = link.target.device
        self._moments: dict[Path, tuple[Axes, list[int]]] = {
            path: (axes, [index for index, size in enumerate(axes.sizes) if size])
            for path, axes in link.packed.items()
        }
        self._written = {path for path in link.packed if link.program.fields[path].new is not None}

    def packed(self, state: State, in_place: bool) -> State:
        """The state with a vector in place of each of those trees."""
        for path, (_, indices) in self._moments.items():
            flat = trees.flatten(trees.at(state, path))
            tensors = [flat[index] for index in indices]
            is_plain = set(map(type, tensors)).issubset(PLAIN_TYPES)
            if not is_plain or set(map(_DEVICE, tensors)) != {self._device}:
                raise DeclinedError
            if in_place and (bulk.any_requires_grad(tensors) or not bulk.may_take_copies(tensors)):
                raise DeclinedError
            state = trees.with_entry(state, path, (_apart if in_place else _joined)(tensors))
        return state

    def unpacked(self, packed: State, old: State, grads: list[Any], in_place: bool) -> State:
        """The inverse of `packed`. A leaf that has no gradient keeps its tensor from `old`."""
        for path, (axes, indices) in self._moments.items():
            tree = trees.at(old, path)
            flat = trees.flatten(tree)
            parts = trees.at(packed, path).split([axes.sizes[index] for index in indices])
            news = {i: x for i, x in zip(indices, parts, strict=True) if grads[i] is not None}
            if news and path in self._written and in_place:
                foreach("copy_")([flat[index].view(-1) for index in news], list(news.values()))
            elif news and path in self._written:
                for index, part in news.items():
                    flat[index] = part.view(flat[index].shape).to(flat[index].dtype, copy=True)
                tree = trees.rebuild(tree, flat)
            packed = trees.with_entry(packed, path, tree)
        return packed


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(list(map(Tensor.flatten, tensors)))


# A kernel would not write to a vector that had been made in inference mode.
_apart = undisturbed()(_joined)
