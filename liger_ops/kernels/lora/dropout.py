"""Products of x under a dropout mask, which is applied as x is read."""

import triton
import triton.language as tl

from ..runtime.launch import kernel
from ..runtime.rows import load_block, row_pointers, store, tile_rows
from .split import as_terms


@triton.jit
def _load_kept(X: tl.tuple, MASK: tl.tuple, block: tl.tuple, T: tl.constexpr) -> tl.tensor:
    x = load_block(X, block, T, X[0].dtype.element_ty)
    return tl.where(load_block(MASK, block, T, tl.uint8) != 0, x, tl.zeros_like(x))


@triton.jit
def _add_product(total: tl.tensor, x: tl.tensor, factor: tl.tensor) -> tl.tensor:
    if x.dtype == factor.dtype:
        return tl.dot(x, factor, total, input_precision="ieee")
    elif x.dtype == tl.bfloat16:
        high, middle, low = as_terms(factor)
        # The matrix units truncate as they add, so a long sum is kept outside them.
        return total + tl.dot(x, high, tl.dot(x, middle, tl.dot(x, low)))
    else:
        return tl.dot(x.to(tl.float32), factor, total, input_precision="ieee")


@kernel
def narrow(
    OUT: tl.tuple,
    X: tl.tuple,
    MASK: tl.tuple,
    LORA_A: tl.tensor,
    n_rows: tl.tensor,
    T: tl.constexpr,
    RANK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = (RANK + STEP - 1) // STEP
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, T.rows) * STEPS, tl.num_programs(0)):
        rows, ranks = (
            tile_rows(tile // STEPS, T),
            (tile % STEPS * STEP + tl.arange(0, STEP))[None, :],
        )
        total = tl.zeros((T.rows, STEP), tl.float32)
        for start in tl.range(0, T.width, T.piece, num_stages=T.stages):
            x = _load_kept(X, MASK, (rows, rows < n_rows, start), T)
            columns = (start + tl.arange(0, T.piece))[:, None]
            pointers = LORA_A + ranks.to(tl.int64) * T.width + columns
            a = tl.load(pointers, (ranks < RANK) & (columns < T.width), other=0.0)
            total = _add_product(total, x, a)
        store(row_pointers(OUT, rows, RANK) + ranks, total, (rows < n_rows) & (ranks < RANK))


@kernel
def grad_a(
    PARTIALS: tl.tensor,
    X: tl.tuple,
    MASK: tl.tuple,
    GRAD_NARROW: tl.tuple,
    n_rows: tl.tensor,
    T: tl.constexpr,
    RANK: tl.constexpr,
    STEP: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Fills `[SPLITS, RANK, width]` with sums over interleaved shares of the tokens."""
    STEPS: tl.constexpr = (RANK + STEP - 1) // STEP
    for tile in range(tl.program_id(0), SPLITS * STEPS * T.pieces, tl.num_programs(0)):
        share, start = tile // (STEPS * T.pieces), tile // STEPS % T.pieces * T.piece
        ranks = (tile % STEPS * STEP + tl.arange(0, STEP))[None, :]
        total = tl.zeros((T.piece, STEP), tl.float32)
        for row_tile in tl.range(share, tl.cdiv(n_rows, T.rows), SPLITS, num_stages=T.stages):
            rows = tile_rows(row_tile, T)
            x = _load_kept(X, MASK, (rows, rows < n_rows, start), T)
            pointers = row_pointers(GRAD_NARROW, rows, RANK) + ranks
            grad = tl.load(pointers, (rows < n_rows) & (ranks < RANK), other=0.0)
            total = _add_product(total, tl.trans(x), grad)
        columns = (start + tl.arange(0, T.piece))[:, None]
        offsets = (share * RANK + ranks).to(tl.int64) * T.width + columns
        tl.store(PARTIALS + offsets, total, (ranks < RANK) & (columns < T.width))
