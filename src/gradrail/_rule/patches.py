"""New values for some rows of a tensor, which wait for the end of a step on tensors."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from gradrail._base.numbers import Flag
from gradrail._base.trees import Path
from gradrail._rule.selecting import entry_if
from gradrail._targets.listing import Listing


class Patch(NamedTuple):
    """It spares the step a copy of the whole table.

    Attributes:
        path: That of the table's tree in the state, or None if it is a parameter.
        leaf: The table's index in that tree.
    """

    path: Path | None
    leaf: int
    table: Tensor
    listing: Listing
    rows: Tensor

    def only_if(self, keep: Flag) -> Patch:
        """A patch that changes nothing unless a flag holds."""
        return self._replace(rows=entry_if(keep, self.rows, self.listing.gathered(self.table)))

    def applied(self, inplace: bool) -> Tensor:
        """The table with the new rows."""
        if not inplace:
            return self.listing.written(self.table, self.rows)
        self.listing.write(self.table.detach(), self.rows)
        return self.table
