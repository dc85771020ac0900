"""Keeps track of a tree's leaves while they are replaced or overwritten."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradrail._backends.interface import Norm
from gradrail._backends.native import HAS_HISTORY, HAS_NONE, UNWRITABLE, Native, flatten
from gradrail._base import trees
from gradrail._base.checks import leaf_fault
from gradrail._base.protocol import Tree
from gradrail._base.torch_internals import is_eager, is_immutable, is_transformed, needs_grad
from gradrail._tensors import aliasing, shards
from gradrail._tensors.layout import Layout, arrange, overwrite, repack


class HeldTree:
    """A tree, its leaves as they now are, and their layout, each made when it is first needed.

    Attributes:
        params: The tree of parameters, or None.
        inplace: Whether the caller allows the leaves to be overwritten.
        extras: Further arguments of this call, by name.
        root: What errors call the tree.
    """

    __slots__ = (
        "_backend", "_edited", "_flat", "_layout", "_norms", "_tree", "extras", "inplace", "params",
        "root",
    )  # fmt: skip

    def __init__(
        self,
        tree: Tree,
        params: Tree = None,
        inplace: bool = False,
        extras: dict[str, Any] | None = None,
        root: str = "updates",
    ) -> None:
        self.params, self.inplace, self.extras, self.root = params, inplace, extras, root
        self._tree, self._edited, self._backend = tree, False, "auto"
        self._flat: list[Any] | None = None
        self._layout: Layout | None = None

    # The tree

    @property
    def flat(self) -> list[Any]:
        if self._flat is None:
            self._flat = flatten(self._tree)
        return self._flat

    def checked(self) -> list[Any]:
        """The leaves, once each is known to be a gradient or None."""
        for index, leaf in enumerate(self.flat):
            fault = None if leaf is None else leaf_fault(leaf)
            if fault:
                raise TypeError(f"{self.name(index)} {fault}")
        return self.flat

    def tree(self) -> Tree:
        """The leaves as they now are, in the containers that they came in."""
        if self._edited:
            self._tree, self._edited = trees.rebuild(self._tree, self.flat), False
        return self._tree

    def replace_tree(self, tree: Tree) -> None:
        self._tree, self._edited, self._flat, self._layout = tree, False, None, None

    def replace(self, flat: list[Any]) -> None:
        """Takes other leaves, without writing to the present ones."""
        self._flat, self._edited, self._layout = flat, True, None

    def assign(self, flat: list[Any]) -> None:
        """Takes new values: in the present leaves where the mode allows, else as new leaves."""
        if self._writes() and len(flat) == len(self.flat):
            flat = overwrite(self.flat, flat)
        self.replace(flat)

    def name(self, index: int) -> str:
        """How an error refers to a leaf."""
        return self.root + trees.spell(trees.paths(self._tree)[index])

    def sparse(self) -> list[int]:
        """The indices of the sparse leaves."""
        detached, flat = self.layout.detached, self.flat
        return [i for i in detached if flat[i] is not None and flat[i].layout != torch.strided]

    def differentiates_params(self) -> bool:
        """As in torchopt, a plain in-place update treats the parameters as constants."""
        return not self.inplace or self.layout.tracked

    # The layout

    @property
    def layout(self) -> Layout:
        return self._layout or self.bind(self._backend)

    def bind(self, backend: str) -> Layout:
        """Checks the leaves and hands them to a backend. Nothing is written yet."""
        if self._layout is not None and backend == self._backend:
            return self._layout
        self._backend = backend
        self._norms: dict[Any, Norm] = {}
        flat = self.flat
        # The common case is settled by one call into C.
        if (backend == "auto" or backend == "native") and is_eager():
            group = Native.of(flat, self.inplace)
            if group is not None and (backend == "auto" or not group.has_negative_views()):
                self._layout = self._native_layout(group)
                if self._layout is not None:
                    return self._layout
        self.checked()
        if self._writes():
            self._separate()
        self._layout = arrange(self.flat, self._sharded_params(), backend, self.name)
        return self._layout

    def _native_layout(self, group: Native) -> Layout | None:
        flat, flags = self.flat, group.flags
        if not flags:
            return Layout([(group, range(len(flat)), None)] if flat else [], len(flat), False)
        tracked = bool(flags & HAS_HISTORY) and torch.is_grad_enabled()
        if flags & UNWRITABLE or (self.inplace and flags & HAS_HISTORY and not tracked):
            return None
        if flags & HAS_NONE and any(map(shards.is_dtensor, self._sharded_params())):
            return None
        indices = [index for index, leaf in enumerate(flat) if leaf is not None]
        return Layout([(group, indices, None)] if indices else [], len(flat), tracked)

    def _sharded_params(self) -> list[Any]:
        """The parameters, if they might show where an absent gradient lies on a mesh."""
        if self.params is None or not shards.in_use():
            return []
        params = flatten(self.params)
        return params if len(params) == len(self.flat) else []

    def _writes(self) -> bool:
        return self.inplace and not is_transformed()

    def _separate(self) -> None:
        """Swaps each leaf that cannot be overwritten for a copy that can."""
        present = {i: leaf for i, leaf in enumerate(self.flat) if leaf is not None}
        unsafe = set(aliasing.shared({i: shards.local(leaf) for i, leaf in present.items()}))
        for index, leaf in present.items():
            if is_immutable(leaf) or (leaf.requires_grad and not needs_grad(leaf)):
                unsafe.add(index)
        if unsafe:
            self.replace([x.clone() if i in unsafe else x for i, x in enumerate(self.flat)])

    def _take(self, results: list[list[Tensor]], inplace: bool) -> None:
        """Takes each group's new dense tensors: the old ones overwritten, if `inplace`."""
        layout = self._layout or self.layout
        self._norms = {}
        if inplace and not layout.detached:
            return
        flat = list(self.flat)
        for (group, indices, _), tensors in zip(layout.parts, results, strict=True):
            for index, old, new in zip(indices, group.tensors, tensors, strict=True):
                if flat[index] is old:
                    flat[index] = new
                elif flat[index] is not None and (new is not old or index in layout.detached):
                    flat[index] = repack(flat[index], new)
        self.assign(flat)
