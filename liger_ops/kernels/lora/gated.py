"""The gated activation, which adds the low-rank terms of gate and up as it reads them."""

import triton
import triton.language as tl

from ..gated import gate_factor
from ..runtime.launch import kernel
from ..runtime.rows import block_count, locate_block, store_block
from .tiles import load, load_at, locate_narrow, low_rank_term


@triton.jit
def _term(
    NARROW: tl.tensor, B: tl.tensor, scale: tl.tensor, tile: tl.tuple, S: tl.constexpr
) -> tl.tensor:
    rows, live, columns = tile
    narrow = load_at(locate_narrow(NARROW, rows, live, S), NARROW)
    return low_rank_term(narrow, B, NARROW, columns, S) * tl.cast(scale, tl.float32)


@kernel
def with_terms(
    PRODUCT: tl.tuple,
    GRAD_GATE: tl.tuple,
    GRAD_UP: tl.tuple,
    NARROW: tl.tensor,
    n_rows: tl.tensor,
    GATE: tl.tuple,
    GATE_B: tl.tensor,
    gate_scale: tl.tensor,
    UP: tl.tuple,
    UP_B: tl.tensor,
    up_scale: tl.tensor,
    T: tl.constexpr,
    GATE_SLOT: tl.constexpr,
    UP_SLOT: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """GRAD_GATE comes with the gradient of the product in it."""
    count = block_count(n_rows, T)
    for index in tl.range(tl.program_id(0), count, tl.num_programs(0), num_stages=T.stages):
        block = locate_block(index, n_rows, T)
        rows, live, start = block
        tile = rows, live, (start + tl.arange(0, T.piece))[None, :]
        # Widening a tile waits for it, so all the large loads are issued before that.
        base_gate, base_up = load(GATE, tile, T, T.width), load(UP, tile, T, T.width)
        if GRAD_GATE is not None:
            given = load(GRAD_GATE, tile, T, T.width)
        of_gate = _term(NARROW, GATE_B, gate_scale, tile, GATE_SLOT)
        of_up = _term(NARROW, UP_B, up_scale, tile, UP_SLOT)
        gate, up = base_gate.to(tl.float32) + of_gate, base_up.to(tl.float32) + of_up
        factor, slope = gate_factor(gate, ACTIVATION)
        if PRODUCT is not None:
            store_block(PRODUCT, block, gate * factor * up, T)
        if GRAD_GATE is not None:
            grad = given.to(tl.float32)
            store_block(GRAD_GATE, block, grad * up * (factor + gate * slope), T)
            store_block(GRAD_UP, block, grad * (gate * factor), T)
