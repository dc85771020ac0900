"""Applies stages to stand-ins, so that they become a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.devices import CPU
from gradrail._base.numbers import Flag, as_tensor, both, detached, is_zero, negate
from gradrail._base.torch_internals import require, within_levels
from gradrail._base.trees import Path
from gradrail._program.entries import HALVES, Entry, LeafSet, every_leaf, leaf_set, members
from gradrail._program.program import PARAMS, UPDATES, UnfitError
from gradrail._rule import device_arguments, needs
from gradrail._rule.context import Context, Flow, Output, Row
from gradrail._rule.declaration import declared
from gradrail._rule.ending import end
from gradrail._rule.outcome import Ending, filled_in, with_holes
from gradrail._targets.choice import NATIVE, Target
from gradrail._tensors.call import Call
from gradrail._tensors.origin import Settings
from gradrail._tensors.presence import Presence
from gradrail._tensors.stochastic import Rounding
from gradrail._tensors.stored import Formula, Kind
from gradrail._tracing import reshaped, vectors
from gradrail._tracing.inputs import (
    DeclinedError,
    Fixed,
    LabelCheck,
    LeafValues,
    count_in,
    norm_across_ranks,
    routed_tensors,
)
from gradrail._tracing.link import Link
from gradrail._tracing.recording import Recording
from gradrail._tracing.reshaped import Reshaped
from gradrail._tracing.traced import Traced
from gradrail._tracing.vectors import Vector


class Mode(NamedTuple):
    """What a program is for, as far as its caller knows it.

    Attributes:
        has_params: Whether the call has parameters.
        across_ranks: Whether the leaves are shards.
        owns_state, rounding, are_grads: As in `Call`.
        is_whole: Whether the stages are a whole call, whose trees nobody has checked.
        is_pure: Whether all the results are new tensors, with derivatives.
        overwrites_moments, overwrites_updates: Whether it may write over those.
        are_constant: Whether parameters that require grad count as constants.
        leaves: Those that are routed to the stages, or None for all.
        rounded_to: For leaves that are wider than their gradients, those gradients' dtypes.
        incoming: The form of what earlier stages have passed on beside the updates, if anything.
        remainders: As in `Flow`.
    """

    output: Output
    target: Target = NATIVE
    has_params: bool = True
    across_ranks: bool = False
    owns_state: bool = False
    rounding: Rounding | None = None
    are_grads: bool = False
    is_whole: bool = True
    is_pure: bool = False
    overwrites_moments: bool = True
    overwrites_updates: bool = True
    are_constant: bool = True
    leaves: LeafSet | None = None
    rounded_to: tuple[tuple[int, torch.dtype], ...] = ()
    incoming: Any = None
    remainders: Path | None = None

    def routed(self, count: int) -> LeafSet:
        return every_leaf(count) if self.leaves is None else self.leaves


class Tracer(Context):
    """Traces one program.

    Attributes:
        numbers: The inputs that stand for the call's `numbers`, if the program is to be shared.
        cuts: The flags that say whether a stage has thrown its gradients away as bad.
    """

    def __init__(self, call: Call, mode: Mode) -> None:
        super().__init__(call)
        self.mode = mode
        self.link = Link(call, mode.across_ranks, mode.is_pure, reshaped)
        self.program = self.link.program
        self.cuts: list[Flag] = []
        self._slots: dict[Path, int] = {}
        self._reshaped: dict[Path, Reshaped] = {}
        self._passing: LeafSet = 0
        self._numbers = [
            {name: self.program.new_input(as_tensor(x, CPU)) for name, x in stage.numbers().items()}
            for stage in (call.stages if call.numbers else ())
        ]
        self.numbers = list(self.program.inputs)

    def traced(self, row: Row) -> Ending:
        """Traces some stages, and the writing of their updates."""
        program = self.program
        given = self._incoming()
        try:
            flow = self.run(row, given)
        finally:
            self.link.ask_ranks = None  # a cycle, which would keep the step's tensors alive
        end(self, flow, self.mode.output)
        self.link.require_units_if_mixed(given.updates.leaves)
        # On tensors, a mere clip would need no dense copy of a sparse leaf.
        program.stays_sparse |= 0 if self.link.has_arithmetic else every_leaf(program.count)
        values = [flow.is_applied()]
        form = with_holes(flow.presence, flow.weight, values)
        program.exports = list(map(program.index_of, [*values, *self.exports]))
        return Ending(
            flow.updates.leaves,
            form,
            exports=len(values),
            seen=self.seen,
            passing=self._passing,
            is_every_leaf=flow.updates.leaves == every_leaf(program.count),
            is_unchanged=flow.updates is given.updates,
            is_unrounded=self.link.is_unrounded,
        )

    def _incoming(self) -> Flow:
        link = self.link
        mode = self.mode
        program = self.program
        dtypes = dict(mode.rounded_to)
        program.rounded_to = [dtypes.get(index, x) for index, x in enumerate(program.rounded_to)]
        updates = Traced(link, mode.routed(program.count), program.load(UPDATES), True, not dtypes)
        presence, weight = Presence(), None
        if mode.incoming is not None:
            presence, weight = filled_in(mode.incoming, link.feed(lambda call: list(call.incoming)))
        outer = program.condition_of(presence.keep)

        def ask_ranks(value: Traced, settings: Settings) -> list[Any] | None:
            if value is not updates.rounded() or program.tape.condition != outer:
                return None
            link.ask_ranks = None
            return link.feed(partial(norm_across_ranks, settings, mode.is_whole))

        link.ask_ranks = ask_ranks
        return Flow(updates, presence, weight, mode.remainders)

    def run(self, row: Row, flow: Flow) -> Flow:
        tape = self.program.tape
        outer = tape.condition
        for position, (stage, path) in enumerate(row):
            if flow.presence.keep is False:
                break
            # A stage's calls are needless if the step has been withheld before it.
            tape.condition = self.program.condition_of(flow.presence.keep)
            try:
                if stage.waits and not self.mode.target.on_host:
                    raise UnfitError("it waits for the device")
                flow = stage.apply(self, flow, path)
            except UnfitError as error:
                error.position = position
                raise
        tape.condition = outer
        return flow

    def lazily(self, flow: Flow, run: Callable[[Flow], Flow]) -> Flow:
        outer = self.link.is_lazy
        self.link.is_lazy = True
        self.program.stays_sparse |= flow.updates.leaves
        following = run(flow)
        self.link.is_lazy = outer
        # A pure program takes no sparse leaf.
        return (
            following if self.mode.is_pure else following.with_updates(following.updates.listed())
        )

    def is_in_doubt(self, flow: Flow) -> bool:
        return isinstance(flow.presence.keep, Tensor) and not self.mode.target.on_host

    def is_a_step(self, updates: Any) -> Flag:
        return True  # or a kernel would decline it

    def known(self, flag: Tensor) -> Flag:
        return flag

    def cut_off(self, keep: Flag, is_fit: Flag) -> None:
        if self.mode.is_pure:
            self.cuts.append(both(keep, negate(is_fit)))

    def require_absent(self, updates: Any) -> None:
        if updates.leaves:
            require(~updates.present().any(), "a leaf does not fit its state")

    def require_dense(self) -> None:
        self.program.takes_sparse = False

    # Reading

    def state_at(self, path: Path) -> Any:
        return self.link.state_at(path)

    def fields_at(self, path: Path) -> dict[str, Tensor]:
        return self.link.fields_at(path)

    def load(self, path: Path, like: Any, kind: Kind = None) -> Traced:
        if path[-2:-1] == ("moments",) and path[-1] in declared(
            self.state_at(path[:-2]), "any_shape"
        ):
            shapes = self.link.shapes_at(path, like.leaves)
            if shapes != like.shapes:
                self._reshaped[path] = Reshaped(self.link, like.leaves, shapes, path)
                return self._reshaped[path]
        self._slots[path] = self.link.slot_for(path, like.leaves, kind)
        return like.like(self.program.load(self._slots[path]))

    def load_all(self, path: Path, like: Any) -> Traced:
        routed = like.leaves

        def with_tensors(call: Call) -> list[Fixed]:
            tensors = trees.at(call.state, path)
            return [
                Fixed(leaf_set(index for index in members(routed) if tensors[index] is not None))
            ]

        value = self.load(path, like)
        self.link.flat_slots.add(self._slots[path])
        held = with_tensors(self.call)[0].value
        if (
            held != routed
        ):  # another state may have tensors for the others, which this would not write
            self.link.feed(with_tensors)
        return value.part(held)

    def params(self, like: Any) -> Traced:
        return like.like(self.link.params(like.leaves))

    def halves(self, like: Any) -> dict[str, LeafSet]:
        dtypes = self.program.dtypes[PARAMS]
        return {
            name: leaf_set(index for index in members(like.leaves) if dtypes[index] == dtype)
            for dtype, name in HALVES.items()
        }

    def need(self, name: str, like: Any) -> Any:
        given = needs.as_python(self.call.extras[name])
        if needs.leaves_like(given, routed_tensors(self.call, like.leaves)) is not None:
            return like.like(self.program.load(self.link.slot_for(name, like.leaves)))
        if not isinstance(given, (Tensor, int, float)):
            raise UnfitError(f"its {name} is no number, tensor or tree like the gradients")
        return self.link.feed(partial(_read_need, name, self.mode.is_pure))[0]

    def read(self, stage: Any, function: Callable[..., list[Any]]) -> list[Any]:
        return self.link.feed(partial(_read_for, self.link.place_of(stage), function))

    def hyperparameters(self, rule: Any, path: Path, like: Any, fields: Any) -> dict[str, Any]:
        """The numbers as they are, and stand-ins for whatever may change from step to step."""
        link = self.link
        own = rule.arguments
        place = link.place_of(rule)
        self._require_fusible(rule)
        names = list(dict.fromkeys([*own.varying, *(self.call.overrides or {}).get(rule, ())]))
        found = own.numbers | (self._numbers[place] if self._numbers else {})
        # Unless the rule is static, its check needs real values, and so they are read in Python.
        checks_in_python = rule.own_check is not None and not rule.is_static
        if checks_in_python or (names and link.target.on_host):
            read = partial(_read_hyperparameters, place, path, like.leaves, names)
            is_steady = not (own.varying or checks_in_python or link.is_pure)
            for name, value in zip(names, link.feed(read, is_steady), strict=True):
                found[name] = like.like(value) if isinstance(value, Entry) else value
        elif names:
            found |= device_arguments.traced(rule, like, path, names, fields["_step"])
        if not checks_in_python:
            rule.checked_by_itself(
                routed_tensors(self.call, like.leaves), self.state_at(path), found, fields
            )
        for name, mask in own.masks.items():
            labels = self.labels(rule, mask, like)
            found[name] = _where_selected(found[name], leaf_set(filter(labels.get, labels)), like)
        return own.with_vectors(found, like.count, CPU)

    def _require_fusible(self, rule: Any) -> None:
        for name, tensors in rule.arguments.tensors().items():
            if not self.mode.is_pure and any(tensor.dim() for tensor in tensors):
                raise UnfitError(f"{name} differs by element")

    def labels(self, stage: Any, labels: Any, like: Any) -> dict[int, Any]:
        leaves = routed_tensors(self.call, like.leaves)
        place = self.link.place_of(stage), stage.labels().index(labels)
        with within_levels(self.link.levels):
            found = labels.of(leaves)
            self.link.reader.checks.append(
                LabelCheck(place, self.call, list(labels.judged(leaves)))
            )
        return found

    # Computing

    def call_apply(self, rule: Any, given: dict[str, Any]) -> tuple[Any, set[str]]:
        if not rule.formula.is_recorded:
            return rule.formula.called(given)
        key = rule.formula.key_for(given)
        if key is None:
            raise UnfitError("one of its arguments is no number or tensor")
        recording = rule.formula.recording(key, given)
        if recording.barrier:
            raise UnfitError(recording.barrier)
        same = _SameRecording(self.link.place_of(rule), key, recording)
        self.link.reader.checks.append(same)
        played = recording.play(
            given, lambda x: self.link.feed(partial(same.outside, recording.place_of(x)))[0]
        )
        return played, recording.read

    def converted(
        self, formula: Formula, operands: Sequence[Any], key: Any, kinds: Sequence[Kind]
    ) -> list[Traced]:
        self.link.has_arithmetic = True
        dither = None if key is None else self.link.dither(key)
        entries = formula(self.program.graph.entry, dither, *(x.entry for x in operands))
        return [operands[0].like(entry) for entry in entries]

    def index_entries(self) -> None:
        self.link.index_entries()

    # Writing

    def write_fields(self, path: Path, news: dict[str, Tensor], keep: Flag) -> None:
        if keep is not False:
            self.link.write_fields(path, news, keep)

    def store(self, path: Path, value: Any, presence: Presence, is_a_moment: bool = True) -> None:
        if path in self._reshaped or isinstance(value, Reshaped):
            self._store_reshaped(path, value, presence)
            return
        slot = self._slots[path]
        if self.link.is_lazy:
            self.program.lazy_slots.add(slot)
        overwrites = self.mode.overwrites_moments if is_a_moment else self.mode.owns_state
        for leaves, entry, keep in self._cases(slot, value, presence):
            self.link.write_slot(slot, leaves, entry, keep, overwrites)

    def _store_reshaped(self, path: Path, value: Traced, presence: Presence) -> None:
        link = self.link
        old = self._reshaped.get(path)
        if value is old:
            return
        if old is None or not isinstance(value, Reshaped) or value.shapes != old.shapes:
            raise DeclinedError  # so that `Tensors` say which leaf has the wrong shape
        if isinstance(value.source, int):
            if not self.mode.overwrites_moments or any(
                x.mask is not None for x in presence.exceptions
            ):
                raise UnfitError("it keeps a result of map_whole that it cannot write at once")
            for leaves, keep, _ in presence.cases(value.leaves):
                link.store(old.slot(), leaves, self.program.load(value.source), keep)
            return
        axes = vectors.axes_for(link, old.shapes)
        new = vectors.moved(link, value.vector, axes)
        if presence.exceptions:
            flags = self.program.single(presence.restricted(value.present(), value), "leaf")
            new = vectors.applied(link, "where", [flags, Vector(new, axes), old.vector], axes)
        new = new.to(link.packed_at(path, axes).dtype)
        self.write_fields(path[:-1], {str(path[-1]): new}, presence.keep)

    def _cases(
        self, slot: int, value: Traced, presence: Presence
    ) -> list[tuple[LeafSet, Entry, Flag]]:
        """What to write over a slot for each set of leaves, and on what condition."""
        program = self.program
        found = []
        for leaves, keep, mask in presence.cases(value.leaves):
            entry = value.entry
            if mask is not None:
                if slot in program.by_block or torch.uint8 in program.dtypes[slot]:
                    raise UnfitError("it may withhold single leaves whose state is in bytes")
                entry = program.graph.entry(
                    "where", program.single(mask, "leaf"), entry, program.load(slot)
                )
            found.append((leaves, entry, keep))
        return found

    def undoing(self, path: Path) -> Callable[[Flag], None]:
        since = self.link.written_so_far()
        return lambda keep: None if keep is True else self.link.only_if(keep, since)

    def write_params(self, value: Any, presence: Presence) -> None:
        slot = self.link.renew(PARAMS) if self.mode.is_pure else PARAMS
        for leaves, entry, keep in self._cases(PARAMS, value, presence):
            for own, condition, case in self.link.cases(entry, leaves, keep):
                self.link.store(slot, own, case, condition)

    def write_updates(self, value: Any, presence: Presence, output: Output) -> None:
        link = self.link
        given = self.program.load(UPDATES)
        if output == "factor" and self._leaves_a_factor(value, presence):
            return
        if output == "gradients" and self.mode.are_grads and link.has_arithmetic:
            output = "new"
        if output == "new" and value.entry is given:
            return
        if output == "new" or (self.mode.incoming is None and not self.mode.overwrites_updates):
            self._passing = value.leaves & ~self.seen
            value = value.part(self.seen)
        slot = UPDATES
        if output == "new":
            slot = link.renew(UPDATES, link.widened(UPDATES))
        elif not self.mode.overwrites_updates:
            slot = link.renew(UPDATES, self.program.rounded_to)
        for leaves, entry, keep in self._cases(UPDATES, value, presence):
            for own, condition, case in link.cases(entry, leaves, keep):
                is_scaled = slot == UPDATES and case.operands[:1] == (given,)
                changes = link.changes.get(case, True) if is_scaled else True
                if slot != UPDATES or case is not given:
                    link.store(slot, own, case, both(condition, changes))

    def _leaves_a_factor(self, value: Traced, presence: Presence) -> bool:
        """Exports the factor of updates that are only scaled, if a float32 can stand for it."""
        source, factor = value.scaling or (None, None)
        if source is None or source.entry is not self.program.load(UPDATES) or presence.exceptions:
            return False
        if factor is None or torch.float64 in self.program.rounded_to:
            return False
        self.exports.append(factor.value)
        return True


class _SameRecording:
    """Whether a rule, which may be a later one of the same code, records what was traced."""

    def __init__(self, place: int, key: Any, recording: Recording) -> None:
        self._place = place
        self._key = key
        self._samples = recording.samples
        self._outline = recording.outline

    def holds(self, call: Call) -> bool:
        recording = call.stages[self._place].formula.recording(self._key, self._samples)
        if recording.outline is not self._outline and recording.outline == self._outline:
            recording.outline = self._outline  # so that the next step compares nothing
        return recording.outline is self._outline

    def outside(self, position: int, call: Call) -> list[Tensor]:
        """A tensor that the rule has closed over, and that its owner may have changed."""
        return [call.stages[self._place].formula.last_recording(self._key).outside[position]]


# A program may come to serve other chains, so what it reads holds on to no stage.


def _read_for(place: int, function: Callable[..., list[Any]], call: Call) -> list[Any]:
    return function(call.stages[place], call, call.target.device, call.target.on_host)


def _read_need(name: str, is_pure: bool, call: Call) -> list[Any]:
    value = needs.as_python(call.extras[name])
    return [detached(value) if call.inplace and not is_pure else value]


def _read_hyperparameters(
    place: int, path: Path, leaves: LeafSet, names: list[str], call: Call
) -> list[Any]:
    """The checked values of some hyperparameters at one step."""
    rule = call.stages[place]
    own = rule.arguments
    state = trees.at(call.state, path)
    step = count_in(call, state[rule.name]["_step"]) if own.varying else 0
    overrides = call.overrides and call.overrides.get(rule)
    shown = partial(routed_tensors, call, leaves)
    known = None if isinstance(step, Tensor) else call.known
    found = own.at(step, call.target.device, call.target.on_host, shown, overrides, known)
    if rule.own_check and not rule.is_static:
        rule.checked_by_itself(shown(), state, own.masked(found, shown()))
    return [found[name] for name in names]


def _where_selected(value: Any, selected: LeafSet, like: Traced) -> Any:
    if is_zero(value):
        return value
    if isinstance(value, Traced):
        graph = like.link.program.graph
        choices = (like.leaves & selected, value.entry), (like.leaves & ~selected, graph.zero)
        return like.like(graph.either(choices))
    own = value if isinstance(value, LeafValues) else LeafValues(as_tensor(value, CPU), 0)
    return LeafValues(like.within(selected, own.vector, 0.0), own.zeros | ~selected)
