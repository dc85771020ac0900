"""A rule's hyperparameters in a program for a device.

The host knows the numbers, but not the count of steps or any tensor that is on the device. So the
schedules, the checks of their ranges and the products with a group's rate are part of the program.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from gradrail._base import trees
from gradrail._base.devices import CPU
from gradrail._base.numbers import is_zero
from gradrail._base.trees import Path
from gradrail._program.entries import LeafSet, leaf_set
from gradrail._rule.hyperparameters import Hyperparameter, HyperparameterTree, Schedule, is_tree
from gradrail._tensors.arithmetic import ByLeaf, Operand, product
from gradrail._tensors.call import Call
from gradrail._tracing.inputs import DeclinedError, Fixed, LeafValues, routed_tensors
from gradrail._tracing.outline import Outline, Outliner
from gradrail._tracing.traced import Traced


class _Factor(NamedTuple):
    """A tensor or an `Outline` that multiplies the value for some leaves, or for all.

    Attributes:
        owner: What has yet to check it.
    """

    value: Any
    owner: Hyperparameter | None = None
    leaves: LeafSet | None = None


class _Product:
    """A hyperparameter at one step: the numbers that the host knows, times some factors."""

    def __init__(self, call: Call, step: Tensor) -> None:
        self._call = call
        self._step = step
        self.numbers: Operand = 1.0
        self.factors: list[_Factor] = []

    def times(self, value: Any) -> None:
        if not isinstance(value, ByLeaf):
            self.numbers = product(self.numbers, self._known_part(value, None))
            return
        routed: dict[Any, list[int]] = {}
        for index, own in value.values.items():
            routed.setdefault(own, []).append(index)
        known = {
            x: x if type(x) is float else self._known_part(x, leaf_set(own))
            for x, own in routed.items()
        }
        self.numbers = product(self.numbers, ByLeaf({i: known[x] for i, x in value.values.items()}))

    def _known_part(self, value: Any, leaves: LeafSet | None) -> float:
        """The value if the host knows it. Otherwise it becomes a factor, and this is 1."""
        owner = value if isinstance(value, Hyperparameter) else None
        value = self.asked(owner) if owner else value
        is_unknown = isinstance(value, Tensor) and value.device == self._call.target.device
        if is_unknown and value.dim() and not owner:
            raise DeclinedError
        if is_unknown or isinstance(value, Outline):
            self.factors.append(_Factor(value, owner, leaves))
            return 1.0
        number = owner.checked(value, CPU, on_host=True) if owner else value
        if type(number) is not float:
            raise DeclinedError
        return number

    def asked(self, own: Hyperparameter) -> Any:
        """What it was given or, once for each step, what its schedule says."""
        if not callable(own.given):
            return own.given
        if own not in self._call.known:
            own.outliner = own.outliner or Outliner(own.given, _is_fixed(own.given))
            self._call.known[own] = own.outliner.ask(self._step)
        return self._call.known[own]


def traced(rule: Any, leaves: Traced, path: Path, names: list[str], step: Any) -> dict[str, Any]:
    """Stand-ins for some of a rule's hyperparameters, given one for its count of steps."""
    link = leaves.link
    products = partial(_products, link.place_of(rule), path, leaves.leaves, names)
    fed = iter(link.feed(lambda call: _read(products(call)), not rule.arguments.varying))
    found = {}
    for name, own in zip(names, products(link.call), strict=True):
        next(fed)
        found[name] = next(fed)
        for factor in own.factors:
            value = next(fed)
            value = value.at(step) if isinstance(value, Outline) else value
            value = factor.owner.checked(value, CPU, on_host=False) if factor.owner else value
            if factor.leaves is not None:
                value = link.within(factor.leaves, value, 1.0)
            found[name] = _times(found[name], value)
    return found


def _times(known: Any, factor: Tensor) -> Any:
    if isinstance(known, LeafValues):
        return LeafValues(known.vector * factor, known.zeros)
    return known if is_zero(known) else known * factor


def _read(products: list[_Product]) -> list[Any]:
    values: list[Any] = []
    for own in products:
        values += [Fixed([factor.leaves for factor in own.factors]), own.numbers]
        values += [Fixed(x.value) if isinstance(x.value, Outline) else x.value for x in own.factors]
    return values


def _products(
    place: int, path: Path, routed: LeafSet, names: list[str], call: Call
) -> list[_Product]:
    rule = call.stages[place]
    step = trees.at(call.state, path)[rule.name]["_step"]
    overrides = (call.overrides or {}).get(rule, {})
    found = []
    for name in names:
        found.append(_Product(call, step))
        own = rule.arguments.each[name]
        override, multiplies = overrides.get(name, (1.0, True))
        if multiplies:
            is_single = isinstance(own, Hyperparameter)
            if is_single and name in rule.arguments.per_leaf and is_tree(found[-1].asked(own)):
                own = rule.arguments.tree_from_a_schedule(name, found[-1].asked(own))
            is_a_tree = isinstance(own, HyperparameterTree)
            found[-1].times(
                ByLeaf(own.entries.of(routed_tensors(call, routed))) if is_a_tree else own
            )
        found[-1].times(override)
    return found


def _is_fixed(given: Any) -> bool:
    """Whether it is a `Schedule` that is made of nothing but numbers."""
    if isinstance(given, Schedule):
        return _is_fixed(tuple(vars(given).values()))
    return all(map(_is_fixed, given)) if type(given) is tuple else isinstance(given, (int, float))
