"""A function as torch operations, for a backward pass that the kernel cannot take.

That is one under forward mode, with `is_grads_batched`, on sparse tensors or subclasses, or
while it is traced.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradrail._derivative.function import Function
from gradrail._program.tape import Call
from gradrail._targets.reference import Evaluation


def in_torch(function: Function, inputs: Sequence[Any], tasks: int | None) -> list[Any]:
    if tasks is None:
        return _outputs(function, inputs)
    each = [
        in_torch(function, [x[task] if isinstance(x, Tensor) else x for x in inputs], None)
        for task in range(tasks)
    ]
    return [None if own[0] is None else torch.stack(own) for own in zip(*each, strict=True)]


def _outputs(function: Function, inputs: Sequence[Any]) -> list[Any]:
    slots = {slot: inputs[span] for slot, span in function.inputs.slots.items()}
    given = {index: inputs[place] for place, index in function.inputs.values.items()}
    evaluation = Evaluation(function.program, function.routed, slots, given)
    evaluation.make(node for node in function.nodes if isinstance(node, Call))
    outputs: list[Any] = [None] * function.outputs.length
    for place, index in function.outputs.values.items():
        outputs[place] = evaluation.values[index]
    for store in function.program.stores:  # none of a backward pass has a condition
        for index, tensor in evaluation.stored(store).items():
            outputs[function.outputs.slots[store.slot].start + index] = tensor
    return outputs
