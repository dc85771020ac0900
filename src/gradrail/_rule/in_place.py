"""A program that writes over the tensors that it is given, and has no derivative."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.interrupts import uninterrupted
from gradrail._base.torch_internals import increment_versions
from gradrail._base.trees import State
from gradrail._program.entries import has, members
from gradrail._program.printer import printed
from gradrail._program.program import PARAMS, UPDATES
from gradrail._program.unlisted import Sparse, way_for
from gradrail._rule.context import Row
from gradrail._rule.outcome import Outcome
from gradrail._rule.packing import Packing
from gradrail._rule.stream import Stream
from gradrail._rule.tracer import Mode, Tracer
from gradrail._targets import bulk
from gradrail._targets.native.assembler import Kernel
from gradrail._targets.staging import Staging
from gradrail._tensors import aliasing, shards
from gradrail._tensors.call import Call
from gradrail._tracing.inputs import DeclinedError
from gradrail._tracing.link import tree_for

# What `run` returns for a step of another form than the program was traced for.
STALE = False


class InPlace:
    """Whatever it may not overwrite, it writes to new tensors.

    Attributes:
        kernel: What runs it: a target's kernel, or else a `Stream` of them.
    """

    def __init__(self, row: Row, call: Call, mode: Mode) -> None:
        tracer = Tracer(call, mode)
        link = tracer.link
        self._ending = tracer.traced(row)
        self.program = program = link.program
        self._mode = mode
        self._reader = link.reader
        self._slots = link.slots
        self._flat_slots = link.flat_slots
        self._renewed = link.renewed
        self._packing = Packing(link) if link.packed else None
        target = mode.target
        # The host cannot ask a device which of the new tensors have been written, so all are.
        written = self._ending.leaves & ~self._ending.passing
        for old, new in link.renewed.items() if not target.on_host else ():
            link.fill_in(old, new, written if old == UPDATES else 0)
        self._exported = len(program.exports)
        for store in program.stores if link.renewed else ():
            is_certain = store.condition is None or not target.on_host
            program.exports.append(program.index_of(True) if is_certain else store.condition or 0)
        self.is_stepwise = target.is_stepwise
        make = partial(Stream, target) if program.wholes else target.kernel
        self.kernel: Any = make(program, mode.routed(program.count), mode.are_constant)
        self._way_for = way = cache(partial(way_for, program))
        # It writes no sparse tensor. A backend that is asked for by name takes none at all.
        writes_updates = not program.update_slots.isdisjoint(self.kernel.written)
        if isinstance(self.kernel, Kernel) and not (writes_updates or target.is_forced):
            self.kernel.by_rows = lambda index: way(index) is Sparse.BY_ROWS
        self._needs_lists = link.renewed or link.packed or program.wholes or mode.across_ranks

    def text(self) -> str:
        return self.kernel.text() if self.program.wholes else printed(self.program)

    def run(self, call: Call) -> Any:
        """An `Outcome`, or else with nothing written `STALE`, `UNTRUSTED` or None."""
        try:
            inputs = self._reader.inputs(call)
            if inputs is None:
                return STALE
            slots = [call.updates, call.params]
            for source in self._slots:
                slots.append(source and tree_for(call, source))
        except (DeclinedError, LookupError, TypeError):
            return None
        inputs = [*call.numbers, *inputs]
        done = None
        if not self._needs_lists:
            done = self.kernel.run(slots, call.state, inputs, self._mode.owns_state, call.receipt)
            if type(done) is tuple:
                return Outcome(done[0], done[1], self._ending)
            if done is not NotImplemented and type(done) is not list:
                return done
        return self._run_on_lists(slots, call, inputs, done if type(done) is list else None)

    def _run_on_lists(
        self, slots: list[Any], call: Call, inputs: list[Any], odd: list[int] | None
    ) -> Any:
        """For any kind of tree, for new results, for shards, and for leaves that need a copy.

        Args:
            odd: The leaves that need a copy, if the kernel has already said which they are.
        """
        mode = self._mode
        alike = [None if slot in self._flat_slots else x for slot, x in enumerate(slots)]
        lists = trees.flatten_alike(alike[0], alike[1:])
        if lists is None or any(len(slots[slot]) != len(lists[0]) for slot in self._flat_slots):
            return None
        if len(lists[0]) != self.program.count:
            return STALE
        lists = [slots[slot] if slot in self._flat_slots else x for slot, x in enumerate(lists)]
        if self._renewed and self._refuses_a_sparse_leaf(lists[UPDATES]):
            return None
        for old, new in self._renewed.items():
            lists[new] = self._new_tensors(lists[UPDATES], lists[old], new)
        if mode.across_ranks and _have_history(lists, mode.are_constant):
            return None
        local = shards.paired(lists, self.program.unlike()) if mode.across_ranks else lists
        if local is None:
            return None
        packing = self._packing
        try:
            state = packing.packed(call.state, in_place=True) if packing else call.state
        except DeclinedError:
            return None

        def launch(own: list[Any]) -> Any:
            if self.program.wholes:
                return self.kernel.run(
                    own, lists, state, inputs, mode.owns_state, call.tensors().name
                )
            return self.kernel.run(own, state, inputs, mode.owns_state, [])

        with uninterrupted():
            done = odd or launch(local)
            if type(done) is list:
                done = self._run_on_copies(local, done, launch)
            if type(done) is not tuple:
                return None if done is NotImplemented else done
            if mode.across_ranks:
                written = [x for slot in self.kernel.written for x in lists[slot] or ()]
                increment_versions(list(filter(shards.is_dtensor, written)))
            following = done[0]
            if packing:
                following = packing.unpacked(
                    following, call.state, lists[UPDATES], mode.overwrites_moments
                )
            following = call.state if packing and mode.owns_state else following
            outcome = self._with_new_tensors(following, done[1], lists, slots)
            call.receipt.append((outcome.state,))
        return outcome

    def _run_on_copies(
        self, lists: list[Any], odd: list[int], launch: Callable[[list[Any]], Any]
    ) -> Any:
        # A backend that is asked for by name must have the chance to refuse such leaves.
        if (self._mode.is_whole and self._mode.target.is_forced) or _share_memory(lists, odd):
            return None
        staging = Staging(lists, odd, self.program, self.kernel.written, way_for=self._way_for)
        if not staging.is_possible:
            return None
        done = launch(staging.lists)
        if type(done) is tuple:
            staging.copy_back()
        return None if type(done) is list else done

    def _refuses_a_sparse_leaf(self, grads: list[Any]) -> bool:
        """The kernel would find that too, but only after tensors of a table's size were made."""
        layouts = enumerate(map(getattr, grads, repeat("layout"), repeat(torch.strided)))
        found = [index for index, layout in layouts if layout is not torch.strided]
        routed = self._mode.routed(len(grads))
        return any(has(routed, i) and self._way_for(i) is Sparse.NOT_AT_ALL for i in found)

    def _new_tensors(self, grads: list[Any], olds: list[Any], slot: int) -> list[Any]:
        news: list[Any] = [None] * len(grads)
        leaves = 0
        for store in self.program.stores:
            leaves |= store.leaves if store.slot == slot else 0
        for index in members(leaves):
            old = olds[index]
            if grads[index] is not None and isinstance(old, Tensor):
                is_sparse = old.layout != torch.strided and self._way_for(index) is Sparse.BY_ROWS
                news[index] = _empty_like(old, self.program.dtypes[slot][index], is_sparse)
        return news

    def _with_new_tensors(
        self, state: State, values: Any, lists: list[Any], slots: list[Any]
    ) -> Outcome:
        updates = None
        were_written = values[self._exported :]
        for old, new in self._renewed.items():
            stores = zip(self.program.stores, were_written, strict=True)
            written = [store.leaves for store, flag in stores if store.slot == new and flag]
            indices = sorted(index for own in written for index in members(own))
            news = {index: lists[new][index] for index in indices if lists[new][index] is not None}
            if old == UPDATES:
                updates = news
            elif news:
                tensors = [news.get(index, x) for index, x in enumerate(lists[old])]
                path: Any = self._slots[old - 2]
                state = trees.with_entry(state, path, trees.rebuild(slots[old], tensors))
        outcome = Outcome(state, values[: self._exported], self._ending)
        outcome.news = updates
        return outcome


