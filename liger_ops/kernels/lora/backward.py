"""Two kernels for up to three projections: back through the narrows to x, and to the adapters."""

import triton
import triton.language as tl

from ..runtime.launch import kernel
from ..runtime.rows import tile_rows
from .tiles import (
    add_product,
    dropped,
    load,
    load_at,
    locate,
    locate_a,
    locate_b,
    locate_narrow,
    store_at,
)


@triton.jit
def _grad_narrow(
    GRAD_NARROW: tl.tensor,
    GRAD: tl.tuple,
    B: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    T: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    ranks, total = (
        tl.arange(0, S.padded_rank)[None, :],
        tl.zeros((T.rows, S.padded_rank), tl.float32),
    )
    for start in tl.range(0, S.outputs, T.piece, num_stages=T.stages):
        columns = start + tl.arange(0, T.piece)
        b = load_at(locate_b(B, ranks, columns[:, None], S), GRAD_NARROW)
        total = add_product(total, load(GRAD, (rows, live, columns[None, :]), T, S.outputs), b)
    found = (total * tl.cast(scale, tl.float32)).to(GRAD_NARROW.dtype.element_ty)
    store_at(locate_narrow(GRAD_NARROW, rows, live, S), found)
    return found


@triton.jit
def _grad_x(
    grad_narrow: tl.tensor,
    A: tl.tensor,
    MASK: tl.tuple,
    GRAD_NARROW: tl.tensor,
    block: tl.tuple,
    T: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    _, _, columns = block
    a = load_at(locate_a(A, tl.arange(0, S.padded_rank)[:, None], columns, S), GRAD_NARROW)
    return dropped(tl.dot(grad_narrow, a), MASK, block, T, S)


@kernel
def through_narrow(
    GRAD_NARROW: tl.tensor,
    GRAD_X: tl.tuple,
    n_rows: tl.tensor,
    GRAD_1: tl.tuple,
    A_1: tl.tensor,
    B_1: tl.tensor,
    scale_1: tl.tensor,
    MASK_1: tl.tuple,
    GRAD_2: tl.tuple,
    A_2: tl.tensor,
    B_2: tl.tensor,
    scale_2: tl.tensor,
    MASK_2: tl.tuple,
    GRAD_3: tl.tuple,
    A_3: tl.tensor,
    B_3: tl.tensor,
    scale_3: tl.tensor,
    MASK_3: tl.tuple,
    T: tl.constexpr,
    S_1: tl.constexpr,
    S_2: tl.constexpr,
    S_3: tl.constexpr,
) -> None:
    for tile in tl.range(
        tl.program_id(0),
        tl.cdiv(n_rows, T.rows),
        tl.num_programs(0),
        num_stages=1,
        disable_licm=True,
    ):
        rows = tile_rows(tile, T)
        live = rows < n_rows
        first = _grad_narrow(GRAD_NARROW, GRAD_1, B_1, scale_1, rows, live, T, S_1)
        if A_2 is not None:
            second = _grad_narrow(GRAD_NARROW, GRAD_2, B_2, scale_2, rows, live, T, S_2)
        if A_3 is not None:
            third = _grad_narrow(GRAD_NARROW, GRAD_3, B_3, scale_3, rows, live, T, S_3)
        if GRAD_X is not None:
            for start in tl.range(0, S_1.inputs, T.piece, num_stages=T.stages):
                block = rows, live, (start + tl.arange(0, T.piece))[None, :]
                value = _grad_x(first, A_1, MASK_1, GRAD_NARROW, block, T, S_1)
                if A_2 is not None:
                    value += _grad_x(second, A_2, MASK_2, GRAD_NARROW, block, T, S_2)
                if A_3 is not None:
                    value += _grad_x(third, A_3, MASK_3, GRAD_NARROW, block, T, S_3)
                store_at(locate(GRAD_X, block, T, S_1.inputs), value)


@triton.jit
def _sum_over_tokens(
    WIDE: tl.tuple,
    MASK: tl.tuple,
    NARROW: tl.tensor,
    columns: tl.tensor,
    n_rows: tl.tensor,
    T: tl.constexpr,
    S: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """One piece of `wide.T @ narrow`."""
    total = tl.zeros((T.piece, S.padded_rank), tl.float32)
    for tile in tl.range(tl.cdiv(n_rows, T.rows), num_stages=T.stages):
        rows = tile * T.rows + tl.arange(0, T.rows)
        # Loading it transposed, unlike transposing it, lets the pipeline copy it asynchronously.
        block = rows[None, :], (rows < n_rows)[None, :], columns
        wide = dropped(load(WIDE, block, T, WIDTH), MASK, block, T, S)
        narrow = load_at(locate_narrow(NARROW, rows[:, None], (rows < n_rows)[:, None], S), NARROW)
        total = add_product(total, wide, narrow)
    return total


@triton.jit
def _of_adapter(
    tile: tl.tensor,
    NARROWS: tl.tuple,
    GRAD_A: tl.tensor,
    GRAD_B: tl.tensor,
    X: tl.tuple,
    GRAD: tl.tuple,
    scale: tl.tensor,
    MASK: tl.tuple,
    n_rows: tl.tensor,
    T: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Takes the tile if it is one of this adapter's. Returns its number among the later ones."""
    NARROW, GRAD_NARROW = NARROWS
    ranks, piece = tl.arange(0, S.padded_rank)[None, :], tl.arange(0, T.piece)[:, None]
    if GRAD_A is not None:
        if (tile >= 0) & (tile < tl.cdiv(S.inputs, T.piece)):
            inputs = tile * T.piece + piece
            of_a = _sum_over_tokens(X, MASK, GRAD_NARROW, inputs, n_rows, T, S, S.inputs)
            store_at(locate_a(GRAD_A, ranks, inputs, S), of_a)
        tile -= tl.cdiv(S.inputs, T.piece)
    if GRAD_B is not None:
        if (tile >= 0) & (tile < tl.cdiv(S.outputs, T.piece)):
            outputs = tile * T.piece + piece
            of_b = _sum_over_tokens(GRAD, None, NARROW, outputs, n_rows, T, S, S.outputs)
            store_at(locate_b(GRAD_B, ranks, outputs, S), of_b * tl.cast(scale, tl.float32))
        tile -= tl.cdiv(S.outputs, T.piece)
    return tile


@kernel
def adapters(
    NARROW: tl.tensor,
    GRAD_NARROW: tl.tensor,
    n_rows: tl.tensor,
    n_tiles: tl.tensor,
    GRAD_A_1: tl.tensor,
    GRAD_B_1: tl.tensor,
    X_1: tl.tuple,
    GRAD_1: tl.tuple,
    scale_1: tl.tensor,
    MASK_1: tl.tuple,
    GRAD_A_2: tl.tensor,
    GRAD_B_2: tl.tensor,
    X_2: tl.tuple,
    GRAD_2: tl.tuple,
    scale_2: tl.tensor,
    MASK_2: tl.tuple,
    GRAD_A_3: tl.tensor,
    GRAD_B_3: tl.tensor,
    X_3: tl.tuple,
    GRAD_3: tl.tuple,
    scale_3: tl.tensor,
    MASK_3: tl.tuple,
    T: tl.constexpr,
    S_1: tl.constexpr,
    S_2: tl.constexpr,
    S_3: tl.constexpr,
) -> None:
    """A tile is a piece of one gradient. Those of a shared x run at once, and meet in the cache."""
    BOTH = NARROW, GRAD_NARROW
    for tile in tl.range(
        tl.program_id(0), n_tiles, tl.num_programs(0), num_stages=1, disable_licm=True
    ):
        at = _of_adapter(
            tile, BOTH, GRAD_A_1, GRAD_B_1, X_1, GRAD_1, scale_1, MASK_1, n_rows, T, S_1
        )
        if scale_2 is not None:
            at = _of_adapter(
                at, BOTH, GRAD_A_2, GRAD_B_2, X_2, GRAD_2, scale_2, MASK_2, n_rows, T, S_2
            )
        if scale_3 is not None:
            _of_adapter(at, BOTH, GRAD_A_3, GRAD_B_3, X_3, GRAD_3, scale_3, MASK_3, n_rows, T, S_3)
