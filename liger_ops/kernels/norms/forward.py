"""Forward kernels of the norms: one for rows that fit in registers, one for rows of any width.

With a residual R, the row that is normalised is `X + R`, rounded and stored as H. With a GATE,
its activation multiplies the row or the result, as GATING says.
"""

import triton
import triton.language as tl

from ..activation_math import value_and_slope
from ..runtime.launch import kernel
from ..runtime.rows import load_block, prefetch, row_pointers, store_block, tile_rows
from . import norm_math as math
from .gating import group_weight


@triton.jit
def _load_gate(
    GATE: tl.tuple, block: tl.tuple, T: tl.constexpr, GATING: tl.constexpr, ACC: tl.constexpr
) -> tl.tensor:
    return value_and_slope(load_block(GATE, block, T, ACC), GATING.activation)[0]


@triton.jit
def _load_input(
    X: tl.tuple,
    R: tl.tuple,
    H: tl.tuple,
    GATE: tl.tuple,
    block: tl.tuple,
    T: tl.constexpr,
    GATING: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tensor:
    x = load_block(X, block, T, ACC)
    if GATING.before:
        x *= _load_gate(GATE, block, T, GATING, ACC)
    if R is not None:
        x = (x + load_block(R, block, T, ACC)).to(H[0].dtype.element_ty).to(ACC)
    return x


@triton.jit
def _output(
    x: tl.tensor,
    factors: tl.tuple,
    start: tl.tensor,
    W: tl.tensor,
    B: tl.tensor,
    offset: tl.tensor,
    T: tl.constexpr,
    KIND: tl.constexpr,
    ROUND: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    if KIND == "poly":
        of_x, of_square, of_cube = factors
        y = x * (of_x + x * (of_square + x * of_cube)) + tl.load(B).to(x.dtype)
    else:
        y = math.scaled(
            x, factors[0], math.load_scale(W, offset, start, T, KIND, x.dtype), ROUND, DTYPE
        )
        if B is not None:
            y += math.load_channels(B, start, T, x.dtype)
    return y


@kernel
def held(
    Y: tl.tuple,
    H: tl.tuple,
    X: tl.tuple,
    R: tl.tuple,
    GATE: tl.tuple,
    W: tl.tensor,
    B: tl.tensor,
    n_rows: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    T: tl.constexpr,
    KIND: tl.constexpr,
    ROUND: tl.constexpr,
    GATING: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = (X if R is None else H)[0].dtype.element_ty
    powers, epsilon = math.load_powers(W, KIND, ACC), tl.full((), eps, ACC)
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, T.rows), tl.num_programs(0)):
        rows = tile_rows(tile, T)
        live = rows < n_rows
        OWN_W = W if W is None or GATING.groups == 1 else group_weight(W, rows % GATING.groups, T)
        xs, gates, totals = (), (), None
        for i in tl.static_range(T.pieces):
            xs += (_load_input(X, R, H, GATE, (rows, live, i * T.piece), T, GATING, ACC),)
            if GATING.after:
                gates += (_load_gate(GATE, (rows, live, i * T.piece), T, GATING, ACC),)
            totals = math.add_each(totals, (xs[i],))
        if T.prefetch:
            if tile + T.prefetch < n_rows:
                prefetch(row_pointers(X, tile + T.prefetch, T.width), T.width)
        if R is not None:
            for i in tl.static_range(T.pieces):
                store_block(H, (rows, live, i * T.piece), xs[i], T)
        mean = math.sum_each(totals)[0] * (1.0 / T.width)
        terms = None
        for i in tl.static_range(T.pieces):
            x = math.centered(xs[i], mean, i * T.piece, T, KIND)
            terms = math.add_each(terms, math.forward_terms(x, KIND))
        factors = math.forward_factors(math.sum_each(terms), live, powers, epsilon, T, KIND)
        for i in tl.static_range(T.pieces):
            x = math.centered(xs[i], mean, i * T.piece, T, KIND)
            y = _output(x, factors, i * T.piece, OWN_W, B, offset, T, KIND, ROUND, DTYPE)
            if GATING.after:
                y *= gates[i]
            store_block(Y, (rows, live, i * T.piece), y, T)


@kernel
def streamed(
    Y: tl.tuple,
    H: tl.tuple,
    X: tl.tuple,
    R: tl.tuple,
    GATE: tl.tuple,
    W: tl.tensor,
    B: tl.tensor,
    n_rows: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    T: tl.constexpr,
    KIND: tl.constexpr,
    ROUND: tl.constexpr,
    GATING: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = (X if R is None else H)[0].dtype.element_ty
    powers, epsilon = math.load_powers(W, KIND, ACC), tl.full((), eps, ACC)
    zeros = tl.zeros((T.rows, T.piece), ACC)
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, T.rows), tl.num_programs(0)):
        rows = tile_rows(tile, T)
        live = rows < n_rows
        OWN_W = W if W is None or GATING.groups == 1 else group_weight(W, rows % GATING.groups, T)
        total = zeros
        if KIND == "layer":
            for start in range(0, T.width, T.piece):
                total += _load_input(X, R, H, GATE, (rows, live, start), T, GATING, ACC)
        mean = tl.sum(total, 1, keep_dims=True) * (1.0 / T.width)
        terms = math.forward_terms(zeros, KIND)
        for start in range(0, T.width, T.piece):
            x = _load_input(X, R, H, GATE, (rows, live, start), T, GATING, ACC)
            x = math.centered(x, mean, start, T, KIND)
            terms = math.add_each(terms, math.forward_terms(x, KIND))
        factors = math.forward_factors(math.sum_each(terms), live, powers, epsilon, T, KIND)
        for i in range(T.pieces):
            # Backwards, since the end of the row is the likeliest part to be in cache still.
            block = (rows, live, (T.pieces - 1 - i) * T.piece)
            x = _load_input(X, R, H, GATE, block, T, GATING, ACC)
            if R is not None:
                store_block(H, block, x, T)
            x = math.centered(x, mean, block[2], T, KIND)
            y = _output(x, factors, block[2], OWN_W, B, offset, T, KIND, ROUND, DTYPE)
            if GATING.after:
                y *= _load_gate(GATE, block, T, GATING, ACC)
            store_block(Y, block, y, T)
