"""Lookahead."""

from __future__ import annotations

from collections.abc import Callable

from gradrail import toolkit
from gradrail._transforms.moments import counted
from gradrail.toolkit import Leaves, Number, Pair, Rule, Schedulable, Values, factory, widen


@factory
def lookahead(
    inner: Pair, sync_period: int, slow_step_size: Schedulable, *, backend: str = "auto"
) -> Rule:
    """Lookahead (Zhang et al. 2019): after some steps of `inner`, goes part of the way back.

    The parameters are the fast weights. The slow ones are in the state, and start from the
    parameters as they are at a leaf's first step. It goes last in a chain, and needs `params`.

    Args:
        inner: The optimizer, with its rate.
        sync_period: After each so many of a leaf's steps, the slow weights move toward the fast
            ones, which then start again from them.
        slow_step_size: The share of that way which they go.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, params = gradrail.lookahead(gradrail.sgd(1.0), 2, 0.25), torch.zeros(1)
        >>> params, state = tx.step(params, torch.ones(1), tx.init(params))
        >>> tx.step(params, torch.ones(1), state)[0]
        tensor([-0.5000])
    """

    def apply(
        grads: Leaves,
        state: Values,
        inner: Callable[[Leaves], Leaves],
        params: Leaves,
        sync_period: Number,
        slow_step_size: Number,
    ) -> tuple[Leaves, Values]:
        updates = inner(grads)
        # Not taken in `init`, since weights may be loaded between that and the first step.
        slow = params.where(state["_counts"] == 0, state["slow"])
        syncs = widen(state["_counts"] + 1) % sync_period == 0
        behind = slow - params
        synced = behind + (updates - behind) * slow_step_size
        moments = {"slow": (params + synced).where(syncs, slow)}
        return synced.where(syncs, updates), moments | counted(state, grads)

    period = float(toolkit.integer("sync_period", sync_period, 1))
    return Rule(
        lambda params: {"slow": params.zeros(), "_counts": params.full(0)},
        apply,
        inner=inner,
        hyperparameters={"sync_period": period, "slow_step_size": slow_step_size},
        ranges={"slow_step_size": (0, 1)},
        needs=["params"],
        precise=["slow"],
        comes_last=True,
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )
