"""The end of a step, where the updates go to the caller."""

from __future__ import annotations

from functools import partial
from typing import Any

from gradrail._program.entries import HALVES
from gradrail._rule.context import Context, Flow, Output
from gradrail._tensors.presence import Presence
from gradrail._tensors.stochastic import key_from
from gradrail._tensors.stored import Operate


def end(context: Context, flow: Flow, output: Output) -> None:
    if output == "params":
        context.sparsely(flow, partial(_add_to_params, context))
    elif output == "updates":
        context.write_updates(flow.presence.masked(flow.updates, wholly=True), Presence(), output)
    else:
        context.write_updates(flow.updates, flow.presence, output)


def _add_to_params(context: Context, flow: Flow) -> Flow:
    context.write_params(_new_params(context, flow), flow.presence)
    return flow


def _new_params(context: Context, flow: Flow) -> Any:
    """The exact sums, which a write rounds to nearest, or else sums that are rounded at random."""
    params = context.params(flow.updates)
    rounding = context.call.rounding
    halves = context.halves(flow.updates.part(rounding.leaves)) if rounding else {}
    exact = params.part(~sum(halves.values()))
    parts = [exact.elementwise("add", [exact, flow.updates])]
    if rounding and any(halves.values()):
        key = key_from([context.fields_at(path[:-1])[path[-1]] for path in rounding.counts])
        for dtype, half in [(dtype, half) for dtype, half in HALVES.items() if halves[half]]:
            operands = [params.part(halves[half]), flow.updates]
            parts += context.converted(partial(_rounded_sum, half), operands, key, [dtype])
    return params.joined(parts)


def _rounded_sum(half: str, operate: Operate, dither: Any, weight: Any, update: Any) -> list[Any]:
    return [operate(f"rounded_{half}", operate("add", weight, update), dither)]