def _empty_like(leaf: Tensor, dtype: torch.dtype, is_sparse: bool) -> Tensor:
    dtype = dtype.to_complex() if leaf.is_complex() else dtype
    if leaf.layout != torch.strided:
        layout = torch.sparse_coo if is_sparse else torch.strided
        return torch.empty(leaf.shape, dtype=dtype, layout=layout, device=leaf.device)
    return torch.empty_like(leaf, dtype=dtype)


def _share_memory(lists: list[Any], odd: list[int]) -> bool:
    """Whether some leaves overlap any or themselves, which the kernel cannot see in copies."""
    copied = set(odd)
    own = [tensors[index] for tensors in lists if tensors for index in odd]
    rest = [
        x for slot in (UPDATES, PARAMS) for i, x in enumerate(lists[slot] or ()) if i not in copied
    ]
    return bool(aliasing.overlapping_any(own, rest))


def _have_history(lists: list[Any], params_are_constant: bool) -> bool:
    """Whether autograd follows any leaf, which the kernel cannot tell from a DTensor's shard."""
    for slot, leaves in enumerate(lists):
        followed = [x for x in leaves or () if getattr(x, "requires_grad", False)]
        if followed and not (slot == PARAMS and params_are_constant and bulk.are_leaves(followed)):
            return True
    return False
