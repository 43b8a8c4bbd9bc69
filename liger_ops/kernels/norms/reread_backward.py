"""Backward for rows that fit a core's cache, but not its registers beside the parameters' sums.

One pass over a row sums its terms, and a second reads it again from L1 to finish it. The arguments
are those of `backward.py`.

layer_norm's terms are summed about a pivot, which saves a pass for the mean. The pivot is the mean
of the first piece, so what cancels afterwards is at most `T.pieces` times the variance.
"""

# Tuples grow in loops that Triton unrolls, where a local cannot be annotated.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from ..runtime.launch import kernel
from ..runtime.rows import LAST_USE, piece_mask, prefetch, row_pointers, store
from . import norm_math as math
from .backward import store_sums

_FIRST_USE = tl.constexpr("")


@triton.jit
def _load(
    X: tl.tuple,
    row: tl.tensor,
    start: tl.constexpr,
    T: tl.constexpr,
    ACC: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tensor:
    pointers = row_pointers(X, row, T.width) + start + tl.arange(0, T.piece)[None, :]
    x = tl.load(pointers, piece_mask(True, start, T), other=0.0, eviction_policy=EVICTION)
    # Only NVIDIA's plans prefetch. Its compiler takes three instructions to widen a pair.
    if T.prefetch and x.dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(
            "{ .reg .b32 pair; mov.b32 pair, $2; shl.b32 $0, pair, 16; and.b32 $1, pair, -65536; }",
            "=r,=r,r",
            [x],
            dtype=tl.float32,
            is_pure=True,
            pack=2,
        ).to(ACC)
    else:
        return x.to(ACC)


@triton.jit
def _by_thread(terms: tl.tuple, T: tl.constexpr) -> tl.tuple:
    """Adds up what each thread holds of a piece, so that a running sum takes one register."""
    sums = ()
    for i in tl.static_range(len(terms)):
        vectors = tl.reshape(terms[i], (T.piece // T.vector, T.vector), can_reorder=True)
        sums += (tl.sum(vectors, 1),)
    return sums


@triton.jit
def _following(row: tl.tensor, n_rows: tl.tensor) -> tl.tensor:
    """The program's next row, or at the end this one again. A branch would cost registers."""
    return tl.where(row + tl.num_programs(0) < n_rows, row + tl.num_programs(0), row)


@kernel
def two_passes(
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
    weight_sums = math.repeated(tl.zeros((1, T.piece), ACC), T.pieces)
    bias_sums = weight_sums
    poly_sums = math.repeated(tl.zeros((1, 1), ACC), 4)
    powers, epsilon = math.load_powers(W, KIND, ACC), tl.full((), eps, ACC)
    first = tl.program_id(0).to(n_rows.dtype)
    pivot = tl.sum(_load(X, first, 0, T, ACC, _FIRST_USE)) * (1.0 / T.piece)
    for step in range(first, n_rows, tl.num_programs(0)):
        row = tl.cast(step, n_rows.dtype)
        later, terms = _following(row, n_rows), None
        ahead = _by_thread((_load(X, later, 0, T, ACC, _FIRST_USE),), T)
        for i in tl.static_range(T.pieces):
            x = _load(X, row, i * T.piece, T, ACC, _FIRST_USE)
            grad = _load(G, row, i * T.piece, T, ACC, _FIRST_USE)
            scale = math.load_scale(W, offset, i * T.piece, T, KIND, ACC)
            x = math.centered(x, pivot, i * T.piece, T, KIND)
            own = math.backward_terms(x, grad, scale, KIND)
            if KIND == "layer":
                own += (x,)
            terms = math.add_each(terms, _by_thread(own, T))
        # Any sooner, and L2 would have to hold two rows for every core.
        if T.prefetch:
            prefetch(row_pointers(X, later, T.width), T.width)
            prefetch(row_pointers(G, later, T.width), T.width)
        if KIND == "layer":
            # The next row's pivot is found along with this row's sums.
            squares, products, grads, total, ahead = math.sum_last_axis(terms + ahead)
            shift = total * (1.0 / T.width)
            sums = (tl.maximum(squares - shift * total, 0.0), products - shift * grads, grads)
            mean, pivot = pivot + shift, ahead * (1.0 / T.piece)
            if T.prefetch:
                prefetch(row_pointers(X, _following(later, n_rows), T.width), T.piece)
        else:
            sums = math.sum_last_axis(terms)
        if T.prefetch and GH is not None:
            prefetch(row_pointers(GH, later, T.width), T.width)
        factors = math.backward_factors(sums, row < n_rows, powers, epsilon, T, KIND)
        # The compiler merges repeated loads of a row, and so holds it, unless a barrier parts them.
        tl.debug_barrier()
        of_weight, of_bias = (), ()
        for i in tl.static_range(T.pieces):
            x = _load(X, row, i * T.piece, T, ACC, LAST_USE)
            grad = _load(G, row, i * T.piece, T, ACC, LAST_USE)
            if KIND == "layer":
                x -= mean
            if DX is not None:
                scale = math.load_scale(W, offset, i * T.piece, T, KIND, ACC)
                dx = math.input_gradient(x, grad, scale, factors, KIND)
                if GH is not None:
                    dx += _load(GH, row, i * T.piece, T, ACC, LAST_USE)
                pointers = row_pointers(DX, row, T.width) + i * T.piece + tl.arange(0, T.piece)
                store(pointers[None, :], dx, piece_mask(True, i * T.piece, T), LAST_USE)
            of_weight += (weight_sums[i] + grad * (x * factors[0]),)
            of_bias += (bias_sums[i] + grad,)
        if KIND == "poly":
            poly_sums = math.add_each(poly_sums, factors[6:])
        else:
            weight_sums, bias_sums = of_weight, of_bias
    if PARTIALS is not None:
        PARTIAL = PARTIALS + first.to(tl.int64) * PARTIAL_WIDTH
        store_sums(PARTIAL, weight_sums, bias_sums, poly_sums, 0, T, KIND, W_AT, B_AT)
