"""Adafactor."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradrail import toolkit
from gradrail._transforms.moments import average_square, counted
from gradrail._transforms.parts import is_a_row, sign
from gradrail.toolkit import (
    INF,
    LARGEST,
    GradientTransformation,
    Leaves,
    Number,
    Path,
    Rule,
    Schedulable,
    Values,
    chain,
    factory,
    is_zero,
    maximum,
    minimum,
    partition,
    widen,
)


@factory
def adafactor(
    lr: Schedulable = 1e-2,
    beta2_decay: Schedulable = -0.8,
    eps: Sequence[float | None] = (None, 1e-3),
    d: Schedulable = 1.0,
    weight_decay: Schedulable = 0.0,
    *,
    maximize: bool = False,
    backend: str = "auto",
) -> GradientTransformation:
    """Adafactor (Shazeer and Stern 2018), which keeps mean squares for rows and columns only.

    Those are a leaf's last two axes. A leaf with fewer has a mean square for each entry.

    Args:
        lr: The largest step, as a share of a leaf's root mean square: a number, a 0-d tensor or a
            schedule. A leaf's step number `n` is also at most `n ** -0.5`.
        beta2_decay: Its gradient joins the mean squares with a weight of `n ** beta2_decay`.
        eps: The least root that a gradient is divided by, and the least that a leaf's own root mean
            square counts as. `None` for the first is the precision of the arithmetic.
        d: The largest root mean square of a leaf's direction.
        weight_decay: Each step shrinks the parameters by `lr` times this.
        maximize: Ascend, by negating the gradients first.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, params = gradrail.adafactor(0.1), [torch.ones(2)]
        >>> tx.step(params, [torch.tensor([5.0, 0.0])], tx.init(params))[0]
        [tensor([0.9000, 1.0000])]
    """
    if not is_a_row(eps, 2):
        raise ValueError(f"eps must be a pair, such as (None, 1e-3), but is {eps!r}.")
    floor = None if eps[0] is None else toolkit.real("eps[0]", eps[0], 0, LARGEST)
    numbers = {"lr": lr, "beta2_decay": beta2_decay, "d": d, "weight_decay": weight_decay}
    numbers["least"] = toolkit.real("eps[1]", eps[1], 0, LARGEST)
    rule = step_by_adafactor(numbers, floor, backend=backend)
    # Apart from the matrices, the vectors can be fused.
    parts: dict[Any, Any] = dict.fromkeys(["matrices", "vectors"], chain(rule))
    return chain(*sign(maximize, backend), partition(parts, _kind_of, allow_empty=True))


def _kind_of(path: Path, leaf: Tensor) -> str:
    return "matrices" if leaf.dim() > 1 else "vectors"


@factory
def step_by_adafactor(
    numbers: dict[str, Schedulable], floor: float | None, *, backend: str
) -> Rule:
    def init(params: Leaves) -> Values:
        leaves = _real_leaves(params)
        is_double = any(leaf.dtype == torch.float64 for leaf in leaves)
        precision = torch.finfo(torch.float64 if is_double else torch.float32).eps
        singles = {"_counts": params.full(0), "_precision": precision}
        if all(leaf.dim() < 2 for leaf in leaves):
            return {"variance": params.zeros(), **singles}
        return {
            "rows": params.sum(axis=-1).zeros(),
            "columns": params.sum(axis=-2).zeros(),
            **singles,
        }

    def apply(
        grads: Leaves,
        state: Values,
        lr: Number,
        beta2_decay: Number,
        d: Number,
        weight_decay: Number,
        least: Number,
        params: Leaves,
    ) -> tuple[Leaves, Values]:
        count = widen(state["_counts"] + 1)
        decay = 1 - count**beta2_decay
        eps = state["_precision"] if floor is None else floor
        if "variance" in state:
            moments = {"variance": average_square(state["variance"], grads, decay)}
            direction = grads / moments["variance"].clamp(min=eps * eps).sqrt()
        else:
            direction, rows, columns = grads.map_whole(
                partial(_factored, eps), state["rows"], state["columns"], decay, stacked=True
            )
            moments = {"rows": rows, "columns": columns}
        roots = maximum(grads.sizes(), 1.0) ** 0.5
        size = maximum(params.norm("leaf") / roots, least) * minimum(count**-0.5, lr)
        updates = direction * (-size / maximum(direction.norm("leaf") / (roots * d), 1.0))
        if not is_zero(weight_decay):
            updates = updates + params * (-lr * weight_decay)
        return updates, moments | counted(state, grads)

    ranges = dict.fromkeys(numbers, (0.0, LARGEST)) | {"beta2_decay": (-LARGEST, 0), "d": (1, INF)}
    return Rule(
        init,
        apply,
        hyperparameters=numbers,
        ranges=ranges,
        options={name: name for name in ("lr", "beta2_decay", "d", "weight_decay")},
        needs=["params"],
        backend=backend,
        fuse="static",
    )


def _factored(
    eps: Any, grads: Tensor, rows: Tensor, columns: Tensor, decays: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The direction and the next mean squares, for a stack of leaves."""
    if not grads.numel():
        return grads, rows, columns
    decay = decays.reshape(-1, *[1] * (grads.dim() - 1))
    weight = (1 - decay).to(grads.dtype)
    squares = grads.square()
    rows = rows * decay.to(grads.dtype) + squares.mean(-1, keepdim=True) * weight
    columns = columns * decay.to(grads.dtype) + squares.mean(-2, keepdim=True) * weight
    variance = rows / rows.mean(-2, keepdim=True).clamp(min=eps) * columns
    return grads * variance.clamp(min=eps * eps).rsqrt(), rows, columns


def _real_leaves(params: Leaves) -> list[Tensor]:
    leaves = {index: leaf for index, leaf in params.items() if isinstance(leaf, Tensor)}
    for index in [index for index, leaf in leaves.items() if leaf.is_complex()]:
        raise TypeError(
            f"Adafactor is for real leaves, but {params.name(index)} is complex; give it another "
            f"optimizer, with partition."
        )
    return list(leaves.values())
