"""`PaddedRows`, which a mixer gets in place of its padding mask, and the wrapper that reads it.

A mixer is a module that mixes tokens in another way than attention does: a convolution, a state
space or a linear attention. It runs its stock code on the batch's own shape.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...engine import guards
from ..attention.runtime import with_padding, without_padding

# Marks a module whose `forward` can take `PaddedRows`.
TAKES_PADDED_ROWS = "_liger_takes_padded_rows"


class PaddedRows(NamedTuple):
    # What the stock model would pass.
    mask: Any
    # The flat indices of the tokens that the layers get, and the `[B, S]` mask of the real ones.
    kept: Tensor
    real: Tensor


def _is_whole(rows: PaddedRows) -> bool:
    return not guards.compiling() and rows.kept.numel() == rows.real.numel()


def _pad(rows: PaddedRows, row: Tensor) -> Tensor:
    if _is_whole(rows):
        return row.reshape(*rows.real.shape, *row.shape[2:])
    return with_padding(row, rows.kept, rows.real)


def _unpad(rows: PaddedRows, grid: Tensor) -> Tensor:
    if grid.shape[:2] != rows.real.shape:  # A final state, which has no tokens.
        return grid
    return grid.flatten(0, 1)[None] if _is_whole(rows) else without_padding(grid, rows.kept)


def _on_states(move: Callable[[PaddedRows, Tensor], Tensor], rows: PaddedRows, value: Any) -> Any:
    if isinstance(value, PaddedRows):
        return value.mask
    if type(value) in (tuple, list):
        return type(value)([_on_states(move, rows, item) for item in value])
    is_states = isinstance(value, Tensor) and value.dim() > 2 and value.is_floating_point()
    return move(rows, value) if is_states else value


def wrap_mixer(on_grid: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(on_grid)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for rows in (*args, *kwargs.values()):
            if isinstance(rows, PaddedRows):
                named = {name: _on_states(_pad, rows, value) for name, value in kwargs.items()}
                result = on_grid(self, *_on_states(_pad, rows, args), **named)
                return _on_states(_unpad, rows, result)
        return on_grid(self, *args, **kwargs)

    return forward
