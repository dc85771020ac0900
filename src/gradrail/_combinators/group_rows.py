"""The rows that the sparse gradients in an open group of `accumulate` have listed so far.

Only a leaf that meets a `lazy` has such a record. It is a vector with room for every row, of which
a field says how many are in use, so that the state keeps its shapes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradrail._base.numbers import constants
from gradrail._base.trees import Path, State
from gradrail._program.entries import LeafSet, leaf_set, members
from gradrail._rule.context import Context, Flow
from gradrail._rule.eager import Eager
from gradrail._rule.patches import Patch
from gradrail._targets.listing import Listing
from gradrail._tensors import shards, sparse
from gradrail._tensors.tensors import Tensors

# The key of the vectors in the state.
ROWS = "rows"
# The fields: how much of each vector is in use, and whether a dense gradient has listed every row.
COUNTS, HAS_ALL = "_row_counts", "_has_all_rows"


def first_record(params: Tensors, lazy: LeafSet) -> tuple[State, dict[str, Tensor]]:
    """The entries for the state and for its fields, which are empty if no leaf needs them."""
    if not lazy & params.leaves:
        return {}, {}
    vectors: list[Tensor | None] = [None] * params.count
    for index, leaf in params.part(lazy).tensors.items():
        if isinstance(leaf, Tensor) and leaf.dim() and not shards.is_dtensor(leaf):
            vectors[index] = torch.zeros(len(leaf), dtype=torch.int64, device=leaf.device)
    counts = torch.zeros(params.count, dtype=torch.int64, device=params.device)
    return {ROWS: vectors}, {COUNTS: counts, HAS_ALL: counts.bool()}


def on_the_groups_rows(
    context: Context,
    flow: Flow,
    path: Path,
    fields: dict[str, Tensor],
    counts_for: Tensor,
    run: Callable[[Flow], Flow],
) -> tuple[Flow, dict[str, Tensor]]:
    """Calls `run` on the rows of the group so far, and returns its result and the next fields.

    Args:
        counts_for: For each leaf, whether this micro-batch counts for it.
    """
    counts = fields[COUNTS]
    is_dense = flow.updates.present()
    if not isinstance(context, Eager):
        context.require_dense()
        return run(flow), {COUNTS: counts, HAS_ALL: fields[HAS_ALL] | is_dense}
    state = context.state_at(path)
    listings, updates = _listings(flow.updates, state, fields, counts_for)
    for index, listing in listings.items():
        (rows,) = listing.indices
        vector = state[ROWS][index]
        in_use = Listing((torch.arange(len(rows), device=rows.device),), vector.shape)
        patch = Patch((*path, ROWS), index, vector, in_use, rows)
        context.patches.append(patch.only_if(flow.presence.keep))
    lengths = [len(listings[i].indices[0]) if i in listings else 0 for i in range(updates.count)]
    counts = updates.within(leaf_set(listings), constants(lengths, updates.device).long(), counts)
    is_dense = updates.within(leaf_set(listings), False, is_dense)
    following = context.on_rows(listings, flow.with_updates(updates), run)
    return following, {COUNTS: counts, HAS_ALL: fields[HAS_ALL] | is_dense}


def _listings(
    updates: Tensors, state: State, fields: Any, counts_for: Tensor
) -> tuple[dict[int, Listing], Tensors]:
    """The rows of each leaf that has had no dense gradient, and updates that are dense otherwise.

    It waits for the device if any gradient is sparse or None.
    """
    served = [index for index in members(updates.leaves) if state[ROWS][index] is not None]
    passed = updates.as_passed()
    own = sparse.listings_in({index: passed[index] for index in served if index in passed})
    listings = {}
    for index in [index for index in served if index in own or index not in passed]:
        if fields[HAS_ALL][index]:
            continue
        rows = [state[ROWS][index][: int(fields[COUNTS][index])]]
        if index in own and len(own[index].indices) > 1:
            raise ValueError(
                f"accumulate keeps track of whole rows for lazy, but {updates.name(index)} has "
                f"{len(own[index].indices)} sparse axes; give it one, as to_sparse(1) does."
            )
        rows += [own[index].indices[0]] if index in own and counts_for[index] else []
        listings[index] = Listing((torch.cat(rows).unique(),), state["means"][index].shape)
    dense = sparse.made_dense({index: passed[index] for index in own if index not in listings})
    if dense:
        widened = updates.part(leaf_set(dense)).wide()
        updates = Tensors(updates.origin, updates.tensors | widened, updates.leaves, passed | dense)
    return listings, updates
