"""Kernels of dyt. Its columns are independent, so a tile is one piece of some rows."""

from dataclasses import replace
from functools import cache

import triton
import triton.language as tl
from torch import Tensor

import torch_library_defs as defs
from torch_library_defs.core.gradients import Gradients
from torch_library_defs.core.precision import compute_dtype

from ..backend import kernel_for
from ..devices import DeviceProfile, profile_of
from .runtime import buffered
from .runtime.launch import TRITON_DTYPES, dense, kernel
from .runtime.math_functions import quick_tanh_and_slope, tanh_and_slope
from .runtime.partial_sums import PartialSums, zero_all
from .runtime.rows import (
    as_rows,
    block_count,
    block_tiles,
    load_block,
    locate_block,
    store_block,
    tile_rows,
)
from .runtime.tiling import VECTOR_BYTES, Tiling, snug_piece, warps_for

LIVE_VALUES = 20


@cache
def plan(profile: DeviceProfile, width: int, itemsize: int, backward: bool) -> Tiling:
    """Backward is persistent, with a small tile, since it keeps three sums for each element."""
    if profile.buffer_bytes:
        piece = snug_piece(width, buffered.widest_piece(profile, LIVE_VALUES))
        return buffered.tile(profile, LIVE_VALUES, width, piece, piece)
    elements = 128 * (2 if backward else 4) * VECTOR_BYTES // itemsize
    piece, warps = snug_piece(width, min(elements, 1024)), warps_for(128, profile)
    T = Tiling(profile, width, piece, elements // piece, warps)
    if not backward:
        return T
    registers = min(profile.registers_per_core // (4 * warps * profile.warp_size), 248)
    stages = 3 if profile.staging_bytes >= 65536 else 1
    return replace(
        T, stages=stages, programs_per_core=4, registers=registers if profile.staging_bytes else 0
    )


@triton.jit
def _tanh_and_slope(z: tl.tensor, X: tl.tuple) -> tl.tuple:
    if X[0].dtype.element_ty.primitive_bitwidth == 16 and z.dtype == tl.float32:
        return quick_tanh_and_slope(z)
    else:
        return tanh_and_slope(z)


@triton.jit
def _load_channels(W: tl.tensor, start: tl.tensor, T: tl.constexpr, ACC: tl.constexpr) -> tl.tensor:
    # In the tile's own layout, which spares a conversion through shared memory.
    columns = tl.broadcast_to((start + tl.arange(0, T.piece))[None, :], (T.rows, T.piece))
    return tl.load(W + columns, columns < T.width, other=0.0).to(ACC)


@kernel
def _forward(
    Y: tl.tuple,
    X: tl.tuple,
    ALPHA: tl.tensor,
    W: tl.tensor,
    B: tl.tensor,
    n_rows: tl.tensor,
    T: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    alpha = tl.load(ALPHA).to(ACC)
    for tile in range(tl.program_id(0), block_count(n_rows, T), tl.num_programs(0)):
        block = locate_block(tile, n_rows, T)
        y = _tanh_and_slope(alpha * load_block(X, block, T, ACC), X)[0]
        if W is not None:
            y *= _load_channels(W, block[2], T, ACC)
        if B is not None:
            y += _load_channels(B, block[2], T, ACC)
        store_block(Y, block, y, T)


@kernel
def _backward(
    DX: tl.tuple,
    OF_ALPHA: tl.tensor,
    PARTIALS: tl.tensor,
    G: tl.tuple,
    X: tl.tuple,
    ALPHA: tl.tensor,
    W: tl.tensor,
    n_rows: tl.tensor,
    bands: tl.tensor,
    T: tl.constexpr,
    ACC: tl.constexpr,
    W_AT: tl.constexpr,
    B_AT: tl.constexpr,
    PARTIAL_WIDTH: tl.constexpr,
) -> None:
    """A band is every `bands`-th tile of rows. A program sums over one piece of one band."""
    alpha = tl.load(ALPHA).to(ACC)
    for task in range(tl.program_id(0), bands * T.pieces, tl.num_programs(0)):
        band, start = task // T.pieces, task % T.pieces * T.piece
        scale = 1.0 if W is None else _load_channels(W, start, T, ACC)
        # Sums that nothing stores are removed by the compiler.
        of_alpha = tl.zeros((T.rows, T.piece), ACC)
        of_weight, of_bias = of_alpha, of_alpha
        for tile in tl.range(band, tl.cdiv(n_rows, T.rows), bands, num_stages=T.stages):
            rows = tile_rows(tile, T)
            block = (rows, rows < n_rows, start)
            x, grad = load_block(X, block, T, ACC), load_block(G, block, T, ACC)
            tanh, slope = _tanh_and_slope(alpha * x, X)
            inner = grad * slope * scale
            if DX is not None:
                store_block(DX, block, inner * alpha, T)
            of_alpha += inner * x
            of_weight += grad * tanh
            of_bias += grad
        if OF_ALPHA is not None:
            tl.store(OF_ALPHA + task, tl.sum(of_alpha))
        if PARTIALS is not None:
            columns = start + tl.arange(0, T.piece)
            PARTIAL = PARTIALS + tl.cast(band, tl.int64) * PARTIAL_WIDTH + columns
            if W_AT >= 0:
                tl.store(PARTIAL + W_AT, tl.sum(of_weight, 0), columns < T.width)
            if B_AT >= 0:
                tl.store(PARTIAL + B_AT, tl.sum(of_bias, 0), columns < T.width)


@kernel_for(defs.dyt.dyt)
def forward(
    y: Tensor, x: Tensor, alpha: Tensor, weight: Tensor | None, bias: Tensor | None
) -> None:
    if x.numel() == 0:
        return
    width, wide = x.shape[-1], compute_dtype(x, alpha, weight, bias)
    rows, T = x.numel() // width, plan(profile_of(x.device), width, x.itemsize, False)
    args = ((y,), as_rows(x), alpha, dense(weight), dense(bias), rows)
    _forward(x.device, block_tiles(rows, T), args, T, TRITON_DTYPES[wide])


@kernel_for(defs.dyt.dyt_backward)
def backward(
    results: Gradients,
    grad: Tensor,
    needs: int,
    x: Tensor,
    alpha: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
) -> None:
    grad_x, grad_alpha, grad_weight, grad_bias = results
    if x.numel() == 0:
        zero_all(results)
        return
    width, wide = x.shape[-1], compute_dtype(x, alpha, weight, bias)
    itemsize = 8 if wide.itemsize == 8 else max(x.itemsize, grad.itemsize)
    rows, T = x.numel() // width, plan(profile_of(x.device), width, itemsize, True)
    # As many bands as give each program one task.
    bands = max(T.programs(block_tiles(rows, T)) // T.pieces, 1)
    tasks = bands * T.pieces
    of_alpha = None if grad_alpha is None else x.new_empty(tasks, dtype=wide)
    partials = PartialSums(grad_weight, grad_bias, T, tasks, wide, rows=bands)
    operands = (as_rows(grad_x), of_alpha, partials.scratch, as_rows(grad), as_rows(x))
    args = (*operands, alpha, dense(weight), rows, bands)
    _backward(x.device, tasks, args, T, TRITON_DTYPES[wide], *partials.columns)
    partials.add_up(bands, grad_alpha, of_alpha)
