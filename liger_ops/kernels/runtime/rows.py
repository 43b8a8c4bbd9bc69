"""Tensors as rows of their last dimension: described on the host, addressed in kernels.

An operand is `(tensor,)` if contiguous, `(tensor, stride)` if its rows are evenly spaced, and
`(tensor, three strides, two sizes)` otherwise, as for heads transposed from `[B, S, H, D]`.

A block is `(rows, live, start)`: row indices, a mask of those that exist, and a first column.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .tiling import Tiling

Operand = tuple[Any, ...]
# Triton 3.6 cannot take a plain string as a default.
_NO_POLICY = tl.constexpr("")
# For an access whose lines should leave the cache before those that will be read again.
LAST_USE = tl.constexpr("evict_first")
# More elements than this from every program at once would push each other out of L2.
MOST_PREFETCHED = tl.constexpr(2**16)


def as_rows(tensor: Tensor | None) -> Operand | None:
    """Copies only if columns are not adjacent, or rows are spread over more than three strides."""
    if tensor is None:
        return None
    if tensor.is_contiguous():
        return (tensor,)
    *sizes, width = tensor.shape
    *strides, column_stride = tensor.stride()
    merged: list[tuple[int, int]] = []
    for size, stride in zip(sizes, strides, strict=True):
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size != 1:
            merged.append((size, stride))
    if (column_stride != 1 and width != 1) or len(merged) > 3:
        return (tensor.contiguous(),)
    if len(merged) == 1:
        return tensor, merged[0][1]
    (_, outer), (middle_size, middle), (inner_size, inner) = [(1, 0), *merged][-3:]
    return tensor, outer, middle, inner, middle_size, inner_size


def elementwise_width(like: Tensor, *operands: Operand | None) -> int:
    """The row width for an elementwise kernel. Contiguous tensors are cut into short rows."""
    if all_contiguous(*operands):
        return 8 if like.numel() % 8 == 0 else 1
    return like.shape[-1]


def all_contiguous(*operands: Operand | None) -> bool:
    return all(operand is None or len(operand) == 1 for operand in operands)


def block_tiles(rows: int, T: Tiling) -> int:
    return T.row_tiles(rows) * T.pieces


@triton.jit
def row_pointers(X: tl.tuple, rows: tl.tensor, width: tl.tensor) -> tl.tensor:
    if len(X) == 1:
        offsets = rows.to(tl.int64) * width
    elif len(X) == 2:
        offsets = rows.to(tl.int64) * X[1]
    else:
        inner, rest = rows % X[5], rows // X[5]
        middle, outer = rest % X[4], rest // X[4]
        offsets = outer.to(tl.int64) * X[1] + middle.to(tl.int64) * X[2] + inner.to(tl.int64) * X[3]
    return X[0] + offsets


@triton.jit
def tile_rows(tile: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return (tile * T.rows + tl.arange(0, T.rows))[:, None]


@triton.jit
def block_count(n_rows: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return tl.cdiv(n_rows, T.rows) * T.pieces


@triton.jit
def locate_block(tile: tl.tensor, n_rows: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """The rows of a tile that is one piece of them, which of them exist, and its first column."""
    rows = tile_rows(tile // T.pieces, T)
    return rows, rows < n_rows, tile % T.pieces * T.piece


@triton.jit
def piece_mask(live: tl.tensor, start: tl.tensor, T: tl.constexpr) -> tl.tensor:
    if T.width % T.piece == 0:
        return live
    else:
        return live & (start + tl.arange(0, T.piece) < T.width)[None, :]


@triton.jit
def load_piece(
    pointers: tl.tensor, live: tl.tensor, start: tl.tensor, T: tl.constexpr, ACC: tl.constexpr
) -> tl.tensor:
    """One piece of each live row, widened; zero elsewhere."""
    columns = (start + tl.arange(0, T.piece))[None, :]
    return tl.load(pointers + columns, piece_mask(live, start, T), other=0.0).to(ACC)


@triton.jit
def store(
    pointers: tl.tensor, value: tl.tensor, mask: tl.tensor, EVICTION: tl.constexpr = _NO_POLICY
) -> None:
    # The interpreter turns float64 into bfloat16 as if that were an integer.
    if pointers.dtype.element_ty == tl.bfloat16 and value.dtype == tl.float64:
        tl.store(pointers, value.to(tl.float32), mask, eviction_policy=EVICTION)
    else:
        tl.store(pointers, value, mask, eviction_policy=EVICTION)


@triton.jit
def store_piece(
    pointers: tl.tensor, live: tl.tensor, start: tl.tensor, value: tl.tensor, T: tl.constexpr
) -> None:
    columns = (start + tl.arange(0, T.piece))[None, :]
    store(pointers + columns, value, piece_mask(live, start, T))


@triton.jit
def load_block(X: tl.tuple, block: tl.tuple, T: tl.constexpr, ACC: tl.constexpr) -> tl.tensor:
    rows, live, start = block
    return load_piece(row_pointers(X, rows, T.width), live, start, T, ACC)


@triton.jit
def store_block(X: tl.tuple, block: tl.tuple, value: tl.tensor, T: tl.constexpr) -> None:
    rows, live, start = block
    store_piece(row_pointers(X, rows, T.width), live, start, value, T)


@triton.jit
def prefetch(first: tl.tensor, count: tl.tensor) -> None:
    """Has one thread ask for so many elements to be brought into L2 (sm_90 and later)."""
    # The instruction takes whole, aligned 16-byte vectors; these lie among the elements.
    address = (first.to(tl.int64) + 15) // 16 * 16
    size = (count * first.dtype.element_ty.primitive_bitwidth // 128 - 1) * 16
    tl.inline_asm_elementwise(
        "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0; "
        "@first cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r",
        [address, size],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
