"""Applies stages to real tensors. It writes nothing: `commit` does, once the stages are done."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradrail._base import trees
from gradrail._base.devices import is_host, may_wait_for
from gradrail._base.numbers import Flag, detached, move
from gradrail._base.torch_internals import (
    PLAIN_TYPES,
    has_history,
    is_computed,
    is_eager,
    is_transformed,
    needs_grad,
    to_list,
)
from gradrail._base.trees import Path, State
from gradrail._program.entries import HALVES, LeafSet, has, leaf_set, members
from gradrail._rule import needs
from gradrail._rule.context import Context, Flow, Output, Row
from gradrail._rule.declaration import declared
from gradrail._rule.ending import end
from gradrail._rule.leaves import mark_units
from gradrail._rule.patches import Patch
from gradrail._rule.selecting import entry_if, resolved, selected, state_if
from gradrail._targets.listing import Listing
from gradrail._tensors import aliasing, shards, sparse, stored
from gradrail._tensors.arithmetic import ByLeaf, carries_grad
from gradrail._tensors.call import Call
from gradrail._tensors.grouping import Present, form_of
from gradrail._tensors.origin import Origin
from gradrail._tensors.presence import Presence
from gradrail._tensors.stored import SCALES, Formula, Kind
from gradrail._tensors.tensors import Tensors
from gradrail._tracing.inputs import Fixed


class Eager(Context):
    """It runs each stage as torch operations, on any device and under any of torch's transforms.

    Attributes:
        state: The next state, as far as the stages have come.
        moments: The paths of the trees in it whose new tensors may be copied into the old ones.
        results: The new parameters, or else the updates, once the stages are done.
        patches: What is to be written to the tables of which a stage has had only some rows.
        listings: Those rows, for the leaves that have only them just now.
        held: The tensors that are not this call's own, or that are in the next state already.
        is_checking: Whether `run` only checks the stages.
        differentiates: Whether autograd may have saved the caller's tensors, or may yet.
    """

    def __init__(self, call: Call, given: Tensors, backend: str) -> None:
        super().__init__(call)
        self.state = call.state
        self.moments: list[Path] = []
        self.results: Present = {}
        self.patches: list[Patch] = []
        self.listings: dict[int, Listing] = {}
        self.held: dict[Tensor, None] = dict.fromkeys(given.tensors.values())
        self.is_checking = False
        self.differentiates = given.has_slopes()
        self._given = given
        self._backend = backend
        local = [shards.local(leaf) for leaf in given.tensors.values()]
        is_plain = is_eager() and all(type(x) in PLAIN_TYPES and is_host(x.device) for x in local)
        self._on_host = is_plain and backend in ("auto", "native")
        self._may_fail: list[Any] = [None] if call.is_wary else []
        self._arguments: dict[Path, Any] = {}
        self._labels: dict[Any, dict[int, Any]] = {}
        self._filled: list[Any] = []
        self._lent: dict[Tensor, None] = {}
        self._overwritable: Present | None = None

    # Running

    def checked(self, row: Row, flow: Flow) -> Tensors:
        """Has each stage check its state and its arguments. It returns the forms of the updates."""
        self.is_checking = True
        forms = self.run(row, flow).updates
        self.is_checking = False
        return forms

    def run(self, row: Row, flow: Flow) -> Flow:
        for stage, path in row:
            flow = self.run_one(stage, path, flow)
        return flow

    def run_to_the_end(self, row: Row, flow: Flow, output: Output) -> Flow:
        """Runs the outermost row, and finds the `results`."""
        flow = self.run(row, flow)
        if flow.presence.keep is not False:
            end(self, flow, output)
        return flow

    def run_one(self, stage: Any, path: Path, flow: Flow) -> Flow:
        if self.is_checking:
            return stage.check(self, flow, path)
        if flow.presence.keep is False:
            return flow
        flow = self.settled(stage.apply(self, self._harmless(flow), path))
        self.finished([stage])
        return flow

    def settled(self, flow: Flow) -> Flow:
        """A flow with each flag as a bool, if it costs the host nothing to read or if it must."""
        return self.resolved(flow, lambda flag: to_list(flag) if self._reads(flag, flow) else flag)

    def _reads(self, flag: Tensor, flow: Flow) -> bool:
        if self._on_host:
            return flag.is_cpu
        # A select sends zeros back into a bad gradient's graph, where they can meet a NaN.
        if not (self._backend == "auto" and flow.updates.has_slopes() and may_wait_for(flag)):
            return False
        return any(map(has_history, flow.updates.tensors.values()))

    def resolved(self, flow: Flow, read: Callable[[Tensor], Any]) -> Flow:
        """With what `read` makes of each flag. A leaf that is known to be withheld becomes None."""
        presence = resolved(flow.presence, read)
        absent = sum(case.leaves for case in presence.exceptions if case.keep is False)
        is_stale = any(has(absent, index) for index in flow.updates.tensors)
        return flow.with_updates(
            flow.updates.without(absent) if is_stale else flow.updates, presence
        )

    def _harmless(self, flow: Flow) -> Flow:
        """With ones for what a tensor withholds, since a NaN could raise or reach a derivative."""
        presence = flow.presence
        flags = [presence.keep, *(case.keep for case in presence.exceptions)]
        new = [x for x in flags if isinstance(x, Tensor) and not any(x is y for y in self._filled)]
        if not new:
            return flow
        self._filled += new
        filled = presence.masked(flow.updates, 1.0, wholly=True)
        return flow.with_updates(filled.with_the_norms_of(flow.updates))

    def lazily(self, flow: Flow, run: Callable[[Flow], Flow]) -> Flow:
        if self.is_checking:
            return run(flow)
        return self.on_rows(sparse.listings_in(flow.updates.as_passed()), flow, run)

    def sparsely(self, flow: Flow, run: Callable[[Flow], Flow]) -> Flow:
        return self.on_rows(sparse.listings_in(flow.updates.tensors), flow, run)

    def on_rows(
        self, listings: dict[int, Listing], flow: Flow, run: Callable[[Flow], Flow]
    ) -> Flow:
        """Calls `run` with only some rows of some leaves. Their updates are sparse afterwards."""
        if not listings:
            return run(flow)
        outer = self.listings
        self.listings = outer | listings
        following = run(flow.with_updates(flow.updates.gathered(listings)))
        self.listings = outer
        return following.with_updates(following.updates.scattered(listings, flow.updates))

    def is_lazy_for(self, updates: Any) -> bool:
        return any(index in updates.tensors for index in self.listings)

    def is_in_doubt(self, flow: Flow) -> bool:
        return isinstance(flow.presence.keep, Tensor)

    def is_a_step(self, updates: Any) -> Flag:
        return updates.is_a_step()

    def known(self, flag: Tensor) -> Flag:
        return bool(flag) if self._on_host and flag.is_cpu else flag

    def cut_off(self, keep: Flag, is_fit: Flag) -> None:
        pass  # `settled` does that wherever it can

    def require_absent(self, updates: Any) -> None:
        pass  # the checks have run

    def require_dense(self) -> None:
        pass  # these are real

    # What may be written before the end

    def may_fail(self, stage: Any) -> None:
        """Notes that a stage may raise when it runs."""
        self._may_fail.append(stage)

    def finished(self, stages: Iterable[Any]) -> None:
        for stage in stages:
            if any(stage is other for other in self._may_fail):
                self._may_fail.remove(stage)

    def overwrites(self) -> bool:
        """Whether the caller's tensors are to end up holding the results."""
        return self.call.inplace and not (self.differentiates or is_transformed())

    def may_write_early(self, stages: Sequence[Any]) -> bool:
        """Whether some stages may overwrite the caller's memory, since no later one can fail."""
        return self.overwrites() and (
            not self._may_fail or not Counter(self._may_fail) - Counter(stages)
        )

    def overwritable(self) -> Present:
        """The caller's gradients that may be written to."""
        if self._overwritable is None:
            given = self._given.tensors
            unsafe = aliasing.unsafe_to_overwrite(given)
            self._overwritable = {index: x for index, x in given.items() if index not in unsafe}
        return self._overwritable

    def writable(self, updates: Tensors) -> Tensors:
        """The updates, with copies of those that another library may not overwrite."""
        own = {} if self.call.are_grads else self.overwritable()
        pairs = updates.tensors.items()
        return updates.replaced({i: x if own.get(i) is x else self._unshared(x) for i, x in pairs})

    def lend(self, updates: Tensors, overwritten: Tensors | None) -> None:
        """Notes another library's results, which may be in its state, and what it was given."""
        self.differentiates |= updates.has_slopes()
        self._lent |= dict.fromkeys(updates.tensors.values())
        for index, leaf in overwritten.tensors.items() if overwritten else ():
            if self.overwritable().get(index) is leaf and updates.tensors.get(index) is not leaf:
                del self.overwritable()[index]  # what it did with that one stands

    def _unshared(self, tensor: Tensor) -> Tensor:
        return tensor.clone() if tensor in self.held or tensor in self._lent else tensor

    # Reading

    def state_at(self, path: Path) -> Any:
        return trees.at(self.call.state, path)

    def fields_at(self, path: Path) -> dict[str, Tensor]:
        return self.state_at(path)

    def _listed(self, tables: dict[int, Any]) -> dict[int, Any]:
        """Some leaves' tensors, with only the rows that the stage is to see."""
        found = dict(tables)
        for index, listing in self.listings.items():
            table = tables.get(index)
            if not (isinstance(table, Tensor) and table.dim()):
                continue
            if not listing.fits(table):
                raise ValueError(
                    f"lazy needs a row of state for each row of {self._given.name(index)}, whose "
                    f"sparse axes are {tuple(listing.shape[: len(listing.indices)])}, but finds a "
                    f"shape of {tuple(table.shape)}; use an elementwise rule, and with 8-bit "
                    f"moments a gradient with one sparse axis."
                )
            found[index] = sparse.rows_of(table, listing)
        return found

    def _holding(self, tensors: Present, like: Tensors, is_constant: bool) -> Tensors:
        tensors = self._listed(tensors)
        if is_constant:
            tensors = {index: x.detach() if needs_grad(x) else x for index, x in tensors.items()}
        self.held |= dict.fromkeys(tensors.values())
        return like.like(tensors)

    def load(self, path: Path, like: Any, kind: Kind = None) -> Tensors:
        flat = trees.flatten(self.state_at(path))
        # A moment that began as the parameters would otherwise grow a graph for ever.
        is_constant = self.overwrites() and not like.has_slopes()
        value = self._holding({index: flat[index] for index in like.tensors}, like, is_constant)
        value.is_reshaped = path[-1] in declared(self.state_at(path[:-2]), "any_shape")
        value.by_block = kind == SCALES
        return value

    def load_all(self, path: Path, like: Any) -> Tensors:
        flat = self.state_at(path)
        tensors = {index: flat[index] for index in members(like.leaves) if flat[index] is not None}
        return self._holding(tensors, like, is_constant=False)

    def takes_as_constants(self, like: Tensors) -> bool:
        """As in torchopt, a plain step in place takes no graph from its other arguments."""
        return self.overwrites() and not like.has_slopes()

    def params(self, like: Any) -> Tensors:
        indices = sorted([*like.tensors, *like.elsewhere()])
        flat = like.origin.flat_params() if indices else []
        # A derivative through the step would be wrong without the share of computed parameters.
        self.differentiates |= any(is_computed(flat[index]) for index in indices)
        origin = Origin(like.origin.tree, like.flat(), "params")
        origin.names = like.origin.names
        model = Tensors(origin, {}, like.leaves)
        return self._holding({i: flat[i] for i in indices}, model, self.takes_as_constants(like))

    def halves(self, like: Any) -> dict[str, LeafSet]:
        flat = like.origin.flat_params() if like.tensors else []
        return {
            name: leaf_set(i for i in like.tensors if getattr(flat[i], "dtype", None) == dtype)
            for dtype, name in HALVES.items()
        }

    def need(self, name: str, like: Any) -> Any:
        given = needs.as_python(self.call.extras[name])
        is_constant = self.takes_as_constants(like)
        flat = needs.leaves_like(given, like)
        if flat is not None:
            return self._holding({index: flat[index] for index in like.tensors}, like, is_constant)
        return move(detached(given) if is_constant else given, like.device)

    def read(self, stage: Any, function: Callable[..., list[Any]]) -> list[Any]:
        found = function(stage, self.call, self._given.device, self._on_host)
        return [value.value if isinstance(value, Fixed) else value for value in found]

    def evaluated(self, rule: Any, path: Path, like: Tensors) -> dict[str, Any] | None:
        """A rule's hyperparameters at this step, or None if a schedule has run out.

        That is no error yet: a schedule may be a list that ends at the last applied step.
        """
        own = rule.arguments
        step = self.state_at(path)[rule.name].get("_step", 0) if own.varying else 0
        on_host = self._on_host and getattr(step, "is_cpu", True)
        overrides = self.call.overrides.get(rule) if self.call.overrides else None
        known = self.call.known if on_host else None
        try:
            found = own.at(
                int(step) if on_host else step, like.device, on_host, lambda: like, overrides, known
            )
        except LookupError as error:
            self._arguments[path] = error
            return None
        found = own.masked(
            own.with_vectors(found, like.count, like.device) if overrides else found, like
        )
        self.differentiates |= any(map(carries_grad, found.values()))
        self._arguments[path] = found
        return found

    def hyperparameters(self, rule: Any, path: Path, like: Any, fields: Any) -> dict[str, Any]:
        found = self._arguments[path]
        if isinstance(found, LookupError):
            raise found
        # An `accumulate` may have brought in leaves that were None when the masks were asked.
        by_leaf = [x.values for x in found.values() if isinstance(x, ByLeaf)]
        is_stale = any(index not in own for own in by_leaf for index in like.tensors)
        found = self.evaluated(rule, path, like) or {} if is_stale else found
        if not self.listings:
            return found
        return {
            k: ByLeaf(self._listed(x.values)) if isinstance(x, ByLeaf) else x
            for k, x in found.items()
        }

    def labels(self, stage: Any, labels: Any, like: Any) -> dict[int, Any]:
        key = id(labels), like.count  # torch 2.9 cannot compile the hash of an object
        self._labels[key] = labels.of(like, self._labels.get(key))
        return self._labels[key]

    # Computing

    def call_apply(self, rule: Any, given: dict[str, Any]) -> tuple[Any, set[str]]:
        key = rule.formula.key_for(given)
        recording = None if key is None else rule.formula.recording(key, given)
        if recording is None or recording.barrier:
            return rule.formula.called(given)
        mark_units(given["grads"])
        return recording.play(given), recording.read

    def converted(
        self, formula: Formula, operands: Sequence[Any], key: Any, kinds: Sequence[Kind]
    ) -> list[Tensors]:
        results: list[Present] = [{} for _ in kinds]
        for index in [i for i in operands[0].tensors if all(i in x.tensors for x in operands)]:
            given = [[x.tensors[index]] if x.by_block else _dense(x, index) for x in operands]
            found = stored.converted(formula, given, key, index, kinds)
            for own, tensor in zip(results, found, strict=True):
                own[index] = tensor
        return [operands[0].like(own) for own in results]

    def index_entries(self) -> None:
        pass  # `converted` always does

    # Writing

    def replace_state(self, path: Path, entry: State) -> None:
        self.state = trees.with_entry(self.state, path, entry) if path else entry

    def write_fields(self, path: Path, news: dict[str, Tensor], keep: Flag) -> None:
        olds = trees.at(self.state, path)
        self.differentiates |= any(map(needs_grad, news.values()))
        if news:
            self.replace_state(
                path, {**olds, **{k: entry_if(keep, x, olds[k]) for k, x in news.items()}}
            )

    def store(self, path: Path, value: Any, presence: Presence, is_a_moment: bool = True) -> None:
        tree = trees.at(self.state, path)
        flat = trees.flatten(tree)
        olds = self._listed({index: flat[index] for index in value.tensors})
        is_narrow = any(getattr(old, "itemsize", 4) < 4 for old in olds.values())
        news = value.tensors if is_narrow else value.wide()
        for index in [index for index, new in news.items() if new.shape != olds[index].shape]:
            raise ValueError(
                f"apply returned {path[-1]!r} for {self._given.name(index)} with shape "
                f"{tuple(news[index].shape)}, but init gave it {tuple(flat[index].shape)}; a state "
                f"keeps its shapes."
            )
        self.differentiates |= value.has_slopes()
        chosen = selected(news, olds, presence, value.leaves)
        for index, new in self._unless_patched(path, flat, chosen).items():
            flat[index] = new if new is flat[index] else self._unshared(new)
            self.held[flat[index]] = None
        self.replace_state(path, trees.rebuild(tree, flat))
        self.moments += [path] * is_a_moment

    def _unless_patched(self, path: Path | None, tables: list[Any], news: Present) -> Present:
        """Notes the new tensors that have only some rows as patches, and returns the others."""
        for index, listing in self.listings.items():
            if index in news:
                self.patches.append(Patch(path, index, tables[index], listing, news[index]))
        return {index: new for index, new in news.items() if index not in self.listings}

    def undoing(self, path: Path) -> Callable[[Flag], None]:
        since = len(self.patches)

        def undo(keep: Flag) -> None:
            keep = self.known(keep) if isinstance(keep, Tensor) else keep
            self.patches[since:] = [patch.only_if(keep) for patch in self.patches[since:]]
            self.replace_state(
                path, state_if(keep, trees.at(self.state, path), self.state_at(path))
            )

        return undo

    def write_params(self, value: Any, presence: Presence) -> None:
        self.differentiates |= value.has_slopes()
        flat = self._given.origin.flat_params()
        news = {
            index: x for index, x in value.tensors.items() if index not in self._given.elsewhere()
        }
        olds = self._listed({index: flat[index] for index in news})
        self.results = self._unless_patched(
            None, flat, selected(news, olds, presence, value.leaves)
        )

    def write_updates(self, value: Any, presence: Presence, output: Output) -> None:
        self.differentiates |= value.has_slopes()
        news = value.rounded().tensors
        olds = self._given.tensors
        alike = {i: x for i, x in news.items() if i in olds and form_of(x) == form_of(olds[i])}
        self.results = {**news, **selected(alike, olds, presence, value.leaves)}


def _dense(value: Tensors, index: int) -> Tensor:
    """A leaf in its own dtype, unless it is sparse or partial."""
    leaf = value.tensors[index]
    is_odd = leaf.layout != torch.strided or shards.is_partial(leaf)
    return value.wide()[index] if is_odd else leaf
