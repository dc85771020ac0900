"""Decides which stages run as a program, and finds or traces that program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from gradrail._base import trees
from gradrail._base.torch_internals import needs_grad
from gradrail._program.program import UnfitError
from gradrail._rule.context import Row
from gradrail._rule.in_place import STALE, InPlace
from gradrail._rule.pure import Pure
from gradrail._rule.stage import Stage
from gradrail._rule.tracer import Mode
from gradrail._targets.choice import PER_LEAF
from gradrail._targets.triton.kernel import UNTRUSTED
from gradrail._tensors.call import Call
from gradrail._tracing.inputs import DeclinedError

# How many forms of step are remembered for some stages, and for how many kinds of chain.
_MOST_FORMS = 16
_MOST_KINDS = 256


class Unfit(NamedTuple):
    """Why some stages cannot be one program. The reason completes "since ...".

    Attributes:
        position: Which of them is at fault, if any one is.
        is_for_triton: Whether torch's multi-tensor operations could run them all the same.
    """

    reason: str
    position: int | None = None
    is_for_triton: bool = False


class Segment(NamedTuple):
    """The stages that one program takes from some place in a row.

    Attributes:
        stop: Where they end. If that is where they start, the stage there must run on tensors.
        found: What the attempt on them has returned.
        reason: Why the stage at `stop` is not among them.
    """

    stop: int
    found: Any
    reason: str


DECLINED = "no kernel takes its tensors or its arguments"

# Tries some stages as a program, given a `backend=` argument and whether they end their row. It
# returns an `Unfit`, None if there is no program for this step, or anything else for a success.
Attempt = Callable[[Row, str, bool], Any]


class Planner:
    """That of one chain."""

    def __init__(self, top: Stage) -> None:
        self._top = top
        self._programs: dict[Any, Programs] = {}

    def programs(self, row: Row) -> Programs:
        key = tuple(row)
        if key not in self._programs:
            self._programs[key] = Programs(row, self._top)
        return self._programs[key]

    def segment(self, row: Row, start: int, attempt: Attempt) -> Segment:
        """The longest run of stages from `start` that an attempt succeeds on."""
        stop, backend, reason = declared_extent(row, start)
        while stop > start:
            found = attempt(row[start:stop], backend, stop == len(row))
            if found is None:
                return Segment(start, None, DECLINED)
            if not isinstance(found, Unfit):
                return Segment(stop, found, reason)
            reason = found.reason
            stop = (start + stop) // 2 if found.position is None else start + found.position
        return Segment(start, None, reason)


def declared_extent(row: Row, start: int) -> tuple[int, str, str]:
    """How far a program could reach by what the stages declare, on which backend, and why."""
    backend = "auto"
    for position in range(start, len(row)):
        for stage in row[position][0].walk():
            own = stage.settings.backend
            if stage.barrier:
                return position, backend, stage.barrier
            if own == PER_LEAF or (own != "auto" and backend not in ("auto", own)):
                return position, backend, f"backend={own!r}"
            backend = backend if own == "auto" else own
    return len(row), backend, ""


@functools.lru_cache(maxsize=_MOST_KINDS)
def _shared(kind: Hashable) -> list[Any]:
    """The programs that any chain of one kind has traced."""
    return []


class Programs:
    """Those of some stages: one for each form of step that they have met."""

    def __init__(self, row: Row, top: Stage) -> None:
        self._row = row
        self._top = top
        self._stages = [inner for stage, _ in row for inner in stage.walk()]
        self._numbers = [number for stage in self._stages for number in stage.numbers().values()]
        self._steady: dict[Any, Any] = {}
        self._known: dict[Any, list[Any]] = {}
        self._unfit: dict[Any, Unfit] = {}

    def run(self, call: Call, mode: Mode) -> Any:
        """The `Outcome` of a step, or else with nothing written an `Unfit` or None."""
        found = self._run(call, mode)
        if found is UNTRUSTED or (type(found) is Unfit and found.is_for_triton):
            return self._run(call, mode._replace(target=mode.target.fallback()))
        return found

    def _run(self, call: Call, mode: Mode) -> Any:
        self._prepare(call, mode)
        key: Any = mode
        if call.overrides or call.extras:
            if mode.is_pure and call.overrides:
                return None
            key = mode, *call.extras, *[(x, *own) for x, own in (call.overrides or {}).items()]
        known = self._known.get(key, [])
        for program in known:
            found = program.run(call)
            if found is not STALE:
                if program is not known[0]:
                    self._known[key] = _with_first(program, known)
                return found
        return self._run_a_new_form(call, mode, key)

    def _prepare(self, call: Call, mode: Mode) -> None:
        call.stages = self._stages
        call.steady = self._steady
        call.target = mode.target
        # A device's kernels keep their own buffers, so those are not shared, and need no numbers.
        call.numbers = self._numbers if mode.target.on_host else ()

    def _run_a_new_form(self, call: Call, mode: Mode, key: Any) -> Any:
        form = key, _form_of(call), tuple(map(type, call.extras.values()))
        if form in self._unfit:
            return self._unfit[form]
        self._top.check_state(call.state)
        known = self._known.get(key, [])
        is_shared = mode.target.on_host and not call.has_group
        shared = _shared(self._kind(call, mode, len(form[1]))) if is_shared else []
        for program in [program for program in shared if program not in known]:
            found = program.run(call)
            if found is not STALE:
                break
        else:
            program = self._traced(call, mode)
            if type(program) is Unfit:
                self._unfit = {**dict(list(self._unfit.items())[1 - _MOST_FORMS :]), form: program}
            if program is None or type(program) is Unfit:
                return program
            shared[:] = _with_first(program, shared)
            found = program.run(call)
        if len(self._known) >= _MOST_FORMS:
            self._known.clear()
            self._steady.clear()
        self._known[key] = _with_first(program, known)
        return None if found is STALE else found

    def planned(self, call: Call, mode: Mode) -> Any:
        """As `run`, but it returns the program in place of running it."""
        found = self._traced(call, mode)
        if type(found) is Unfit and found.is_for_triton:
            return self._traced(call, mode._replace(target=mode.target.fallback()))
        return found

    def _traced(self, call: Call, mode: Mode) -> Any:
        """A new program for a step, an `Unfit`, or None if this step alone is unsuited."""
        self._prepare(call, mode)
        tensors = [] if mode.is_pure else [x for stage in self._stages for x in stage.tensors()]
        if any(map(needs_grad, tensors)):
            return None
        # Only running a rule on stand-ins shows what it needs, so a trace may have to break off.
        try:
            return (Pure if mode.is_pure else InPlace)(self._row, call, mode)
        except UnfitError as error:
            return Unfit(str(error), error.position, error.is_for_triton)
        except (DeclinedError, LookupError):
            return None

    def _kind(self, call: Call, mode: Mode, count: int) -> Hashable:
        """Equal for two chains if a program that was traced from one can serve the other."""
        overrides = call.overrides or {}
        # A stage that stands in two places is read at the first.
        firsts: dict[Stage, int] = {}
        signatures = [
            (firsts.setdefault(stage, place), stage.signature(), *overrides.get(stage, ()))
            for place, stage in enumerate(self._stages)
        ]
        return mode, count, *call.extras, *(path for _, path in self._row), *signatures


def _with_first(program: Any, programs: Any) -> list[Any]:
    return [program, *(other for other in programs if other is not program)][:_MOST_FORMS]


def _form_of(call: Call) -> tuple[Any, ...]:
    """What an `Unfit` holds for, which is the same whichever gradients are None."""
    leaves = trees.flatten(call.updates if call.params is None else call.params)
    return tuple((getattr(x, "shape", None), getattr(x, "dtype", None)) for x in leaves)
