"""Runs a program that has functions of whole leaves, one bounded batch of leaves at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradrail._base import devices, trees
from gradrail._base.devices import CPU
from gradrail._base.numbers import constants
from gradrail._base.trees import State
from gradrail._program.entries import Entry, LeafSet, has, split
from gradrail._program.parts import Parts
from gradrail._program.printer import printed_parts
from gradrail._program.program import UPDATES, Program
from gradrail._rule.batch import Batch, Step
from gradrail._rule.countdown import Countdowns
from gradrail._targets import bulk
from gradrail._targets.choice import Target
from gradrail._targets.staging import dtype_in_kernel
from gradrail._targets.triton.kernel import UNTRUSTED
from gradrail._tensors import shards
from gradrail._tensors.wholes import batches_of

# The results of a function that may raise wait for the sweep if they take no more than this share
# of the gradients' entries. The others are computed again.
_SHARE_KEPT = 1 / 16


class Stream:
    """A kernel for each of the `Parts`.

    Attributes:
        passes, written: As for a kernel.
    """

    def __init__(
        self, target: Target, program: Program, leaves: LeafSet, are_constant: bool
    ) -> None:
        self._program = program
        self._target = target
        self._leaves = leaves
        self._parts = parts = Parts(program)
        self._head = target.kernel(parts.head, leaves, are_constant)
        self._kernel_for = {}
        for part in parts.programs():
            part.on_device = {i for i in part.inputs if not self._head.is_on_the_host(i)}
            self._kernel_for[part] = target.kernel(part, leaves, are_constant)
        self.passes = self._head.passes + sum(x.passes for x in self._kernel_for.values())
        self.written = program.written()
        self._countdowns = Countdowns()
        self._may_read = devices.is_host(target.device) and (target.on_host or not target.is_forced)

    def text(self) -> str:
        return printed_parts(self._program, self._parts)

    def run(
        self,
        local: list[Any],
        whole: list[Any],
        state: State,
        inputs: list[Any],
        overwrites: bool,
        name: Callable[[int], str],
    ) -> Any:
        """As a kernel's `run`.

        Args:
            local: The leaves of each slot as a kernel takes them.
            whole: The same as the caller has them, which may be DTensors.
            name: How an error should refer to a leaf.
        """
        program, parts = self._program, self._parts
        local = [*local, *[None] * (len(program.dtypes) - len(local))]
        is_periodic = any(x.due_in is not None for x in program.wholes)
        if is_periodic and devices.is_capturing(program.device):
            return None  # a graph would repeat this step's choice
        done = self._head.run(local, state, inputs, overwrites, [])
        if type(done) is not tuple:
            return done
        if not self._may_use(local):
            return None
        values = dict(zip(parts.head.exports, done[1], strict=True))
        step = Step(program, parts, self._kernel_for, local, whole, values, name)
        step.may_read = self._may_read
        step.inputs = {x: self._inputs(x, values) for x in parts.programs() if x is not parts.tail}
        if not self._are_trusted(step, state):
            return UNTRUSTED

        self._countdowns.begin(self._fields(state))
        batches = self._batches(step)
        with torch.inference_mode(False), torch.no_grad():  # or no kernel would fill a new tensor
            self._try(step, batches)
            for indices in batches:
                self._merge(values, indices, Batch(step, indices).write())
        done = self._kernel_for[parts.tail].run(
            local, state, self._inputs(parts.tail, values), overwrites, []
        )
        following, _ = step.taken(done)
        if not self._may_read:  # where the host can, it reads them anew at each step
            self._countdowns.end(self._fields(following))
        return done

    # Before anything is written

    def _may_use(self, local: list[Any]) -> bool:
        """Whether the moments of other shapes are as plain as a kernel would want them."""
        program = self._program
        present = [index for index, leaf in enumerate(local[UPDATES]) if leaf is not None]
        tensors = [
            local[slot][index]
            for slot in program.reshaped
            for index in (present if local[slot] else ())
            if local[slot][index] is not None
        ]
        dtypes = {dtype_in_kernel(tensor, program.device) for tensor in tensors}
        if not dtypes <= {torch.float32, torch.float64} or bulk.any_requires_grad(tensors):
            return False
        return bulk.are_dense(tensors) and (not tensors or bulk.are_writable(tensors))

    def _inputs(self, part: Program, values: dict[int, Any]) -> list[Any]:
        """What some kernels have exported, as another takes it."""
        inputs: list[Any] = []
        for index in part.inputs:
            value, example = values[index], part.tape.examples[index]
            if isinstance(value, Tensor):
                inputs.append(value.view(example.shape) if example.dim() > 1 else value)
            elif example.dim():
                inputs.append(torch.tensor(value, dtype=torch.float64, device=CPU))
            else:
                inputs.append(float(value))
        return inputs

    def _are_trusted(self, step: Step, state: State) -> bool:
        """Has each Triton kernel pass its trial now, since later it could not be replaced."""
        if self._target.name != "triton":
            return True
        tail, examples = self._parts.tail, self._program.tape.examples
        late = {
            i: examples[i].to(tail.device).contiguous() for i in tail.inputs if i not in step.values
        }
        fields = [trees.at(state, path) for path in tail.fields]
        return all(self._kernel_for[x].is_trusted([], own) for x, own in step.inputs.items()) and (
            self._kernel_for[tail].is_trusted(fields, self._inputs(tail, late | step.values))
        )

    def _fields(self, state: State) -> list[Tensor]:
        """Those on which a countdown depends. A packed moment is a new tensor at each step."""
        return [trees.at(state, path) for path in self._program.fields if path[-2] != "moments"]

    def _batches(self, step: Step) -> list[list[int]]:
        """Also finds the leaves that each function is for at this step."""
        program = self._program
        grads = {i: x for i, x in enumerate(step.whole[UPDATES]) if x is not None}
        for number, whole in enumerate(program.wholes):
            due = [index for index in grads if has(whole.leaves, index)]
            if whole.due_in is not None:
                due = self._countdowns.due(number, step.values[whole.due_in], due, program.count)
            # Once the host has waited for a countdown, it may as well look at the skip.
            is_withheld = (
                step.flag(whole.condition, whole.due_in is not None and bool(due)) is False
            )
            step.due.append(None if is_withheld else set(due))
        batches = []
        for leaves in split(self._leaves, [whole.leaves for whole in program.wholes]):
            own = {index: x for index, x in grads.items() if has(leaves, index)}
            wholes = [whole for whole in program.wholes if whole.leaves & leaves]
            operands = [x for whole in wholes for x in [*whole.arguments, *whole.otherwise]]
            slots = {x.detail for x in operands if isinstance(x, Entry)} & program.reshaped
            moments = [step.whole[slot] for slot in slots if step.whole[slot]]
            by_shape = any(whole.job.stacked for whole in wholes)
            batches += batches_of(own, moments, by_shape) if wholes else [list(own)] * bool(own)
        return batches

    def _try(self, step: Step, batches: list[list[int]]) -> None:
        """Calls each function that may raise, on all the leaves that are due."""
        wholes = self._program.wholes
        risky = [k for k, whole in enumerate(wholes) if whole.job.may_raise and step.due[k]]
        if not risky:
            return
        room = _SHARE_KEPT * sum(x.numel() for x in step.local[UPDATES] if x is not None)
        for indices in batches:
            due = [index for index in indices if any(index in (step.due[k] or ()) for k in risky)]
            found = Batch(step, due).results(risky) if due else {}
            room -= sum(shards.local(x).numel() for own in found.values() for x in own)
            step.kept |= found if room >= 0 or len(batches) == 1 else {}

    # Afterwards

    def _merge(self, values: dict[int, Any], indices: list[int], exports: Any) -> None:
        """Takes over a batch's share of the late values."""
        program, parts = self._program, self._parts
        for index, value in zip(parts.body.exports, exports, strict=True):
            if index in values:
                own = constants([i in indices for i in range(program.count)], program.device) > 0
                value = torch.where(own[parts.owners[index].to(own.device)], value, values[index])
            values[index] = value
