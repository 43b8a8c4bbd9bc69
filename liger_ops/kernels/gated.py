"""Kernels of swiglu, geglu, clamped_swiglu and relu_squared."""

from typing import Any

import triton.language as tl
from torch import Tensor

import torch_library_defs as defs
from torch_library_defs.core.gradients import Gradients
from torch_library_defs.core.precision import compute_dtype
from torch_library_defs.gated import clamped_gate

from ..backend import kernel_for
from ..devices import profile_of
from .activation_math import (
    activate,
    gate_factor,
    load_halves,
    operands_of,
    store_halves,
    value_and_slope,
)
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
from .runtime.tiling import VECTOR_BYTES, Tiling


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
        store_block(OUT, block, gate * gate_factor(gate, ACTIVATION)[0] * up, T)


@kernel
def _backward(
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
        factor, slope = gate_factor(gate, ACTIVATION)
        if GRAD_GATE is not None:
            store_block(GRAD_GATE, block, grad * up * (factor + gate * slope), T)
        if GRAD_UP is not None:
            store_block(GRAD_UP, block, grad * (gate * factor), T)


@kernel_for(defs.gated.swiglu, defs.gated.geglu)
def forward(result: Tensor, gate: Tensor, up: Tensor, activation: str = "silu") -> None:
    launch_elementwise(_forward, (result,), (gate, up), constants=(activation,))


@kernel_for(defs.gated.swiglu_backward, defs.gated.geglu_backward)
def backward(
    results: Gradients, grad: Tensor, needs: int, gate: Tensor, up: Tensor, activation: str = "silu"
) -> None:
    launch_elementwise(_backward, results, (gate, up, grad), constants=(activation,))


@kernel
def _relu_squared(
    OUT: tl.tuple,
    X: tl.tuple,
    GRAD: tl.tuple,
    n_rows: tl.tensor,
    T: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    """OUT is the result, or with GRAD the gradient of X."""
    for tile in range(tl.program_id(0), block_count(n_rows, T), tl.num_programs(0)):
        block = locate_block(tile, n_rows, T)
        value, slope = value_and_slope(load_block(X, block, T, ACC), "relu_squared")
        if GRAD is not None:
            # As in eager, a gradient that is not finite stops where the slope is 0.
            value = tl.where(slope == 0, 0.0, load_block(GRAD, block, T, ACC) * slope)
        store_block(OUT, block, value, T)


@kernel_for(defs.gated.relu_squared)
def relu_squared(result: Tensor, x: Tensor) -> None:
    launch_elementwise(_relu_squared, (result,), (x,), extra=(None,))


@kernel_for(defs.gated.relu_squared_backward)
def relu_squared_backward(results: Gradients, grad: Tensor, needs: int, x: Tensor) -> None:
    if results[0] is not None:
        launch_elementwise(_relu_squared, results, (x, grad))


@kernel
def _clamped(
    OUT: tl.tuple,
    GATE_UP: tl.tuple,
    GRAD: tl.tuple,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    n_rows: tl.tensor,
    T: tl.constexpr,
    G: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    """OUT is the result, or with GRAD the gradient of GATE_UP."""
    for tile in range(tl.program_id(0), block_count(n_rows, T), tl.num_programs(0)):
        block = locate_block(tile, n_rows, T)
        gate, up = load_halves(GATE_UP, block, T, G, ACC)
        value, along_gate, along_up = activate(gate, up, alpha, limit, up_offset, G)
        if GRAD is None:
            store_block(OUT, block, value, T)
        else:
            grad = load_block(GRAD, block, T, ACC)
            store_halves(OUT, block, grad * along_gate, grad * along_up, T, G)


def _plan_clamped(gate_up: Tensor, is_flat: bool) -> Tiling:
    width, itemsize = gate_up.shape[-1] // 2, gate_up.itemsize
    if is_flat:
        # With one vector to a row, each thread stores the results of the pairs that it loaded.
        pairs = VECTOR_BYTES // (2 * itemsize)
        width = pairs if gate_up.numel() % (2 * pairs) == 0 else 1
    return plan_blocks(profile_of(gate_up.device), width, itemsize, vectors=1)


def _launch_clamped(out: Tensor, gate_up: Tensor, grad: Tensor | None, *options: Any) -> None:
    if gate_up.numel() == 0:
        return
    operands = as_rows(out), as_rows(gate_up), as_rows(grad)
    numbers, form = operands_of(clamped_gate(*options))
    T = _plan_clamped(gate_up, form.interleaved and all_contiguous(*operands))
    rows, wide = gate_up.numel() // (2 * T.width), TRITON_DTYPES[compute_dtype(gate_up, grad)]
    _clamped(gate_up.device, block_tiles(rows, T), (*operands, *numbers, rows), T, form, wide)


@kernel_for(defs.gated.clamped_swiglu)
def clamped_swiglu(result: Tensor, gate_up: Tensor, *options: Any) -> None:
    _launch_clamped(result, gate_up, None, *options)


@kernel_for(defs.gated.clamped_swiglu_backward)
def clamped_swiglu_backward(
    results: Gradients, grad: Tensor, needs: int, gate_up: Tensor, *options: Any
) -> None:
    if results[0] is not None:
        _launch_clamped(results[0], gate_up, grad, *options)
