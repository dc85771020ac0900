"""A moving average of the weights."""

from __future__ import annotations

from gradrail.toolkit import Leaves, Number, Rule, Schedulable, Values, factory, where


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
        missed = missed_shares(state)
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


def missed_shares(fields: Values) -> Number:
    """Each leaf's share in its average that the stored one lacks, from steps without a gradient."""
    return where(fields["_step"] == 0, 1.0, fields["_missed"])
