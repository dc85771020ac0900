"""Sparse leaves, seen as the dense tensor of their stored values."""

from __future__ import annotations

import torch
from torch import Tensor

from gradrail._base.devices import may_wait_for
from gradrail._base.numbers import Number
from gradrail._base.torch_internals import require
from gradrail._targets.listing import Listing, has_rows, listed, stray_index

_ROW_COMPRESSED = (torch.sparse_csr, torch.sparse_bsr)


def indices_in(leaves: dict[int, Tensor]) -> list[int]:
    return [index for index, leaf in leaves.items() if leaf.layout != torch.strided]


def made_dense(leaves: dict[int, Tensor]) -> dict[int, Tensor]:
    """A dense copy of each sparse leaf."""
    return {index: canonical(leaves[index]).to_dense() for index in indices_in(leaves)}


def canonical(leaf: Tensor) -> Tensor:
    """The leaf with repeated indices summed, so that its values are its elements.

    It is slower than `listing.summed`, but has a derivative.
    """
    if not leaf.is_sparse or leaf.is_coalesced():
        return leaf
    # In half precision, the sum for a frequent row would soon stop growing.
    return leaf.coalesce() if leaf.itemsize >= 4 else leaf.float().coalesce().to(leaf.dtype)


def listings_in(leaves: dict[int, Tensor]) -> dict[int, Listing]:
    """The rows that each sparse leaf lists."""
    return {i: listed(x.detach().to_sparse_coo()) for i, x in leaves.items() if has_rows(x)}


def rows_of(leaf: Tensor, listing: Listing) -> Tensor:
    """The values that a leaf has in some rows, whether it is sparse or dense."""
    if leaf.layout == torch.strided:
        return listing.gathered(leaf)
    own = canonical(leaf.to_sparse_coo())
    if own.sparse_dim() != len(listing.indices):
        return listing.gathered(own.to_dense())
    if torch.equal(own.indices(), torch.stack(listing.indices)):
        return own.values()
    shape = len(listing.indices[0]), *own.values().shape[1:]
    return own.sparse_mask(listing.as_sparse(own.values().new_zeros(shape))).values()


def list_the_same(updates: dict[int, Tensor], gradients: dict[int, Tensor]) -> bool:
    """Whether the update for each sparse gradient is sparse too, and lists the same rows."""
    changed = {i: x for i, x in gradients.items() if x is not updates[i] and has_rows(x)}
    found = listings_in({index: updates[index] for index in changed})
    return len(found) == len(changed) and all(
        torch.equal(torch.stack(found[index].indices), torch.stack(own.indices))
        for index, own in listings_in(changed).items()
    )


def require_in_range(leaf: Tensor, name: str) -> None:
    stray = stray_index(leaf) if has_rows(leaf) and may_wait_for(leaf) else None
    if stray is not None:
        axis, index = stray
        raise IndexError(
            f"{name} lists the index {index} along axis {axis}, which has a length of "
            f"{leaf.shape[axis]}; check the indices that this sparse gradient was made from."
        )


def require_zero_within(low: Number, high: Number, name: str) -> None:
    """A clamp sees only the stored entries of the leaf called `name`."""
    require(
        (low <= 0) & (high >= 0),
        f"{name} is sparse, so min and max must include the 0 of its absent entries; "
        f"make it dense first.",
    )


def with_values(leaf: Tensor, values: Tensor) -> Tensor:
    """A new tensor with the indices of a canonical leaf, and other values."""
    if leaf.layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(
            leaf.indices().clone(), values, leaf.shape, is_coalesced=True, check_invariants=False
        )
    if leaf.layout in _ROW_COMPRESSED:
        compressed, plain = leaf.crow_indices(), leaf.col_indices()
    else:
        compressed, plain = leaf.ccol_indices(), leaf.row_indices()
    return torch.sparse_compressed_tensor(
        compressed.clone(),
        plain.clone(),
        values,
        leaf.shape,
        layout=leaf.layout,
        check_invariants=False,
    )


def in_layout_of(leaf: Tensor, dense: Tensor) -> Tensor:
    """A dense result, made sparse again if `leaf` is."""
    if leaf.layout == torch.strided:
        return dense
    if leaf.layout == torch.sparse_coo:
        return dense.to_sparse(min(leaf.sparse_dim(), dense.dim()))
    if dense.dim() != leaf.dim():  # too few axes left to compress
        return dense.to_sparse()
    blocked = leaf.layout in (torch.sparse_bsr, torch.sparse_bsc)
    blocksize = leaf.values().shape[1:3] if blocked else None
    return dense.to_sparse(layout=leaf.layout, blocksize=blocksize)


def compressed_like(leaf: Tensor, result: Tensor) -> Tensor:
    """A sparse result, in the layout of `leaf` if that is a compressed one such as CSR."""
    is_kept = leaf.layout in (torch.strided, torch.sparse_coo, result.layout)
    return result if is_kept else in_layout_of(leaf, result)
