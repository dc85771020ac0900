"""The schedules themselves. Each computes the same from a Python int and from a tensor."""

from __future__ import annotations

import dataclasses
import math

from torch import Tensor

from gradrail._base.numbers import Number, maximum, minimum, where, widen
from gradrail._rule.hyperparameters import Schedulable, Schedule, value_at

_LARGEST_LOGARITHM = 700.0


def _wide_value(schedule: Schedulable, step: Number) -> Number:
    value = value_at(schedule, step)
    return widen(value) if isinstance(value, Tensor) else float(value)


def _raised(share: Number, power: float) -> Number:
    return share if power == 1 else share**power


def _progress(step: Number, steps: int) -> Number:
    return minimum(maximum(widen(step) / steps, 0.0), 1.0) if steps else widen(step) * 0.0


@dataclasses.dataclass(frozen=True)
class Linear(Schedule):
    start: Number
    end: Number
    steps: int
    power: float = 1.0

    def __call__(self, step: Number) -> Number:
        share = _raised(1 - _progress(step, self.steps), self.power)
        return (widen(self.start) - widen(self.end)) * share + self.end


@dataclasses.dataclass(frozen=True)
class Cosine(Schedule):
    start: Number
    end: Number
    steps: int
    power: float = 1.0

    def __call__(self, step: Number) -> Number:
        angle = math.pi * _progress(step, self.steps)
        cosine = angle.cos() if isinstance(angle, Tensor) else math.cos(angle)
        share = _raised((1 + cosine) / 2, self.power)
        return (widen(self.start) - widen(self.end)) * share + self.end


@dataclasses.dataclass(frozen=True)
class Exponential(Schedule):
    start: Number
    rate: float
    steps: int
    is_a_staircase: bool
    bounds: tuple[Number, ...]

    def __call__(self, step: Number) -> Number:
        count = widen(step) / self.steps
        if self.is_a_staircase:
            count = count.floor() if isinstance(count, Tensor) else math.floor(count)
        if self.rate > 1:  # or Python's power would raise, long after a bound has been reached
            count = minimum(count, _LARGEST_LOGARITHM / math.log(self.rate))
        value = widen(self.start) * self.rate**count
        for bound in self.bounds:
            value = (maximum if self.rate < 1 else minimum)(value, widen(bound))
        return value


@dataclasses.dataclass(frozen=True)
class Scaled(Schedule):
    """The product is taken at each step, since a tensor may change or be learnt."""

    factor: Number
    schedule: Schedule

    def __call__(self, step: Number) -> Number:
        return widen(self.factor) * self.schedule(step)


@dataclasses.dataclass(frozen=True)
class Delayed(Schedule):
    schedule: Schedulable
    steps: int

    def __call__(self, step: Number) -> Number:
        return value_at(self.schedule, maximum(step - self.steps, 0))


@dataclasses.dataclass(frozen=True)
class Joined(Schedule):
    schedules: tuple[Schedulable, ...]
    boundaries: tuple[int, ...]

    def __call__(self, step: Number) -> Number:
        value = _wide_value(self.schedules[0], step)
        for start, schedule in zip(self.boundaries, self.schedules[1:], strict=True):
            # All are evaluated, so none may be shown a step before its own first.
            value = where(step < start, value, _wide_value(schedule, maximum(step - start, 0)))
        return value
