"""What the stages tell one another in `init`."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from gradrail._program.entries import LeafSet


class Notes:
    """It is passed down the chain with the parameters.

    Attributes:
        positional: The stages whose state holds a list or a vector with an entry for each leaf.
        finished: For the leaves that have met a stage which must come last, its name.
        storage: Within `low_precision`, the leaves that want each format of moments, and the seed.
        dithers: How many tensors so far are to be rounded at random.
        rounded: The leaves whose updates have been fitted to their weights.
        lazy: The leaves that meet a `lazy` anywhere in the chain.
        weights: The parameters, if the tree has their gradients' dtypes in place of their own.
    """

    def __init__(self, weights: list[Any] | None, lazy: LeafSet) -> None:
        self.positional: list[Any] = []
        self.finished: dict[int, str] = {}
        self.storage: tuple[Any, int] | None = None
        self.dithers = 0
        self.rounded: set[int] = set()
        self.lazy = lazy
        self.weights = weights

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
