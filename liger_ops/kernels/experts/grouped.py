"""Grouped matrix products: each expert's rows times its weight, and the weights' gradients.

`P` is a `Product`. The outer loops are not pipelined, for the reason that the LoRA kernels give.
"""

import triton
import triton.language as tl

from ..runtime.launch import kernel
from ..runtime.rows import row_pointers, store
from .routing import rows_of

# So many tiles of rows take their columns in turn, so that a wide weight is read from L2.
BAND = tl.constexpr(8)


@triton.jit
def _in_bands(tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.constexpr) -> tl.tuple:
    first = tile // column_tiles // BAND * BAND
    height, within = tl.minimum(row_tiles - first, BAND), tile - first * column_tiles
    return first + within % height, within // height


@triton.jit
def _add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor, P: tl.constexpr) -> tl.tensor:
    if a.dtype == tl.float64:
        return total + tl.sum(a[:, :, None] * b[None, :, :], 1)
    elif a.dtype == tl.float32 and not P.tf32:
        # Subtracting keeps Triton from merging the two sums, which would lose digits in a long one.
        return total - tl.dot(-a, b, input_precision="ieee")
    else:
        return tl.dot(a, b, total)


@triton.jit
def _zeros(X: tl.tuple, T: tl.constexpr) -> tl.tensor:
    WIDE: tl.constexpr = tl.float64 if X[0].dtype.element_ty == tl.float64 else tl.float32
    return tl.zeros((T.rows, T.piece), WIDE)


@triton.jit
def _load_where(pointers: tl.tensor, exists: tl.tensor, IS_RAGGED: tl.constexpr) -> tl.tensor:
    if IS_RAGGED:
        return tl.load(pointers, exists, other=0.0)
    else:
        return tl.load(pointers)


@triton.jit
def _add_projection(
    total: tl.tensor,
    X: tl.tuple,
    rows: tl.tensor,
    WEIGHT: tl.tuple,
    expert: tl.tensor,
    columns: tl.tensor,
    T: tl.constexpr,
    P: tl.constexpr,
) -> tl.tensor:
    """`total + X[rows] @ WEIGHT[expert, columns].T`."""
    IS_RAGGED: tl.constexpr = P.size % P.step != 0
    inputs = tl.arange(0, P.step)
    x_at = row_pointers(X, rows[:, None], P.size) + inputs[None, :]
    weight_at = WEIGHT[0] + expert.to(tl.int64) * WEIGHT[1]
    if P.along_inputs:
        weight_at += columns.to(tl.int64)[None, :] * WEIGHT[2] + inputs[:, None]
        weight_step = P.step
    else:
        weight_at += inputs.to(tl.int64)[:, None] * WEIGHT[2] + columns[None, :]
        weight_step = tl.full((), P.step, tl.int64) * WEIGHT[2]
    for first in tl.range(0, P.size, P.step, num_stages=T.stages if P.size > P.step else 1):
        is_input = inputs < P.size - first
        x = _load_where(x_at, is_input[None, :], IS_RAGGED)
        exists = (columns < T.width)[None, :]
        if IS_RAGGED:
            exists &= is_input[:, None]
        weight = _load_where(weight_at, exists, IS_RAGGED or T.width % T.piece != 0)
        total = _add_product(total, x, weight, P)
        x_at += P.step
        weight_at += weight_step
    return total


@kernel
def project(
    OUT: tl.tuple,
    X: tl.tuple,
    PAIRS: tl.tensor,
    WEIGHT: tl.tuple,
    NARROW: tl.tuple,
    FACTOR: tl.tuple,
    ENDS: tl.tensor,
    scale: tl.tensor,
    n_slots: tl.tensor,
    T: tl.constexpr,
    P: tl.constexpr,
    OF_NARROW: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    """`OUT[rows] = scale * X[rows] @ WEIGHT[expert].T + NARROW[rows] @ FACTOR[expert].T`.

    With PAIRS, X holds tokens, which are gathered as they are read. Without X, OUT holds the first
    term already.

    An expert's tiles of rows take the slots from `start // T.rows + expert` on. That leaves a few
    empty, but a program finds its expert with one comparison.
    """
    first_tile, stride = tl.program_id(0), tl.num_programs(0)
    for tile in tl.range(first_tile, n_slots * T.pieces, stride, num_stages=1, disable_licm=True):
        slot, piece = _in_bands(tile, n_slots, T.pieces)
        experts = tl.arange(0, P.padded_experts)
        ends = tl.load(ENDS + tl.minimum(experts, EXPERTS - 1))
        is_earlier = (ends // T.rows + experts < slot) & (experts < EXPERTS - 1)
        expert = tl.sum(is_earlier.to(tl.int32), 0)
        start, end = rows_of(ENDS, expert)
        start += (slot - start // T.rows - expert) * T.rows
        if start < end:
            rows, columns = start + tl.arange(0, T.rows), piece * T.piece + tl.arange(0, T.piece)
            # Rows past the end repeat the last, so that the loops need no mask for them.
            read = tl.minimum(rows, end - 1)
            total = _zeros(OUT, T)
            if X is not None:
                sources = read if PAIRS is None else tl.load(PAIRS + read) // P.top_k
                total = _add_projection(total, X, sources, WEIGHT, expert, columns, T, P)
            if scale is not None:
                total *= tl.full((), scale, total.dtype)
            if NARROW is not None:
                total = _add_projection(total, NARROW, read, FACTOR, expert, columns, T, OF_NARROW)
            out_at = row_pointers(OUT, rows[:, None], T.width) + columns[None, :]
            is_live = (rows < end)[:, None] & (columns < T.width)[None, :]
            if X is None:
                total += tl.load(out_at, is_live, other=0.0).to(total.dtype)
            store(out_at, total, is_live)


@kernel
def weight_gradient(
    OUT: tl.tensor,
    LEFT: tl.tuple,
    RIGHT: tl.tuple,
    ENDS: tl.tensor,
    T: tl.constexpr,
    P: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    """`OUT[expert] = LEFT[rows].T @ RIGHT[rows]`.

    Gathering tokens inside this loop would cost several times more than spreading them first.
    """
    HEIGHT: tl.constexpr = P.size
    ROW_TILES: tl.constexpr = (HEIGHT + T.rows - 1) // T.rows
    TILES: tl.constexpr = ROW_TILES * T.pieces
    first_tile, stride = tl.program_id(0), tl.num_programs(0)
    for tile in tl.range(first_tile, EXPERTS * TILES, stride, num_stages=1, disable_licm=True):
        expert = tl.cast(tile // TILES, tl.int32)
        row_tile, piece = _in_bands(tile % TILES, ROW_TILES, T.pieces)
        lefts = (row_tile * T.rows + tl.arange(0, T.rows))[:, None]
        rights = (piece * T.piece + tl.arange(0, T.piece))[None, :]
        start, end = rows_of(ENDS, expert)
        total = _zeros(LEFT, T)
        for first in tl.range(start, end, P.step, num_stages=T.stages):
            rows = first + tl.arange(0, P.step)
            left_at = row_pointers(LEFT, rows[None, :], HEIGHT) + lefts
            right_at = row_pointers(RIGHT, rows[:, None], T.width) + rights
            left = tl.load(left_at, (rows < end)[None, :] & (lefts < HEIGHT), other=0.0)
            right = tl.load(right_at, (rows < end)[:, None] & (rights < T.width), other=0.0)
            total = _add_product(total, left, right, P)
        out_at = OUT + (expert.to(tl.int64) * HEIGHT + lefts) * T.width + rights
        store(out_at, total, (lefts < HEIGHT) & (rights < T.width))
