"""Sparse leaves, seen as the dense tensor of their stored values."""

from __future__ import annotations

import torch
from torch import Tensor

from gradrail._base.numbers import Number
from gradrail._base.torch_internals import require

_ROW_COMPRESSED = (torch.sparse_csr, torch.sparse_bsr)


def indices_in(leaves: dict[int, Tensor]) -> list[int]:
    return [index for index, leaf in leaves.items() if leaf.layout != torch.strided]


def made_dense(leaves: dict[int, Tensor]) -> dict[int, Tensor]:
    """A dense copy of each sparse leaf."""
    return {index: leaves[index].to_dense() for index in indices_in(leaves)}


def canonical(leaf: Tensor) -> Tensor:
    """The leaf with repeated indices summed, so that its values are its entries."""
    return leaf.coalesce() if leaf.layout == torch.sparse_coo else leaf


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
