"""A state that stays at fixed addresses, so that a CUDA graph can replay the step on it."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from gradrail._base import trees
from gradrail._base.torch_internals import base_of
from gradrail._base.trees import State
from gradrail._rule.states import states_in
from gradrail._tensors.writing import overwrite


class FixedState:
    """Holds a state, and writes each following one into its tensors."""

    def __init__(self, state: State) -> None:
        # A foreign state may hold anything, even the parameters. What changes in it is copied once.
        own = [x for _, node in states_in(state) for key, x in node.items() if key != "inner"]
        self._hold(state, trees.flatten(own))

    def become(self, following: State) -> None:
        olds, news = self._entries, trees.flatten(following)
        if len(news) != len(olds):
            olds = [None] * len(news)
        changed = {i: x for i, x in enumerate(news) if x is not olds[i]}
        if is_compiling() and all(self._fits(i, olds[i], x) for i, x in changed.items()):
            # It cannot trace what follows, and removes the needless copies itself.
            for index, copy in [(i, x.clone()) for i, x in changed.items()]:
                olds[index].copy_(copy)
            return
        tensors = {i: x for i, x in changed.items() if isinstance(x, Tensor)}
        targets = {i: olds[i] for i in tensors if self._owns(olds[i])}
        # One entry may become another, which must be read before it is overwritten.
        sources = {i: x.clone() if self._owns(base_of(x)) else x for i, x in tensors.items()}
        written = overwrite(targets, sources)
        if any(written.get(i, x) is not olds[i] for i, x in changed.items()):
            own = {i: x if x is olds[i] else x.clone() for i, x in written.items()}
            entries = [own.get(i, x) for i, x in enumerate(news)]
            kept = [x for i, x in enumerate(entries) if i in own or self._owns(x)]
            self._hold(trees.rebuild(following, entries), kept)

    def _hold(self, state: State, owned: list[Any]) -> None:
        self.state = state
        self._entries = trees.flatten(state)
        self._owned = {entry for entry in owned if isinstance(entry, Tensor)}
        self._is_owned = [self._owns(entry) for entry in self._entries]

    def _fits(self, index: int, old: Any, new: Any) -> bool:
        are_tensors = isinstance(old, Tensor) and isinstance(new, Tensor)
        return are_tensors and self._is_owned[index] and old.shape == new.shape

    def _owns(self, entry: Any) -> bool:
        return isinstance(entry, Tensor) and entry in self._owned
