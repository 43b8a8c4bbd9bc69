"""Backward kernels of the norms. They recompute the row statistics, which costs no traffic.

Each program sums the parameters' gradients over its rows into its own row of PARTIALS: the weight's
from column W_AT and the bias's from B_AT, where those are not -1. G is the result's gradient. GH,
the gradient that reaches the input by way of the residual stream, is added to DX.
"""

import triton
import triton.language as tl

from ..runtime.launch import kernel
from ..runtime.rows import load_block, store_block, tile_rows
from . import norm_math as math


@triton.jit
def store_column_sums(
    PARTIAL: tl.tensor, values: tl.tensor, start: tl.tensor, end: tl.tensor, added: tl.tensor
) -> None:
    """Sums a tile's rows into a row of partial sums, on top of what is there if `added`."""
    columns = start + tl.arange(0, values.shape[1])
    sums = tl.sum(values, 0) + tl.load(PARTIAL + columns, (columns < end) & added, other=0.0)
    tl.store(PARTIAL + columns, sums, columns < end)


@triton.jit
def _store_poly_sums(
    PARTIAL: tl.tensor, sums: tl.tuple, W_AT: tl.constexpr, B_AT: tl.constexpr
) -> None:
    if W_AT >= 0:
        for i in tl.static_range(3):
            tl.store(PARTIAL + W_AT + i, tl.sum(sums[i]))
    if B_AT >= 0:
        tl.store(PARTIAL + B_AT, tl.sum(sums[3]))


@triton.jit
def store_sums(
    PARTIAL: tl.tensor,
    weight_sums: tl.tuple,
    bias_sums: tl.tuple,
    poly_sums: tl.tuple,
    first: tl.tensor,
    T: tl.constexpr,
    KIND: tl.constexpr,
    W_AT: tl.constexpr,
    B_AT: tl.constexpr,
) -> None:
    """Stores the sums that a program has kept, for the pieces from column `first` on."""
    if KIND == "poly":
        _store_poly_sums(PARTIAL, poly_sums, W_AT, B_AT)
    else:
        for i in tl.static_range(len(weight_sums)):
            start = first + i * T.piece
            if W_AT >= 0:
                store_column_sums(PARTIAL + W_AT, weight_sums[i], start, T.width, False)
            if B_AT >= 0:
                store_column_sums(PARTIAL + B_AT, bias_sums[i], start, T.width, False)


@triton.jit
def _row_means(
    X: tl.tuple, rows: tl.tensor, live: tl.tensor, T: tl.constexpr, ACC: tl.constexpr
) -> tl.tensor:
    totals = None
    for i in tl.static_range(T.pieces):
        totals = math.add_each(totals, (load_block(X, (rows, live, i * T.piece), T, ACC),))
    return math.sum_each(totals)[0] * (1.0 / T.width)


@kernel
def held(
    DX: tl.tuple,
    PARTIALS: tl.tensor,
    G: tl.tuple,
    GH: tl.tuple,
    X: tl.tuple,
    W: tl.tensor,
    n_rows: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    T: tl.constexpr,
    KIND: tl.constexpr,
    ACC: tl.constexpr,
    W_AT: tl.constexpr,
    B_AT: tl.constexpr,
    PARTIAL_WIDTH: tl.constexpr,
) -> None:
    """Keeps the parameters' sums in registers, and the row too."""
    scales = ()
    for i in tl.static_range(T.pieces):
        scales += (math.load_scale(W, offset, i * T.piece, T, KIND, ACC),)
    # Sums that nothing stores are removed by the compiler.
    weight_sums = math.repeated(tl.zeros((T.rows, T.piece), ACC), T.pieces)
    bias_sums = weight_sums
    poly_sums = math.repeated(tl.zeros((T.rows, 1), ACC), 4)
    powers, epsilon = math.load_powers(W, KIND, ACC), tl.full((), eps, ACC)
    first, step = tl.program_id(0), tl.num_programs(0)
    for tile in tl.range(first, tl.cdiv(n_rows, T.rows), step, num_stages=T.stages):
        rows = tile_rows(tile, T)
        live = rows < n_rows
        mean = _row_means(X, rows, live, T, ACC)
        xs, grads, grads_h = (), (), ()
        for i in tl.static_range(T.pieces):
            xs += (load_block(X, (rows, live, i * T.piece), T, ACC),)
            grads += (load_block(G, (rows, live, i * T.piece), T, ACC),)
            if GH is not None:
                grads_h += (load_block(GH, (rows, live, i * T.piece), T, ACC),)
        terms = None
        for i in tl.static_range(T.pieces):
            x = math.centered(xs[i], mean, i * T.piece, T, KIND)
            terms = math.add_each(terms, math.backward_terms(x, grads[i], scales[i], KIND))
        sums = math.sum_each(terms)
        factors = math.backward_factors(sums, live, powers, epsilon, T, KIND)
        of_weight, of_bias = (), ()
        for i in tl.static_range(T.pieces):
            x, grad = math.centered(xs[i], mean, i * T.piece, T, KIND), grads[i]
            if DX is not None:
                dx = math.input_gradient(x, grad, scales[i], factors, KIND)
                if GH is not None:
                    dx += grads_h[i]
                store_block(DX, (rows, live, i * T.piece), dx, T)
            of_weight += (grad * (x * factors[0]),)
            of_bias += (grad,)
        if KIND == "poly":
            poly_sums = math.add_each(poly_sums, factors[6:])
        else:
            weight_sums = math.add_each(weight_sums, of_weight)
            bias_sums = math.add_each(bias_sums, of_bias)
    if PARTIALS is not None:
        PARTIAL = PARTIALS + tl.program_id(0).to(tl.int64) * PARTIAL_WIDTH
        store_sums(PARTIAL, weight_sums, bias_sums, poly_sums, 0, T, KIND, W_AT, B_AT)


