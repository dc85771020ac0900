"""Adafactor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradrail import toolkit
from gradrail._transforms.moments import average_square, counted
from gradrail._transforms.parts import is_a_row, real_leaves, sign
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

RATE = 1e-2
_WARMUP_STEPS = 10_000
_TINY = torch.finfo(torch.float32).tiny
# The hyperparameters that Transformers has other names for.
RENAMED = {"clip_threshold": "d", "decay_rate": "beta2_decay"}
_RANGES = {
    "beta1": (0, 1),
    "beta2_decay": (-LARGEST, 0),
    "clip_threshold": (_TINY, INF),
    "d": (1, INF),
    "decay_rate": (-LARGEST, 0),
}


class Variant(NamedTuple):
    """How a step is taken. The defaults are torch's.

    Attributes:
        is_transformers: Whether `eps[0]` is added to each square, and the weight decay goes with
            each leaf's own rate. In torch the first is a floor, and the second goes with `lr`.
    """

    scale_parameter: bool = True
    relative_step: bool = True
    warmup_init: bool = False
    is_transformers: bool = False


_TORCHS = Variant()


@factory
def adafactor(
    lr: Schedulable | None = RATE,
    beta2_decay: Schedulable = -0.8,
    eps: Sequence[float | None] = (None, 1e-3),
    d: Schedulable = 1.0,
    weight_decay: Schedulable = 0.0,
    *,
    maximize: bool = False,
    scale_parameter: bool | None = None,
    relative_step: bool | None = None,
    warmup_init: bool | None = None,
    beta1: Schedulable | None = None,
    clip_threshold: Schedulable | None = None,
    decay_rate: Schedulable | None = None,
    backend: str = "auto",
) -> GradientTransformation:
    """Adafactor (Shazeer and Stern 2018), which keeps mean squares for rows and columns only.

    Those are a leaf's last two axes. A leaf with fewer has a mean square for each element.

    It gives torch's numbers, unless one of the six options after `maximize` is given. It then gives
    those of Transformers, where the first two are on by default. There `eps[0]`, which defaults to
    1e-30, is added to each square, and the weight decay goes with each leaf's own rate.

    Args:
        lr: The largest step, as a share of a leaf's root mean square: a number, a 0-d tensor or a
            schedule. A leaf's step number `n` is also at most `n ** -0.5`. `None` means 0.01.
        beta2_decay: Its gradient joins the mean squares with a weight of `n ** beta2_decay`.
        eps: The least root that a gradient is divided by, and the least that a leaf's own root mean
            square counts as. `None` for the first is the precision of the arithmetic.
        d: The largest root mean square of a leaf's direction.
        weight_decay: Each step shrinks the parameters by `lr` times this.
        maximize: Ascend, by negating the gradients first.
        scale_parameter: Whether a step goes with a leaf's root mean square.
        relative_step: Whether step number `n` has a rate of at most `n ** -0.5`.
        warmup_init: Whether that step takes `n / 10000` times `lr`, under the same limit.
        beta1: The decay of an average of the steps, which takes a value for each element.
        clip_threshold: Takes the place of `d`, and may be under 1.
        decay_rate: Takes the place of `beta2_decay`.
        backend: `"auto"`, `"native"`, `"triton"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx, params = gradrail.adafactor(0.1), [torch.ones(2)]
        >>> tx.step(params, [torch.tensor([5.0, 0.0])], tx.init(params))[0]
        [tensor([0.9000, 1.0000])]
    """
    if not is_a_row(eps, 2):
        raise ValueError(f"eps must be a pair, such as (None, 1e-3), but is {eps!r}.")
    floor = None if eps[0] is None else toolkit.real("eps[0]", eps[0], 0, LARGEST)
    rate = RATE if lr is None else lr
    numbers = {"lr": rate, "beta2_decay": beta2_decay, "d": d, "weight_decay": weight_decay}
    numbers["least"] = toolkit.real("eps[1]", eps[1], 0, LARGEST)
    flags = {
        "scale_parameter": scale_parameter,
        "relative_step": relative_step,
        "warmup_init": warmup_init,
    }
    more = {"beta1": beta1, "clip_threshold": clip_threshold, "decay_rate": decay_rate}
    given = {name: toolkit.flag(name, x) for name, x in flags.items() if x is not None}
    for name, value in [(name, x) for name, x in more.items() if x is not None]:
        numbers[name] = value
        numbers.pop(RENAMED.get(name, ""), None)
    variant = _TORCHS
    if given or more.keys() & numbers.keys():
        variant = Variant(**given, is_transformers=True)
        floor = 1e-30 if floor is None else floor
    if not variant.relative_step and (lr is None or variant.warmup_init):
        raise ValueError("relative_step=False needs an lr, and has no warmup_init; use a schedule.")
    rule = step_by_adafactor(numbers, floor, variant, backend=backend)
    # The two parts have different moments.
    parts: dict[Any, Any] = dict.fromkeys(["matrices", "vectors"], chain(rule))
    return chain(*sign(maximize, backend), partition(parts, _kind_of, allow_empty=True))


def _kind_of(path: Path, leaf: Tensor) -> str:
    return "matrices" if leaf.dim() > 1 else "vectors"


@factory
def step_by_adafactor(
    numbers: dict[str, Schedulable],
    floor: float | None,
    variant: Variant = _TORCHS,
    *,
    backend: str,
) -> Rule:
    has_momentum = "beta1" in numbers

    def init(params: Leaves) -> Values:
        leaves = real_leaves(params, "Adafactor")
        is_double = any(leaf.dtype == torch.float64 for leaf in leaves)
        precision = torch.finfo(torch.float64 if is_double else torch.float32).eps
        common = {"_counts": params.full(0), "_precision": precision}
        if has_momentum:
            common["mu"] = params.zeros()
        if all(leaf.dim() < 2 for leaf in leaves):
            return {"variance": params.zeros(), **common}
        return {
            "rows": params.sum(axis=-1).zeros(),
            "columns": params.sum(axis=-2).zeros(),
            **common,
        }

    def apply(
        grads: Leaves, state: Values, params: Leaves, **given: Number
    ) -> tuple[Leaves, Values]:
        own = {RENAMED.get(name, name): value for name, value in given.items()}
        count = widen(state["_counts"] + 1)
        decay = 1 - count ** own["beta2_decay"]
        eps = state["_precision"] if floor is None else floor
        direction, moments = _direction(grads, state, decay, eps, variant.is_transformers)
        roots = maximum(grads.sizes(), 1.0) ** 0.5
        rate = own["lr"] * count / _WARMUP_STEPS if variant.warmup_init else own["lr"]
        if variant.relative_step:
            rate = minimum(count**-0.5, rate)
        if variant.scale_parameter:
            rate = maximum(params.norm("leaf") / roots, own["least"]) * rate
        updates = direction * (-rate / maximum(direction.norm("leaf") / (roots * own["d"]), 1.0))
        if has_momentum:  # which is kept with the gradients' sign
            moments["mu"] = state["mu"].lerp(-updates, 1 - own["beta1"])
            updates = -moments["mu"]
        if not is_zero(own["weight_decay"]):
            shrinking = rate if variant.is_transformers else own["lr"]
            updates = updates + params * (-shrinking * own["weight_decay"])
        return updates, moments | counted(state, grads)

    return Rule(
        init,
        apply,
        hyperparameters=numbers,
        ranges={name: _RANGES.get(name, (0.0, LARGEST)) for name in numbers},
        options={name: name for name in numbers if name != "least"},
        needs=["params"],
        backend=backend,
        fuse="static",
        needs_all_rows=True,
    )


def _direction(
    grads: Leaves, state: Values, decay: Any, eps: Any, adds_eps: bool
) -> tuple[Leaves, Values]:
    """The gradients over their root mean squares, and the next mean squares."""
    if "variance" not in state:
        return _factored(grads, state, decay, eps, adds_eps)
    variance = average_square(state["variance"], grads, decay)
    if adds_eps:
        variance = variance + (1 - decay) * eps
    root = variance.clamp(min=_TINY if adds_eps else eps * eps).sqrt()
    return grads / root, {"variance": variance}


def _factored(
    grads: Leaves, state: Values, decay: Any, eps: Any, adds_eps: bool
) -> tuple[Leaves, Values]:
    """As `_direction`, with a mean square that is the product of a row's share and a column's."""
    squares = grads.square()
    moments = {}
    for name, axis in [("rows", -1), ("columns", -2)]:
        mean = squares.mean(axis=axis)
        moments[name] = state[name] * decay + (mean + eps if adds_eps else mean) * (1 - decay)
    rows, columns = moments.values()
    shares = rows / rows.mean(axis=-2).clamp(min=_TINY if adds_eps else eps)
    # The roots come first, since the product of a row and a column could underflow.
    factors = shares.clamp(min=_TINY).rsqrt() * columns.clamp(min=_TINY).rsqrt()
    is_limited = not (adds_eps or is_zero(eps))
    return grads * (factors.clamp(max=1 / eps) if is_limited else factors), moments
