"""Kernels of embedding.

Backward sorts the indices, so that one program sums each row's gradient in a fixed order, in fp32,
and rounds once. A frequent index would keep its program busy long after the rest have finished, so
every aligned span of sorted positions that holds a single index is summed beforehand, in parallel.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

import torch_library_defs as defs
from torch_library_defs.core.precision import compute_dtype

from ..backend import kernel_for
from ..devices import DeviceProfile, profile_of
from .runtime import buffered
from .runtime.elementwise import plan_blocks
from .runtime.launch import TRITON_DTYPES, asserting_kernel, kernel
from .runtime.rows import (
    as_rows,
    block_count,
    block_tiles,
    load_block,
    locate_block,
    row_pointers,
    store_block,
)
from .runtime.tiling import VECTOR_BYTES, Tiling, ceil_div, next_power_of_2, warps_for

SPAN = tl.constexpr(16)
LIVE_VALUES = 7


@cache
def plan_row_sums(profile: DeviceProfile, width: int, itemsize: int) -> Tiling:
    """For adding up a list of rows, `rows` of them in flight and a vector for each thread."""
    if profile.buffer_bytes:
        piece = min(next_power_of_2(width), buffered.widest_piece(profile, LIVE_VALUES))
        return buffered.tile(profile, LIVE_VALUES, width, piece, piece, most_rows=1)
    vector = VECTOR_BYTES // itemsize
    piece = min(next_power_of_2(width), 256 * vector)
    return Tiling(profile, width, piece, 4, warps_for(piece // vector, profile))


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


@triton.jit
def _sum_rows(
    total: tl.tensor,
    X: tl.tuple,
    ORDER: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    columns: tl.tensor,
    T: tl.constexpr,
) -> tl.tensor:
    """Adds X's rows `ORDER[first:end]`, or `first:end` without an order."""
    for base in range(first, end, T.rows):
        for step in tl.static_range(T.rows):
            row = tl.cast(base + step, tl.int64)
            live = row < end
            if ORDER is not None:
                row = tl.load(ORDER + row, live, other=0)
            pointers = row_pointers(X, row, T.width) + columns
            total += tl.load(pointers, live & (columns < T.width), other=0.0).to(total.dtype)
    return total


@kernel
def _sum_spans(
    SPANS: tl.tuple,
    GRAD: tl.tuple,
    ORDER: tl.tensor,
    SORTED: tl.tensor,
    count: tl.tensor,
    padding_row: tl.tensor,
    tiles: tl.tensor,
    T: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        span, columns = tl.cast(tile // T.pieces, tl.int64), tile % T.pieces * T.piece
        columns += tl.arange(0, T.piece)
        index, last = tl.load(SORTED + span * SPAN), span * SPAN + SPAN - 1
        if (
            (last < count)
            & (index == tl.load(SORTED + last, last < count))
            & (index != padding_row)
        ):
            total = tl.zeros((T.piece,), ACC)
            total = _sum_rows(total, GRAD, ORDER, span * SPAN, span * SPAN + SPAN, columns, T)
            tl.store(row_pointers(SPANS, span, T.width) + columns, total, columns < T.width)


@kernel
def _sum_runs(
    OUT: tl.tuple,
    SPANS: tl.tuple,
    GRAD: tl.tuple,
    ORDER: tl.tensor,
    RUN_STARTS: tl.tensor,
    padding_row: tl.tensor,
    tiles: tl.tensor,
    T: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    """Writes every row of the table's gradient. The rows of zeros hide the others' latency."""
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        index, columns = tl.cast(tile // T.pieces, tl.int64), tile % T.pieces * T.piece
        columns += tl.arange(0, T.piece)
        first, end = tl.load(RUN_STARTS + index), tl.load(RUN_STARTS + index + 1)
        total = tl.zeros((T.piece,), ACC)
        if (first < end) & (index != padding_row):
            # A run is some single rows, then whole spans that are already summed, then more rows.
            first_span, end_span = tl.cdiv(first, SPAN), end // SPAN
            spans_start = tl.minimum(first_span * SPAN, end)
            spans_end = tl.maximum(end_span * SPAN, spans_start)
            total = _sum_rows(total, GRAD, ORDER, first, spans_start, columns, T)
            total = _sum_rows(total, SPANS, None, first_span, end_span, columns, T)
            total = _sum_rows(total, GRAD, ORDER, spans_end, end, columns, T)
        tl.store(row_pointers(OUT, index, T.width) + columns, total, columns < T.width)


@kernel_for(defs.embedding.embedding)
def forward(result: Tensor, weight: Tensor, indices: Tensor, padding_idx: int | None) -> None:
    if result.numel() == 0:
        return
    (table_rows, width), rows = weight.shape, indices.numel()
    T = plan_blocks(profile_of(weight.device), width, weight.itemsize, vectors=4)
    args = ((result,), as_rows(weight), indices.contiguous(), table_rows, rows)
    _gather(weight.device, block_tiles(rows, T), args, T)


@kernel_for(defs.embedding.embedding_backward)
def backward(
    result: Tensor, grad: Tensor, indices: Tensor, table_rows: int, padding_idx: int | None
) -> None:
    if grad.numel() == 0:
        result.zero_()
        return
    width, device, wide = grad.shape[-1], grad.device, compute_dtype(grad)
    # A radix sort's time goes with the width of its keys.
    keys = indices.reshape(-1).to(torch.int32 if table_rows < 2**30 else torch.int64)
    sorted_keys, order = keys.sort(stable=True)
    every_row = torch.arange(table_rows + 1, dtype=keys.dtype, device=device)
    run_starts = torch.searchsorted(sorted_keys, every_row)
    spans = grad.new_empty((ceil_div(keys.numel(), SPAN.value), width), dtype=wide)
    T = plan_row_sums(profile_of(device), width, grad.itemsize)
    padding_row = defs.embedding.padding_row(padding_idx, table_rows)
    sources = ((spans,), as_rows(grad), order)
    tiles = spans.shape[0] * T.pieces
    _sum_spans(
        device,
        tiles,
        (*sources, sorted_keys, keys.numel(), padding_row, tiles),
        T,
        TRITON_DTYPES[wide],
    )
    tiles = table_rows * T.pieces
    args = ((result,), *sources, run_starts, padding_row, tiles)
    _sum_runs(device, tiles, args, T, TRITON_DTYPES[wide])
