"""Functions of the step count, with optax's values. None branches on a tensor."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping, Sequence

from torch import Tensor

from gradrail._base import checks
from gradrail._base.checks import LARGEST
from gradrail._base.numbers import Number
from gradrail._rule.hyperparameters import Schedulable, Schedule
from gradrail._schedules.curves import Cosine, Delayed, Exponential, Joined, Linear, Scaled


def constant_schedule(value: Number) -> Schedule:
    """Is `value` at every step.

    Examples:
        >>> gradrail.constant_schedule(0.5)(7)
        0.5
    """
    return Joined((_level("value", value),), ())


def linear_schedule(start: Number, end: Number, steps: int) -> Schedule:
    """Goes from `start` to `end` over `steps` steps, and stays there. At 0 steps it is `start`.

    Examples:
        >>> schedule = gradrail.linear_schedule(1.0, 0.0, 4)
        >>> [schedule(step) for step in (0, 1, 9)]
        [1.0, 0.75, 0.0]
    """
    return Linear(_level("start", start), _level("end", end), checks.integer("steps", steps, 0))


def warmup_cosine_schedule(
    peak: Number, warmup_steps: int, total_steps: int, end: Number = 0.0
) -> Schedule:
    """Rises from 0 to `peak`, then falls along half a cosine to reach `end` at `total_steps`.

    Examples:
        >>> schedule = gradrail.warmup_cosine_schedule(1.0, 2, 6)
        >>> [schedule(step) for step in (0, 1, 2, 4, 6)]
        [0.0, 0.5, 1.0, 0.5, 0.0]
    """
    peak, warmup_steps = _level("peak", peak), checks.integer("warmup_steps", warmup_steps, 0)
    falling = checks.integer("total_steps", total_steps, warmup_steps + 1) - warmup_steps
    parts = Linear(0.0, peak, warmup_steps), Cosine(peak, _level("end", end), falling)
    return Joined(parts, (warmup_steps,))


def warmup_stable_decay_schedule(
    peak: Number, warmup_steps: int, stable_steps: int, decay_steps: int, end: Number = 0.0
) -> Schedule:
    """Rises in a line from 0 to `peak`, stays there, and falls in a line to `end` (Hu et al. 2024).

    Examples:
        >>> schedule = gradrail.warmup_stable_decay_schedule(1.0, 2, 3, 4)
        >>> [schedule(step) for step in (0, 1, 2, 5, 6, 9)]
        [0.0, 0.5, 1.0, 1.0, 0.75, 0.0]
    """
    peak = _level("peak", peak)
    end = _level("end", end)
    rising = checks.integer("warmup_steps", warmup_steps, 0)
    stable = checks.integer("stable_steps", stable_steps, 0)
    falling = checks.integer("decay_steps", decay_steps, 0)
    decay = Linear(peak, end, falling) if falling else end
    return Joined((Linear(0.0, peak, rising), peak, decay), (rising, rising + stable))


def cosine_decay_schedule(
    init_value: Number, decay_steps: int, alpha: float = 0.0, exponent: float = 1.0
) -> Schedule:
    """Falls along half a cosine, and then stays (Loshchilov and Hutter 2017).

    Args:
        init_value: The value at step 0.
        decay_steps: How many steps the fall takes.
        alpha: The share of `init_value` that it ends at.
        exponent: The power that the cosine's fall from 1 to 0 is raised to.

    Examples:
        >>> schedule = gradrail.cosine_decay_schedule(1.0, 4, alpha=0.5)
        >>> [schedule(step) for step in (0, 2, 9)]
        [1.0, 0.75, 0.5]
    """
    steps = checks.integer("decay_steps", decay_steps, 1)
    share = Cosine(
        1.0, _level("alpha", alpha), steps, checks.real("exponent", exponent, 0, LARGEST)
    )
    return Scaled(_level("init_value", init_value), share)


def cosine_onecycle_schedule(
    transition_steps: int,
    peak_value: Number,
    pct_start: float = 0.3,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
) -> Schedule:
    """Rises along half a cosine, falls along another, and then stays (Smith and Topin 2019).

    Args:
        transition_steps: How many steps the rise and the fall take together.
        peak_value: The value between them.
        pct_start: The share of the steps that the rise takes.
        div_factor: The first value is the peak over this.
        final_div_factor: The last value is the first over this.

    Examples:
        >>> schedule = gradrail.cosine_onecycle_schedule(10, 1.0, 0.2, 4, 2)
        >>> [schedule(step) for step in (0, 2, 10)]
        [0.25, 1.0, 0.125]
    """
    steps = checks.integer("transition_steps", transition_steps, 1)
    rising = int(checks.real("pct_start", pct_start, 0, checks.BELOW_ONE) * steps)
    first = 1 / checks.real("div_factor", div_factor, 1 / LARGEST, LARGEST)
    last = first / checks.real("final_div_factor", final_div_factor, 1 / LARGEST, LARGEST)
    parts = Cosine(first, 1.0, rising), Cosine(1.0, last, steps - rising)
    return Scaled(_level("peak_value", peak_value), Joined(parts, (rising,)))


def polynomial_schedule(
    init_value: Number,
    end_value: Number,
    power: float,
    transition_steps: int,
    transition_begin: int = 0,
) -> Schedule:
    """Goes from one value to another, as a power of the share of the way that is left.

    Args:
        init_value: The value until the transition begins.
        end_value: The value after it.
        power: With 1 it is a line.
        transition_steps: How many steps it takes. With 0 the value stays `init_value`.
        transition_begin: The step at which it begins.

    Examples:
        >>> schedule = gradrail.polynomial_schedule(1.0, 0.0, 2, 4, transition_begin=10)
        >>> [schedule(step) for step in (0, 12, 99)]
        [1.0, 0.25, 0.0]
    """
    start = _level("init_value", init_value)
    steps = checks.integer("transition_steps", transition_steps, 0)
    power = checks.real("power", power, 0, LARGEST)
    begin = checks.integer("transition_begin", transition_begin, 0)
    return Delayed(Linear(start, _level("end_value", end_value), steps, power), begin)


def exponential_decay(
    init_value: Number,
    transition_steps: int,
    decay_rate: float,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: Number | None = None,
) -> Schedule:
    """Multiplies by `decay_rate` in each `transition_steps` steps.

    Args:
        init_value: The value until the decay begins.
        transition_steps: With 0 the value stays `init_value`.
        decay_rate: Above 1 the value grows. As in optax, with 0 it stays `init_value`.
        transition_begin: The step at which the decay begins.
        staircase: Multiply only at the end of each `transition_steps`, and not little by little.
        end_value: The value that it does not pass.

    Examples:
        >>> schedule = gradrail.exponential_decay(1.0, 10, 0.5, staircase=True, end_value=0.2)
        >>> [schedule(step) for step in (9, 10, 20, 99)]
        [1.0, 0.5, 0.25, 0.2]
    """
    start = _level("init_value", init_value)
    steps = checks.integer("transition_steps", transition_steps, 0)
    rate = checks.real("decay_rate", decay_rate, 0, LARGEST)
    end = () if end_value is None else (_level("end_value", end_value),)
    decay = Exponential(start, rate, steps, checks.flag("staircase", staircase), end)
    begin = checks.integer("transition_begin", transition_begin, 0)
    return Delayed(decay, begin) if steps and rate else constant_schedule(start)


def piecewise_constant_schedule(
    init_value: Number, boundaries_and_scales: Mapping[int, float] | None = None
) -> Schedule:
    """Starts at `init_value`, and from each boundary on is multiplied by that one's scale too.

    Examples:
        >>> schedule = gradrail.piecewise_constant_schedule(1.0, {10: 0.5, 20: 0.5})
        >>> [schedule(step) for step in (9, 10, 20)]
        [1.0, 0.5, 0.25]
    """
    name = "boundaries_and_scales"
    scales = {
        checks.integer(f"a key of {name}", step, 0): checks.real(f"{name}[{step}]", x, 0, LARGEST)
        for step, x in (boundaries_and_scales or {}).items()
    }
    steps = tuple(sorted(scales))
    shares = itertools.accumulate(map(scales.__getitem__, steps), operator.mul, initial=1.0)
    return Scaled(_level("init_value", init_value), Joined(tuple(shares), steps))


def join_schedules(schedules: Sequence[Schedulable], boundaries: Sequence[int]) -> Schedule:
    """At each boundary the next schedule, or constant, takes over and counts its steps from 0.

    Examples:
        >>> schedule = gradrail.join_schedules([1.0, gradrail.linear_schedule(1.0, 0.0, 2)], [10])
        >>> [schedule(step) for step in (0, 10, 11)]
        [1.0, 1.0, 0.5]
    """
    starts = [checks.integer(f"boundaries[{i}]", step, 0) for i, step in enumerate(boundaries)]
    if len(schedules) != len(starts) + 1 or starts != sorted(starts):
        raise ValueError(
            f"boundaries must rise, and be one fewer than the {len(schedules)} schedules, "
            f"but are {starts}."
        )
    parts = [x if callable(x) else _level(f"schedules[{i}]", x) for i, x in enumerate(schedules)]
    return Joined(tuple(parts), tuple(starts))


def _level(name: str, value: Number) -> Number:
    return value if isinstance(value, Tensor) else checks.real(name, value, -LARGEST, LARGEST)
