"""The average of the weights, and the weights to evaluate."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias, cast

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.numbers import Number, move, where
from gradrail._base.torch_internals import is_eager
from gradrail._base.trees import State, Tree
from gradrail._core.hyperparameters import Schedulable
from gradrail._core.leaves import Leaves
from gradrail._core.metrics import states_in
from gradrail._core.rule import Rule, Values
from gradrail._core.transformation import factory
from gradrail._optimizers.schedule_free import along_the_line
from gradrail._tensors import aliasing, shards

MOVING, SCHEDULE_FREE = "average_params", "schedule_free_adamw"
# For each rule that averages, the moment and the vector that the average is found from.
AVERAGES = {MOVING: ("average", "_missed"), SCHEDULE_FREE: ("latest", "_shares")}

# Takes a parameter, its tensor of such a moment, the rule's fields and the leaf's index.
_Formula: TypeAlias = Callable[[Tensor, Tensor, Values, int], Tensor]


@factory
def average_params(decay: Schedulable = 0.999, *, backend: str = "auto") -> Rule:
    """Keeps a moving average of the new parameters (Polyak and Juditsky 1992), for `eval_params`.

    It goes last in a chain, and leaves the updates as they are. The average is in float32 at least,
    and starts from the parameters as they are at its first step. That of a leaf without a gradient
    goes on converging to the leaf.

    Args:
        decay: The weight of the average so far.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx = gradrail.chain(gradrail.sgd(1.0), gradrail.average_params(0.75))
        >>> params = [torch.zeros(1)]
        >>> params, state = tx.step(params, [torch.tensor([4.0])], tx.init(params))
        >>> params, gradrail.eval_params(state, params)
        ([tensor([-4.])], [tensor([-1.])])
    """

    def apply(
        updates: Leaves, state: Values, decay: Number, params: Leaves
    ) -> tuple[Leaves, Values]:
        missed = _missed(state)
        old = params.where(missed == 1, state["average"].lerp(params, missed))
        # As a difference: in float32, decay and 1 - decay need not add up to 1.
        average = old + (params + updates - old) * (1 - decay)
        missed = where(updates.present(), 0.0, 1 - (1 - missed) * decay)
        return updates, {"average": average, "_missed": missed}

    return Rule(
        lambda params: {"average": params.zeros() + params, "_missed": params.full(0.0)},
        apply,
        hyperparameters={"decay": decay},
        ranges={"decay": (0, 1)},
        needs=["params"],
        precise=["average"],
        comes_last=True,
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )


def _missed(fields: Values) -> Number:
    """Each leaf's share in its average that the stored one lacks, from steps without a gradient."""
    return where(fields["_step"] == 0, 1.0, fields["_missed"])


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
    missed = cast(Tensor, _missed(fields))[index].to(stored.real.dtype)
    missed = shards.spread_like(move(missed, param.device), param)
    return torch.where(missed == 1, param, stored + (param - stored) * missed)


def _schedule_free_average(param: Tensor, latest: Tensor, fields: Values, index: int) -> Tensor:
    return along_the_line(latest, param, 1 / fields["_shares"][index])


def _schedule_free_param(average: Tensor, latest: Tensor, fields: Values, index: int) -> Tensor:
    return along_the_line(latest, average, fields["_shares"][index])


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
