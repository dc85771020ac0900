"""A step as values to read, a tape, a graph of entries, and things to write."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradrail._base.devices import CPU
from gradrail._base.numbers import Flag
from gradrail._base.trees import Path
from gradrail._program.axes import Axes, Shapes
from gradrail._program.entries import Entry, Graph, LeafSet, Single, members
from gradrail._program.tape import Tape, Value

# The first two slots. The others are moments, buffers and new results.
UPDATES, PARAMS = 0, 1


class UnfitError(Exception):
    """Why something cannot be part of a program. The message completes "since ...".

    Attributes:
        position: Which stage of those being traced it comes from, if it comes from one.
        is_for_triton: Whether it holds only for that target.
    """

    position: int | None = None
    is_for_triton = False


class Reduction(NamedTuple):
    """The function of a call on the tape that reads entries.

    Attributes:
        operation: `"sum"`, `"max"`, `"outside"` for whether a `hold` changes any entry, or
            `"norm"`, whose results are the magnitude and the total.
        per: As in `Single`. Along an axis there are only sums and maxima.
        is_plain: Whether a norm is known to stay in range, so that its value is its one result.
        is_lazy: Whether it covers only the rows that a sparse gradient lists.
    """

    operation: str
    per: str | Axes
    leaves: LeafSet
    entry: Entry
    p: float = 2.0
    is_plain: bool = False
    is_lazy: bool = False


class Store(NamedTuple):
    """Writes entries into a slot, if the value at `condition` holds or there is none."""

    slot: int
    leaves: LeafSet
    entry: Entry
    condition: int | None


class Whole(NamedTuple):
    """A function of whole leaves, which runs between the kernels.

    Attributes:
        job: The function and its options.
        arguments: Its operands. One of another shape than the leaves is a `load`.
        otherwise: The results for a leaf whose value at `due_in` is positive.
        results: The slots that hold them.
        condition: The flag without which they are not used, if there is one.
    """

    job: Any
    leaves: LeafSet
    arguments: list[Entry | Single]
    otherwise: list[Entry | Single]
    results: list[int]
    due_in: int | None
    condition: int | None


class Field(NamedTuple):
    """A small tensor of the state, with the values for what it holds now and is to hold next."""

    path: Path
    old: int
    new: int | None = None
    condition: int | None = None


def spelt(path: Path) -> str:
    """A place in a state, as a checkpoint has it."""
    return "/".join(map(str, path))


def selected(flag: Tensor, chosen: Any, otherwise: Any) -> Tensor:
    """`torch.where`, for a skip. No derivative enters the other side, which may be NaN."""
    return torch.where(flag, chosen, otherwise)


class Program:
    """What tracing fills in, and a target runs.

    Attributes:
        device: Where its leaves and fields are. Its examples and constants are on the CPU.
        dtypes: For each slot, the dtype of each leaf's tensor in it.
        names: What each slot is called when the program is printed.
        rounded_to: The dtype of each leaf's gradient, although its slot may be wider.
        rows: How many units each leaf has, or None where that is unknown, if it matters.
        shapes: Those of the leaves, if it goes along an axis and so holds for no others.
        containers: By its path, the length of each container of the state that is read.
        constants: The values whose examples are what they always hold.
        inputs: Those that are given at each step.
        on_device: The inputs that are tensors on the `device`, which the host may not read.
        present, sizes: The vectors that say whether each leaf has a gradient, and of what size.
        exports: The values that are handed back after each step.
        splits_complex: Whether it is right on complex entries that are given as pairs of reals.
        takes_sparse: Whether it may be right on a sparse leaf, in its listed rows or made dense.
        stays_sparse: The leaves that are not to be made dense for it, such as those of a `lazy`.
        lazy_slots: The moments within a `lazy`, whose unlisted rows stay as they are.
        sized: The leaves whose number of entries it needs, listed or not.
        update_slots: Those that hold updates, which are sparse wherever the gradient is.
        repeats_exactly: Whether an entry must have the same bits in every pass that computes it.
        counts_entries: Whether the entries of a leaf must lie in memory in their order.
        narrow: The slots that keep their dtypes in new tensors, and may hold bytes.
        by_block: Those of them that have a value for each block. A load gives it to each entry of
            the block, and a store takes it from the first.
        wholes: Its functions of whole leaves. With any, only its `Parts` can be given to a target.
        reshaped: The slots whose tensors have other shapes than the leaves, which no kernel reads.
        deferred: Stores that other programs will make, and whose tensors this one is to check.
        in_batches: Whether it runs several times in a step, each time on some of the leaves.
        opposites: For some flags, the flag that is known to hold exactly when they do not.
    """

    def __init__(self, dtypes: list[Any], device: torch.device = CPU) -> None:
        self.device = device
        self.count = len(dtypes)
        self.tape = Tape()
        self.graph = Graph()
        self.dtypes: list[list[Any]] = [dtypes]
        self.names = ["updates"]
        self.rounded_to = dtypes
        self.rows: list[int | None] | None = None
        self.shapes: Shapes | None = None
        self.containers: dict[Path, int] = {}
        self.fields: dict[Path, Field] = {}
        self.constants: dict[Any, int] = {}
        self.inputs: list[int] = []
        self.on_device: set[int] = set()
        self.present = self._vector(torch.bool)
        self.sizes = self._vector(torch.float64)
        self.stores: list[Store] = []
        self.exports: list[int] = []
        self.splits_complex = True
        self.takes_sparse = True
        self.stays_sparse: LeafSet = 0
        self.lazy_slots: set[int] = set()
        self.sized: LeafSet = 0
        self.update_slots = {UPDATES}
        self.repeats_exactly = False
        self.counts_entries = False
        self.narrow: set[int] = set()
        self.by_block: set[int] = set()
        self.wholes: list[Whole] = []
        self.reshaped: set[int] = set()
        self.deferred: list[Store] = []
        self.in_batches = False
        self.opposites: dict[int, int] = {}

    def continued(self) -> Program:
        """A copy that can use all the values and entries of this one, and has no effects yet."""
        other = copy.copy(self)
        other.tape = Tape()
        other.tape.calls = [call for call in self.tape.calls if call.results]
        other.tape.examples = list(self.tape.examples)
        other.dtypes = list(self.dtypes)
        other.names = list(self.names)
        other.constants = dict(self.constants)
        other.opposites = dict(self.opposites)
        other.inputs = []
        other.stores = []
        other.exports = []
        return other

    def _vector(self, dtype: torch.dtype) -> Value:
        return self.tape.new_value(torch.ones(self.count, dtype=dtype, device=CPU))

    def index_of(self, value: Any) -> int:
        """Where a value is on the tape. A number or a plain tensor becomes a constant there."""
        if isinstance(value, Value):
            return value.index
        is_tensor = isinstance(value, Tensor)
        key = id(value) if is_tensor else repr(float(value))
        if key not in self.constants:
            example = value if is_tensor else torch.tensor(value, dtype=torch.float64, device=CPU)
            self.constants[key] = self.tape.new_index(example)
        return self.constants[key]

    def condition_of(self, flag: Flag) -> int | None:
        return None if flag is True else self.index_of(flag)

    def opposite(self, flag: int) -> int:
        if flag not in self.opposites:
            self.opposites[flag] = self.index_of(~self.tape.value_at(flag))
            self.opposites[self.opposites[flag]] = flag
        return self.opposites[flag]

    def select(self, flag: int, chosen: Any, otherwise: Any) -> Value:
        return self.tape.call(selected, (self.tape.value_at(flag), chosen, otherwise), {})

    def single(self, value: Any, per: str | Axes = "tree", leaves: LeafSet = 0) -> Single:
        if not isinstance(value, Tensor) or not value.dim():
            return Single(self.index_of(value))
        return Single(self.index_of(value), per, leaves if per == "unit" else 0)

    def new_input(self, example: Tensor) -> Value:
        value = self.tape.new_value(example)
        self.inputs.append(value.index)
        return value

    def new_slot(self, dtypes: list[Any], name: str = "") -> int:
        self.names.append(name or f"slot {len(self.names)}")
        self.dtypes.append(dtypes)
        return len(self.dtypes) - 1

    def written(self) -> set[int]:
        """The slots that it may write."""
        return {store.slot for store in [*self.stores, *self.deferred]}

    def unlike(self) -> set[int]:
        """The slots whose tensors do not pair with the leaves element by element."""
        return self.by_block | self.reshaped

    def working(self) -> list[torch.dtype]:
        """The dtype of each leaf's arithmetic, as far as the slots that it has by now tell."""
        dtypes = zip(*self.dtypes, strict=True)
        return [torch.float64 if torch.float64 in own else torch.float32 for own in dtypes]

    def load(self, slot: int) -> Entry:
        return self.graph.entry("load", detail=slot)

    def length_of(self, per: str | Axes, leaves: LeafSet) -> tuple[int, ...]:
        """The shape of a result for the tree, for each leaf, or for each unit of some leaves."""
        if isinstance(per, Axes):
            return (per.size,)
        if per != "unit":
            return () if per == "tree" else (self.count,)
        rows = self.rows or []
        return (sum(rows[index] or 0 for index in members(leaves)),)

    def reduce(self, reduction: Reduction) -> list[Value]:
        shape = self.length_of(reduction.per, reduction.leaves)
        example = torch.ones((), dtype=torch.float64, device=CPU).expand(shape)
        count = 2 if reduction.operation == "norm" and not reduction.is_plain else 1
        results = [self.tape.new_value(example) for _ in range(count)]
        self.tape.record(reduction, (), {}, results)
        return results
