"""A value whose operations are added to a program."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from numbers import Real
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from gradrail._base.devices import CPU, is_host
from gradrail._base.numbers import INF, Flag, Number, as_flag, as_tensor
from gradrail._base.torch_internals import require
from gradrail._program.axes import Shapes, only
from gradrail._program.entries import Entry, LeafSet, Single, leaf_set, members, reachable
from gradrail._program.parts import is_made
from gradrail._program.program import UPDATES, Reduction, UnfitError
from gradrail._targets.norm import Factor, Norm, Per, PlainNorm, in_range, summary
from gradrail._targets.rounding import round_inward
from gradrail._tensors.arithmetic import ByUnit
from gradrail._tensors.origin import Settings
from gradrail._tensors.value import Form, TreeValue
from gradrail._tracing.inputs import DeclinedError, LeafValues
from gradrail._tracing.link import Link


class Traced(TreeValue):
    """One node of a program's graph, which stands for the entries of a set of leaves.

    Attributes:
        are_updates: Whether it is rounded to the gradients' dtypes before it is measured.
        is_rounded: Whether that would change nothing.
    """

    device = CPU

    def __init__(
        self,
        link: Link,
        leaves: LeafSet,
        entry: Entry,
        are_updates: bool = False,
        is_rounded: bool = False,
    ) -> None:
        self.link = link
        self.count = link.program.count
        self.leaves = leaves
        self.entry = entry
        self.are_updates = are_updates
        self.is_rounded = is_rounded
        self.norms = {}
        self.masked_norms = {}
        self._rounded: Traced | None = None

    def like(self, entry: Entry) -> Traced:
        """Other entries for these leaves, which are no updates."""
        return Traced(self.link, self.leaves, entry)

    def _replaced(self, entry: Entry, is_rounded: bool) -> Traced:
        return Traced(self.link, self.leaves, entry, self.are_updates, is_rounded)

    def _node(self, operation: str, *operands: Entry | Single) -> Entry:
        return self._as_grad_mode_says(self.link.program.graph.entry(operation, *operands))

    def _as_grad_mode_says(self, entry: Entry) -> Entry:
        return self.link.program.graph.entry("detach", entry) if self._is_under_no_grad() else entry

    def _is_under_no_grad(self) -> bool:
        return self.link.is_pure and not torch.is_grad_enabled()

    def spans_ranks(self) -> bool:
        return self.link.across_ranks or self.link.call.has_group

    # Leaves

    def part(self, leaves: LeafSet) -> Traced:
        return Traced(
            self.link, self.leaves & leaves, self.entry, self.are_updates, self.is_rounded
        )

    def joined(self, parts: Sequence[Traced]) -> Traced:
        entry = self.link.program.graph.either((part.leaves, part.entry) for part in parts)
        leaves = sum(part.leaves for part in parts)
        is_rounded = all(part.is_rounded for part in parts)
        return Traced(self.link, leaves, entry, self.are_updates, is_rounded)

    def as_updates(self, gradients: Traced) -> Traced:
        return Traced(self.link, self.leaves & gradients.leaves, self.entry, True)

    def unrounded(self) -> Traced:
        program = self.link.program
        program.rounded_to = [torch.promote_types(x, torch.float32) for x in program.rounded_to]
        self.link.is_unrounded = self.link.has_arithmetic = True
        return self

    def completed(self, others: Traced, dtypes: list[Any]) -> Traced:
        # A kernel visits only the leaves that have a gradient.
        require(self.within(others.leaves, self.link.program.present, True).all(), "a leaf is None")
        return self

    def listed(self) -> Traced:
        """These updates in the rows that a sparse gradient lists, and 0 in the others."""
        return self._replaced(self.link.program.graph.entry("listed", self.entry), self.is_rounded)

    # Vectors with a value for each leaf

    def within(self, leaves: LeafSet, inside: Any, outside: Any) -> Any:
        return self.link.within(leaves, inside, outside)

    def present(self) -> Tensor:
        return self.link.present(self.leaves)

    def sizes(self, settings: Settings) -> Tensor:
        self._require_one_rank("leaf", settings)
        self.link.program.splits_complex = False
        self.link.program.sized |= 0 if self.link.is_lazy else self.leaves
        return self.within(self.leaves, self.link.program.sizes, 0.0)

    def is_double(self) -> Flag:
        dtypes = self.link.program.rounded_to
        doubles = leaf_set(i for i in members(self.leaves) if dtypes[i] == torch.float64)
        return self.link.present(doubles).any() if doubles else False

    # Entries

    def elementwise(
        self, operation: str, operands: Sequence[Any], scopes: Collection[str] = ()
    ) -> Traced:
        graph = self.link.program.graph
        self.link.has_arithmetic = True
        is_unmarked = "unit" in scopes and "marked" not in scopes
        given = [self._marked(x) for x in operands] if is_unmarked else list(operands)
        if operation in ("add", "mul") and not isinstance(given[0], Traced):
            given.reverse()
        leaves = self.leaves
        for operand in given:
            leaves &= operand.leaves if isinstance(operand, Traced) else leaves
        if operation == "sub" and not isinstance(given[1], Traced):
            operation, given = "add", [given[0], _negated(given[1])]
        nodes = list(map(self._operand, given))
        if not any(isinstance(node, Entry) for node in nodes):
            nodes[0] = self._node("fill", nodes[0])
        entry = self._node(operation, *nodes)
        if operation == "mul" and isinstance(given[1], LeafValues):
            zeros = given[1].zeros
            entry = graph.either([(leaves & ~zeros, entry), (leaves & zeros, graph.zero)])
        return Traced(self.link, leaves, entry)

    def _marked(self, given: Any) -> Any:
        """A vector for the units as such, where its length alone must tell."""
        units = self.link.program.length_of("unit", self.leaves)
        if not isinstance(given, Tensor) or given.shape != units:
            return given
        if units == (self.count,):
            raise DeclinedError  # so that `Tensors` say which it is, or that they cannot
        return ByUnit(given)

    def _operand(self, given: Any) -> Entry | Single:
        program = self.link.program
        if isinstance(given, Traced):
            return given.entry
        if isinstance(given, (Real, np.bool_)):
            return program.single(float(given))
        if isinstance(given, ByUnit):
            return program.single(given.vector, "unit", self.leaves)
        vector = given.vector if isinstance(given, LeafValues) else given
        if not (isinstance(vector, Tensor) and vector.shape in ((), (self.count,))):
            raise DeclinedError  # so that `Tensors` take it, or say what is wrong with it
        return program.single(vector, "leaf")

    def zeros(self) -> Traced:
        return self.like(self._node("fill", self.link.program.single(0.0)))

    def kept(self, flag: Flag, filler: float = 0.0) -> Traced:
        if flag is True:
            return self
        program = self.link.program
        single = program.single(as_flag(flag, CPU), "leaf")
        if single.per == "tree" and not filler:
            return self._replaced(self._node("kept", self.entry, single), self.is_rounded)
        otherwise = program.single(filler) if filler else program.graph.zero
        return self._replaced(self._node("where", single, self.entry, otherwise), self.is_rounded)

    def rounded(self) -> Traced:
        if self.is_rounded or not self.are_updates:
            return self
        if self._rounded is None:
            self._rounded = self._replaced(
                self.link.program.graph.entry("narrow", self.entry), True
            )
        return self._rounded

    def scaled(self, factor: Factor, per: Per, settings: Settings) -> Traced:
        link = self.link
        halves = [link.program.single(x, per, self.leaves) for x in (factor.first, factor.second)]
        result = self._replaced(self._node("scale", self.entry, *halves), False)
        with link.summarizing():
            link.changes[result.entry] = as_flag(factor.clipped, CPU).any()
        if per == "tree" and not self._is_under_no_grad():
            result.scaling = self, factor
        return result

    def clamped(self, low: Number, high: Number) -> tuple[Traced, Flag]:
        program = self.link.program
        program.takes_sparse &= self.link.is_lazy
        entry = self.rounded().entry
        choices = []
        for dtype in dict.fromkeys(program.rounded_to[i] for i in members(self.leaves)):
            own = leaf_set(i for i in members(self.leaves) if program.rounded_to[i] == dtype)
            bounds = map(program.single, round_inward(low, high, dtype))
            choices.append((own, program.graph.entry("hold", entry, *bounds)))
        result = self._replaced(program.graph.either(choices), True)
        is_outside = result._reduction("outside", "tree", Settings())[0] > 0
        return result._replaced(self._as_grad_mode_says(result.entry), True), is_outside

    def mapped(self, function: Callable[[Any], Any]) -> Traced:
        program = self.link.program
        program.splits_complex = False
        program.takes_sparse &= self.link.is_lazy
        return self._replaced(function(self.like(self.rounded().entry)).entry, False)

    # Reductions

    def measured(self, per: Per, settings: Settings, with_slope: bool) -> Norm:
        p = settings.norm_type
        key = per, p, settings.process_group if per == "tree" else None
        if key not in self.norms:
            self.link.program.splits_complex &= p == 2
            parts = self._asked_of_ranks(per, settings) or self._reduction("norm", per, settings)
            # On the host a tiny factor is split all the same, since its second half costs no pass.
            plain = in_range if is_host(self.link.target.device) else PlainNorm
            self.norms[key] = Norm(parts[0], parts[1], p) if parts[1:] else plain(parts[0], p)
        return self.norms[key]

    def _asked_of_ranks(self, per: Per, settings: Settings) -> list[Any] | None:
        ask = self.link.ask_ranks
        is_shared = self.link.across_ranks or settings.process_group is not None
        return ask(self, settings) if ask and is_shared and per == "tree" else None

    def reduced(self, operation: str, per: Per, settings: Settings) -> Tensor:
        if operation != "mean":
            (value,) = self._reduction(operation, per, settings)
            return self.link.program.tape.as_grad_mode_says(value)
        if per == "unit":
            ones = self.like(self._node("fill", self.link.program.single(1.0)))
            sizes = ones.reduced("sum", per, settings)
        else:
            sizes = self.sizes(settings).sum() if per == "tree" else self.sizes(settings)
        return self.reduced("sum", per, settings) / sizes.clamp(min=1)

    def _reduction(self, operation: str, per: Per, settings: Settings) -> list[Any]:
        self._require_one_rank(per, settings)
        if per != "leaf" and is_made(self.link.program, self.entry):
            raise UnfitError("it waits for map_whole to finish on every leaf")
        if per == "unit":
            self.link.with_units()
        program = self.link.program
        p = settings.norm_type if operation == "norm" else 2.0
        # The exact factor of a norm in two parts takes twenty operations.
        is_plain = operation == "norm" and self.link.target.is_stepwise and p in (1, 2, INF)
        is_plain = is_plain and not any(torch.float64 in own for own in program.dtypes)
        return program.reduce(
            Reduction(operation, per, self.leaves, self.entry, p, is_plain, self.link.is_lazy)
        )

    def _require_one_rank(self, per: Per, settings: Settings) -> None:
        if self.link.across_ranks or (per == "tree" and settings.process_group is not None):
            raise UnfitError("it needs a collective")

    def summary(self, norm: Norm, factor: Factor, per: Per) -> tuple[Number, Flag, Flag]:
        with self.link.summarizing():
            return summary(norm, factor, CPU)

    # Other shapes

    @property
    def shapes(self) -> Shapes:
        """Those of its tensors."""
        return only(self.link.shapes(), self.leaves)

    def forms(self) -> dict[int, Form]:
        return self.link.forms(self.leaves)

    def follows_the_gradients(self) -> bool:
        return self.link.program.load(UPDATES) in reachable([self.entry])

    def map_whole(
        self, job: Any, others: Sequence[Any], settings: Settings
    ) -> tuple[list[Traced], bool]:
        return self.link.reshaping.map_whole(job, [self, *others])

    def along(self, operation: str, axis: int, settings: Settings) -> Traced:
        return self.link.reshaping.along(self, operation, axis)

    # What no program can hold

    def items(self) -> NoReturn:
        raise UnfitError("it uses items")

    def name(self, index: int) -> NoReturn:
        raise UnfitError("it uses name")

    def random(self, *args: Any) -> NoReturn:
        raise UnfitError("it draws random elements")


def _negated(operand: Any) -> Any:
    if isinstance(operand, ByUnit):
        return ByUnit(-operand.vector)
    if not isinstance(operand, (Real, Tensor, LeafValues)):
        raise DeclinedError
    return -as_tensor(operand, CPU) if isinstance(operand, Tensor) else -operand
