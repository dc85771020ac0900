"""Runs a program as torch's multi-tensor operations, where there is no Triton."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from gradrail._base.numbers import INF, peak
from gradrail._base.torch_internals import foreach, increment_versions
from gradrail._base.trees import Tree
from gradrail._program.classes import Sink, Work
from gradrail._program.entries import LeafSet
from gradrail._program.known import Known
from gradrail._program.passes import Pass
from gradrail._program.program import Program, Reduction
from gradrail._targets.device_kernel import DeviceKernel, Taken
from gradrail._targets.foreach.entries import Entries, write_in_place
from gradrail._targets.foreach.lists import leaf_norms
from gradrail._targets.foreach.parts import Part, gather
from gradrail._targets.foreach.values import Copies, Values, copied_by
from gradrail._targets.norm import Norm, PlainNorm, joined

_MOST_FORMS = 8


class ForeachKernel(DeviceKernel):
    """Each call on single values is one of torch's, and each entry a list of tensors.

    Args:
        may_read: Whether it may look at single values, to leave out needless work.
    """

    def __init__(
        self,
        program: Program,
        leaves: LeafSet,
        params_are_constant: bool,
        may_read: bool,
    ) -> None:
        super().__init__(program, leaves, params_are_constant)
        self._may_look = may_read
        numbers = [index for index in program.inputs if index not in program.on_device]
        self._on_host = Known(self.known.rest, [*self.known.indices, *numbers])
        passes = [step for step in self.steps if isinstance(step, Pass)]
        self._works = {id(x): [Work(program, x, own) for own in self.classes] for x in passes}
        calls = [step for step in self.steps if not isinstance(step, Pass)]
        self._sources = {id(call): copied_by(call, self) for call in calls}
        self._known_at = functools.lru_cache(_MOST_FORMS)(self.known_values)
        self._copies = Copies(program.device)

    def is_on_the_host(self, index: int) -> bool:
        return index in self._on_host.indices

    @torch.no_grad()
    def _take(
        self, trees: list[Tree], fields: list[Tensor], inputs: list[Any], overwrites: bool
    ) -> Any:
        found = gather(self, trees)
        if not isinstance(found, tuple):
            return found
        sizes, parts = found
        known, holds = self._known_at(sizes)
        values = Values(self, known, self._on_host, self._copies, fields, inputs, self._may_look)
        if not (holds and values.are_possible):
            return None
        for step in self._on_host.rest:
            if isinstance(step, Pass):
                self._sweep(step, parts, values)
            elif not values.make(step, self._sources[id(step)]):
                return None
        return Taken(values.next_fields(overwrites), values.exports())

    def _sweep(self, step: Pass, parts: list[Part], values: Values) -> None:
        works = self._works[id(step)]
        measured: dict[Any, Any] = {}
        for number, call in enumerate(step.reductions):
            shares = []
            for work, whole in zip(works, parts, strict=True):
                if work.accumulators[number] >= 0 and whole.indices:
                    sink = work.sinks[work.accumulators[number]]
                    key = work, sink.operation, sink.entry, sink.target
                    if key not in measured:
                        measured[key] = _measured(sink, whole, values)
                    shares += measured[key]
            values.set(call.results, _joined(call.function, shares, self.program))
        for work, whole in zip(works, parts, strict=True):
            stores = [x for x in work.sinks if x.operation == "store"]
            stores = [x for x in stores if values.flag(x.condition) is not False]
            rest = list(stores) if whole.indices else []
            # Where nothing else reads the slot, a clip needs no parts.
            is_simple = all(x.entry.operation == "zero" for x in rest[1:])
            while rest and is_simple and write_in_place(whole, values, rest[0]):
                rest.pop(0)
            for part in whole.cut(may_cut_leaves=True) if rest else ():
                Entries(part, values, [x.entry for x in rest]).write(rest)
            increment_versions([x for store in stores for x in whole.slots[store.target]])


def _measured(sink: Sink, whole: Part, values: Values) -> list[tuple[list[int], Any]]:
    """Some of a class's leaves at a time, with a vector of their norms, sums or maxima."""
    if sink.operation == "outside":
        return [([], _outside(sink, whole, values).double().reshape(1))]
    if sink.entry.operation == "load":
        return [(whole.indices, _by_leaf(sink, whole.slots[sink.entry.detail]))]
    return [
        (part.indices, _by_leaf(sink, Entries(part, values, [sink.entry]).take(sink.entry).tensors))
        for part in whole.cut(may_cut_leaves=False)
    ]


def _outside(sink: Sink, whole: Part, values: Values) -> Tensor:
    """Whether a `hold` changes any entry."""
    source, *bounds = sink.entry.operands
    low, high = (values.number(bound.value) for bound in bounds)
    if source.operation == "load" and high is not None and low == -high:
        return (leaf_norms(whole.slots[source.detail], INF).value > high).any()
    low, high = (values.tensor(bound.value) for bound in bounds)
    found = []
    for part in whole.cut(may_cut_leaves=True):
        entries = torch.cat(Entries(part, values, [source]).take(source).tensors)
        found.append(((entries < low) | (entries > high)).any())
    return torch.stack(found).any()


def _by_leaf(sink: Sink, tensors: list[Tensor]) -> Any:
    if sink.operation == "norm":
        return leaf_norms(tensors, sink.target)
    if sink.operation == "sum":
        return torch.stack([tensor.sum(dtype=torch.float64) for tensor in tensors])
    return torch.stack(foreach("max")(tensors)).double()


def _joined(reduction: Reduction, shares: list[Any], program: Program) -> list[Tensor]:
    """The results of a reduction. A leaf without entries has had no share in it."""
    indices = [index for own, _ in shares for index in own]
    vectors = [vector for _, vector in shares]
    join = functools.partial(_in_order, program, indices if reduction.per == "leaf" else None)
    if reduction.operation != "norm":
        vector = join(vectors, 0.0)
        if reduction.per == "leaf":
            return [vector]
        return [vector.sum() if reduction.operation == "sum" else peak(vector, 0)]
    if reduction.is_plain:
        norm: Norm = PlainNorm(join([x.value for x in vectors], 0.0), reduction.p)
    else:
        norm = joined(vectors, join, reduction.p)
    norm = norm.pooled() if reduction.per == "tree" else norm
    return [norm.magnitude] if reduction.is_plain else [norm.magnitude, norm.total]


def _in_order(
    program: Program, indices: list[int] | None, vectors: list[Tensor], absent: float
) -> Tensor:
    """Vectors as one. Given the leaf of each of their entries, it has an entry for every leaf."""
    if vectors and indices in (None, list(range(program.count))):
        return vectors[0] if len(vectors) == 1 else torch.cat(vectors)
    filler = torch.full((), absent, dtype=torch.float64, device=program.device)
    found = dict(zip(indices or (), (x for vector in vectors for x in vector), strict=True))
    return torch.stack([found.get(index, filler) for index in range(program.count)])
