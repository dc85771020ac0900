"""What all the leaves of one `update` share, and what each rule asks of them."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from gradrail._base import trees
from gradrail._base.trees import Tree
from gradrail._tensors import shards
from gradrail._tensors.flat_shards import FlatShards
from gradrail._tensors.stochastic import Rounding

FIRST_NORM = "first norm"


class Settings(NamedTuple):
    """The arguments of a `Rule` that say how its leaves are measured and written."""

    backend: str = "auto"
    norm_type: float = 2.0
    process_group: Any = None
    python_numbers: bool = True


# For a rule and the name of one of its hyperparameters: a value from an optimizer's parameter
# groups, and whether that multiplies the rule's own or replaces it.
Overrides: TypeAlias = dict[Any, dict[str, tuple[Any, bool]]]


class Notes:
    """What the stages find out in `init`.

    Attributes:
        positional: The stages whose state holds a list or a vector with an entry for each leaf.
        guarded: The leaves that have met a guard.
        exposed: For those that have met a rule with moments before any guard, its name.
        finished: For the leaves that have met a stage which must come last, its name.
        storage: Within `low_precision`, the leaves that want each format of moments, and the seed.
        dithers: How many tensors so far are to be rounded at random.
        rounded: The leaves whose updates have been fitted to their weights.
        weights: The parameters, if the tree has their gradients' dtypes in place of their own.
    """

    def __init__(self) -> None:
        self.positional: list[Any] = []
        self.guarded: set[int] = set()
        self.exposed: dict[int, str] = {}
        self.finished: dict[int, str] = {}
        self.storage: tuple[Any, int] | None = None
        self.dithers = 0
        self.rounded: set[int] = set()
        self.weights: list[Any] | None = None

    def changed(self, leaves: Collection[int], name: str) -> None:
        """Notes that a stage may change the updates of some leaves, or round them."""
        if not self.rounded.isdisjoint(leaves):
            raise ValueError(
                f"low_precision with weights= must give the updates that the parameters get, but "
                f"{name} comes after it; put that inside low_precision."
            )

    def scaled(self, leaves: Collection[int]) -> None:
        """Notes that some leaves meet a rate, or something else that may scale them."""
        for name in [self.finished[index] for index in leaves if index in self.finished]:
            raise ValueError(
                f"{name} must see the updates that the parameters get, but they are scaled after "
                f"it; put it at the very end of the outermost chain."
            )

    def keep_moments(self, leaves: Collection[int], name: str) -> None:
        """Notes that a stage remembers the gradients of some leaves."""
        self.exposed |= {index: name for index in leaves if index not in self.guarded}

    def guard(self, leaves: Collection[int], name: str) -> None:
        """Notes that a stage may skip the step of some leaves."""
        for earlier in [self.exposed[index] for index in leaves if index in self.exposed]:
            raise ValueError(
                f"{name}() comes after {earlier}, whose moments a bad step has spoiled by then; "
                f"put the guard first in the chain."
            )
        self.guarded.update(leaves)


class Call:
    """The arguments of one `update`.

    Attributes:
        extras: Its further keyword arguments.
        root: What errors call the tree.
        skips_as_none: Whether a skipped step gives `None` leaves in place of zeros.
        waits: Whether the host reads a decision to skip as soon as it is made.
        holds: How many reasons there are not to overwrite the caller's memory yet.
        differentiates: Whether a hyperparameter of any stage needs its derivative.
        has_group: Whether any stage has a `process_group`.
        flat_shards: What FSDP1 or ZeRO has done to the parameters, if anything.
        is_an_optimizers: Whether the parameters are distinct and the updates are their `.grad`,
            which may be clipped but must not be overwritten with anything else.
        names: What errors call the leaves, in place of their paths.
        keeps: The flags of the skips that have ended. A partition adds a list of its parts' lists.
        known: In eager mode, what must not be asked twice at one step: the schedules' values and,
            under `(FIRST_NORM, p)`, a norm of the updates for which the ranks have already met.
        scopes: Each `per` for which the running rule has been given a vector.
        by_leaf: The vectors that `full` has made for it.
        group_weight: Inside an `accumulate`, the total weight of the group that it is passing on.
        overwritable: The caller's tensors that are to end up holding the result, by index.
        rounding, counts: How an optimizer rounds the weights, and the counts that this names.
    """

    notes: Notes  # only in `init`
    rounding: Rounding | None = None
    counts: Sequence[Tensor] = ()
    flat_shards: FlatShards | None = None
    names: list[str] | None = None
    is_an_optimizers = False
    known: dict[Any, Any] | None = None

    def __init__(
        self,
        params: Tree = None,
        inplace: bool = False,
        extras: dict[str, Any] | None = None,
        root: str = "updates",
        overrides: Overrides | None = None,
    ) -> None:
        self.params, self.inplace, self.extras = params, inplace, extras or {}
        self.root, self.skips_as_none, self.overrides = root, False, overrides
        self.waits, self.holds, self.differentiates = False, 0, False
        self.has_group = False
        self.group_weight: Any = None
        self.keeps: list[Any] = []
        self.scopes: set[str] = set()
        self.by_leaf: list[Tensor] = []
        self.overwritable: dict[int, Tensor] = {}
        self._flat_params: list[Any] | None = None
        self._sharded_params: dict[int, Tensor] | None = None if shards.any_in(params) else {}

    def flat_params(self, tree: Tree, count: int) -> list[Any]:
        """The leaves of `params`, which must pair with the `count` leaves of a tree."""
        if self._flat_params is None:
            trees.require_same_keys(tree, self.root, self.params, "params")
            self._flat_params = trees.flatten(self.params)
        if len(self._flat_params) != count:
            raise ValueError(
                f"params has {len(self._flat_params)} leaves but updates has {count}; "
                f"pass trees of the same structure."
            )
        return self._flat_params

    @contextlib.contextmanager
    def with_params(self, flat: list[Any]) -> Iterator[None]:
        """Within it, the rules get other leaves as the parameters."""
        own = self.params, self._flat_params
        self.params, self._flat_params = trees.rebuild(self.params, flat), flat
        try:
            yield
        finally:
            self.params, self._flat_params = own

    def spans_ranks(self, count: int) -> bool:
        """Whether other ranks hold some of the gradients."""
        is_split = self.flat_shards is not None and self.flat_shards.is_split
        return self.has_group or is_split or len(self.sharded_params(count)) > 0

    def sharded_params(self, count: int) -> dict[int, Tensor]:
        """The DTensor parameters that may have a gradient on some rank, by index."""
        if self._sharded_params is None:
            flat = trees.flatten(self.params)
            pairs = enumerate(flat if len(flat) == count else [])
            self._sharded_params = {
                i: x for i, x in pairs if shards.is_dtensor(x) and x.requires_grad
            }
        return self._sharded_params


def went_ahead(keeps: list[Any]) -> bool:
    """Whether any leaf got past all the skips in a call's `keeps`. It waits for the device."""
    return all(any(map(went_ahead, x)) if isinstance(x, list) else bool(x) for x in keeps)
