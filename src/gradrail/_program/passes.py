"""Orders a program as reduce, decide, commit: nothing is written until nothing more can fail."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from gradrail._program.program import Program, Reduction, Store
from gradrail._program.tape import Call


class Pass(NamedTuple):
    """One sweep over the entries. Whatever arithmetic its results need is done again in it."""

    reductions: list[Call]
    stores: list[Store]

    def needs(self) -> set[int]:
        sinks = [(x.function.entry, x.condition) for x in self.reductions]
        sinks += [(x.entry, x.condition) for x in self.stores]
        return {i for entry, flag in sinks for i in [*entry.needs, flag] if i is not None}


def schedule(program: Program, may_fail: Callable[[Call], bool]) -> list[Call | Pass]:
    """The calls that matter, with as few passes between them as their results allow.

    Args:
        may_fail: Whether a call on single values can raise, and so must come before any write.
    """
    calls = program.tape.calls
    for_stores = Pass([], program.stores).needs()
    for_fields = [i for x in program.fields.values() for i in (x.new, x.condition) if i is not None]
    live = needed(calls, [*for_stores, *for_fields, *program.exports], lambda x: not x.results)
    reductions = [call for call in live if isinstance(call.function, Reduction)]
    awaited = [*for_stores, *Pass(reductions, []).needs()]
    early = needed(live, awaited, lambda x: not isinstance(x.function, Reduction) and may_fail(x))

    levels: dict[int, int] = {}  # for each value, how many passes come before it
    last = max(_levels(early, levels), default=0)
    is_early = set(map(id, early))
    passes = [Pass([], []) for _ in range(last)] + [Pass([], program.stores)]
    between: list[list[Call]] = [[] for _ in range(last + 2)]
    for call in live:
        level = _level(call, levels)
        if isinstance(call.function, Reduction):
            # One that nothing waits for joins the writing pass, unless it is free sooner.
            is_free = call.function.entry.operation == "load" and call.function.operation == "norm"
            level = level if id(call) in is_early or is_free else last + 1
            is_known = call.condition is None or levels.get(call.condition, 0) < level
            passes[level - 1].reductions.append(call if is_known else call._replace(condition=None))
        else:
            between[level].append(call)
        levels |= dict.fromkeys(call.results, level)
    steps: list[Call | Pass] = [*between[0]]
    for each, after in zip(passes, between[1:], strict=True):
        steps += [each] if each.reductions or each.stores else []
        steps += after
    return steps


def needed(calls: list[Call], wanted: Iterable[int], is_root: Callable[[Call], bool]) -> list[Call]:
    """The calls that are roots, and those that they or some values depend on."""
    values = set(wanted)
    found = []
    for call in reversed(calls):
        if is_root(call) or not values.isdisjoint(call.results):
            found.append(call)
            values.update(needs_of(call))
    return found[::-1]


def needs_of(call: Call) -> list[int]:
    """The values that a call reads, with its condition."""
    own = call.function.entry.needs if isinstance(call.function, Reduction) else call.inputs()
    return [*own, *([] if call.condition is None else [call.condition])]


def _level(call: Call, levels: dict[int, int]) -> int:
    if isinstance(call.function, Reduction):
        return 1 + max((levels.get(i, 0) for i in call.function.entry.needs), default=0)
    needs = call.inputs() if call.condition is None else [*call.inputs(), call.condition]
    return max((levels.get(i, 0) for i in needs), default=0)


def _levels(calls: list[Call], levels: dict[int, int]) -> Iterable[int]:
    for call in calls:
        level = _level(call, levels)
        levels |= dict.fromkeys(call.results, level)
        yield level
