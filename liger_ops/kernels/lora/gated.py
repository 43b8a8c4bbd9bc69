"""The gated activation, which adds the low-rank terms of gate and up as it reads them."""

import triton
import triton.language as tl

from ..activation_math import gate_factor
from ..runtime.launch import kernel
from ..runtime.rows import tile_rows
from .tiles import load, load_at, load_b, locate, locate_narrow, store_at


@triton.jit
def _term(
    NARROW: tl.tensor, b: tl.tensor, scale: tl.tensor, tile: tl.tuple, S: tl.constexpr
) -> tl.tensor:
    rows, live, _ = tile
    narrow = load_at(locate_narrow(NARROW, rows, live, S), NARROW)
    return tl.dot(narrow, b) * tl.cast(scale, tl.float32)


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
    STEPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """GRAD_GATE comes with the gradient of the product in it."""
    row_tiles = tl.cdiv(n_rows, T.rows)
    count = tl.cdiv(row_tiles, STEPS) * T.pieces
    for index in tl.range(
        tl.program_id(0), count, tl.num_programs(0), num_stages=1, disable_licm=True
    ):
        first, columns = (
            index // T.pieces * STEPS,
            index % T.pieces * T.piece + tl.arange(0, T.piece)[None, :],
        )
        gate_b, up_b = (
            load_b(GATE_B, NARROW, columns, GATE_SLOT),
            load_b(UP_B, NARROW, columns, UP_SLOT),
        )
        for row_tile in tl.range(first, tl.minimum(first + STEPS, row_tiles), num_stages=T.stages):
            rows = tile_rows(row_tile, T)
            tile = rows, rows < n_rows, columns
            gate = load(GATE, tile, T, T.width) + _term(NARROW, gate_b, gate_scale, tile, GATE_SLOT)
            up = load(UP, tile, T, T.width) + _term(NARROW, up_b, up_scale, tile, UP_SLOT)
            factor, slope = gate_factor(gate, ACTIVATION)
            if PRODUCT is not None:
                store_at(locate(PRODUCT, tile, T, T.width), gate * factor * up)
            if GRAD_GATE is not None:
                grad = load(GRAD_GATE, tile, T, T.width).to(tl.float32)
                store_at(locate(GRAD_GATE, tile, T, T.width), grad * up * (factor + gate * slope))
                store_at(locate(GRAD_UP, tile, T, T.width), grad * (gate * factor))
