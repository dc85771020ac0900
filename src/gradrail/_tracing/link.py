"""A program while it is being traced from one step's arguments, and what it assumes of them."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.devices import CPU
from gradrail._base.numbers import Flag, as_tensor, both, where
from gradrail._base.torch_internals import first_task, require, within_levels
from gradrail._base.trees import Path
from gradrail._program.axes import Axes, Shapes
from gradrail._program.entries import Entry, LeafSet, leaf_set, members, split
from gradrail._program.program import (
    PARAMS,
    UPDATES,
    Field,
    Program,
    Reduction,
    Store,
    UnfitError,
    spelt,
)
from gradrail._program.steps import is_elementwise
from gradrail._program.tape import ones_like
from gradrail._targets.norm import count_rows
from gradrail._targets.staging import dtype_in_kernel
from gradrail._tensors import shards
from gradrail._tensors.call import Call
from gradrail._tensors.origin import Settings
from gradrail._tensors.stored import SCALES, Kind
from gradrail._tensors.value import Form
from gradrail._tracing.inputs import (
    ByEntry,
    DeclinedError,
    Feed,
    Fixed,
    LeafValues,
    OnDevice,
    Reader,
    ShapeCheck,
    shapes_in,
)

_UNITS_AND_BLOCKS = "one pass cannot go by unit and also round or go along an axis"


class Link:
    """What the stages of a chain share while they are traced.

    Attributes:
        reshaping: What makes the values of other shapes, whose class builds on `Traced`.
        is_pure: Whether all the results are new tensors, with derivatives.
        across_ranks: Whether the leaves are shards, so that any reduction needs a collective.
        levels: The vmaps and grads that are out of force while it is traced.
        fed: For each input that a feed reads, its value on the tape, or else its slot.
        slots: For each slot after the first two, where its tree comes from: a path in the state,
            the name of an argument, or None for new tensors.
        flat_slots: Those whose tree is a list of the leaves, whatever the tree of the updates is.
        changes: For an entry that has been scaled, whether that changes any.
        renewed: The slot that takes the new tensors of each slot that is not overwritten.
        axes: The layout for each `Shapes` that a vector has.
        places: For two layouts, where each value of the second is in the first.
        packed: The moments that are read as one vector each, and their layouts.
        has_arithmetic: Whether any rule does more than measure, clip and skip.
        is_unrounded: Whether the updates have ceased to be rounded to the gradients' dtypes.
        is_lazy: Whether the stage being traced sees only the rows that a sparse gradient lists.
        ask_ranks: While the ranks can still meet before the kernel starts, a function that gives
            the norm for which they would, or else None.
    """

    def __init__(self, call: Call, across_ranks: bool, is_pure: bool, reshaping: Any) -> None:
        self.call = call
        self.reshaping = reshaping
        self.target = call.target
        self.is_pure = is_pure
        self.across_ranks = across_ranks
        self.levels: list[Any] = []
        self.flat = trees.flatten(call.updates)
        params = [None] * len(self.flat) if call.params is None else trees.flatten(call.params)
        if len(params) != len(self.flat):
            raise DeclinedError
        # A leaf that has no gradient yet will most likely get one of its parameter's dtype.
        present = [x for x in self.flat if x is not None]
        guesses = [y if x is None else x for x, y in zip(self.flat, params, strict=True)]
        if not present or any(self._dtype(x) is None or self._is_followed(x) for x in present):
            raise DeclinedError
        if not across_ranks and any(map(shards.is_dtensor, present)):
            raise DeclinedError
        self._guesses: list[Any] = guesses
        self._summaries: set[int] = set()
        self.program = Program(
            [self._dtype(x) or self._dtype(present[0]) for x in guesses], self.target.device
        )
        self.program.tape.obeys_no_grad = is_pure
        self.program.new_slot(self._dtypes_of(params), "params")
        self.slots: list[Path | str | None] = []
        self.flat_slots: set[int] = set()
        self.changes: dict[Entry, Flag] = {}
        self.renewed: dict[int, int] = {}
        self.axes: dict[Shapes, Axes] = {}
        self.places: dict[tuple[Axes | None, Axes], Tensor] = {}
        self.packed: dict[Path, Axes] = {}
        self._shapes: Shapes | None = None
        self.reader = Reader()
        self.fed: list[int] = []
        self.has_arithmetic = False
        self.is_unrounded = False
        self.is_lazy = False
        self.reads_params = False
        self.ask_ranks: Callable[[Any, Settings], list[Any] | None] | None = None
        self.state_at(())

    def _dtypes_of(self, flat: list[Any], least: torch.dtype = torch.float16) -> list[Any]:
        usual = (x if x.itemsize >= least.itemsize else least for x in self.program.dtypes[0])
        return [self._dtype(x) or guess for x, guess in zip(flat, usual, strict=True)]

    def _dtype(self, leaf: Any) -> Any:
        return dtype_in_kernel(shards.local(leaf), self.target.device)

    def _is_followed(self, tensor: Tensor) -> bool:
        return tensor.requires_grad and not self.is_pure

    def place_of(self, stage: Any) -> int:
        return self.call.stages.index(stage)

    # Reading

    def state_at(self, path: Path) -> Any:
        """A container of the state, which later states must then have too."""
        node = self.state_at(path[:-1])[path[-1]] if path else self.call.state
        if type(node) not in (dict, list, tuple):
            raise DeclinedError
        self.program.containers.setdefault(path, len(node))
        return node

    def fields_at(self, path: Path) -> dict[str, Any]:
        values = {}
        for name, tensor in self.state_at(path).items():
            if (*path, name) in self.program.fields:
                values[name] = self.program.tape.value_at(self.program.fields[(*path, name)].old)
                continue
            if type(tensor) is not Tensor or tensor.device != self.target.device:
                raise DeclinedError
            if self._is_followed(tensor):
                raise DeclinedError
            example = first_task(tensor).clone() if self.target.on_host else ones_like(tensor)
            values[name] = self.program.tape.new_value(example)
            self.program.fields[(*path, name)] = Field((*path, name), values[name].index)
        return values

    def slot_for(self, source: Path | str, leaves: LeafSet, kind: Kind = None) -> int:
        """The slot for a tree, which must have a tensor for each gradient among some leaves.

        Args:
            source: As in `slots`.
            kind: How a narrow tree is stored.
        """
        program = self.program
        if isinstance(source, str):
            flat = trees.flatten(self.call.extras[source])
        else:
            flat = trees.flatten(self.state_at(source[:-1])[source[-1]])
        if kind in (torch.uint8, SCALES):
            dtypes = [torch.uint8 if kind == torch.uint8 else torch.float32] * program.count
            if len(flat) != program.count:
                raise DeclinedError
        else:
            self._require_partners(flat, leaves)
            dtypes = self._dtypes_of(flat, torch.float32)
        if source not in self.slots:
            self.slots.append(source)
            program.new_slot(dtypes, source if isinstance(source, str) else spelt(source))
        slot = 2 + self.slots.index(source)
        if kind is not None:
            program.narrow.add(slot)
        if kind == SCALES:
            program.by_block.add(slot)
        return slot

    def index_entries(self) -> None:
        """Gives each entry its index in its leaf, which the narrow formats' random bits need."""
        if self.is_pure:
            raise UnfitError("it rounds its results")
        if self.program.rows is not None:
            raise UnfitError(_UNITS_AND_BLOCKS)
        self.program.counts_entries = True

    def dither(self, key: Any) -> Entry:
        """Random bits for each entry, from one key or from a vector with one for each leaf."""
        return self.program.graph.entry("dither", self.program.single(key, "leaf"))

    def params(self, leaves: LeafSet) -> Entry:
        self._require_partners(trees.flatten(self.call.params), leaves)
        self.reads_params = True
        return self.program.load(PARAMS)

    def _require_partners(self, flat: list[Any], leaves: LeafSet) -> None:
        if len(flat) != len(self.flat):
            raise DeclinedError
        if any(self.flat[i] is not None and self._dtype(flat[i]) is None for i in members(leaves)):
            raise DeclinedError

    def feed(self, read: Callable[[Call], list[Any]], is_steady: bool = False) -> list[Any]:
        """Stand-ins for the numbers, flags, tensors and `ByLeaf`s that `read` gives each step.

        `read` must find what it needs in its argument, and hold on to no stage.
        """
        feed = Feed(read, self.program.count, is_steady, self.is_pure)
        with within_levels(self.levels):
            feed.forms, inputs = feed.now(self.call)
        self.reader.feeds.append(feed)
        return list(map(self._input, feed.forms, inputs))

    def _input(self, form: Any, given: Any) -> Any:
        program = self.program
        if isinstance(form, ByEntry):
            self.slots.append(None)
            self.fed.append(slot := program.new_slot(self._dtypes_of(given, torch.float32)))
            others = ~form.zeros & ((1 << program.count) - 1)
            return program.graph.either(
                [(others, program.load(slot)), (form.zeros, program.graph.zero)]
            )
        if isinstance(form, OnDevice):
            value = program.new_input(ones_like(given))
            program.on_device.add(value.index)
            return value
        example = first_task(given).clone() if isinstance(given, Tensor) else as_tensor(given, CPU)
        value = program.new_input(example != 0 if form == "flag" else example)
        self.fed.append(value.index)
        if isinstance(form, Fixed):
            return form.value
        if isinstance(form, tuple):
            return value.to(form[1])
        if isinstance(form, int):
            return LeafValues(value, form)
        return 0.0 if form == "zero" else value

    def with_units(self) -> None:
        """Makes the program one for these leaves' units. A leaf that is None has zeros there."""
        if self.target.is_stepwise:
            raise UnfitError("torch has no multi-tensor operations on units")
        if self.program.counts_entries:
            raise UnfitError(_UNITS_AND_BLOCKS)
        self.program.rows = [
            count_rows(x, "unit") if isinstance(x, Tensor) else None for x in self._guesses
        ]

    def shapes(self) -> Shapes:
        """Those of the leaves, as far as they are known. The program then holds for no others."""
        if self._shapes is None:
            # The values of a leaf that is None could be NaN, and would then spoil a derivative.
            self._shapes = shapes_in(self.flat if self.is_pure else self._guesses)
            self.reader.checks.append(ShapeCheck(None, self._shapes, not self.is_pure))
            self.program.splits_complex = False
        return self._shapes

    def forms(self, leaves: LeafSet) -> dict[int, Form]:
        """Those of some leaves at this step. Unlike `shapes`, it leaves the program as it is."""
        working = self.program.working()
        known = [index for index in members(leaves) if isinstance(self._guesses[index], Tensor)]
        return {i: Form(self._guesses[i].shape, working[i], self.target.device) for i in known}

    def shapes_at(self, path: Path, leaves: LeafSet) -> Shapes:
        """Likewise those of a tree of the state, for some leaves."""
        found = shapes_in(self.state_at(path[:-1])[path[-1]])
        known = {index for index in members(leaves) if self.shapes()[index] is not None}
        if len(found) != len(self.flat) or any(found[index] is None for index in known):
            raise DeclinedError
        shapes = tuple(shape if index in known else None for index, shape in enumerate(found))
        self.reader.checks.append(ShapeCheck(path, shapes))
        return shapes

    def with_axes(self) -> None:
        """Makes the program one that knows the row and the column of each entry."""
        if self.target.is_stepwise:
            raise UnfitError("torch has no multi-tensor operations along an axis")
        if self.across_ranks:
            raise UnfitError("it goes along an axis of leaves that are sharded")
        if self.program.rows is not None:
            raise UnfitError(_UNITS_AND_BLOCKS)
        self.program.shapes = self.shapes()
        self.program.counts_entries = True

    def packed_at(self, path: Path, axes: Axes) -> Any:
        """A moment with a value for each row or column, as a field that has them all."""
        program = self.program
        if path not in self.packed:
            flat = trees.flatten(trees.at(self.call.state, path))
            dtypes = {x.dtype for x, size in zip(flat, axes.sizes, strict=True) if size}
            if not dtypes <= {torch.float32, torch.float64}:
                raise UnfitError(f"the state's {path[-1]!r} is not in float32 or float64")
            example = torch.ones(
                (), dtype=functools.reduce(torch.promote_types, dtypes), device=CPU
            )
            program.fields[path] = Field(path, program.tape.new_index(example.expand(axes.size)))
            self.packed[path] = axes
        return program.tape.value_at(program.fields[path].old)

    @contextlib.contextmanager
    def summarizing(self) -> Iterator[None]:
        """Within it are calls that join rows, and to which a row of zeros makes no difference."""
        start = len(self.program.tape.calls)
        yield
        self._summaries.update(range(start, len(self.program.tape.calls)))

    def require_units_if_mixed(self, leaves: LeafSet) -> None:
        """On `Leaves` a leaf that is None has no units, which matters if a rule compares units."""
        rows = self.program.rows
        if rows is not None and self._mixes_units():
            counted = leaf_set(index for index in members(leaves) if rows[index] is not None)
            require(self.within(counted, self.program.present, True).all(), "a leaf is None")

    def _mixes_units(self) -> bool:
        by_unit: set[int] = set()
        for place, call in enumerate(self.program.tape.calls):
            if isinstance(call.function, Reduction):
                by_unit.update(call.results if call.function.per == "unit" else ())
            elif place not in self._summaries and not by_unit.isdisjoint(call.inputs()):
                if not is_elementwise(call, self.program):
                    return True
                by_unit.update(call.results)
        return any(field.new in by_unit for field in self.program.fields.values())

    def present(self, leaves: LeafSet) -> Any:
        return self.within(leaves, self.program.present, False)

    def within(self, leaves: LeafSet, vector: Any, otherwise: Any) -> Any:
        """A value for each leaf: those of `vector` for some, and `otherwise` for the rest."""
        if leaves == (1 << self.program.count) - 1:
            return vector
        chosen = torch.zeros(self.program.count, dtype=torch.bool, device=CPU)
        chosen[members(leaves)] = True
        return where(chosen, vector, otherwise)

    # Writing

    def write_fields(self, path: Path, news: dict[str, Any], keep: Flag) -> None:
        program = self.program
        for name, new in news.items():
            field = program.fields[(*path, name)]
            condition = program.condition_of(keep)
            program.fields[field.path] = field._replace(
                new=program.index_of(new), condition=condition
            )

    def written_so_far(self) -> tuple[int, set[Path]]:
        return len(self.program.stores), {x.path for x in self.program.fields.values() if x.new}

    def only_if(self, keep: Flag, since: tuple[int, set[Path]]) -> None:
        """Makes what has been written since then depend on one more flag."""
        program = self.program

        def narrowed(write: Any) -> Any:
            own = True if write.condition is None else program.tape.value_at(write.condition)
            return write._replace(condition=program.condition_of(both(own, keep)))

        program.stores[since[0] :] = map(narrowed, program.stores[since[0] :])
        for path in self.written_so_far()[1] - since[1]:
            program.fields[path] = narrowed(program.fields[path])

    def write_slot(
        self, slot: int, leaves: LeafSet, entry: Entry, keep: Flag, inplace: bool
    ) -> None:
        """Writes a tree of the state: in place, or else to new tensors."""
        if not inplace:
            keeps_dtypes = self.is_pure or slot in self.program.narrow
            slot = self.renew(slot, None if keeps_dtypes else self.widened(slot))
        for own, condition, case in self.cases(entry, leaves, keep):
            self.store(slot, own, case, condition)

    def renew(self, slot: int, dtypes: list[Any] | None = None) -> int:
        """A slot for new tensors, which are to take the place of those in another."""
        if slot in self.renewed:
            return self.renewed[slot]
        self.slots.append(None)
        name = f"new {self.program.names[slot]}"
        self.renewed[slot] = self.program.new_slot(dtypes or self.program.dtypes[slot], name)
        for kind in (self.program.narrow, self.program.by_block, self.program.update_slots):
            if slot in kind:
                kind.add(self.renewed[slot])
        return self.renewed[slot]

    def new_result(self) -> int:
        """A slot for the tensors that a function of whole leaves returns."""
        self.slots.append(None)
        return self.program.new_slot(self.program.working())

    def fill_in(self, old: int, new: int, least: LeafSet) -> None:
        """Adds stores for the cases in which a new slot would not be written: zeros, or the old."""
        program = self.program
        stores = [store for store in program.stores if store.slot == new]
        sets = [store.leaves for store in stores]
        otherwise = program.graph.zero if old == UPDATES else program.load(old)
        for leaves in split(functools.reduce(operator.or_, sets, least), sets):
            flags: list[Any] = [store.condition for store in stores if store.leaves & leaves]
            if not flags:
                program.stores.append(Store(new, leaves, otherwise, None))
            elif not any(x is None or program.opposites.get(x, -1) in flags for x in flags):
                is_written = functools.reduce(operator.or_, map(program.tape.value_at, flags))
                is_not = program.opposite(is_written.index)
                program.stores.append(Store(new, leaves, otherwise, is_not))

    def widened(self, slot: int) -> list[Any]:
        return [torch.promote_types(x, torch.float32) for x in self.program.dtypes[slot]]

    def store(self, slot: int, leaves: LeafSet, entry: Entry, condition: Flag) -> None:
        self.program.stores.append(Store(slot, leaves, entry, self.program.condition_of(condition)))

    def cases(self, entry: Entry, leaves: LeafSet, keep: Flag) -> list[tuple[LeafSet, Flag, Entry]]:
        """An entry split by leaf and by skip, so that what is not kept is not computed either."""
        graph = self.program.graph
        if not leaves or keep is False:
            return []
        if entry.operation == "either":
            pairs = zip(entry.operands, entry.detail, strict=True)
            return [case for x, own in pairs for case in self.cases(x, own & leaves, keep)]
        if entry.operation == "kept":
            flag = self.program.tape.value_at(entry.operands[1].value)
            kept = self.cases(entry.operands[0], leaves, both(keep, flag))
            dropped = self.program.tape.value_at(self.program.opposite(flag.index))
            return [*kept, (leaves, both(keep, dropped), graph.zero)]
        return [(leaves, keep, entry)]


def tree_for(call: Call, source: Path | str) -> Any:
    """That of a slot, given its entry in a link's `slots`."""
    return call.extras[source] if type(source) is str else trees.at(call.state, source)  # type: ignore[arg-type]
