"""The weights to evaluate, from the average that a state holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias, cast

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.numbers import move
from gradrail._base.torch_internals import is_eager
from gradrail._base.trees import State, Tree
from gradrail._rule.rule import Values
from gradrail._rule.states import states_in
from gradrail._tensors import aliasing, shards
from gradrail._transforms.averaging import missed_shares

MOVING, SCHEDULE_FREE = "average_params", "schedule_free_adamw"
# For each rule that averages, the moment and the vector that the average is found from.
AVERAGES = {MOVING: ("average", "_missed"), SCHEDULE_FREE: ("latest", "_shares")}

# Takes a parameter, its tensor of such a moment, the rule's fields and the leaf's index.
_Formula: TypeAlias = Callable[[Tensor, Tensor, Values, int], Tensor]


def eval_params(state: State, params: Tree) -> Tree:
    """The weights to evaluate: the average that `average_params` or `schedule_free_adamw` keeps.

    Args:
        state: Any nesting of states that holds one of those. Of several, the last counts.
        params: The parameters as they are now.

    Returns:
        A tree like `params`, in their dtypes. An averaged leaf is a new tensor, and any other, such
        as a frozen one, is the parameter itself.
    """
    if not any(name in AVERAGES for name, _ in states_in(state)):
        raise ValueError(
            "the state holds no average of the weights; end the chain with average_params()."
        )
    return _mapped(state, params, {MOVING: _moving_average, SCHEDULE_FREE: _schedule_free_average})


def training_params(state: State, averages: Tree) -> Tree:
    """The inverse of `eval_params` for schedule-free, within rounding."""
    return _mapped(state, averages, {SCHEDULE_FREE: _schedule_free_param})


def _moving_average(param: Tensor, stored: Tensor, fields: Values, index: int) -> Tensor:
    missed = cast(Tensor, missed_shares(fields))[index].to(stored.real.dtype)
    missed = shards.spread_like(move(missed, param.device), param)
    return torch.where(missed == 1, param, stored + (param - stored) * missed)


def _schedule_free_average(param: Tensor, latest: Tensor, fields: Values, index: int) -> Tensor:
    return _along_the_line(latest, param, 1 / fields["_shares"][index])


def _schedule_free_param(average: Tensor, latest: Tensor, fields: Values, index: int) -> Tensor:
    return _along_the_line(latest, average, fields["_shares"][index])


def _mapped(state: State, params: Tree, formulas: dict[str, _Formula]) -> Tree:
    found = params
    for name, own in [(name, own) for name, own in states_in(state) if name in formulas]:
        moment = own["moments"][AVERAGES[name][0]]
        found = _with_results(found, params, moment, own[name], formulas[name])
    flat = trees.flatten(found)
    # Of a parameter that is listed twice, only the first place takes steps.
    repeats = aliasing.repeats(trees.flatten(params), by_memory=is_eager())
    return trees.rebuild(params, [flat[repeats.get(index, index)] for index in range(len(flat))])


def _with_results(
    found: Tree, params: Tree, moment: Tree, fields: Values, formula: _Formula
) -> Tree:
    """`found`, with a result for each leaf that one rule's `moment` has."""
    order = trees.paths(moment)
    arranged = trees.in_order(params, order)
    trees.require_alike(arranged, "params", moment, "what init saw")
    flat = trees.flatten(trees.in_order(found, order))
    pairs = zip(trees.flatten(arranged), trees.flatten(moment), strict=True)
    for index, (param, kept) in enumerate(pairs):
        if kept is None or param is None:
            continue
        if param.shape != kept.shape:
            raise ValueError(
                f"params{trees.spell(order[index])} has shape {tuple(param.shape)}, but init saw "
                f"{tuple(kept.shape)}; pass the parameters that the state is for."
            )
        flat[index] = formula(param, kept, fields, index).to(param.dtype)
    return trees.arranged_like(found, trees.rebuild(arranged, flat))


def _along_the_line(latest: Tensor, point: Tensor, factor: Tensor) -> Tensor:
    """The point that lies `factor` times as far from the `latest` weights as another does."""
    beyond = (factor - 1).to(latest.real.dtype)
    point = point.to(latest.dtype)
    return point + (point - latest) * shards.spread_like(move(beyond, point.device), point)
