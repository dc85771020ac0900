"""The rows that a sparse gradient lists, and the way from a whole tensor to those and back."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from gradrail._base.torch_internals import stored_in


class Listing(NamedTuple):
    """Some rows of a table. If the gradient has several sparse axes, a row has an index in each.

    Attributes:
        indices: A vector for each sparse axis. The rows are in order, and none comes twice.
        shape: The table's.
    """

    indices: tuple[Tensor, ...]
    shape: torch.Size

    def fits(self, table: Tensor) -> bool:
        """Whether a tensor has a row for each row of the table."""
        axes = len(self.indices)
        return table.shape[:axes] == self.shape[:axes]

    def gathered(self, table: Tensor) -> Tensor:
        """A copy of the listed rows of a dense tensor."""
        return table[self.indices] if self.indices[1:] else table.index_select(0, self.indices[0])

    def write(self, table: Tensor, rows: Tensor) -> None:
        """Overwrites the listed rows of a dense tensor."""
        table.index_put_(self.indices, rows)

    def written(self, table: Tensor, rows: Tensor) -> Tensor:
        """As `write`, but into a copy."""
        return table.index_put(self.indices, rows)

    def as_sparse(self, rows: Tensor) -> Tensor:
        """A tensor of the table's shape that has these rows, and no others."""
        return torch.sparse_coo_tensor(
            torch.stack(self.indices), rows, self.shape, is_coalesced=True, check_invariants=False
        )


def has_rows(leaf: Tensor) -> bool:
    """Whether a leaf is sparse, and so lists some rows."""
    return leaf.layout != torch.strided and leaf.sparse_dim() > 0


def stray_index(leaf: Tensor) -> tuple[int, int] | None:
    """An axis of a sparse leaf and an index that is out of its range, if there is one.

    torch does not check that by default, and would then read or write out of bounds.
    """
    indices, _ = stored_in(leaf if leaf.is_sparse else leaf.to_sparse_coo())
    for axis, line in enumerate(indices.unbind() if indices.numel() else ()):
        for index in torch.stack(torch.aminmax(line)).tolist():
            if not 0 <= index < leaf.shape[axis]:
                return axis, index
    return None


def listed(leaf: Tensor) -> Listing:
    """The rows that a COO tensor lists."""
    return _listing(_row_numbers(leaf).unique(), leaf)


def summed(leaf: Tensor) -> tuple[Listing, Tensor]:
    """The rows that a sparse leaf lists, and a new tensor with the sum of the values for each.

    It takes the sums in float32 at least, and is up to five times as fast as `coalesce` on a CPU.
    """
    leaf = leaf if leaf.is_sparse else leaf.to_sparse_coo()
    _, values = stored_in(leaf)
    keys, order = _row_numbers(leaf).sort(stable=True)
    keys, counts = torch.unique_consecutive(keys, return_counts=True)
    if keys.shape == order.shape or not values.numel():
        sums = values.index_select(0, order[: len(keys)])
    else:
        sums = _sums_of_runs(values, order, counts.cumsum(0) - counts)
    return _listing(keys, leaf), sums


def _row_numbers(leaf: Tensor) -> Tensor:
    """The row of each value of a COO tensor, counted through all of its sparse axes."""
    numbers, *others = stored_in(leaf)[0].unbind()
    for line, length in zip(others, leaf.shape[1:], strict=False):
        numbers = numbers * length + line
    return numbers


def _listing(numbers: Tensor, leaf: Tensor) -> Listing:
    axes = leaf.shape[: leaf.sparse_dim()]
    return Listing(torch.unravel_index(numbers, axes) if axes[1:] else (numbers,), leaf.shape)


def _sums_of_runs(values: Tensor, order: Tensor, starts: Tensor) -> Tensor:
    if values.is_complex():
        return torch.view_as_complex(
            _sums_of_runs(torch.view_as_real(values.resolve_conj()), order, starts)
        )
    matrix = values.reshape(len(values), -1).contiguous()
    wide = matrix if matrix.itemsize >= 4 else matrix.float()
    sums = torch.nn.functional.embedding_bag(order, wide, starts, mode="sum")
    return sums.to(values.dtype).view(len(starts), *values.shape[1:])
