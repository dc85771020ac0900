"""Some stages as programs for a kernel: one for each form of step that they have met."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from gradrail._backends import bulk
from gradrail._backends.norm import Factor
from gradrail._backends.staging import Staging
from gradrail._backends.targets import NATIVE, Target
from gradrail._backends.triton.kernel import UntrustedError
from gradrail._base import trees
from gradrail._base.interrupts import uninterrupted
from gradrail._base.numbers import Flag
from gradrail._base.torch_internals import increment_versions, needs_grad
from gradrail._base.trees import Path, State, Tree
from gradrail._core.stage import Stage, trace_each
from gradrail._program.entries import Entry, LeafSet, members
from gradrail._program.program import PARAMS, UPDATES, UnfitError
from gradrail._tensors import aliasing, shards
from gradrail._tensors.arithmetic import wide_empty
from gradrail._tensors.grouping import Present
from gradrail._tensors.stochastic import Rounding, key_from
from gradrail._tracing.inputs import DeclinedError, Given
from gradrail._tracing.link import Link, both
from gradrail._tracing.traced import Traced

# Where the updates go: into the parameters, over the gradients, or into new wide tensors.
Output: TypeAlias = Literal["params", "updates", "new"]

_MOST_VARIANTS = 16
STALE = object()


class Mode(NamedTuple):
    """What a program is for, as far as the caller knows it.

    Attributes:
        is_whole: Whether the stages are a whole call, whose trees nobody has checked.
        overwrites: Whether the moments may be overwritten.
        owns_state: Whether all the rest of the state may be too, since nobody else holds it.
        are_constant: Whether parameters that require grad count as constants.
        leaves: Those that are routed to the stages, or None for all.
        rounded_to: For leaves that are wider than their gradients, those gradients' dtypes.
        has_factor, has_skip: Whether a factor is pending, and a skip that the host cannot see.
        ends_skips: Whether a skip whose reach ends among the stages may turn into zeros.
        is_pure: Whether all the results are new tensors, with derivatives. See `Pure`.
        rounding: Which parameters are rounded at random.
    """

    output: Output
    is_whole: bool = True
    overwrites: bool = True
    owns_state: bool = False
    are_constant: bool = True
    leaves: LeafSet | None = None
    rounded_to: tuple[tuple[int, torch.dtype], ...] = ()
    has_factor: bool = False
    has_skip: bool = False
    across_ranks: bool = False
    ends_skips: bool = True
    is_pure: bool = False
    target: Target = NATIVE
    rounding: Rounding | None = None

    def routed(self, count: int) -> LeafSet:
        return (1 << count) - 1 if self.leaves is None else self.leaves


@dataclasses.dataclass(slots=True, eq=False)
class Result:
    """A step that has been taken.

    Attributes:
        exports: Whether no skip is pending, whether no skip has ended, and any that a stage added.
        leaves: Those that are not frozen.
        news: The updates, if they are in new tensors.
        tree: The parameters or else the updates, after a whole call that is pure.
    """

    state: State
    exports: Sequence[Any]
    leaves: LeafSet
    news: Present | None = None
    tree: Tree = None


def traced(stages: Sequence[Stage], paths: Sequence[Path], link: Link, mode: Mode) -> Traced:
    """Traces stages and the writing of their updates. It returns those as they are at the end."""
    program = link.program
    routed = mode.routed(program.count)
    leaves = Traced(link, routed, program.load(UPDATES))
    leaves.are_updates = True
    if mode.rounded_to:
        dtypes = dict(mode.rounded_to)
        program.rounded_to = [dtypes.get(index, x) for index, x in enumerate(program.rounded_to)]
        leaves.is_wide = True
    if mode.has_factor:
        first, second = link.feed(lambda given: list(given.factor))
        leaves.factor = Factor(first, second, True)
    if mode.has_skip:
        (leaves.keep,) = link.feed(lambda given: [given.keep])
    trace_each(stages, paths, leaves)
    if link.keeps and not mode.ends_skips:
        raise UnfitError("a skip within it must leave gradients as None")
    if mode.is_whole and mode.output == "updates":
        leaves.end_skip(True)
    program.tape.condition = None
    link.require_units_if_mixed(routed)
    _write_updates(leaves, mode)
    went_ahead: Flag = True
    for keep in link.keeps:
        went_ahead = both(went_ahead, keep)
    program.exports[:0] = map(program.index_of, (leaves.keep, went_ahead))
    return leaves


def _write_updates(leaves: Traced, mode: Mode) -> None:
    link, program = leaves.link, leaves.link.program
    output = mode.output
    params = link.params(leaves.leaves) if output == "params" else None
    slot = PARAMS if params else UPDATES
    if output == "new":
        slot = link.renew(slot, link.widened(slot))
    elif link.is_pure:
        slot = link.renew(slot)
    rounded = _rounder(link, mode, leaves.leaves)
    for own, condition, entry in link.cases(leaves.wide(), leaves.leaves, leaves.keep):
        if params:
            if entry is not program.graph.zero:
                link.store(slot, own, rounded(program.graph.entry("add", entry, params)), condition)
        elif slot != UPDATES:
            link.store(slot, own, entry, condition)
        elif entry is not program.load(UPDATES):
            is_scaled = entry.operands[:1] == (program.load(UPDATES),)
            changes = link.changes.get(entry, True) if is_scaled else True
            link.store(UPDATES, own, entry, both(condition, changes))


def _rounder(link: Link, mode: Mode, leaves: LeafSet) -> Callable[[Entry], Entry]:
    """A function from exact new weights to those to store, which rounds any others to nearest."""
    program, graph = link.program, link.program.graph
    halves = link.by_half(leaves & mode.rounding.leaves) if mode.rounding else {}
    if not (mode.rounding and any(halves.values())):
        return lambda exact: exact
    if mode.is_whole:
        counts = [program.tape.value_at(program.fields[x].old) for x in mode.rounding.counts]
    else:
        counts = link.feed(lambda given: list(given.counts))
    dither = link.dither(key_from(counts))

    def rounded(exact: Entry) -> Entry:
        choices = [(own, graph.entry(f"rounded_{x}", exact, dither)) for x, own in halves.items()]
        return graph.either([(leaves & ~sum(halves.values()), exact), *choices])

    return rounded


def linked(given: Given, mode: Mode) -> Link:
    link = Link(given, mode.overwrites, mode.across_ranks, mode.is_pure)
    link.owns_state = mode.owns_state
    if not mode.across_ranks and any(map(shards.is_dtensor, link.flat)):
        raise DeclinedError
    if mode.is_whole and mode.target.on_host:
        link.backends = ["auto"]  # one that is asked for by name must refuse what it cannot serve
    link.may_ask_ranks = mode.is_whole and mode.across_ranks
    return link


class _Variant:
    """One program, with what must hold for it to serve a step."""

    def __init__(
        self, stages: Sequence[Stage], paths: Sequence[Path], given: Given, mode: Mode
    ) -> None:
        link = linked(given, mode)
        self._leaves = traced(stages, paths, link, mode).leaves
        program = self._program = link.program
        target = mode.target
        # A lone clip or guard makes as few passes rule by rule, and keeps its factor pending.
        self.is_worthwhile = link.has_arithmetic or (mode.is_whole and not target.is_stepwise)
        # Rule by rule, it also needs no copy of a leaf that the kernel cannot take as it is. And a
        # backend that is asked for by name must have the chance to refuse such a leaf.
        self._may_stage = link.has_arithmetic and not (mode.is_whole and target.is_forced)
        self._reader = link.reader
        self._slots = link.slots
        self._flat_slots = link.flat_slots
        self._renewed = link.renewed
        self._mode = mode
        # The host cannot ask a device which of the new tensors have been written, so all are.
        for old, new in link.renewed.items() if not target.on_host else ():
            link.fill_in(old, new, self._leaves if old == UPDATES else 0)
        self._stores = [(x, len(program.exports) + i) for i, x in enumerate(program.stores)]
        for store in program.stores if link.renewed else ():
            is_certain = store.condition is None or not target.on_host
            program.exports.append(program.index_of(True) if is_certain else store.condition or 0)
        if self.is_worthwhile:
            self._kernel = target.kernel(program, mode.routed(program.count), mode.are_constant)

    def run(self, given: Given) -> Any:
        """A `Result`, `STALE` if the step is of another form, or None."""
        try:
            inputs = self._reader.inputs(given)
            if inputs is None:
                return STALE
            slots = [given.updates, given.params]
            for path in self._slots:
                slots.append(path and trees.at(given.state, path))
        except (DeclinedError, LookupError, TypeError):
            return None
        if not (self._renewed or self._mode.across_ranks):
            done = self._kernel.run(slots, given.state, inputs, self._mode.owns_state)
            if type(done) is tuple:
                return Result(done[0], done[1], self._leaves)
            if done is None or done is False:
                return None if done is None else STALE
        return self._run_on_lists(slots, given.state, inputs)

    def _run_on_lists(self, slots: list[Any], state: State, inputs: list[Any]) -> Any:
        """For any kind of tree, for new results, for shards, and for leaves that need a copy."""
        alike = [None if slot in self._flat_slots else x for slot, x in enumerate(slots)]
        lists = trees.flatten_alike(alike[0], alike[1:])
        if lists is None or any(len(slots[slot]) != len(lists[0]) for slot in self._flat_slots):
            return None
        if len(lists[0]) != self._program.count:
            return STALE
        lists = [slots[slot] if slot in self._flat_slots else x for slot, x in enumerate(lists)]
        for old, new in self._renewed.items():
            lists[new] = self._new_tensors(lists[UPDATES], lists[old], new)
        if self._mode.across_ranks and _have_history(lists, self._mode.are_constant):
            return None
        local = shards.paired(lists, self._program.by_block) if self._mode.across_ranks else lists
        done = local and self._kernel.run(local, state, inputs, self._mode.owns_state)
        if local and type(done) is list:
            if not self._may_stage or _share_memory(local, done):
                return None
            staging = Staging(local, done, self._program, self._kernel.written)
            if not staging.is_possible:
                return None
            with uninterrupted():
                done = self._kernel.run(staging.lists, state, inputs, self._mode.owns_state)
                if type(done) is tuple:
                    staging.copy_back()
        if type(done) is not tuple:
            return STALE if done is False else None
        if self._mode.across_ranks:
            increment_versions(
                [x for i in self._kernel.written for x in lists[i] if shards.is_dtensor(x)]
            )
        return self._with_new_tensors(done[0], done[1], lists, slots)

    def _new_tensors(self, grads: list[Any], olds: list[Any], slot: int) -> list[Any]:
        news: list[Any] = [None] * len(grads)
        empty: Any = torch.empty_like if slot in self._program.narrow else wide_empty
        leaves = 0
        for store in self._program.stores:
            leaves |= store.leaves if store.slot == slot else 0
        for index in members(leaves):
            if grads[index] is not None and isinstance(olds[index], torch.Tensor):
                news[index] = empty(olds[index])
        return news

    def _with_new_tensors(
        self, state: State, exports: Any, lists: list[Any], slots: list[Any]
    ) -> Result:
        updates = None
        for old, new in self._renewed.items():
            written = [x.leaves for x, place in self._stores if x.slot == new and exports[place]]
            news = {
                i: lists[new][i]
                for own in written
                for i in members(own)
                if lists[new][i] is not None
            }
            if old == UPDATES:
                updates = dict(sorted(news.items()))
            elif news:
                tensors = [news.get(index, x) for index, x in enumerate(lists[old])]
                path = self._slots[old - 2] or ()
                state = trees.with_entry(state, path, trees.rebuild(slots[old], tensors))
        return Result(state, exports, self._leaves, updates)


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


class Fused:
    """Runs some stages in the kernel, and traces them whenever no program so far will do.

    Args:
        paths: Where each stage's state is in the one that it is given.
        check: Raises if a state is not theirs.

    Attributes:
        unfit: For each mode in which they cannot be one program, the reason.
    """

    def __init__(
        self, stages: Sequence[Stage], paths: Sequence[Path], check: Callable[[State], Any] = len
    ) -> None:
        self._check = check
        self._stages = stages
        self._paths = paths
        self._all = [inner for stage in stages for inner in stage.walk()]
        self._variants: dict[Any, list[Any]] = {}
        self.unfit: dict[Mode, UnfitError | None] = {}

    def run(self, given: Given, mode: Mode) -> Result | None:
        """Takes the step or, with nothing written, returns None."""
        try:
            return self._run(given, mode)
        except UntrustedError:
            other = mode._replace(target=mode.target.fallback())
        return self._run(given, other)

    def _run(self, given: Given, mode: Mode) -> Result | None:
        given.stages = self._all
        given.target = mode.target
        overridden = given.overrides and [(x, *own) for x, own in given.overrides.items()]
        key = (mode, *overridden) if overridden else mode
        variants = self._variants.get(key, [])
        for variant in variants:
            result = variant.run(given)
            if result is not STALE:
                if variant is not variants[0]:
                    self._variants[key] = [variant, *(x for x in variants if x is not variant)]
                return result
        if mode in self.unfit:
            return None
        self._check(given.state)
        try:
            variant = self._traced(given, mode)
        except (DeclinedError, LookupError):
            return None
        except UnfitError as error:
            self.unfit[mode] = error.with_traceback(None)
            return None
        if not variant.is_worthwhile:
            self.unfit[mode] = None
            return None
        if len(self._variants) >= _MOST_VARIANTS:
            self._variants.clear()
        self._variants[key] = [variant, *variants][:_MOST_VARIANTS]
        result = variant.run(given)
        return None if result is STALE else result

    def _traced(self, given: Given, mode: Mode) -> Any:
        if any(needs_grad(tensor) for stage in self._all for tensor in stage.tensors()):
            raise DeclinedError
        return _Variant(self._stages, self._paths, given, mode)
