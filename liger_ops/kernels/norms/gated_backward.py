"""Backward kernels of gated_rms_norm: for rows that fit in registers, and for rows of any width.

A program sums the weight's gradient, so it stays with one group. The tokens' tiles are dealt into
as many shares as there are programs for each group, and each share has a row of PARTIALS.
"""

# Tuples grow in loops that Triton unrolls, where a local cannot be annotated.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from ..activation_math import value_and_slope
from ..runtime.launch import kernel
from ..runtime.rows import load_block, store_block, tile_rows
from . import norm_math as math
from .backward import store_column_sums
from .gating import group_weight


def count_shares(programs: int, groups: int) -> int:
    """As the kernels count them. With fewer programs than groups, each takes several in turn."""
    return max(programs // groups, 1)


@triton.jit
def _load_piece(
    G: tl.tuple,
    X: tl.tuple,
    GATE: tl.tuple,
    block: tl.tuple,
    T: tl.constexpr,
    GATING: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tuple:
    """The norm's own input and upstream gradient, then the gate's two factors for backward."""
    x, grad = load_block(X, block, T, ACC), load_block(G, block, T, ACC)
    gate, slope = value_and_slope(load_block(GATE, block, T, ACC), GATING.activation)
    if GATING.before:
        return x * gate, grad, gate, x * slope
    else:
        return x, grad * gate, gate, grad * slope


@triton.jit
def _store_piece(
    DX: tl.tuple,
    DGATE: tl.tuple,
    block: tl.tuple,
    piece: tl.tuple,
    scale: tl.tensor,
    factors: tl.tuple,
    T: tl.constexpr,
    GATING: tl.constexpr,
) -> tl.tensor:
    """Stores the gradients of x and the gate, and returns each row's term of the weight's."""
    x, grad, gate, along_gate = piece
    normal, through_norm = x * factors[0], math.input_gradient(x, grad, scale, factors, "rms")
    if DX is not None:
        store_block(DX, block, through_norm * gate if GATING.before else through_norm, T)
    if DGATE is not None:
        other = through_norm if GATING.before else normal * scale
        store_block(DGATE, block, other * along_gate, T)
    return grad * normal


@kernel
def held(
    DX: tl.tuple,
    DGATE: tl.tuple,
    PARTIALS: tl.tensor,
    G: tl.tuple,
    X: tl.tuple,
    GATE: tl.tuple,
    W: tl.tensor,
    n_rows: tl.tensor,
    eps: tl.tensor,
    T: tl.constexpr,
    GATING: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    """Keeps the row and the weight's sums in registers."""
    n_tokens, epsilon = n_rows // GATING.groups, tl.full((), eps, ACC)
    shares = tl.maximum(tl.num_programs(0) // GATING.groups, 1)
    for task in range(tl.program_id(0), shares * GATING.groups, tl.num_programs(0)):
        share, group = task // GATING.groups, task % GATING.groups
        OWN_W = W if W is None else group_weight(W, group, T)
        scales = ()
        for i in tl.static_range(T.pieces):
            scales += (math.load_scale(OWN_W, None, i * T.piece, T, "rms", ACC),)
        weight_sums = math.repeated(tl.zeros((T.rows, T.piece), ACC), T.pieces)
        for tile in tl.range(share, tl.cdiv(n_tokens, T.rows), shares, num_stages=T.stages):
            tokens = tile_rows(tile, T)
            rows, live = tokens * GATING.groups + group, tokens < n_tokens
            pieces, terms = (), None
            for i in tl.static_range(T.pieces):
                piece = _load_piece(G, X, GATE, (rows, live, i * T.piece), T, GATING, ACC)
                own = math.backward_terms(piece[0], piece[1], scales[i], "rms")
                terms = math.add_each(terms, own)
                pieces += (piece,)
            factors = math.backward_factors(math.sum_each(terms), live, None, epsilon, T, "rms")
            of_weight = ()
            for i in tl.static_range(T.pieces):
                block = (rows, live, i * T.piece)
                of_weight += (
                    _store_piece(DX, DGATE, block, pieces[i], scales[i], factors, T, GATING),
                )
            weight_sums = math.add_each(weight_sums, of_weight)
        if PARTIALS is not None:
            PARTIAL = group_weight(PARTIALS, task, T)
            for i in tl.static_range(T.pieces):
                store_column_sums(PARTIAL, weight_sums[i], i * T.piece, T.width, False)


@kernel
def streamed(
    DX: tl.tuple,
    DGATE: tl.tuple,
    PARTIALS: tl.tensor,
    G: tl.tuple,
    X: tl.tuple,
    GATE: tl.tuple,
    W: tl.tensor,
    n_rows: tl.tensor,
    eps: tl.tensor,
    T: tl.constexpr,
    GATING: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    """Reads the row twice, and keeps the weight's sums in memory."""
    n_tokens, epsilon = n_rows // GATING.groups, tl.full((), eps, ACC)
    shares = tl.maximum(tl.num_programs(0) // GATING.groups, 1)
    zeros = tl.zeros((T.rows, T.piece), ACC)
    for task in range(tl.program_id(0), shares * GATING.groups, tl.num_programs(0)):
        share, group = task // GATING.groups, task % GATING.groups
        OWN_W = W if W is None else group_weight(W, group, T)
        for tile in range(share, tl.cdiv(n_tokens, T.rows), shares):
            tokens = tile_rows(tile, T)
            rows, live = tokens * GATING.groups + group, tokens < n_tokens
            terms = (zeros, zeros)
            for start in tl.range(0, T.width, T.piece, num_stages=T.stages):
                piece = _load_piece(G, X, GATE, (rows, live, start), T, GATING, ACC)
                scale = math.load_scale(OWN_W, None, start, T, "rms", ACC)
                terms = math.add_each(terms, math.backward_terms(piece[0], piece[1], scale, "rms"))
            factors = math.backward_factors(math.sum_each(terms), live, None, epsilon, T, "rms")
            for i in tl.range(T.pieces, num_stages=T.stages):
                # Backwards, since the end of the row is the likeliest part to be in cache still.
                block = (rows, live, (T.pieces - 1 - i) * T.piece)
                piece = _load_piece(G, X, GATE, block, T, GATING, ACC)
                scale = math.load_scale(OWN_W, None, block[2], T, "rms", ACC)
                of_weight = _store_piece(DX, DGATE, block, piece, scale, factors, T, GATING)
                if PARTIALS is not None:
                    PARTIAL = group_weight(PARTIALS, task, T)
                    store_column_sums(PARTIAL, of_weight, block[2], T.width, tile != share)
            # The next tile's threads may read sums that other threads wrote.
            tl.debug_barrier()
