"""A stable sort of the indices in two launches, where a radix sort's many would outlast the sums.

A key's rank in its chunk is the number of keys there that go before it. Its rank among all the keys
adds those of every other chunk, which a binary search counts.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...devices import profile_of
from ..runtime.launch import kernel
from ..runtime.tiling import ceil_div
from . import plans

# The merge's work grows with the square of the count, and a radix sort's does not.
_MOST_MERGED = 2**15
_CLEARED = tl.constexpr(1024)


class SortedIndices(NamedTuple):
    # Equal ones form a run. One that was out of range may have any value that is still so.
    keys: Tensor
    # For each key, where it was among the indices.
    order: Tensor
    # A zero for each row of the table. Clearing them here saves the caller a launch.
    marks: Tensor


@triton.jit
def _load_keys(
    INDICES: tl.tensor, at: tl.tensor, count: tl.tensor, table_rows: tl.tensor
) -> tl.tensor:
    """Narrows the indices. Those out of range or past the end go last."""
    index = tl.load(INDICES + at, at < count, other=-1)
    return tl.where((index >= 0) & (index < table_rows), index, table_rows).to(tl.int32)


@kernel
def _sort_chunks(
    KEYS: tl.tensor,
    ORDER: tl.tensor,
    MARKS: tl.tensor,
    INDICES: tl.tensor,
    count: tl.tensor,
    table_rows: tl.tensor,
    T: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), tl.cdiv(count, T.rows), tl.num_programs(0)):
        at, chunk = tile * T.rows + tl.arange(0, T.rows), tile * T.rows // T.width * T.width
        keys = _load_keys(INDICES, at, count, table_rows)
        ahead = tl.zeros((T.rows, T.piece), tl.int32)
        for start in range(0, T.width, T.piece):
            others = chunk + start + tl.arange(0, T.piece)
            # Of two equal keys, the earlier goes first.
            bounds = keys[:, None] + (others[None, :] < at[:, None])
            ahead += (_load_keys(INDICES, others, count, table_rows)[None, :] < bounds).to(tl.int32)
        ranks = chunk + tl.sum(ahead, 1)
        tl.store(KEYS + ranks, keys, at < count)
        tl.store(ORDER + ranks, at, at < count)
    for tile in range(tl.program_id(0), tl.cdiv(table_rows, _CLEARED), tl.num_programs(0)):
        rows = tile * _CLEARED + tl.arange(0, _CLEARED)
        tl.store(MARKS + rows, 0, rows < table_rows)


@kernel
def _merge_chunks(
    KEYS: tl.tensor,
    ORDER: tl.tensor,
    CHUNK_KEYS: tl.tensor,
    CHUNK_ORDER: tl.tensor,
    count: tl.tensor,
    T: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), tl.cdiv(count, T.rows), tl.num_programs(0)):
        at, chunk = tile * T.rows + tl.arange(0, T.rows), tile * T.rows // T.width * T.width
        keys, order = tl.load(CHUNK_KEYS + at, at < count), tl.load(CHUNK_ORDER + at, at < count)
        ranks = at - chunk
        for start in range(0, count, T.piece * T.width):
            others = (start + tl.arange(0, T.piece) * T.width)[None, :]
            sizes = tl.where(others == chunk, 0, tl.minimum(count - others, T.width))
            bounds = keys[:, None] + (others < chunk)
            ahead = tl.zeros((T.rows, T.piece), tl.int32)
            for step in tl.static_range(STEPS):
                more = ahead + (T.width >> step)
                last = tl.load(CHUNK_KEYS + others + more - 1, more <= sizes)
                ahead = tl.where((more <= sizes) & (last < bounds), more, ahead)
            ranks += tl.sum(ahead, 1)
        tl.store(KEYS + ranks, keys, at < count)
        tl.store(ORDER + ranks, order, at < count)


def sort_indices(indices: Tensor, table_rows: int) -> SortedIndices:
    count, device, narrow = indices.numel(), indices.device, table_rows < 2**30
    if count > _MOST_MERGED or not narrow:
        # A radix sort's time goes with the width of its keys.
        dtype = torch.int32 if narrow else torch.int64
        keys, order = indices.reshape(-1).to(dtype).sort(stable=True)
        return SortedIndices(keys, order, order.new_zeros(table_rows))
    keys, order, chunk_keys, chunk_order, marks = [
        indices.new_empty(size, dtype=torch.int32) for size in (*[count] * 4, table_rows)
    ]
    T = plans.ranks(profile_of(device), 128)
    tiles = max(T.row_tiles(count), ceil_div(table_rows, _CLEARED.value))
    args = (chunk_keys, chunk_order, marks, indices.contiguous(), count, table_rows)
    _sort_chunks(device, tiles, args, T)
    T = plans.ranks(T.profile, 32)
    tiles, steps = T.row_tiles(count), T.width.bit_length()
    _merge_chunks(device, tiles, (keys, order, chunk_keys, chunk_order, count), T, steps)
    return SortedIndices(keys, order, marks)
