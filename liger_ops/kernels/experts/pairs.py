"""Moves values between tokens and rows. A tile is one piece of some tokens."""

import triton
import triton.language as tl

from ..runtime.launch import kernel
from ..runtime.rows import block_count, load_block, locate_block, store_block
from .routing import rows_of


@triton.jit
def early_scale(weights: tl.tensor) -> tl.tensor:
    """The part of a router's weight that an fp16 gradient gets before its first product.

    Without it that product could overflow under a loss scale. With all of a small weight, the
    weight's own gradient would underflow.
    """
    return tl.maximum(tl.abs(weights), 1 / 16)


@kernel
def spread(
    OUT: tl.tuple,
    X: tl.tuple,
    ROWS: tl.tensor,
    WEIGHTS: tl.tensor,
    n_tokens: tl.tensor,
    T: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """Copies each token to its rows, for products that cannot gather. WEIGHTS are optional."""
    for tile in range(tl.program_id(0), block_count(n_tokens, T), tl.num_programs(0)):
        tokens, live, start = locate_block(tile, n_tokens, T)
        x = load_block(X, (tokens, live, start), T, OUT[0].dtype.element_ty)
        for k in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 8)):
            rows = tl.load(ROWS + tokens * TOP_K + k, live, other=-1)
            scaled = x
            if WEIGHTS is not None:
                weights = tl.load(WEIGHTS + tokens * TOP_K + k, live, other=0.0).to(tl.float32)
                scaled = (x * early_scale(weights)).to(x.dtype)
            store_block(OUT, (rows, rows >= 0, start), scaled, T)


@kernel
def combine(
    OUT: tl.tuple,
    Y: tl.tuple,
    ROWS: tl.tensor,
    WEIGHTS: tl.tensor,
    BIAS: tl.tuple,
    INDEX: tl.tensor,
    n_tokens: tl.tensor,
    T: tl.constexpr,
    ACC: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """Sums each token's rows, in the order of its experts."""
    for tile in range(tl.program_id(0), block_count(n_tokens, T), tl.num_programs(0)):
        tokens, live, start = locate_block(tile, n_tokens, T)
        total = tl.zeros((T.rows, T.piece), ACC)
        for k in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 8)):
            pairs = tokens * TOP_K + k
            rows = tl.load(ROWS + pairs, live, other=-1)
            is_local = rows >= 0
            y = load_block(Y, (rows, is_local, start), T, ACC)
            if BIAS is not None:
                experts = tl.load(INDEX + pairs, live, other=0)
                y += load_block(BIAS, (experts, is_local, start), T, ACC)
            if WEIGHTS is not None:
                y *= tl.load(WEIGHTS + pairs, is_local, other=0.0).to(ACC)
            total += y
        store_block(OUT, (tokens, live, start), total, T)


@kernel
def bias_gradient(
    OUT: tl.tuple,
    GRAD: tl.tuple,
    WEIGHTS: tl.tensor,
    PAIRS: tl.tensor,
    ENDS: tl.tensor,
    n_experts: tl.tensor,
    T: tl.constexpr,
    ACC: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """Sums each expert's rows. With WEIGHTS, GRAD holds tokens, and the sum is weighted."""
    for tile in range(tl.program_id(0), n_experts * T.pieces, tl.num_programs(0)):
        expert, start = tile // T.pieces, tile % T.pieces * T.piece
        first_row, end = rows_of(ENDS, expert)
        total = tl.zeros((T.rows, T.piece), ACC)
        for first in range(first_row, end, T.rows):
            rows = (first + tl.arange(0, T.rows))[:, None]
            live = rows < end
            if WEIGHTS is None:
                total += load_block(GRAD, (rows, live, start), T, ACC)
            else:
                pairs = tl.load(PAIRS + rows, live, other=0)
                weights = tl.load(WEIGHTS + pairs, live, other=0.0).to(ACC)
                total += weights * load_block(GRAD, (pairs // TOP_K, live, start), T, ACC)
        place = tl.full((1, 1), expert, tl.int32)
        store_block(OUT, (place, place >= 0, start), tl.sum(total, 0, keep_dims=True), T)
