"""Runs a function under whatever transforms are in force, as one autograd node for each.

The kernel runs first, on the bare tensors. Then each `torch.func.grad`, and autograd itself, is
told which inputs the results came from. The backward pass is a function too, and goes the same way.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradrail._base.devices import CPU
from gradrail._base.torch_internals import (
    NO_TENSORS,
    Level,
    allows_custom_backward,
    apply_at_this_level,
    has_levels,
    is_batched_by_autograd,
    without_ended_levels,
)
from gradrail._derivative.flow import Ports
from gradrail._derivative.function import Function
from gradrail._derivative.in_torch import in_torch
from gradrail._program.entries import members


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
        marks = function.outputs.marks(function.reached(batched, False))
        return [
            x if x is None else level.batched(x) if differs else x[0]
            for x, differs in zip(outputs, marks, strict=True)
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
    marks = tuple([type(x) not in NO_TENSORS and x.requires_grad for x in own])
    followed = function.inputs.having(marks)
    reached = function.reached(followed, True)
    if not reached:
        return outputs
    chosen = _only(outputs, function.outputs.marks(reached))
    step = function, followed, reached, tasks, inputs, chosen
    results = apply_at_this_level(_Step, step, *_only(own, marks))
    return [x if result is None else result for x, result in zip(outputs, results, strict=True)]


def _only(values: Sequence[Any], marks: Sequence[bool]) -> list[Any]:
    return [x if is_marked else None for x, is_marked in zip(values, marks, strict=False)]


class _Step(torch.autograd.Function):
    """Saves those inputs that the backward pass reads, and nothing else."""

    @staticmethod
    def forward(ctx: Any, step: Any, *followed: Tensor | None) -> tuple[Tensor | None, ...]:
        function, ports, reached, tasks, inputs, outputs = step
        ctx.step = function, ports, tasks
        derivative = function.derivative(ports, reached)
        saved = _only(inputs, derivative.inputs.marks(derivative.read))
        # Autograd has no say over these, so their owner may well zero or step them in place.
        for position in members(function.borrowed & derivative.read & ~ports):
            span = function.inputs.spans[position]
            saved[span] = [x if x is None or x.requires_grad else x.clone() for x in saved[span]]
        ctx.numbers = [x if type(x) is float else None for x in saved]
        ctx.save_for_backward(*[None if type(x) is float else x for x in saved])
        ctx.shapes = [x if x is None else x.shape for x in inputs[function.inputs.slots[0]]]
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        function, followed, tasks = ctx.step
        given = function.outputs.having(tuple([x is not None for x in cotangents]))
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        derivative = function.derivative(followed, given)
        pairs = zip(ctx.saved_tensors, ctx.numbers, strict=True)
        inputs = [number if x is None else without_ended_levels(x) for x, number in pairs]
        inputs += _filled(function, given, cotangents, ctx.shapes)
        if not derivative.reads_slot_0:
            inputs[function.inputs.slots[0]] = _models(derivative, inputs, ctx.shapes)
        is_usual = allows_custom_backward() and not any(
            is_batched_by_autograd(x) for x in cotangents if x is not None
        )
        outputs = (is_usual and apply(derivative, inputs, tasks)) or in_torch(
            derivative, inputs, tasks
        )
        for output, source in derivative.passed_on.items():
            outputs[derivative.outputs.spans[output]] = inputs[derivative.inputs.spans[source]]
        return None, *_only(outputs, ctx.needs_input_grad[1:])


def _filled(
    function: Function, given: Ports, cotangents: Sequence[Any], shapes: list[Any]
) -> list[Any]:
    """Dense derivatives by the outputs, with zeros for a leaf that has none where others do."""
    filled = [
        x if x is None else without_ended_levels(x.to_dense() if x.is_sparse else x)
        for x in cotangents
    ]
    for position in members(given):
        port, span = function.outputs.ports[position], function.outputs.spans[position]
        if port.is_slot and any(x is None for x in filled[span]):
            slot = port.number or 0
            for index in members(function.written[slot]):
                if filled[span.start + index] is None and shapes[index] is not None:
                    dtype = function.program.dtypes[slot][index]
                    filled[span.start + index] = torch.zeros(shapes[index], dtype=dtype, device=CPU)
    return filled


def _models(derivative: Function, inputs: list[Any], shapes: list[Any]) -> list[Any]:
    """For slot 0, any tensor with the shape of each leaf that is present."""
    spans = [span for slot, span in derivative.inputs.slots.items() if slot]
    others = inputs[spans[-1]] if spans else [None] * len(shapes)
    return [
        None if shape is None else torch.empty(shape, device=CPU) if x is None else x
        for x, shape in zip(others, shapes, strict=True)
    ]
