"""Kernels of swiglu, geglu, glu, clamped_swiglu and relu_squared, and of `gated_linear`."""

from functools import cache
from typing import Any

import triton.language as tl
from torch import Tensor

import torch_library_defs as defs
from torch_library_defs import gated_linear
from torch_library_defs.core.gradients import Gradients
from torch_library_defs.core.precision import compute_dtype
from torch_library_defs.experts_math import Gate

from ..backend import kernel_for
from ..devices import DeviceProfile, profile_of
from .activation_math import activate, load_halves, operands_of, store_halves, value_and_slope
from .runtime import buffered
from .runtime.elementwise import launch_elementwise, plan_blocks
from .runtime.launch import TRITON_DTYPES, kernel
from .runtime.rows import (
    all_contiguous,
    as_rows,
    block_count,
    block_tiles,
    load_block,
    locate_block,
    store_block,
)
from .runtime.tiling import VECTOR_BYTES, Tiling, snug_piece

LIVE_VALUES = 12


@kernel
def _forward(
    OUT: tl.tuple,
    GATE: tl.tuple,
    UP: tl.tuple,
    n_rows: tl.tensor,
    T: tl.constexpr,
    ACC: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), block_count(n_rows, T), tl.num_programs(0)):
        block = locate_block(tile, n_rows, T)
        gate, up = load_block(GATE, block, T, ACC), load_block(UP, block, T, ACC)
        store_block(OUT, block, value_and_slope(gate, ACTIVATION)[0] * up, T)


@kernel
def _backward(
    PRODUCT: tl.tuple,
    GRAD_GATE: tl.tuple,
    GRAD_UP: tl.tuple,
    GATE: tl.tuple,
    UP: tl.tuple,
    GRAD: tl.tuple,
    n_rows: tl.tensor,
    T: tl.constexpr,
    ACC: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), block_count(n_rows, T), tl.num_programs(0)):
        block = locate_block(tile, n_rows, T)
        gate, grad = load_block(GATE, block, T, ACC), load_block(GRAD, block, T, ACC)
        up = load_block(UP, block, T, ACC)
        value, slope = value_and_slope(gate, ACTIVATION)
        if GRAD_GATE is not None:
            store_block(GRAD_GATE, block, grad * up * slope, T)
        if GRAD_UP is not None:
            store_block(GRAD_UP, block, grad * value, T)
        if PRODUCT is not None:
            store_block(PRODUCT, block, value * up, T)


@kernel_for(defs.gated.swiglu, defs.gated.geglu)
def forward(result: Tensor, gate: Tensor, up: Tensor, activation: str = "silu") -> None:
    launch_elementwise(_forward, (result,), (gate, up), constants=(activation,))


@kernel_for(defs.gated.swiglu_backward, defs.gated.geglu_backward)
def backward(
    results: Gradients, grad: Tensor, needs: int, gate: Tensor, up: Tensor, activation: str = "silu"
) -> None:
    launch_elementwise(_backward, (None, *results), (gate, up, grad), constants=(activation,))


@kernel_for(defs.gated.glu)
def glu(result: Tensor, gate: Tensor, up: Tensor) -> None:
    launch_elementwise(_forward, (result,), (gate, up), constants=("sigmoid",))


@kernel_for(defs.gated.glu_backward)
def glu_backward(results: Gradients, grad: Tensor, needs: int, gate: Tensor, up: Tensor) -> None:
    launch_elementwise(_backward, (None, *results), (gate, up, grad), constants=("sigmoid",))


def _activate(
    product: Tensor,
    grad_gate: Tensor | None,
    grad_up: Tensor | None,
    grad: Tensor | None,
    gate: Tensor,
    up: Tensor,
    activation: str,
) -> None:
    if grad is None:
        forward(product, gate, up, activation)
    else:
        results = product, grad_gate, grad_up
        launch_elementwise(_backward, results, (gate, up, grad), constants=(activation,))


