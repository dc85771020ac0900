"""What a program computes for each entry, as a graph in which equal nodes are one."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import torch

from gradrail._program.axes import Axes

# A set of leaves, with the bit of each one's index.
LeafSet: TypeAlias = int
ALL: LeafSet = -1

# The dtypes that entries can be rounded to at random, as the operations' names have them.
HALVES = {torch.bfloat16: "bf16", torch.float16: "f16"}
# How many entries share a scale.
BLOCK = 128
# The key of a dither is below this, since it goes to a kernel as a float32.
KEYS = 1 << 24


def blocks_in(entries: int) -> int:
    return -(-entries // BLOCK)


def every_leaf(count: int) -> LeafSet:
    return (1 << count) - 1


def has(leaves: LeafSet, index: int) -> bool:
    return leaves >> index & 1 == 1


def leaf_set(indices: Iterable[int]) -> LeafSet:
    return sum(1 << index for index in indices)


def members(leaves: LeafSet) -> list[int]:
    if torch.compiler.is_compiling():  # which cannot trace the quicker way
        return [index for index in range(leaves.bit_length()) if has(leaves, index)]
    return [index for index, bit in enumerate(bin(leaves)[:1:-1]) if bit == "1"]


def split(leaves: LeafSet, by: Iterable[LeafSet]) -> list[LeafSet]:
    """Some leaves as the fewest parts that each lie wholly inside or outside every other set."""
    parts = [leaves]
    for other in dict.fromkeys(by):
        parts = [half for part in parts for half in (part & other, part & ~other) if half]
    return [part for part in parts if part]


class Single(NamedTuple):
    """A value on the tape, as an operand of entries.

    Attributes:
        per: Whether it is one for the tree, or a vector for the leaves or the units. One for rows
            or columns has their `Axes`, and is an operand only of a `fill`.
        leaves: Those whose units such a vector has.
    """

    value: int
    per: str | Axes = "tree"
    leaves: LeafSet = 0


class Entry:
    """One operation, whose operands are entries and `Single`s.

    Most are in the table of operations.py. These are the others:

    - `load`: the tensor in the slot that `detail` gives.
    - `zero`: 0, whatever else is added to it or multiplied.
    - `either`: for each leaf, the operand whose set in `detail` has it.
    - `kept`: the first operand if a flag holds, and otherwise 0.
    - `listed`: the operand in the rows that a sparse gradient lists, and 0 in the others.
    - `narrow`: the operand, rounded to the gradient's dtype.
    - `dither`: 16 random bits, which are a function of a key, the leaf and the entry.
    - `rounded_bf16`: a value of that dtype, which lies above the first operand if a dither says so.
    - `nearest_bf16`: the nearest such value.
    - `high_bf16`, `low_bf16`: the bytes of what the operand has beyond that.
    - `extended_bf16`: the inverse of those three. All five also exist for `f16`.
    - `block_scale`: the scale for the operand's block.
    - `encoded`: the byte for an entry, given its scale, a dither and its old value.
    - `decoded`: the entry for a byte and a scale.

    Attributes:
        needs: The values on the tape that it depends on.
        order: A number that is larger than those of its operands.
    """

    __slots__ = ("detail", "needs", "operands", "operation", "order")

    def __init__(self, operation: str, operands: tuple[Any, ...], detail: Any, order: int) -> None:
        self.operation = operation
        self.operands = operands
        self.detail = detail
        self.order = order
        needs = (x.needs if isinstance(x, Entry) else {x.value} for x in operands)
        self.needs: frozenset[int] = frozenset().union(*needs)


class Graph:
    """Makes entries."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Entry] = {}
        self.zero = self.entry("zero")

    def entry(self, operation: str, *operands: Entry | Single, detail: Any = None) -> Entry:
        key = operation, operands, detail
        if key not in self._known:
            self._known[key] = Entry(operation, operands, detail, len(self._known))
        return self._known[key]

    def either(self, choices: Iterable[tuple[LeafSet, Entry]]) -> Entry:
        """For each set of leaves, its entry."""
        merged: dict[Entry, LeafSet] = {}
        for leaves, entry in choices:
            if leaves:
                merged[entry] = merged.get(entry, 0) | leaves
        if len(merged) < 2:
            return next(iter(merged), self.zero)
        return self.entry("either", *merged, detail=tuple(merged.values()))


def reachable(roots: Iterable[Entry]) -> list[Entry]:
    """Some entries and all that they are made from, operands first."""
    found = set(roots)
    waiting = list(found)
    while waiting:
        new = {x for x in waiting.pop().operands if isinstance(x, Entry)} - found
        found |= new
        waiting += new
    return sorted(found, key=lambda entry: entry.order)
