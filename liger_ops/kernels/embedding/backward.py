"""Sums the gradient of each run of equal indices, in a fixed order and in fp32, and rounds once.

A frequent index would keep one program busy long after the rest have finished, so the sorted keys
are dealt out in equal spans. A run that lies within a span is finished there. One that crosses
spans leaves a partial sum in each, and a second launch adds those while it zeroes the other rows.

Span i has two rows of partial sums: 2i for a run that began before it, and 2i + 1 for one that
begins in it and goes on. A row of the table is marked with the span after its run's last, or 0.
"""

# Tuples grow in loops that Triton unrolls, where a local cannot be annotated.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl
from torch import Tensor

import torch_library_defs as defs
from torch_library_defs.core.precision import compute_dtype

from ...backend import kernel_for
from ...devices import profile_of
from ..runtime.launch import kernel
from ..runtime.rows import (
    as_rows,
    block_count,
    block_tiles,
    locate_block,
    row_pointers,
    store_block,
)
from ..runtime.tiling import ceil_div
from . import plans
from .sort import sort_indices

SPAN = tl.constexpr(32)


@triton.jit
def _locate_span(tile: tl.tensor, T: tl.constexpr) -> tl.tuple:
    return tl.cast(tile // T.pieces, tl.int64), tile % T.pieces * T.piece + tl.arange(0, T.piece)


@triton.jit
def _key_at(KEYS: tl.tensor, at: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.load(KEYS + at, (at >= 0) & (at < count), other=-1)


@triton.jit
def _has_gradient(key: tl.tensor, table_rows: tl.tensor, padding_row: tl.tensor) -> tl.tensor:
    return (key >= 0) & (key < table_rows) & (key != padding_row)


@kernel
def _sum_spans(
    OUT: tl.tuple,
    PARTIALS: tl.tuple,
    KEYS: tl.tensor,
    MARKS: tl.tensor,
    count: tl.tensor,
    table_rows: tl.tensor,
    padding_row: tl.tensor,
    tiles: tl.tensor,
    GRAD: tl.tuple,
    ORDER: tl.tensor,
    T: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        span, columns = _locate_span(tile, T)
        first, inside = span * SPAN, columns < T.width
        before, key = _key_at(KEYS, first - 1, count), tl.load(KEYS + first)
        last = _key_at(KEYS, first + SPAN - 1, count)
        total = tl.zeros((T.piece,), PARTIALS[0].dtype.element_ty)
        for base in range(first, tl.minimum(first + SPAN, count), T.rows):
            # Every load comes before the first store, which later loads could not overtake.
            rows, next_keys = (), ()
            for i in tl.static_range(T.rows):
                token = tl.load(ORDER + base + i, base + i < count, other=0)
                rows += (tl.load(row_pointers(GRAD, token, T.width) + columns, inside),)
                next_keys += (_key_at(KEYS, base + i + 1, count),)
            for i in tl.static_range(T.rows):
                total += rows[i].to(total.dtype)
                if next_keys[i] != key:
                    if _has_gradient(key, table_rows, padding_row):
                        tl.store(MARKS + key, span + 1)
                        if key == before:
                            partial = row_pointers(PARTIALS, 2 * span, T.width)
                            tl.store(partial + columns, total, inside)
                        else:
                            tl.store(row_pointers(OUT, key, T.width) + columns, total, inside)
                    total = tl.zeros_like(total)
                key = next_keys[i]
        if (key == last) & _has_gradient(key, table_rows, padding_row):
            partial = row_pointers(PARTIALS, 2 * span + (key != before), T.width)
            tl.store(partial + columns, total, inside)


@kernel
def _finish(
    OUT: tl.tuple,
    PARTIALS: tl.tuple,
    KEYS: tl.tensor,
    MARKS: tl.tensor,
    count: tl.tensor,
    table_rows: tl.tensor,
    padding_row: tl.tensor,
    span_tiles: tl.tensor,
    T: tl.constexpr,
    ZEROS: tl.constexpr,
) -> None:
    """The runs' tiles come first, so that the zeros hide their latency."""
    tiles = span_tiles + block_count(table_rows.to(tl.int64), ZEROS)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        if tile < span_tiles:
            span, columns = _locate_span(tile, T)
            first, inside = span * SPAN, columns < T.width
            key = _key_at(KEYS, first + SPAN, count)
            crosses = key == _key_at(KEYS, first + SPAN - 1, count)
            begins = key != _key_at(KEYS, first - 1, count)
            if crosses & begins & _has_gradient(key, table_rows, padding_row):
                end = tl.load(MARKS + key)
                total = tl.load(row_pointers(PARTIALS, 2 * span + 1, T.width) + columns, inside)
                for base in range(span + 1, end, T.rows):
                    for i in tl.static_range(T.rows):
                        partial = row_pointers(PARTIALS, 2 * tl.cast(base + i, tl.int64), T.width)
                        total += tl.load(partial + columns, inside & (base + i < end), other=0.0)
                tl.store(row_pointers(OUT, key, T.width) + columns, total, inside)
        else:
            rows, live, start = locate_block(tile - span_tiles, table_rows, ZEROS)
            unmarked = tl.load(MARKS + rows, live, other=1) == 0
            zeros = tl.zeros((ZEROS.rows, ZEROS.piece), OUT[0].dtype.element_ty)
            store_block(OUT, (rows, unmarked, start), zeros, ZEROS)


@kernel_for(defs.embedding.embedding_backward)
def backward(
    result: Tensor, grad: Tensor, indices: Tensor, table_rows: int, padding_idx: int | None
) -> None:
    if grad.numel() == 0:
        result.zero_()
        return
    width, device, count = grad.shape[-1], grad.device, indices.numel()
    keys, order, marks = sort_indices(indices, table_rows)
    spans, profile = ceil_div(count, SPAN.value), profile_of(device)
    partials = grad.new_empty((2 * spans, width), dtype=compute_dtype(grad))
    padding_row = defs.embedding.padding_row(padding_idx, table_rows)
    shared = ((result,), (partials,), keys, marks, count, table_rows, padding_row)

    T = plans.row_sums(profile, width, grad.itemsize)
    tiles = spans * T.pieces
    _sum_spans(device, tiles, (*shared, tiles, as_rows(grad), order), T)

    T = plans.row_sums(profile, width, partials.itemsize)
    tiles, zeros = spans * T.pieces, plans.table_blocks(profile, width, grad.itemsize)
    _finish(device, tiles + block_tiles(table_rows, zeros), (*shared, tiles), T, zeros)
