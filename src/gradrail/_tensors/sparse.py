"""Sparse leaves, seen as the dense tensor of their stored values."""

from __future__ import annotations

import torch
from torch import Tensor

_ROW_COMPRESSED = (torch.sparse_csr, torch.sparse_bsr)


def canonical(leaf: Tensor) -> Tensor:
    """The leaf with repeated indices summed, so that its values are its entries."""
    return leaf.coalesce() if leaf.layout == torch.sparse_coo else leaf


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


def in_layout_of(leaf: Tensor | None, dense: Tensor | None) -> Tensor | None:
    """A dense result, made sparse again if `leaf` is."""
    if leaf is None or dense is None or leaf.layout == torch.strided:
        return dense
    if leaf.layout == torch.sparse_coo:
        return dense.to_sparse(min(leaf.sparse_dim(), dense.dim()))
    if dense.dim() != leaf.dim():  # too few axes left to compress
        return dense.to_sparse()
    blocked = leaf.layout in (torch.sparse_bsr, torch.sparse_bsc)
    blocksize = leaf.values().shape[1:3] if blocked else None
    return dense.to_sparse(layout=leaf.layout, blocksize=blocksize)
