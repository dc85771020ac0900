"""The updates on their way through one `update` call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradrail._backends.interface import UNCHANGED, Factor, Norm, Per
from gradrail._backends.native import flatten
from gradrail._backends.per_leaf import Entrywise, PerLeaf, on_reals
from gradrail._base import trees
from gradrail._base.checks import COMMON_DTYPES
from gradrail._base.numbers import Number, detach, move, where
from gradrail._base.thresholds import Threshold
from gradrail._base.torch_internals import needs_grad
from gradrail._tensors import norms, ranks, shards, sparse
from gradrail._tensors.fused import can_fuse, fused_clip
from gradrail._tensors.held_tree import HeldTree

Result = TypeVar("Result")


class Leaves(HeldTree):
    """A tree that transformations measure and rewrite without regard to devices, dtypes or modes.

    One object passes through a whole chain, so its members share the look at the leaves and the
    norm: a guard and a clip read the gradients once.
    """

    __slots__ = ()

    # Working on the side

    def draft(self) -> Leaves:
        """A view of these leaves that writes to nothing. `commit` makes its result count."""
        params = self.params
        if params is not None and not self.differentiates_params():
            params = trees.rebuild(params, [detach(leaf) for leaf in flatten(params)])
        layout = self.layout
        draft = Leaves(self.tree(), params, False, self.extras, self.root)
        draft._backend, draft._layout, draft._norms = self._backend, layout, self._norms
        return draft

    def commit(self, draft: Leaves) -> None:
        self.assign(draft.flat)
        self._tree = draft._tree

    def densely(self, work: Callable[[Leaves], Result]) -> Result:
        """Does some work that needs whole rows, with sparse leaves made dense meanwhile."""
        if not self.sparse():
            return work(self)
        flat, draft = self.flat, self.draft()
        draft.replace([None if leaf is None else leaf.to_dense() for leaf in flat])
        result = work(draft)
        draft.replace(list(map(sparse.in_layout_of, flat, draft.flat)))
        self.commit(draft)
        return result

    # Measuring

    def threshold(self, threshold: Threshold, step: Number) -> Number:
        if not threshold.varies:
            return threshold.given
        return threshold.at(step, self.layout.device, self.layout.host)

    def norm(self, p: float, process_group: Any = None) -> Norm:
        """The norm of the whole tree, without derivatives."""
        layout = self._layout or self.layout
        norm = self._norms.get(p if process_group is None else (p, process_group))
        if norm is not None:
            return norm
        if process_group is None:
            return self._remember(p, norms.measure_tree(layout, p))
        norm = ranks.across_group(self.norm(p), process_group, layout.shardings())
        return self._remember((p, process_group), norm)

    def _remember(self, key: Any, norm: Norm) -> Norm:
        if type(norm.magnitude) is not float and self.layout.host and norm.magnitude.is_cpu:
            norm = Norm(norm.magnitude.item(), norm.total.item(), norm.p)
        self._norms[key] = norm
        return norm

    def exact_norm(self, p: float, process_group: Any = None) -> Norm:
        """The norm of the whole tree, differentiable if the leaves are."""
        return self._with_derivatives(self.norm(p, process_group), Per.TREE, process_group)

    def factor_for(self, limit: Number, p: float, process_group: Any = None) -> Factor:
        """The differentiable factor that would bring the tree's norm down to `limit`."""
        factor = self.exact_norm(p, process_group).factor(limit)
        if process_group is None or not needs_grad(factor.first):
            return factor
        if ranks.count_mesh_peers(process_group, self.layout.shardings()) > 1:
            raise RuntimeError(
                "cannot differentiate where process_group overlaps a leaf's device mesh; "
                "pass a group of only the ranks that hold other leaves."
            )
        return ranks.shared_factor(factor, [process_group])

    def row_norms(self, p: float, per: int) -> Norm:
        """The differentiable norm of each leaf (0 for `None`), or of each unit."""
        norm = norms.measure_rows(self.layout, p, per)
        if per == Per.LEAF and self.layout.parts and p not in self._norms:
            self._remember(p, norm.pooled())
        return self._with_derivatives(norm, per)

    def weights(self) -> Leaves:
        """The parameters of the leaves that are present."""
        live = self.differentiates_params()
        pairs = zip(self.layout.dense(), flatten(self.params), strict=True)
        params = [None if x is None else param if live else param.detach() for x, param in pairs]
        weights = Leaves(trees.rebuild(self.params, params), root="params")
        weights.bind(self._backend)
        return weights

    def largest(self, values: list[Number]) -> list[Number]:
        """The largest of each non-negative value over the ranks that share the leaves."""
        return norms.largest_anywhere(self.layout, values)

    def _with_derivatives(self, norm: Norm, per: int, process_group: Any = None) -> Norm:
        layout = self.layout
        return norms.with_derivatives(layout, norm, per, process_group) if layout.tracked else norm

    # Rewriting

    def shrink_to(
        self, limit: Number, p: float, process_group: Any = None, constant: bool = False
    ) -> Factor:
        """Scales the tree so that its norm is at most `limit`, by a `constant` factor or not."""
        layout, norm = self._layout or self.layout, self.norm(p, process_group)
        if constant:
            limit = detach(limit)
        if layout.tracked or needs_grad(limit):
            if process_group is None and can_fuse(layout, norm):
                factor = norm.factor(float(detach(limit)))
                self._take([fused_clip(layout.parts[0][0], norm, factor, limit, constant)], False)
                return factor
            factor = norm.factor(limit) if constant else self.factor_for(limit, p, process_group)
        else:
            factor = norm.factor(limit)
        self.scale(factor)
        return factor

    def scale(self, factor: Factor, per: int = Per.TREE) -> None:
        """Multiplies by one factor, or by one for each leaf or unit."""
        layout = self._layout or self.layout
        tracked = layout.tracked or needs_grad(factor.first)
        inplace = self.inplace and not tracked
        if factor is UNCHANGED and inplace:
            return
        if per == Per.TREE and not tracked:
            self._take([group.scale(factor, per, inplace) for group, _, _ in layout.parts], inplace)
            return
        firsts, seconds = layout.share_out(factor.first, per), layout.share_out(factor.second, per)
        results = []
        for (group, _, sharding), first, second in zip(layout.parts, firsts, seconds, strict=True):
            own = Factor(first, second, factor.clipped)
            own = ranks.shared_factor(own, shards.summing_groups(sharding, per))
            results.append(_for(group, tracked).scale(own, per, inplace))
        self._take(results, inplace)

    def clamp(self, low: Number, high: Number, *, agree: bool = True) -> Number:
        """Clamps every entry. Says whether any was out of bounds: on any rank, if they `agree`."""
        layout = self.layout
        tracked = layout.tracked or needs_grad(low) or needs_grad(high)
        inplace, results, clamped = self.inplace and not tracked, [], False
        for group, _, sharding in layout.parts:
            sharing = shards.summing_groups(sharding, Per.TREE)
            bounds = ranks.shared_by(low, sharing), ranks.shared_by(high, sharing)
            own, outside = _for(group, tracked).clamp(*bounds, inplace)
            results.append(own)
            clamped = move(outside, layout.device) | clamped
        self._take(results, inplace)
        if agree and layout.is_sharded():
            return norms.largest_anywhere(layout, [clamped])[0] > 0
        return clamped

    def map(self, function: Entrywise) -> None:
        """Applies an entrywise function that returns a new tensor of the same dtype."""
        tracked = self.layout.tracked
        inplace = self.inplace and not tracked
        self._take(
            [_for(g, tracked).map(function, inplace) for g, _, _ in self.layout.parts], inplace
        )

    def zero(self) -> None:
        """Sets every entry to 0. The zeros have no history for a NaN to flow back through."""
        inplace = self.inplace and not self.layout.tracked
        self._take([group.zero(inplace) for group, _, _ in self.layout.parts], inplace)

    def keep_if(self, condition: Tensor, filler: float) -> None:
        """Keeps the leaves if `condition` holds, and sets every entry to `filler` otherwise."""
        known = self._norms if self._layout else {}

        def selected(tensor: Tensor) -> Tensor:
            return torch.where(move(condition, tensor.device), tensor, filler)

        self.map(lambda x: selected(x) if x.dtype in COMMON_DTYPES else on_reals(selected, x))
        if known and filler:
            # What follows from ones is thrown away, so any usable norm saves measuring again.
            self.bind(self._backend)
            for key, norm in known.items():
                magnitude, total = (
                    where(condition, norm.magnitude, 1.0),
                    where(condition, norm.total, 1.0),
                )
                self._norms[key] = Norm(magnitude, total, norm.p)


def _for(group: PerLeaf, tracked: bool) -> PerLeaf:
    """The group itself, or the reference backend where autograd must see the operations."""
    return PerLeaf(group.tensors) if tracked else group
