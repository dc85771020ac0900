"""The average of the weights, and the weights to evaluate."""

from __future__ import annotations

from gradrail._base import trees
from gradrail._base.numbers import Number
from gradrail._base.torch_internals import is_eager
from gradrail._base.trees import State, Tree
from gradrail._core.hyperparameters import Schedulable
from gradrail._core.metrics import states_in
from gradrail._core.rule import Rule, Values
from gradrail._core.transformation import factory
from gradrail._optimizers.schedule_free import average_of
from gradrail._tensors import aliasing
from gradrail._tensors.leaves import Leaves

# For each rule that averages, the moment that the average is found from.
_AVERAGES = {"average_params": "average", "schedule_free_adamw": "latest"}


@factory
def average_params(decay: Schedulable = 0.999, *, backend: str = "auto") -> Rule:
    """Keeps a moving average of the new parameters (Polyak and Juditsky 1992), for `eval_params`.

    It goes last in a chain, and leaves the updates as they are. The average is in float32 at least,
    and starts from the parameters that `init` is given, so load any weights before that.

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
        # As a difference: in float32, decay and 1 - decay need not add up to 1.
        change = (params + updates - state["average"]) * (1 - decay)
        return updates, {"average": state["average"] + change}

    rule = Rule(
        lambda params: {"average": params.zeros() + params},
        apply,
        hyperparameters={"decay": decay},
        ranges={"decay": (0, 1)},
        needs=["params"],
        precise=["average"],
        backend=backend,
        fuse=True,
        python_numbers=True,
    )
    rule.comes_last = True
    return rule


def eval_params(state: State, params: Tree) -> Tree:
    """The weights to evaluate: the average that `average_params` or `schedule_free_adamw` keeps.

    Args:
        state: Any nesting of states that holds one of those. Of several, the last counts.
        params: The parameters as they are now.

    Returns:
        A tree like `params`, in their dtypes. An averaged leaf is a new tensor, and any other, such
        as a frozen one, is the parameter itself.
    """
    owners = [(name, own) for name, own in states_in(state) if name in _AVERAGES]
    if not owners:
        raise ValueError(
            "the state holds no average of the weights; end the chain with average_params()."
        )
    found = params
    for name, own in owners:
        found = _with_averages(found, params, own["moments"][_AVERAGES[name]], own[name])
    flat = trees.flatten(found)
    # Of a parameter that is listed twice, only the first place takes steps.
    repeats = aliasing.repeats(trees.flatten(params), by_memory=is_eager())
    return trees.rebuild(params, [flat[repeats.get(index, index)] for index in range(len(flat))])


def _with_averages(found: Tree, params: Tree, moment: Tree, fields: Values) -> Tree:
    """`found`, with an average for each leaf that one rule's `moment` has."""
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
        if "_shares" in fields:
            kept = average_of(param.to(kept.dtype), kept, fields["_shares"][index])
        flat[index] = kept.to(param.dtype, copy=True)
    return trees.arranged_like(found, trees.rebuild(arranged, flat))
