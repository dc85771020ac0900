"""An optimizer's eval mode, in which the parameters hold the averages of the weights.

The state records the mode, so that every kind of checkpoint does: in eval mode, the vector of each
rule that averages has its sign bits set.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.interrupts import uninterrupted
from gradrail._base.trees import State, Tree
from gradrail._rule.states import states_in
from gradrail._state import checkpoint
from gradrail._state.averages import AVERAGES, MOVING, eval_params, training_params
from gradrail._tensors import shards
from gradrail._torch.layout import ByParameter

# The key of a parameter's training weights in a checkpoint.
TRAINING = "gradrail/training_weights"


class Evaluation:
    """Keeps the training weights while the parameters hold the averages.

    Attributes:
        is_on: Whether they do.
    """

    def __init__(self) -> None:
        self.is_on = False
        self._training: dict[Tensor, Tensor] = {}

    def begin(self, state: State, params: Tree) -> None:
        """Puts the averages into the parameters, if the state has any."""
        if not _vectors(state):
            return
        # A validation loop may call this in inference mode, whose tensors cannot be written later.
        with torch.inference_mode(False), torch.no_grad():
            training = _changed(params, eval_params(state, params))
            with uninterrupted():
                # Parameters that share memory get one average, which must be swapped in only once.
                for other, param in {other: param for param, other in training.items()}.items():
                    own = param.clone()
                    param.copy_(other)
                    other.copy_(own)
                self._switch(state, True, training)

    @torch.no_grad()
    def end(self, state: State, params: Tree) -> None:
        """Puts the training weights back."""
        with uninterrupted():
            training = self._training
            self._switch(state, False, {})
            _put_back(training or _changed(params, training_params(state, params)))

    def mark(self, state: State) -> None:
        """Records eval mode in a state that has taken another's place."""
        if self.is_on:
            self._switch(state, True, self._training)

    def _switch(self, state: State, is_on: bool, training: dict[Tensor, Tensor]) -> None:
        self.is_on = is_on
        self._training = training
        for vector in _vectors(state):
            vector.copysign_(-1.0 if is_on else 1.0)

    def entries(self, state: State, params: Tree, has_fixed_keys: bool) -> ByParameter:
        """What a checkpoint must hold beside the state.

        Args:
            has_fixed_keys: Whether it must have the same keys in both modes, as a distributed one
                must. It then has the training weights only if they cannot be computed.
        """
        held = self._training
        if has_fixed_keys:
            needs_them = any(name == MOVING for name, _ in states_in(state))
            wanted = [x for x in trees.flatten(params) if needs_them and x is not None]
            held = {x: held[x] if x in held else x.detach().clone() for x in wanted}
        return {param: {TRAINING: weights} for param, weights in held.items()}

    @torch.no_grad()
    def still_averaged(self, state: State, params: Tree) -> dict[Tensor, Tensor]:
        """The training weights of the parameters that nobody has given other values since."""
        if not self._training:
            return {}
        held = [self._training.get(param, param) for param in trees.flatten(params)]
        self._switch(state, False, self._training)
        averages = trees.flatten(eval_params(state, trees.rebuild(params, held)))
        self._switch(state, True, self._training)
        return {
            param: self._training[param]
            for param, average in zip(trees.flatten(params), averages, strict=True)
            if param in self._training
            and not param.is_meta
            and shards.local(param).equal(shards.local(average))
        }

    @torch.no_grad()
    def resume(self, state: State, saved: dict[Tensor, Tensor], old: dict[Tensor, Tensor]) -> None:
        """Takes the mode of a state that has been loaded.

        Args:
            saved: The training weights in its checkpoint.
            old: What `still_averaged` gave before.
        """
        is_on = any(not x.is_meta and bool(x.signbit().any()) for x in _vectors(state))
        self._switch(state, is_on, saved if is_on else {})
        _put_back({} if is_on else old)


def training_weights_in(given: ByParameter) -> dict[Tensor, Tensor]:
    """Copies of those in a checkpoint."""
    found = {}
    for param, entries in given.items():
        if param is not None and TRAINING in entries:
            if shards.local(entries[TRAINING]).shape != shards.local(param).shape:
                saved, wanted = map(checkpoint.describe, (entries[TRAINING], param))
                checkpoint.refuse([f"{TRAINING!r} is {saved}, not {wanted}"])
            found[param] = torch.empty_like(param, requires_grad=False)
            checkpoint.copy_entry(found[param], entries[TRAINING])
    return found


def _vectors(state: State) -> list[Tensor]:
    return [own[name][AVERAGES[name][1]] for name, own in states_in(state) if name in AVERAGES]


def _changed(params: Tree, results: Tree) -> dict[Tensor, Tensor]:
    pairs = zip(trees.flatten(params), trees.flatten(results), strict=True)
    return {param: result for param, result in pairs if result is not param}


def _put_back(training: Mapping[Tensor, Any]) -> None:
    for param, weights in reversed(list(training.items())):
        param.copy_(weights)
