"""Copies a row of the table for each index."""

import triton.language as tl
from torch import Tensor

import torch_library_defs as defs

from ...backend import kernel_for
from ...devices import profile_of
from ..runtime.launch import asserting_kernel
from ..runtime.rows import as_rows, block_count, block_tiles, load_block, locate_block, store_block
from . import plans


@asserting_kernel
def _gather(
    OUT: tl.tuple,
    TABLE: tl.tuple,
    INDICES: tl.tensor,
    table_rows: tl.tensor,
    n_rows: tl.tensor,
    T: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), block_count(n_rows, T), tl.num_programs(0)):
        rows, live, start = locate_block(tile, n_rows, T)
        indices = tl.load(INDICES + rows, live, other=0)
        inside = (indices >= 0) & (indices < table_rows)
        values = load_block(TABLE, (indices, live & inside, start), T, OUT[0].dtype.element_ty)
        store_block(OUT, (rows, live, start), values, T)
        tl.device_assert(inside, "embedding: an index is out of range")


@kernel_for(defs.embedding.embedding)
def forward(result: Tensor, weight: Tensor, indices: Tensor, padding_idx: int | None) -> None:
    if result.numel() == 0:
        return
    (table_rows, width), rows = weight.shape, indices.numel()
    T = plans.table_blocks(profile_of(weight.device), width, weight.itemsize)
    args = ((result,), as_rows(weight), indices.contiguous(), table_rows, rows)
    _gather(weight.device, block_tiles(rows, T), args, T)
