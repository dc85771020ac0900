"""Runs a function under whatever transforms are in force, as one autograd node for each.

The kernel runs first, on the bare tensors. Then each `torch.func.grad`, and autograd itself, is
told which inputs the results came from. The backward pass is a function too, and goes the same way.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradrail._base.devices import CPU
from gradrail._base.torch_internals import (
    NO_TENSORS,
    Level,
    SingleLevelFunction,
    allows_custom_backward,
    apply_at_this_level,
    has_levels,
    is_wrapped,
    without_ended_levels,
)
from gradrail._derivative.function import Function
from gradrail._derivative.in_torch import in_torch
from gradrail._derivative.layout import Places, Ports
from gradrail._program.entries import members

# Endless arguments for `map`, which spares the hot path a Python loop.
_REQUIRES_GRAD = itertools.repeat("requires_grad")
_OTHERWISE = itertools.repeat(False)
_NONE = itertools.repeat(None)


def apply(function: Function, inputs: list[Any], tasks: int | None = None) -> Any:
    """As `Function.in_kernel`, on any inputs, and with derivatives."""
    if not has_levels():
        outputs = function.in_kernel(inputs, tasks)
        return outputs and _attached(function, inputs, inputs, outputs, tasks)
    level = Level()
    if level.tasks is not None:
        return _below_vmap(level, level.tasks, function, inputs, tasks)
    bare = level.untracked(inputs)
    with level:
        outputs = apply(function, bare, tasks)
    own = [None if x is y else x for x, y in zip(inputs, bare, strict=True)]
    return outputs and _attached(function, inputs, own, level.tracked(outputs), tasks)


def _below_vmap(
    level: Level, size: int, function: Function, inputs: list[Any], inner: int | None
) -> Any:
    """Gives every tensor a first axis for the tasks, or joins them with those that it has."""
    pairs = level.unbatched(inputs)
    batched = function.inputs.having(tuple([axis is not None for _, axis in pairs]))
    with level:
        if not batched:
            return apply(function, inputs, inner)
        bare = [
            x if axis == 0 or type(x) in NO_TENSORS else _tasks_first(x, axis, size)
            for x, axis in pairs
        ]
        if inner is not None:
            bare = [x if type(x) in NO_TENSORS else x.flatten(0, 1) for x in bare]
        outputs = size and apply(function, bare, size * (inner or 1))
        if not outputs:
            return False if outputs is False else None
        if inner is not None:
            outputs = [x if x is None else x.unflatten(0, (size, inner)) for x in outputs]
        # What is the same for all the tasks, such as a count, stays one that the host can read.
        places = function.outputs.places(function.reached(batched, False))
        differing = places.spread(places.taken(outputs))
        return [
            x if x is None else x[0] if own is None else level.batched(x)
            for x, own in zip(outputs, differing, strict=True)
        ]


def _tasks_first(tensor: Tensor, axis: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)


def _attached(
    function: Function, inputs: list[Any], own: list[Any], outputs: list[Any], tasks: int | None
) -> list[Any]:
    """Gives the outputs their history.

    Args:
        own: The inputs that belong to this level, with None for the others.
    """
    if not torch.is_grad_enabled():
        return outputs
    marks = map(getattr, function.differentiable.taken(own), _REQUIRES_GRAD, _OTHERWISE)
    plan = _plan(function, tuple(marks))
    if plan is None:
        return outputs
    # Copied here and not in the node, where a copy would lose its history at an outer level.
    kept = list(inputs)
    for place in plan.copied:
        kept[place] = None if inputs[place] is None else inputs[place].clone()
    step = plan, tasks, kept, plan.reached.taken(outputs)
    # This gives those very tensors a history.
    apply_at_this_level(_Step, step, *plan.followed.taken(own))
    return outputs


class _Plan:
    """Which places of the inputs and the outputs have to do with one node.

    Args:
        followed: The places of the inputs that require grad.
    """

    def __init__(self, function: Function, followed: Places, ports: Ports) -> None:
        self.function = function
        self.followed = followed
        self.ports = ports
        reached = function.reached(ports, True)
        self.reached = function.outputs.places(reached)
        read = function.derivative(ports, reached).read
        self.numbers = function.inputs.places(read & function.numbers)
        self.saved = function.inputs.places(read & ~function.numbers)
        # Autograd has no say over these, so their owner may well zero or step them in place.
        borrowed = function.inputs.places(read & function.borrowed).indices
        self.copied = sorted(set(borrowed) - set(followed.indices))


@functools.lru_cache(maxsize=1024)
def _plan(function: Function, marks: tuple[bool, ...]) -> _Plan | None:
    places = list(itertools.compress(function.differentiable.indices, marks))
    followed = Places(places, function.inputs.length)
    ports = function.inputs.having(tuple(followed.spread([True] * len(places))))
    return _Plan(function, followed, ports) if places else None


class _Step(SingleLevelFunction):
    """Saves those inputs that the backward pass reads, and nothing else."""

    @staticmethod
    def forward(ctx: Any, step: Any, *followed: Tensor) -> tuple[Tensor | None, ...]:
        plan, tasks, inputs, outputs = step
        shapes = [x if x is None else x.shape for x in inputs[plan.function.inputs.slots[0]]]
        ctx.step = plan, tasks, plan.numbers.taken(inputs), shapes
        ctx.save_for_backward(*plan.saved.taken(inputs))
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        plan, tasks, numbers, shapes = ctx.step
        function = plan.function
        ons = plan.reached.spread(_usable(cotangents))
        given = function.outputs.having(tuple(map(operator.is_not, ons, _NONE)))
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        derivative = function.derivative(plan.ports, given)
        inputs = plan.saved.spread(_usable(ctx.saved_tensors))
        for place, number in zip(plan.numbers.indices, numbers, strict=True):
            inputs[place] = number
        if type(None) in map(type, cotangents):
            _fill_with_zeros(ons, function, given, shapes)
        inputs += ons
        if not derivative.reads_slot_0:
            inputs[function.inputs.slots[0]] = _models(derivative, inputs, shapes)
        outputs = allows_custom_backward() and apply(derivative, inputs, tasks)
        if not outputs:
            dense = [
                x if type(x) in NO_TENSORS or not x.is_sparse else x.to_dense() for x in inputs
            ]
            outputs = in_torch(derivative, dense, tasks)
        for output, source in derivative.passed_on.items():
            outputs[derivative.outputs.spans[output]] = inputs[derivative.inputs.spans[source]]
        return None, *plan.followed.taken(outputs)


def _usable(tensors: Sequence[Any]) -> list[Any]:
    return [x if x is None or not is_wrapped(x) else without_ended_levels(x) for x in tensors]


def _fill_with_zeros(ons: list[Any], function: Function, given: Ports, shapes: list[Any]) -> None:
    """Gives a derivative to each leaf of an output that lacks one while others have theirs."""
    for position in members(given):
        port = function.outputs.ports[position]
        start = function.outputs.spans[position].start
        for index, dtype in enumerate(function.dtypes[port.number or 0] if port.is_slot else ()):
            if ons[start + index] is None and dtype and shapes[index] is not None:
                ons[start + index] = torch.zeros(shapes[index], dtype=dtype, device=CPU)


def _models(derivative: Function, inputs: list[Any], shapes: list[Any]) -> list[Any]:
    """For slot 0, any tensor with the shape of each leaf that is present."""
    spans = [span for slot, span in derivative.inputs.slots.items() if slot]
    others = inputs[spans[-1]] if spans else [None] * len(shapes)
    return [
        None if shape is None else torch.empty(shape, device=CPU) if x is None else x
        for x, shape in zip(others, shapes, strict=True)
    ]
