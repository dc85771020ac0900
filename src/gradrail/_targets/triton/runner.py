"""Fills the table for a step, and launches a program's kernels."""

from __future__ import annotations

import functools
import struct
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradrail._base.torch_internals import increment_versions, undisturbed
from gradrail._base.trees import Tree
from gradrail._targets.device_kernel import DeviceKernel, Taken
from gradrail._targets.native.operands import Locator
from gradrail._targets.triton import compiler
from gradrail._targets.triton.launches import InTorch, launches_for
from gradrail._targets.triton.memory import Memory
from gradrail._targets.triton.plan import Plan, plan_for
from gradrail._targets.triton.uploads import MOST_CAPTURED, Uploads

_MOST_PLANS = 8
# One captured step may use several plans, as when it clips two models.
_KEPT_PLANS_BYTES = 4 << 20
_DOUBLE = struct.Struct("d").pack


class Runner:
    """A program's kernels, with all that they need from the host."""

    def __init__(self, kernel: DeviceKernel) -> None:
        program = self._program = kernel.program
        self._kernel = kernel
        self.memory = Memory(kernel)
        self.launches = launches_for(kernel, self.memory)
        self._locator = Locator(program, kernel.classes, kernel.params_are_constant)
        batches = program.count if program.in_batches else 0  # at most, and each has its own plan
        self._plan_for = functools.lru_cache(_MOST_PLANS + batches)(self._planned)
        self._plans = Uploads(program.device, kept_bytes=_KEPT_PLANS_BYTES)
        self._tables = Uploads(program.device, spares=MOST_CAPTURED + batches)
        numbers = {path: number for number, path in enumerate(program.fields)}
        self._changed = [numbers[field.path] for field in kernel.changed]

    def take(
        self,
        trees: list[Tree],
        fields: list[Tensor],
        inputs: list[Any],
        overwrites: bool,
        arenas: list[Tensor] | None = None,
    ) -> Any:
        """As `_take` of `DeviceKernel`.

        Args:
            arenas: Makes it a trial, in which nothing is required. The list gets the arena.
        """
        program, is_a_trial = self._program, arenas is not None
        located = self._locator.locate(trees)
        if type(located) is not tuple:
            return located
        sizes, addresses = located
        plan, known, holds = self._plan_for(sizes)
        if not (holds or is_a_trial):
            return None

        olds = [fields[number] for number in self._changed]
        news = olds if overwrites else list(map(torch.empty_like, olds))
        examples = program.tape.examples
        outputs = {
            i: torch.empty_like(examples[i], device=program.device) for i in self.memory.outputs
        }
        words = [struct.pack("q", is_a_trial)]
        for index, given in zip(program.inputs, inputs, strict=True):
            if index in program.on_device:
                known = {**known, index: given}
                words.append(struct.pack("Q", given.data_ptr()))
            else:
                words.append(
                    _DOUBLE(given) if type(given) is float else given.numpy(force=True).tobytes()
                )
        tensors = [*fields, *news, *outputs.values()]
        words += [struct.pack(f"{len(tensors)}Q", *map(Tensor.data_ptr, tensors)), addresses]
        try:
            arena = self._launch_all(b"".join(words), plan)
        except compiler.RequirementError:
            return None
        if overwrites:
            increment_versions(news)
        if arenas is not None:
            arenas.append(arena)
        return Taken(news, tuple(outputs[i] if i in outputs else known[i] for i in program.exports))

    def _planned(self, sizes: bytes) -> tuple[Plan, dict[int, Any], bool]:
        """The plan, the known exports as numbers, and whether enough leaves are present."""
        vector = np.frombuffer(sizes, np.int64)
        with undisturbed():
            known, holds = self._kernel.known_values(vector.tolist())
            exports = {i: known[i].tolist() for i in self._program.exports if i in known}
            return plan_for(self.memory, vector, known), exports, holds

    def _launch_all(self, words: bytes, plan: Plan) -> Tensor:
        device, memory = self._program.device, self.memory
        is_a_gpu = device.type == "cuda"
        with torch.cuda.device(device) if is_a_gpu else compiler.interpreting():
            stream = torch.cuda.current_stream().cuda_stream if is_a_gpu else None
            planned = self._plans.of(plan.words, stream)
            sizes = memory.arena.size, memory.partials.size * plan.pieces
            arena, partials = (torch.empty(x, dtype=torch.float64, device=device) for x in sizes)
            pieces = planned[memory.plan.size :]
            arguments = self._tables.of(words, stream), planned, pieces, arena, partials
            for launch in self.launches:
                if isinstance(launch, InTorch):
                    self._in_torch(launch, arena)
                elif blocks := launch.blocks or plan.pieces:
                    function = compiler.function_of(launch.name, launch.text)
                    function[(blocks,)](*arguments, **launch.options())
        return arena

    def _in_torch(self, launch: InTorch, arena: Tensor) -> None:
        examples = self._program.tape.examples
        results = launch.call.on(
            lambda index: self.value_in(arena, launch.copies[index]).to(examples[index].dtype),
            self._program.device,
        )
        for index, result in zip(launch.call.results, results, strict=True):
            self.value_in(arena, index).copy_(result)

    def value_in(self, arena: Tensor, index: int) -> Tensor:
        example = self._program.tape.examples[index]
        if index in self.memory.ones:
            return arena.new_ones(example.shape)
        start = self.memory.in_arena(index)
        return arena[start : start + example.numel()].view(example.shape)
