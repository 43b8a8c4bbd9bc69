"""A low-rank term, added to a tile of activations as it is read or written.

A term is `(narrow, factor, scale)`, and its `RANKS` are `(rank, how many to take at once)`.
"""

import triton
import triton.language as tl

from ..gated import gate_factor
from ..runtime.launch import kernel
from ..runtime.rows import block_count, load_block, locate_block, row_pointers, store_block


@triton.jit
def _term(
    NARROW: tl.tuple,
    FACTOR: tl.tensor,
    scale: tl.tensor,
    block: tl.tuple,
    T: tl.constexpr,
    RANK: tl.constexpr,
    STEP: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    RESULT: tl.constexpr,
) -> tl.tensor:
    """`scale * narrow @ factor`, where memory holds `[width, RANK]` if TRANSPOSED."""
    rows, live, start = block
    columns = (start + tl.arange(0, T.piece))[None, :]
    total = tl.zeros((T.rows, T.piece), tl.float32)
    for first in tl.range(0, RANK, STEP, num_stages=1):
        ranks = first + tl.arange(0, STEP)
        pointers = row_pointers(NARROW, rows, RANK) + ranks[None, :]
        narrow = tl.load(pointers, live & (ranks < RANK)[None, :], other=0.0)
        if TRANSPOSED:
            offsets = columns.to(tl.int64) * RANK + ranks[:, None]
        else:
            offsets = ranks[:, None].to(tl.int64) * T.width + columns
        factor = tl.load(FACTOR + offsets, (ranks < RANK)[:, None] & (columns < T.width), other=0.0)
        if tl.bfloat16 == RESULT:
            # The default for fp32 operands may be TF32, which has three bits more than the result.
            total = tl.dot(narrow, factor, total)
        else:
            total = tl.dot(narrow, factor, total, input_precision="ieee")
    return total * tl.cast(scale, tl.float32)


@kernel
def widen(
    OUT: tl.tuple,
    NARROW: tl.tuple,
    FACTOR: tl.tensor,
    scale: tl.tensor,
    ADDEND: tl.tuple,
    MASK: tl.tuple,
    n_rows: tl.tensor,
    T: tl.constexpr,
    RANK: tl.constexpr,
    STEP: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    RESULT: tl.constexpr = OUT[0].dtype.element_ty
    for tile in tl.range(
        tl.program_id(0), block_count(n_rows, T), tl.num_programs(0), num_stages=1
    ):
        block = locate_block(tile, n_rows, T)
        # The large loads go first, so that they are in flight during the product.
        if MASK is not None:
            kept = load_block(MASK, block, T, tl.uint8)
        if ADDEND is not None:
            addend = load_block(ADDEND, block, T, tl.float32)
        value = _term(NARROW, FACTOR, scale, block, T, RANK, STEP, TRANSPOSED, RESULT)
        if MASK is not None:
            value = tl.where(kept != 0, value, 0.0)
        if ADDEND is not None:
            value += addend
        store_block(OUT, block, value, T)


@kernel
def gated(
    PRODUCT: tl.tuple,
    GRAD_GATE: tl.tuple,
    GRAD_UP: tl.tuple,
    GRAD: tl.tuple,
    GATE: tl.tuple,
    GATE_NARROW: tl.tuple,
    GATE_B: tl.tensor,
    gate_scale: tl.tensor,
    UP: tl.tuple,
    UP_NARROW: tl.tuple,
    UP_B: tl.tensor,
    up_scale: tl.tensor,
    n_rows: tl.tensor,
    T: tl.constexpr,
    GATE_RANK: tl.constexpr,
    UP_RANK: tl.constexpr,
    STEP: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """The gated product, and given its gradient those of gate and up."""
    RESULT: tl.constexpr = GATE[0].dtype.element_ty
    for tile in tl.range(
        tl.program_id(0), block_count(n_rows, T), tl.num_programs(0), num_stages=1
    ):
        block = locate_block(tile, n_rows, T)
        gate, up = load_block(GATE, block, T, tl.float32), load_block(UP, block, T, tl.float32)
        if GRAD is not None:
            grad = load_block(GRAD, block, T, tl.float32)
        gate += _term(GATE_NARROW, GATE_B, gate_scale, block, T, GATE_RANK, STEP, True, RESULT)
        up += _term(UP_NARROW, UP_B, up_scale, block, T, UP_RANK, STEP, True, RESULT)
        factor, slope = gate_factor(gate, ACTIVATION)
        if PRODUCT is not None:
            store_block(PRODUCT, block, gate * factor * up, T)
        if GRAD is not None:
            store_block(GRAD_GATE, block, grad * up * (factor + gate * slope), T)
            store_block(GRAD_UP, block, grad * (gate * factor), T)
