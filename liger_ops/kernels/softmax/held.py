"""Kernels for rows that fit in registers. `T.width` is the width, padded to whole pieces.

The loops keep their address arithmetic inside, since hoisting it would take a register for each
element that is loaded on its own.
"""

# Tuples grow in loops that Triton unrolls, where a local cannot be annotated.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from ..losses.logit_rows import INFINITY
from ..runtime.launch import kernel
from ..runtime.math_functions import exp
from ..runtime.rows import row_pointers, store, tile_rows


@triton.jit
def _piece(X: tl.tuple, block: tl.tuple, INDEX: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """The pointers and the mask of one piece. Only the last can reach past the end of a row."""
    rows, live, width = block
    columns = tl.arange(0, T.piece)[None, :]
    if T.pieces - 1 == INDEX:
        live = live & (columns < width - INDEX * T.piece)
    return row_pointers(X, rows, width) + columns + INDEX * T.piece, live


@triton.jit
def _load(
    X: tl.tuple, block: tl.tuple, OTHER: tl.constexpr, T: tl.constexpr, ACC: tl.constexpr
) -> tl.tuple:
    pieces = ()
    for i in tl.static_range(T.pieces):
        pointers, mask = _piece(X, block, i, T)
        pieces += (tl.load(pointers, mask, other=OTHER).to(ACC),)
    return pieces


@kernel
def forward(
    Y: tl.tuple,
    X: tl.tuple,
    n_rows: tl.tensor,
    vectors: tl.tensor,
    T: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    width = vectors * T.vector
    for tile in tl.range(
        tl.program_id(0), tl.cdiv(n_rows, T.rows), tl.num_programs(0), disable_licm=True
    ):
        rows = tile_rows(tile, T)
        block = (rows, rows < n_rows, width)
        xs = _load(X, block, -INFINITY, T, ACC)
        tops = xs[0]
        for i in tl.static_range(1, T.pieces):
            tops = tl.maximum(tops, xs[i])
        top = tl.max(tops, 1, keep_dims=True)
        values = (exp(xs[0] - top),)
        totals = values[0]
        for i in tl.static_range(1, T.pieces):
            values += (exp(xs[i] - top),)
            totals += values[i]
        scale = 1.0 / tl.sum(totals, 1, keep_dims=True)
        for i in tl.static_range(T.pieces):
            pointers, mask = _piece(Y, block, i, T)
            store(pointers, values[i] * scale, mask)


@kernel
def backward(
    DX: tl.tuple,
    Y: tl.tuple,
    G: tl.tuple,
    n_rows: tl.tensor,
    vectors: tl.tensor,
    T: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    width = vectors * T.vector
    for tile in tl.range(
        tl.program_id(0), tl.cdiv(n_rows, T.rows), tl.num_programs(0), disable_licm=True
    ):
        rows = tile_rows(tile, T)
        block = (rows, rows < n_rows, width)
        ys, grads = _load(Y, block, 0.0, T, ACC), _load(G, block, 0.0, T, ACC)
        products = ys[0] * grads[0]
        for i in tl.static_range(1, T.pieces):
            products += ys[i] * grads[i]
        mean = tl.sum(products, 1, keep_dims=True)
        for i in tl.static_range(T.pieces):
            pointers, mask = _piece(DX, block, i, T)
            store(pointers, ys[i] * (grads[i] - mean), mask)
