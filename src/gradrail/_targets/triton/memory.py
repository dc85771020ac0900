"""Where the kernels find everything. No number of a program is part of their text.

Each kernel gets five arrays:

- `table` has what may change at any step: the inputs, and the addresses of all the tensors;
- `plan` has what changes only with the leaves' sizes: the known values, and which pieces are whose;
- `pieces` has a record for each stretch of a leaf that one block of threads takes;
- `arena` has the single values that one kernel or loop leaves for another;
- `partials` has each piece's term of each reduction.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from gradrail._program.axes import Axes
from gradrail._program.passes import Pass
from gradrail._program.program import Reduction
from gradrail._program.tape import Call
from gradrail._targets.device_kernel import DeviceKernel
from gradrail._targets.triton import folds
from gradrail._targets.triton.slices import Slices
from gradrail._targets.triton.source import Source, Term, pointer


class Region:
    """Gives out places in one array.

    Attributes:
        places: Where each key's stretch starts, in order.
    """

    def __init__(self) -> None:
        self.places: dict[Any, int] = {}
        self.size = 0

    def place(self, key: Hashable, length: int = 1) -> int:
        if key not in self.places:
            self.places[key] = self.size
            self.size += length
        return self.places[key]


class Memory:
    """The places of one program's values.

    The table starts with a flag for a trial, the inputs, the fields and the `outputs`.

    Attributes:
        outputs: The exports that a kernel writes, each to a tensor of its own.
        addresses: Where the table has those of the first leaf, one for each slot.
        ones: The totals of the norms that are in range by themselves, which need no place.
        loaded: The values of the arena that anything reads.
    """

    def __init__(self, kernel: DeviceKernel) -> None:
        program = self.program = kernel.program
        self.classes = kernel.classes
        self._known = kernel.known.indices
        self._fields = [field.old for field in program.fields.values()]
        self.outputs = [i for i in dict.fromkeys(program.exports) if not self.is_given(i)]
        self.table = Region()
        self.table.place("is_a_trial")
        for index in program.inputs:
            self.table.place(index, 1 if index in program.on_device else self.length(index))
        for key in [
            *self._fields,
            *(x.path for x in kernel.changed),
            *(("export", i) for i in self.outputs),
        ]:
            self.table.place(key)
        self.addresses = self.table.size
        self.plan = Region()
        self.arena = Region()
        self.partials = Region()
        self.ones: set[int] = set()
        for step in [step for step in kernel.steps if isinstance(step, Pass)]:
            for call in step.reductions:
                if not isinstance(call.function.per, Axes):
                    self.partials.place(call.results[0], self.width(call.function))
                if call.function.p == math.inf or self.is_a_plain_sum(call.function):
                    self.ones.update(call.results[1:])
        self.loaded: set[int] = set()

    def length(self, index: int) -> int:
        return self.program.tape.examples[index].numel()

    def is_given(self, index: int) -> bool:
        """Whether the host has a value, or a tensor that holds it."""
        return index in self._known or index in self.program.on_device

    def in_arena(self, index: int) -> int:
        return self.arena.place(index, self.length(index))

    def load(self, source: Source, index: int, at: str = "0", mask: str | None = None) -> Term:
        """Some entries of a value, in float64."""
        rest = f" + {at}" + (f", {mask}, 0" if mask else "")
        if index in self.ones:
            return Term(source.let(f"tl.full({f'{at}.shape' if mask else '()'}, 1, tl.float64)"))
        if index in self._fields or index in self.program.on_device:
            dtype = self.program.tape.examples[index].dtype
            stored = f"tl.load({self.pointer(index, dtype)}{rest})"
            return Term(source.widened(stored, dtype, torch.float64))
        if index in self._known:
            start = f"plan + {self.plan.place(index, self.length(index))}"
        elif index in self.program.inputs:
            start = f"table + {self.table.places[index]}"
        else:
            self.loaded.add(index)
            return Term(source.let(f"tl.load(arena + {self.in_arena(index)}{rest})"))
        return Term(source.let(f"tl.load({start}{rest}).to(tl.float64, bitcast=True)"))

    def pointer(self, key: Hashable, dtype: torch.dtype) -> str:
        """To a tensor whose address is in the table."""
        return pointer(f"tl.load(table + {self.table.places[key]})", dtype)

    def partial(self, call: Call, piece: str) -> str:
        """A pointer to a piece's term of a reduction. Along an axis, the terms are in the arena."""
        result, per = call.results[0], call.function.per
        if isinstance(per, Axes):
            width = self.width(call.function)
            start = self.arena.place(("terms", result), Slices(per).terms * width)
            return f"arena + {start} + {piece} * {width}"
        return f"partials + {piece} * {self.partials.size} + {self.partials.places[result]}"

    def width(self, reduction: Reduction) -> int:
        """How many numbers a piece's term of a reduction has."""
        is_a_plain_norm = reduction.operation == "norm" and self.is_a_plain_sum(reduction)
        return 1 if is_a_plain_norm or reduction.operation == "sum" else folds.WIDTH

    def fold(self, source: Source, reduction: Reduction, shape: Sequence[int]) -> folds.Fold:
        p = reduction.p
        if reduction.operation == "sum":
            return folds.Total(source, shape)
        if reduction.operation != "norm" or p == math.inf:
            return folds.Peak(source, shape)
        if self.is_a_plain_sum(reduction):
            return folds.Total(source, shape, takes_a_root=p == 2)
        if p in (1, 2):
            return folds.Powers(source, shape, "{0}" if p == 1 else "{0} * {0}")
        exponent = self.load(source, self.program.index_of(p))
        return folds.Powers(source, shape, f"libdevice.pow({{0}}, {exponent.name})")

    def is_a_plain_sum(self, reduction: Reduction) -> bool:
        """Whether a norm's sum cannot leave the range of float64."""
        return reduction.p in (1, 2) and all(x.working == torch.float32 for x in self.classes)