@kernel
def streamed(
    DX: tl.tuple,
    PARTIALS: tl.tensor,
    G: tl.tuple,
    GH: tl.tuple,
    X: tl.tuple,
    W: tl.tensor,
    n_rows: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    T: tl.constexpr,
    KIND: tl.constexpr,
    ACC: tl.constexpr,
    W_AT: tl.constexpr,
    B_AT: tl.constexpr,
    PARTIAL_WIDTH: tl.constexpr,
) -> None:
    """Keeps the parameters' sums in memory, and so takes several rows for each visit to them."""
    zeros = tl.zeros((T.rows, T.piece), ACC)
    poly_sums = math.repeated(tl.zeros((T.rows, 1), ACC), 4)
    powers, epsilon = math.load_powers(W, KIND, ACC), tl.full((), eps, ACC)
    program = tl.program_id(0)
    if PARTIALS is not None:
        PARTIAL = PARTIALS + program.to(tl.int64) * PARTIAL_WIDTH
    for tile in range(program, tl.cdiv(n_rows, T.rows), tl.num_programs(0)):
        rows = tile_rows(tile, T)
        live = rows < n_rows
        total = zeros
        if KIND == "layer":
            for start in tl.range(0, T.width, T.piece, num_stages=T.stages):
                total += load_block(X, (rows, live, start), T, ACC)
        mean = tl.sum(total, 1, keep_dims=True) * (1.0 / T.width)
        terms = math.backward_terms(zeros, zeros, zeros, KIND)
        for start in tl.range(0, T.width, T.piece, num_stages=T.stages):
            x = math.centered(load_block(X, (rows, live, start), T, ACC), mean, start, T, KIND)
            grad = load_block(G, (rows, live, start), T, ACC)
            scale = math.load_scale(W, offset, start, T, KIND, ACC)
            terms = math.add_each(terms, math.backward_terms(x, grad, scale, KIND))
        sums = math.sum_each(terms)
        factors = math.backward_factors(sums, live, powers, epsilon, T, KIND)
        for i in tl.range(T.pieces, num_stages=T.stages):
            # Backwards, since the end of the row is the likeliest part to be in cache still.
            block = (rows, live, (T.pieces - 1 - i) * T.piece)
            x = math.centered(load_block(X, block, T, ACC), mean, block[2], T, KIND)
            grad = load_block(G, block, T, ACC)
            if DX is not None:
                scale = math.load_scale(W, offset, block[2], T, KIND, ACC)
                dx = math.input_gradient(x, grad, scale, factors, KIND)
                if GH is not None:
                    dx += load_block(GH, block, T, ACC)
                store_block(DX, block, dx, T)
            if KIND != "poly" and W_AT >= 0:
                of_weight = grad * (x * factors[0])
                store_column_sums(PARTIAL + W_AT, of_weight, block[2], T.width, tile != program)
            if KIND != "poly" and B_AT >= 0:
                store_column_sums(PARTIAL + B_AT, grad, block[2], T.width, tile != program)
        if KIND == "poly":
            poly_sums = math.add_each(poly_sums, factors[6:])
        # The next tile's threads may read sums that other threads wrote.
        tl.debug_barrier()
    if KIND == "poly" and PARTIALS is not None:
        _store_poly_sums(PARTIAL, poly_sums, W_AT, B_AT)