@kernel_for(gated_linear.swiglu_linear, gated_linear.geglu_linear)
def with_linear(result: Tensor, call: gated_linear.Call) -> Any:
    return gated_linear.forward(_activate, result, call)


@kernel_for(gated_linear.swiglu_linear_backward, gated_linear.geglu_linear_backward)
def with_linear_backward(
    results: Gradients, grad: Tensor, needs: int, call: gated_linear.Call
) -> None:
    gated_linear.backward(_activate, results, grad, needs, call)


@kernel
def _of_one_tensor(
    OUT: tl.tuple,
    X: tl.tuple,
    GRAD: tl.tuple,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    n_rows: tl.tensor,
    T: tl.constexpr,
    G: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    """X holds the gates and any ups. OUT is the result, or with GRAD the gradient of X."""
    for tile in range(tl.program_id(0), block_count(n_rows, T), tl.num_programs(0)):
        block = locate_block(tile, n_rows, T)
        gate, up = load_halves(X, block, T, G, ACC)
        value, along_gate, along_up = activate(gate, up, alpha, limit, up_offset, G)
        if GRAD is None:
            store_block(OUT, block, value, T)
        else:
            grad = load_block(GRAD, block, T, ACC)
            # As after a ReLU or a clamp in eager, even an infinite gradient stops at a slope of 0.
            grad_gate = tl.where(along_gate == 0, 0.0, grad * along_gate)
            grad_up = tl.where(along_up == 0, 0.0, grad * along_up)
            store_halves(OUT, block, grad_gate, grad_up, T, G)


@cache
def plan(profile: DeviceProfile, width: int, itemsize: int) -> Tiling:
    """For the kernel above, which is fastest with one vector of results to a thread."""
    if profile.buffer_bytes:
        piece = snug_piece(width, buffered.widest_piece(profile, LIVE_VALUES))
        return buffered.tile(profile, LIVE_VALUES, width, piece, piece)
    return plan_blocks(profile, width, itemsize, vectors=1)


def _launch(out: Tensor | None, x: Tensor, grad: Tensor | None, gate: Gate) -> None:
    if out is None or x.numel() == 0:
        return
    operands, parts = (as_rows(out), as_rows(x), as_rows(grad)), 1 + gate.gated
    if (gate.interleaved or not gate.gated) and all_contiguous(*operands):
        # With one vector of x to a row, a thread stores the results of the pairs that it loaded.
        per_vector = VECTOR_BYTES // (parts * x.itemsize)
        width = per_vector if x.numel() % (parts * per_vector) == 0 else 1
    else:
        width = x.shape[-1] // parts
    T = plan(profile_of(x.device), width, x.itemsize)
    rows, (numbers, form) = x.numel() // (parts * width), operands_of(gate)
    wide = TRITON_DTYPES[compute_dtype(x, grad)]
    _of_one_tensor(x.device, block_tiles(rows, T), (*operands, *numbers, rows), T, form, wide)


@kernel_for(defs.gated.clamped_swiglu)
def clamped_swiglu(result: Tensor, gate_up: Tensor, *options: Any) -> None:
    _launch(result, gate_up, None, defs.gated.clamped_gate(*options))


@kernel_for(defs.gated.clamped_swiglu_backward)
def clamped_swiglu_backward(
    results: Gradients, grad: Tensor, needs: int, gate_up: Tensor, *options: Any
) -> None:
    _launch(results[0], gate_up, grad, defs.gated.clamped_gate(*options))


@kernel_for(defs.gated.relu_squared)
def relu_squared(result: Tensor, x: Tensor) -> None:
    _launch(result, x, None, defs.gated.RELU_SQUARED)


@kernel_for(defs.gated.relu_squared_backward)
def relu_squared_backward(results: Gradients, grad: Tensor, needs: int, x: Tensor) -> None:
    _launch(results[0], x, grad, defs.gated.RELU_SQUARED)
