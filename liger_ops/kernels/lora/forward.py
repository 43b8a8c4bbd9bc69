"""From x, which is read once, through the narrows to the low-rank terms of up to three results."""

import triton
import triton.language as tl

from ..runtime.launch import kernel
from ..runtime.rows import tile_rows
from .tiles import (
    add_product,
    dropped,
    load,
    load_at,
    load_b,
    locate,
    locate_a,
    locate_narrow,
    store_at,
)


@triton.jit
def _add_piece(
    total: tl.tensor,
    x: tl.tensor,
    A: tl.tensor,
    MASK: tl.tuple,
    NARROW: tl.tensor,
    block: tl.tuple,
    T: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    rows, live, start = block
    ranks, columns = tl.arange(0, S.padded_rank)[None, :], start + tl.arange(0, T.piece)
    a = load_at(locate_a(A, ranks, columns[:, None], S), NARROW)
    return add_product(total, dropped(x, MASK, (rows, live, columns[None, :]), T, S), a)


@triton.jit
def _finish(
    total: tl.tensor,
    NARROW: tl.tensor,
    OUT: tl.tuple,
    B: tl.tensor,
    scale: tl.tensor,
    ADDEND: tl.tuple,
    rows: tl.tensor,
    live: tl.tensor,
    T: tl.constexpr,
    S: tl.constexpr,
) -> None:
    narrow = total.to(NARROW.dtype.element_ty)
    store_at(locate_narrow(NARROW, rows, live, S), narrow)
    if OUT is not None:
        for start in tl.range(0, S.outputs, T.piece, num_stages=T.stages):
            columns = (start + tl.arange(0, T.piece))[None, :]
            value = tl.dot(narrow, load_b(B, NARROW, columns, S)) * tl.cast(scale, tl.float32)
            if ADDEND is not None:
                value += load(ADDEND, (rows, live, columns), T, S.outputs).to(tl.float32)
            store_at(locate(OUT, (rows, live, columns), T, S.outputs), value)


@kernel
def through_narrow(
    NARROW: tl.tensor,
    X: tl.tuple,
    n_rows: tl.tensor,
    OUT_1: tl.tuple,
    A_1: tl.tensor,
    B_1: tl.tensor,
    scale_1: tl.tensor,
    MASK_1: tl.tuple,
    ADDEND_1: tl.tuple,
    OUT_2: tl.tuple,
    A_2: tl.tensor,
    B_2: tl.tensor,
    scale_2: tl.tensor,
    MASK_2: tl.tuple,
    ADDEND_2: tl.tuple,
    OUT_3: tl.tuple,
    A_3: tl.tensor,
    B_3: tl.tensor,
    scale_3: tl.tensor,
    MASK_3: tl.tuple,
    ADDEND_3: tl.tuple,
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
        first = tl.zeros((T.rows, S_1.padded_rank), tl.float32)
        if A_2 is not None:
            second = tl.zeros((T.rows, S_2.padded_rank), tl.float32)
        if A_3 is not None:
            third = tl.zeros((T.rows, S_3.padded_rank), tl.float32)
        for start in tl.range(0, S_1.inputs, T.piece, num_stages=T.stages):
            block, columns = (rows, live, start), (start + tl.arange(0, T.piece))[None, :]
            x = load(X, (rows, live, columns), T, S_1.inputs)
            first = _add_piece(first, x, A_1, MASK_1, NARROW, block, T, S_1)
            if A_2 is not None:
                second = _add_piece(second, x, A_2, MASK_2, NARROW, block, T, S_2)
            if A_3 is not None:
                third = _add_piece(third, x, A_3, MASK_3, NARROW, block, T, S_3)
        _finish(first, NARROW, OUT_1, B_1, scale_1, ADDEND_1, rows, live, T, S_1)
        if A_2 is not None:
            _finish(second, NARROW, OUT_2, B_2, scale_2, ADDEND_2, rows, live, T, S_2)
        if A_3 is not None:
            _finish(third, NARROW, OUT_3, B_3, scale_3, ADDEND_3, rows, live, T, S_3)
