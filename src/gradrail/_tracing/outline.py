"""A schedule as part of a program, for a device, where the host does not know the step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.devices import CPU, is_host
from gradrail._base.torch_internals import undisturbed
from gradrail._program.tape import Ref, Tape, Value, mapped, parts_of


class Outline:
    """The calls that a schedule made on a stand-in for the step.

    Attributes:
        key: Equal for two outlines that compute the same.
    """

    def __init__(self, tape: Tape, result: Value) -> None:
        self._result = result.index
        # A tensor that the schedule has closed over may change, so the outline has its own.
        self._calls = [
            call._replace(args=mapped(_copied, call.args), kwargs=mapped(_copied, call.kwargs))
            for call in tape.calls
        ]
        calls = [(x.function, mapped(_compared, (x.args, x.kwargs))) for x in self._calls]
        self.key = calls, self._result

    def at(self, step: Value) -> Tensor:
        """Makes the calls again, on another tape."""
        values: dict[int, Tensor] = {0: step}
        for call in self._calls:
            values.update(zip(call.results, call.on(values.__getitem__), strict=True))
        return values[self._result]


class Outliner:
    """Asks a schedule for its outline, for as long as it gives the same one.

    A schedule is ordinary Python, which may read its argument or a variable that changes. Such a
    one is called with the real count from then on, and its operations are torch's.

    Args:
        is_fixed: Whether it is known to depend on nothing but the step, and so is asked only once.
    """

    def __init__(self, schedule: Callable[[Tensor], Any], is_fixed: bool) -> None:
        self._schedule = schedule
        self._is_fixed = is_fixed
        self._outline: Outline | None = None
        self._has_one = True

    def ask(self, step: Tensor) -> Any:
        """The outline, or else the value at a step."""
        if self._is_fixed and self._outline:
            return self._outline
        if not self._has_one:
            return self._schedule(step)
        self._has_one = False
        tape = Tape()
        try:
            with undisturbed():
                example = torch.ones((), dtype=step.dtype, device=CPU)
                result = self._schedule(tape.new_value(example))
        except Exception:  # if it is at fault, it will raise again
            return self._schedule(step)
        if not any(isinstance(x, Value) for x in trees.flatten(result)):
            return result
        if isinstance(result, Value) and (self._is_fixed or _has_only_constants(tape)):
            outline = Outline(tape, result)
            self._outline = self._outline or outline
            self._has_one = outline.key == self._outline.key
        return self._outline if self._has_one else self._schedule(step)


def _has_only_constants(tape: Tape) -> bool:
    parts = parts_of([(call.args, call.kwargs) for call in tape.calls])
    return all(is_host(x.device) and not x.requires_grad for x in parts if isinstance(x, Tensor))


def _copied(part: Any) -> Any:
    return part.clone() if isinstance(part, Tensor) else part


def _compared(part: Any) -> Any:
    if isinstance(part, Ref):
        return "value", part.index
    return (part.dtype, part.tolist()) if isinstance(part, Tensor) else repr(part)
