"""The leaves as they pass down a chain that is being traced. They do what `Leaves` would."""

from __future__ import annotations

import copy
from collections.abc import Callable
from numbers import Real
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from gradrail._backends.norm import Factor, Norm, PlainNorm, shrunk, summary
from gradrail._backends.per_leaf import Shrunk
from gradrail._backends.rounding import round_inward
from gradrail._base.checks import real
from gradrail._base.devices import CPU
from gradrail._base.numbers import INF, Flag, Number, as_flag, as_tensor, detached, where
from gradrail._program.entries import Entry, LeafSet, Single, leaf_set, members
from gradrail._program.program import UPDATES, Reduction, UnfitError
from gradrail._tensors.arithmetic import ByUnit
from gradrail._tensors.call import Settings
from gradrail._tensors.operations import Operations, Scope, checked_flag, checked_scope
from gradrail._tracing.inputs import DeclinedError, LeafValues
from gradrail._tracing.link import Link, both

NEEDS_A_COLLECTIVE = "it needs a collective"


class Traced(Operations):
    """One entry that stands for those of a set of leaves.

    Attributes:
        keep: Whether the step is kept so far.
    """

    device = CPU

    def __init__(self, link: Link, leaves: LeafSet, entry: Entry) -> None:
        self.link = link
        self.leaves = leaves
        self.entry = entry
        self.keep: Flag = True
        self.settings = Settings()
        self.factor: Factor | None = None  # so that a later norm needs no pass of its own
        self.is_wide = False  # whether they are yet to be rounded to the gradients' dtypes
        self.are_updates = False
        self._norms: dict[tuple[str, float], Norm] = {}

    def __len__(self) -> int:
        return self.link.program.count

    # Looking

    def present(self) -> Tensor:
        return self.link.present(self.leaves)

    def sizes(self) -> Tensor:
        self._require_one_rank()
        self.link.program.splits_complex = False
        return self.link.within(self.leaves, self.link.program.sizes, 0.0)

    def norm(self, per: Scope = "tree", *, detach: bool = False) -> Number:
        value = self._norm(per).value
        return detached(value) if detach else value

    def is_finite(self, per: Scope = "tree") -> Flag:
        return self._norm(per).finite

    def _norm(self, per: Scope) -> Norm:
        norm = self._norm_before_the_factor(per)
        return norm if self.factor is None else norm.after(self.factor)

    def _norm_before_the_factor(self, per: Scope) -> Norm:
        if self.is_wide:
            self.settle()
        p = self.settings.norm_type
        if (per, p) not in self._norms:
            self.link.program.splits_complex &= p == 2
            parts = self._measured("norm", checked_scope(per), self.entry, p)
            self._norms[per, p] = (
                Norm(parts[0], parts[1], p) if parts[1:] else PlainNorm(parts[0], p)
            )
        norm = self._norms[per, p]
        return norm.or_one(as_flag(self.keep, CPU)) if self._may_meet_a_skip() else norm

    def _may_meet_a_skip(self) -> bool:
        """Whether a user's rule runs on a skipped step too, as on a device. NaN could trip it."""
        is_a_users = not self.settings.python_numbers
        return is_a_users and isinstance(self.keep, Tensor) and not self.link.target.on_host

    def _reduced(self, operation: str, per: Scope) -> Any:
        if operation != "mean":
            (value,) = self._measured(operation, per, self.wide())
            return where(self.keep, value, 1.0) if self._may_meet_a_skip() else value
        if per == "unit":
            ones = self._node("fill", self.link.program.single(1.0))
            sizes = self._measured("sum", per, ones)[0]
        else:
            sizes = self.sizes().sum() if per == "tree" else self.sizes()
        return self._reduced("sum", per) / sizes.clamp(min=1)

    def _measured(self, operation: str, per: str, entry: Entry, p: float = 2.0) -> list[Any]:
        if self.link.may_ask_ranks and (operation, per) == ("norm", "tree") and self._is_as_given():
            return self.link.norm_across_ranks(p)
        self._require_one_rank()
        if per == "unit":
            self.link.with_units()
        program = self.link.program
        # The exact factor of a norm in two parts takes twenty operations.
        is_plain = operation == "norm" and self.link.target.is_stepwise and p in (1, 2, INF)
        is_plain = is_plain and not any(torch.float64 in own for own in program.dtypes)
        return program.reduce(Reduction(operation, per, self.leaves, entry, p, is_plain))

    def _is_as_given(self) -> bool:
        """Whether these are all of the call's updates, unchanged and not yet skipped."""
        program = self.link.program
        is_everything = self.leaves == (1 << program.count) - 1
        return (
            is_everything and self.entry is program.load(UPDATES) and program.tape.condition is None
        )

    def _require_one_rank(self) -> None:
        if self.link.across_ranks:
            raise UnfitError(NEEDS_A_COLLECTIVE)

    # Changing

    def shrink_to_(self, limit: Number, per: Scope = "tree", *, detach: bool = False) -> Shrunk:
        limit = limit if isinstance(limit, Tensor) else real("limit", limit)
        if detach and self.link.is_pure:
            self._apply_factor()  # which keeps its own derivative
        norm = self._norm_before_the_factor(per)
        if detach and self.link.is_pure:
            norm = Norm(detached(norm.magnitude), detached(norm.total), norm.p)
            limit = detached(limit)
        norm, own, self.factor = shrunk(norm, self.factor, limit)
        value = detached(norm.value)
        if per == "tree":
            return value, detached(own.value), own.clipped, norm.finite
        self._apply_factor(per)
        with self.link.summarizing():
            return value, *summary(norm, own, CPU)

    def keep_if_(self, condition: Flag) -> None:
        condition = checked_flag(condition)
        self.keep = both(self.keep, True if condition is True else as_flag(condition, CPU))

    def clamp_(self, low: Number, high: Number) -> Flag:
        program = self.link.program
        program.ignores_zeros = False
        self.settle()
        choices = []
        for dtype in dict.fromkeys(program.rounded_to[i] for i in members(self.leaves)):
            own = leaf_set(i for i in members(self.leaves) if program.rounded_to[i] == dtype)
            bounds = map(program.single, round_inward(low, high, dtype))
            choices.append((own, self._node("hold", self.entry, *bounds)))
        self._take(program.graph.either(choices))
        return self._measured("outside", "tree", self.entry)[0] > 0

    def map_(self, function: Callable[[Any], Any]) -> Traced:
        program = self.link.program
        program.splits_complex = program.ignores_zeros = False
        had_arithmetic = self.link.has_arithmetic
        self.settle()
        self._take(function(self.like(self.entry)).entry)
        self.link.has_arithmetic = had_arithmetic
        return self

    # Arithmetic

    def zeros(self) -> Traced:
        return self.like(self._node("fill", self.link.program.single(0.0)))

    def full(self, value: float) -> Tensor:
        dtype = torch.float64 if isinstance(value, float) else None
        return torch.full((len(self),), value, dtype=dtype, device=CPU)

    def _entrywise(self, operation: str, *given: Any) -> Traced:
        self.link.has_arithmetic = True
        if operation in ("add", "mul") and not isinstance(given[0], Traced):
            given = given[::-1]
        leaves = self.leaves
        for operand in given:
            leaves &= operand.leaves if isinstance(operand, Traced) else leaves
        if operation == "sub" and not isinstance(given[1], Traced):
            operation, given = "add", (given[0], _negated(given[1]))
        entry = self._node(operation, *map(self._operand, given))
        if operation == "mul" and isinstance(given[1], LeafValues):
            graph = self.link.program.graph
            zeros = given[1].zeros
            entry = graph.either([(leaves & ~zeros, entry), (leaves & zeros, graph.zero)])
        return self.like(entry, leaves)

    def _operand(self, given: Any) -> Entry | Single:
        program = self.link.program
        if isinstance(given, Traced):
            return given.wide()
        if isinstance(given, (Real, np.bool_)):
            return program.single(float(given))
        if isinstance(given, ByUnit):
            return program.single(given.vector, "unit", self.leaves)
        vector = given.vector if isinstance(given, LeafValues) else given
        if not (isinstance(vector, Tensor) and vector.shape in ((), (len(self),))):
            raise DeclinedError  # so that `Leaves` take it, or say what is wrong with it
        return program.single(vector, "leaf")

    def _along(self, operation: str, axis: int) -> NoReturn:
        raise UnfitError("it reduces along an axis")

    def _random(self, distribution: str, seed: Any, step: Any) -> NoReturn:
        raise UnfitError("it draws random entries")

    def map_whole(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnfitError("it uses map_whole")

    # For the stages

    def like(self, entry: Entry, leaves: LeafSet | None = None) -> Traced:
        """Other entries of these leaves."""
        other = Traced(self.link, self.leaves if leaves is None else leaves, entry)
        other.settings = self.settings
        return other

    def part(self, leaves: LeafSet) -> Traced:
        """Some of these leaves, with what is pending on them."""
        part = copy.copy(self)
        part.leaves = leaves
        part._norms = dict(self._norms) if leaves == self.leaves else {}
        return part

    def drop(self, frozen: LeafSet) -> None:
        if self.leaves & frozen:
            self.leaves &= ~frozen
            self._norms = {}

    def join(self, parts: list[Traced]) -> None:
        self._take(self.link.program.graph.either((x.leaves, x.wide()) for x in parts))
        self.leaves = sum(part.leaves for part in parts)
        self.factor = None
        self.is_wide = any(part.is_wide for part in parts)

    def become(self, result: Traced) -> None:
        """Takes what a rule returned."""
        self._take(result.wide())
        self.leaves &= result.leaves
        self.factor = None
        self.is_wide = True
        self.keep = both(self.keep, result.keep)

    def wide(self) -> Entry:
        """The true entries, which are not rounded on the way."""
        self._apply_factor()
        return self.entry

    def settle(self) -> None:
        """Rounds the entries as if they were written to the gradients."""
        self._apply_factor()
        if self.is_wide:
            self._take(self._node("narrow", self.entry))
            self.is_wide = False

    def end_skip(self, outer: Flag) -> None:
        """Turns a skip into zeros where its guard's reach ends, leaving the `outer` one pending."""
        if self.keep is not outer:
            self.link.keeps.append(self.keep)
            self._take(self._node("kept", self.wide(), self.link.program.single(self.keep)))
            self.keep = outer
        self.link.program.tape.condition = self.link.program.condition_of(self.keep)

    def enter(self, settings: Settings) -> None:
        """Starts a stage, whose calls are needless if the step has been skipped before it."""
        self.settings = settings
        self.link.seen |= self.leaves
        self.link.program.tape.condition = self.link.program.condition_of(self.keep)

    def _apply_factor(self, per: str = "tree") -> None:
        factor, self.factor = self.factor, None
        if factor is None:
            return
        halves = [
            self.link.program.single(x, per, self.leaves) for x in (factor.first, factor.second)
        ]
        self._take(self._node("scale", self.entry, *halves))
        with self.link.summarizing():
            self.link.changes[self.entry] = as_flag(factor.clipped, CPU).any()
        self.is_wide = self.are_updates

    def _node(self, operation: str, *operands: Entry | Single) -> Entry:
        return self.link.program.graph.entry(operation, *operands)

    def _take(self, entry: Entry) -> None:
        self.entry = entry
        self._norms = {}


def _negated(operand: Any) -> Any:
    if isinstance(operand, ByUnit):
        return ByUnit(-operand.vector)
    if not isinstance(operand, (Real, Tensor, LeafValues)):
        raise DeclinedError
    return -as_tensor(operand, CPU) if isinstance(operand, Tensor) else -operand
