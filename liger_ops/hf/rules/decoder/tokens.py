"""Moves tensors between a batch's own shape and the one row of tokens that its layers get."""

from typing import Any

import torch
from torch import Tensor

from ...engine import guards
from ..attention.runtime import with_padding, without_padding


def zero_padding(grid: Tensor, real: Tensor) -> Tensor:
    padded = ~real.to(grid.device)
    return grid.masked_fill(padded.view(*real.shape, *[1] * (grid.dim() - 2)), 0)


class TokenRow:
    """The tokens at some flat indices of a `[B, S]` batch. `real` is None if it has no padding.

    With `streams_first`, hidden states are `[streams, B, S, H]`.
    """

    def __init__(self, kept: Tensor, real: Tensor | None, length: int, streams_first: bool) -> None:
        self._kept, self._real, self._streams_first = kept, real, streams_first
        self._taken, self._length, self.has_filler = kept, length, False
        self._columns: Tensor | None = None
        # By id, each table and its tokens. Holding the table stops its id from being reused.
        self._gathered: dict[int, tuple[Tensor, Tensor]] = {}

    def add_filler(self, count: int) -> None:
        """It repeats the first token, since some norms have no gradient at zero."""
        self._taken, self.has_filler = torch.cat((self._kept, self._kept[:1].expand(count))), True

    def of_states(self, hidden: Tensor) -> Tensor:
        if not self._streams_first:
            return without_padding(hidden, self._taken)
        return without_padding(hidden.movedim(0, 2), self._taken).movedim(2, 0).contiguous()

    def of_table(self, table: Tensor) -> Tensor:
        """Takes positions `[..., B, S]` or a table `[..., B, S, D]`. B may be 1, or be left out."""
        if guards.compiling():
            return self._gather(table)
        if id(table) not in self._gathered:
            self._gathered[id(table)] = (table, self._gather(table))
        _, gathered = self._gathered[id(table)]
        return gathered

    def _gather(self, table: Tensor) -> Tensor:
        dim = table.dim() - (2 if table.is_floating_point() or table.is_complex() else 1)
        if dim == 0 or table.shape[dim - 1] == 1:
            if self._columns is None:
                self._columns = self._taken % self._length
            return table.index_select(dim, self._columns.to(table.device))
        row = table.flatten(dim - 1, dim).unsqueeze(dim - 1)
        return row.index_select(dim, self._taken.to(table.device))

    def put_back(self, row: Tensor) -> Tensor:
        """Drops any filler, and restores the padding."""
        has_streams = self._streams_first and row.dim() == 4
        if self.has_filler:
            row = row.narrow(2 if has_streams else 1, 0, self._kept.shape[0])
        if self._real is None:
            return row
        if has_streams:
            # Streams are merged by their magnitudes, whose gradient is NaN at zero.
            return with_padding(row.movedim(0, 2), self._kept, self._real, 1).movedim(2, 0)
        return with_padding(row, self._kept, self._real)

    def zeroed(self, grid: Tensor) -> Tensor:
        if self._real is None:
            return grid
        if self._streams_first and grid.dim() == 4:
            return zero_padding(grid.movedim(0, 2), self._real).movedim(2, 0)
        return zero_padding(grid, self._real)

    def restored(self, record: Any, last_state: Tensor) -> Any:
        """One of the layers' recorded outputs, in the batch's shape. The last state has it."""
        if record is None:
            return None
        if record.dim() == 2:  # Router logits are flat.
            return self.put_back(record[None]).flatten(0, 1)
        return self.zeroed(record if record is last_state else self.put_back(record))
