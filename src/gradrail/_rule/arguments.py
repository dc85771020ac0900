"""A rule's hyperparameters, and the values that they have at a step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.numbers import Number, as_tensor, constants
from gradrail._rule.hyperparameters import (
    Hyperparameter,
    HyperparameterTree,
    Schedulable,
    is_tree,
    of_an_override,
    where_selected,
)
from gradrail._rule.labels import Labels, Mask, as_bool
from gradrail._tensors.arithmetic import ByLeaf, product
from gradrail._tracing.inputs import LeafValues


class Arguments:
    """What `Rule` makes of its `hyperparameters`, `ranges` and `per_leaf`.

    Attributes:
        per_leaf: The names of those that may differ by leaf.
    """

    def __init__(
        self,
        given: Mapping[str, Schedulable],
        ranges: Mapping[str, tuple[float, float]],
        per_leaf: Mapping[str, Mask | None],
    ) -> None:
        for option, names in [("ranges", list(ranges)), ("per_leaf", list(per_leaf))]:
            if any(name not in given for name in names):
                raise ValueError(f"{option} has {names}, but hyperparameters only {list(given)}.")
        self.each: dict[str, Hyperparameter | HyperparameterTree] = {}
        self._ranges = ranges
        for name, value in given.items():
            kind = HyperparameterTree if name in per_leaf and is_tree(value) else Hyperparameter
            self.each[name] = self._made(kind, name, value)
        self.per_leaf = list(per_leaf)
        self.masks = {k: Labels(x, "mask", as_bool) for k, x in per_leaf.items() if x is not None}
        self.varying = [name for name, own in self.each.items() if own.varies]
        self.numbers = {name: own.given for name, own in self.each.items() if not own.varies}

    def _made(self, kind: type, name: str, value: Any) -> Any:
        return kind(name, value, *self._ranges.get(name, ()), is_a_rate=name == "lr")

    def checked_options(self, options: Mapping[str, str | Sequence[str]]) -> dict[str, list[str]]:
        """For each key of an optimizer's groups, the names of those that it sets."""
        found = {key: [x] if isinstance(x, str) else list(x) for key, x in options.items()}
        for key, names in found.items():
            if key == "lr" and names != ["lr"]:
                raise ValueError("options['lr'] can only be 'lr'; call the hyperparameter 'lr'.")
            if not names or any(name not in self.each for name in names):
                raise ValueError(
                    f"options[{key!r}] is {names}, but hyperparameters has only {list(self.each)}."
                )
        return found

    def tree_from_a_schedule(self, name: str, tree: Any) -> HyperparameterTree:
        return self._made(HyperparameterTree, name, tree)

    def tensors(self) -> dict[str, list[Tensor]]:
        """The tensors that each was given as."""
        flat = {name: trees.flatten(self.each[name].given) for name in self.varying}
        return {name: [x for x in own if isinstance(x, Tensor)] for name, own in flat.items()}

    def at(
        self,
        step: Number,
        device: torch.device,
        on_host: bool,
        leaves: Callable[[], Any],
        overrides: Mapping[str, tuple[Any, bool]] | None,
        known: dict[Any, Any] | None = None,
    ) -> dict[str, Any]:
        """The checked values after `step` steps, before any mask. Only trees call `leaves`.

        Args:
            known: Remembers the values, so that a second route does not ask a schedule again.
        """
        found = dict(self.numbers)
        for name in self.varying:
            own = self.each[name]
            if isinstance(own, Hyperparameter):
                value = _asked_once(own, step, known if on_host else None)
                if not (name in self.per_leaf and is_tree(value)):
                    found[name] = own.checked(value, device, on_host)
                    continue
                own = self.tree_from_a_schedule(name, value)
            found[name] = own.over(leaves(), step, device, on_host)
        for name, (given, multiplies) in overrides.items() if overrides else ():
            value = of_an_override(given)
            found[name] = product(found[name], value) if multiplies else value
        return found

    def with_vectors(self, values: dict[str, Any], count: int, device: Any) -> dict[str, Any]:
        """Where groups differ in one that is not `per_leaf`, `apply` computes with a vector."""
        return values | {
            name: _as_vector(value, count, device)
            for name, value in values.items()
            if isinstance(value, (ByLeaf, LeafValues)) and name not in self.per_leaf
        }

    def masked(self, values: dict[str, Any], leaves: Any) -> dict[str, Any]:
        return values | {k: where_selected(values[k], x.of(leaves)) for k, x in self.masks.items()}


def _as_vector(value: ByLeaf | LeafValues, count: int, device: torch.device) -> Tensor:
    if isinstance(value, LeafValues):
        return value.vector
    values: list[Any] = [value.values.get(index, 0.0) for index in range(count)]
    if not any(isinstance(x, Tensor) for x in values):
        return constants(values, device)
    tensors = {x: as_tensor(x, device) for x in dict.fromkeys(values)}
    return torch.stack([tensors[x] for x in values])


def _asked_once(own: Hyperparameter, step: Number, known: dict[Any, Any] | None) -> Any:
    if known is None:
        return own.unchecked(step)
    key = own, int(step)
    if key not in known:
        known[key] = own.unchecked(step)
    return known[key]
