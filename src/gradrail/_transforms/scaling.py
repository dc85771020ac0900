"""Rates and weight decay."""

from __future__ import annotations

from numbers import Real

from torch import Tensor

from gradrail.toolkit import (
    LARGEST,
    GradientTransformation,
    Leaves,
    Mask,
    Number,
    Rule,
    Schedulable,
    Tree,
    Values,
    checked,
    factory,
    is_tree,
)


@factory
def scale(step_size: Schedulable | Tree, *, backend: str = "auto") -> Rule:
    """Multiplies by `step_size`, which may be negative, and may differ by leaf as an `lr` may.

    Examples:
        >>> tx, grads = gradrail.scale(-2.0), [torch.tensor([1.0])]
        >>> tx.update(grads, tx.init(grads))[0]
        [tensor([-2.])]
    """
    return Rule(
        lambda params: {},
        lambda grads, state, step_size: (grads * step_size, {}),
        hyperparameters={"step_size": step_size},
        ranges={"step_size": (-LARGEST, LARGEST)},
        per_leaf={"step_size": None},
        needs_a_rate=isinstance(step_size, Real) and float(step_size) > 0,
        backend=backend,
        fuse="static",
    )


@factory
def scale_by_schedule(
    step_size_fn: Schedulable, *, backend: str = "auto"
) -> GradientTransformation:
    """optax's name for `scale` with a schedule.

    Examples:
        >>> tx, grads = gradrail.scale_by_schedule(lambda step: step + 2.0), [torch.tensor([1.0])]
        >>> tx.update(grads, tx.init(grads))[0]
        [tensor([2.])]
    """
    return scale(checked("step_size_fn", step_size_fn, -LARGEST, LARGEST), backend=backend)


@factory
def negate(*, backend: str = "auto") -> Rule:
    """What `maximize` puts first. Unlike `scale(-1.0)`, it is not taken for a rate."""
    return Rule(
        lambda params: {},
        lambda grads, state: (-grads, {}),
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )


@factory
def scale_by_learning_rate(lr: Schedulable | Tree, *, backend: str = "auto") -> Rule:
    """Multiplies by `-lr`, so that adding the updates descends.

    Its metric is `lr`, the rate of the last step. A tree of rates has none, and it is 0 where a
    schedule returns a tree.

    Args:
        lr: A number, a 0-d tensor, a schedule, or a prefix tree of those, which a schedule may
            also return. For one leaf it may be a tensor of that leaf's shape. It may be negative
            only if it requires grad.

    Examples:
        >>> tx = gradrail.scale_by_learning_rate({"body": 0.1, "head": 1.0})
        >>> grads = {"body": [torch.tensor(1.0)], "head": torch.tensor(1.0)}
        >>> tx.update(grads, tx.init(grads))[0]
        {'body': [tensor(-0.1000)], 'head': tensor(-1.)}
    """
    fields = {} if is_tree(lr) else {"lr": 0.0}

    def apply(grads: Leaves, state: Values, lr: Number) -> tuple[Leaves, Values]:
        single = lr if isinstance(lr, (float, Tensor)) else 0.0
        # A state that was pickled by an earlier release has no place for it either.
        return grads * -lr, {"lr": single} if "lr" in state else {}

    return Rule(
        lambda params: fields,
        apply,
        hyperparameters={"lr": lr},
        ranges={"lr": (0, LARGEST)},
        per_leaf={"lr": None},
        options={"lr": "lr"},
        backend=backend,
        fuse="static",
    )


@factory
def add_decayed_weights(
    weight_decay: Schedulable | Tree = 0.0, mask: Mask | None = None, *, backend: str = "auto"
) -> Rule:
    """Adds `weight_decay * params`. `update` needs `params` unless the decay is the number 0.

    Args:
        weight_decay: A number, a 0-d tensor, a schedule, or a prefix tree of those.
        mask: What decays, as in `masked`. By default everything does.

    Examples:
        >>> tx, params = gradrail.add_decayed_weights(0.1), [torch.tensor([2.0])]
        >>> tx.update([torch.tensor([1.0])], tx.init(params), params)[0]
        [tensor([1.2000])]
    """

    def apply(
        grads: Leaves, state: Values, weight_decay: Number, params: Leaves | None = None
    ) -> tuple[Leaves, Values]:
        return grads if params is None else grads + params * weight_decay, {}

    return Rule(
        lambda params: {},
        apply,
        hyperparameters={"weight_decay": weight_decay},
        ranges={"weight_decay": (0, LARGEST)},
        per_leaf={"weight_decay": mask},
        options={"weight_decay": "weight_decay"},
        # Every optimizer has a decay, for a parameter group to turn on. At 0 it must need nothing.
        needs={"params": "weight_decay"},
        backend=backend,
        fuse="static",
        needs_a_rate=True,
    )
