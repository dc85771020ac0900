"""A tree of tensors as one immutable value, which is either computed or traced."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, ItemsView, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gradrail._base.numbers import Flag, Number
from gradrail._program.entries import LeafSet
from gradrail._targets.norm import Factor, Norm, Per
from gradrail._tensors.origin import Settings

Self = TypeVar("Self", bound="TreeValue")


class Form(NamedTuple):
    """That of a tensor as arithmetic takes it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class TreeValue(ABC):
    """The primitives that the stages are written in. `Tensors` runs them, `Traced` records them.

    Updates are values too. They differ from others only in that they are rounded to the gradients'
    dtypes before they are measured or clamped.

    Attributes:
        count: The number of leaves in the tree, `None` included.
        leaves: Those that no partition or freeze has taken away, whether or not they are `None`.
        scaling: For the result of `scaled` by one factor, the value that was scaled and the factor.
        norms: Those that have been measured. Ranks rely on that to make the same collectives.
        masked_norms: Likewise with zeros for the leaves that are withheld.
    """

    norms: dict[Any, Norm]
    masked_norms: dict[Any, Norm]
    count: int
    leaves: LeafSet
    scaling: tuple[Any, Factor] | None = None

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """Where its norms are."""

    @abstractmethod
    def spans_ranks(self) -> bool:
        """Whether other ranks hold some of the gradients."""

    # Leaves

    @abstractmethod
    def part(self: Self, leaves: LeafSet) -> Self:
        """The same tree, with `None` for all but some leaves."""

    @abstractmethod
    def joined(self: Self, parts: Sequence[Self]) -> Self:
        """The same tree with the leaves of some disjoint parts, and no others."""

    @abstractmethod
    def as_updates(self: Self, gradients: Self) -> Self:
        """This value as what a stage makes of some gradients, whose dtypes it is to end in."""

    @abstractmethod
    def unrounded(self: Self) -> Self:
        """These updates, which from now on are never rounded to less than float32."""

    @abstractmethod
    def completed(self: Self, others: Self, dtypes: list[Any]) -> Self:
        """These updates with zeros for the leaves that only `others` has.

        Args:
            dtypes: For each leaf, a tensor in the dtype of its gradient.
        """

    # Vectors with a value for each leaf

    @abstractmethod
    def within(self, leaves: LeafSet, inside: Any, outside: Any) -> Any:
        """A scalar or vector for some leaves, and another for the rest."""

    @abstractmethod
    def present(self) -> Tensor:
        """Whether each leaf is not `None`."""

    @abstractmethod
    def sizes(self, settings: Settings) -> Tensor:
        """The number of entries in each."""

    @abstractmethod
    def is_double(self) -> Flag:
        """Whether the gradient of any leaf that is present is in float64."""

    # Entries

    @abstractmethod
    def elementwise(
        self: Self, operation: str, operands: Sequence[Any], scopes: Collection[str] = ()
    ) -> Self:
        """An operation of the table. This value is an operand, or else only gives the tree.

        Args:
            scopes: Which of `"leaf"` and `"unit"` the rule has been given vectors for.
        """

    @abstractmethod
    def zeros(self: Self) -> Self:
        """Zeros in float32 at least."""

    @abstractmethod
    def kept(self: Self, flag: Flag, filler: float = 0.0) -> Self:
        """The entries if a flag holds, and otherwise `filler`. A vector has one for each leaf."""

    @abstractmethod
    def rounded(self: Self) -> Self:
        """Updates as they would be if they were written over the gradients."""

    @abstractmethod
    def scaled(self: Self, factor: Factor, per: Per, settings: Settings) -> Self:
        """The entries times one factor, or times one for each leaf or unit."""

    @abstractmethod
    def clamped(self: Self, low: Number, high: Number) -> tuple[Self, Flag]:
        """The entries within bounds that are rounded inward, and whether any was outside."""

    @abstractmethod
    def mapped(self: Self, function: Callable[[Any], Any]) -> Self:
        """The results of an elementwise function of the stored entries, in their own dtypes."""

    # Reductions

    @abstractmethod
    def measured(self, per: Per, settings: Settings, with_slope: bool) -> Norm:
        """The norm of the entries as they are. It is measured once, however often it is asked."""

    @abstractmethod
    def reduced(self, operation: str, per: Per, settings: Settings) -> Tensor:
        """The sum, mean, max or min of the tree, of each leaf or of each unit."""

    @abstractmethod
    def summary(self, norm: Norm, factor: Factor, per: Per) -> tuple[Number, Flag, Flag]:
        """Of all the rows: the smallest factor, whether any clips, and whether all are finite."""

    def before_scaling(self: Self) -> tuple[Self, Factor | None]:
        """A value whose norms give this one's, and the factor between the two if there is one.

        So a clip after a clip needs no pass of its own. Ranks do without that, since each must make
        the same collectives whichever of its stages are fused.
        """
        if self.scaling is None or self.spans_ranks():
            return self.rounded(), None
        return self.scaling

    # Other shapes

    @abstractmethod
    def forms(self) -> dict[int, Form]:
        """That of each leaf for which it is known."""

    @abstractmethod
    def along(self: Self, operation: str, axis: int, settings: Settings) -> Self:
        """A reduction along one axis of each leaf."""

    @abstractmethod
    def map_whole(
        self: Self, job: Any, others: Sequence[Any], settings: Settings
    ) -> tuple[list[Self], bool]:
        """The results of a `Job`, and whether its function returns them as a tuple."""

    # What no program can hold

    @abstractmethod
    def items(self) -> ItemsView[int, Tensor]:
        """The index and tensor of each leaf that is not `None`."""

    @abstractmethod
    def name(self, index: int) -> str:
        """How an error should refer to a leaf."""

    @abstractmethod
    def random(self: Self, distribution: str, seed: Any, step: Any, settings: Settings) -> Self:
        """Random entries in the same shapes."""
