"""Kernels of the gated activations. ACTIVATION is "silu", "tanh" or "none" (the exact GELU)."""

import triton
import triton.language as tl
from torch import Tensor

import torch_library_defs as defs
from torch_library_defs.core.gradients import Gradients

from ..backend import kernel_for
from .runtime.elementwise import launch_elementwise
from .runtime.launch import kernel
from .runtime.math_functions import exp, sigmoid
from .runtime.rows import block_count, load_block, locate_block, store_block

# The tanh GELU is x * sigmoid(LINEAR * x + CUBIC * x^3).
LINEAR = tl.constexpr(1.5957691216057308)
CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)
INVERSE_SQRT_2 = tl.constexpr(0.7071067811865476)
INVERSE_SQRT_2_PI = tl.constexpr(0.3989422804014327)


@triton.jit
def gate_factor(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """Every activation is x times a factor. Returns that factor and its slope."""
    if ACTIVATION == "silu":
        factor = sigmoid(x)
        return factor, factor * (1.0 - factor)
    elif ACTIVATION == "tanh":
        square = x * x
        factor = sigmoid(x * (square * CUBIC + LINEAR))
        return factor, factor * (1.0 - factor) * (square * (3.0 * CUBIC) + LINEAR)
    elif ACTIVATION == "relu_squared":
        return tl.maximum(x, 0.0), (x > 0).to(x.dtype)
    else:
        return 0.5 + 0.5 * tl.erf(x * INVERSE_SQRT_2), exp(-0.5 * x * x) * INVERSE_SQRT_2_PI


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
