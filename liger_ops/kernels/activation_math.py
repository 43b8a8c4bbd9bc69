"""The arithmetic of activations, and the addressing of gates and ups that share a tensor.

ACTIVATION is "silu", "tanh" or "none" (the exact GELU), unless stated. `G` is a `Form`.
"""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_library_defs.core.gradients import differentiate
from torch_library_defs.experts_math import Gate

from .runtime.math_functions import exp, sigmoid
from .runtime.rows import row_pointers, store

# The tanh GELU is x * sigmoid(LINEAR * x + CUBIC * x^3).
LINEAR = tl.constexpr(1.5957691216057308)
CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)
INVERSE_SQRT_2 = tl.constexpr(0.7071067811865476)
INVERSE_SQRT_2_PI = tl.constexpr(0.3989422804014327)

# What the kernels call each activation.
_NAMES = {"silu": "silu", "gelu": "none", "gelu_tanh": "tanh", "relu_squared": "relu_squared"}


@dataclass(frozen=True, eq=False)
class Form:
    """What the kernels are compiled for. Forms are cached, so they compare by identity."""

    activation: str
    gated: bool
    interleaved: bool
    has_slope_at_limit: bool


@cache
def _form(activation: str, gated: bool, interleaved: bool) -> Form:
    # In bf16 many values equal the limit. torch 2.11 gives those a gradient, and 2.14 does not.
    one = torch.ones((), device="cpu")
    # A checkpoint round the first call must not count what this saves.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        (slope,) = differentiate(lambda x: x.clamp(max=1.0), [one], [0], 1, [one])
    return Form(_NAMES[activation], gated, interleaved, bool(slope))


def operands_of(gate: Gate) -> tuple[tuple[float | None, ...], Form]:
    """`alpha`, `limit` and `up_offset`, None where they do nothing, and the kernels' `G`."""
    numbers = (
        None if gate.alpha == 1 else float(gate.alpha),
        None if gate.limit is None else float(gate.limit),
        float(gate.up_offset) or None,
    )
    return numbers, _form(gate.activation, gate.gated, gate.interleaved)


@triton.jit
def gate_factor(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """SiLU and the GELUs are x times a factor. Returns that factor and its slope."""
    if ACTIVATION == "silu":
        factor = sigmoid(x)
        return factor, factor * (1.0 - factor)
    elif ACTIVATION == "tanh":
        square = x * x
        factor = sigmoid(x * (square * CUBIC + LINEAR))
        return factor, factor * (1.0 - factor) * (square * (3.0 * CUBIC) + LINEAR)
    else:
        return 0.5 + 0.5 * tl.erf(x * INVERSE_SQRT_2), exp(-0.5 * x * x) * INVERSE_SQRT_2_PI


@triton.jit
def value_and_slope(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """For those of `gate_factor`, "sigmoid" and "relu_squared"."""
    if ACTIVATION == "sigmoid":
        return gate_factor(x, "silu")
    elif ACTIVATION == "relu_squared":
        # This keeps a NaN and drops -inf, where `x * max(x, 0)` would make a NaN of both.
        positive = tl.where(x < 0, 0.0, x)
        return positive * positive, 2.0 * positive
    else:
        factor, slope = gate_factor(x, ACTIVATION)
        return x * factor, factor + x * slope


@triton.jit
def _locate(X: tl.tuple, block: tl.tuple, T: tl.constexpr, G: tl.constexpr) -> tl.tuple:
    """The pointers to a block's gates, and which exist. Interleaved gates come with their ups."""
    rows, live, start = block
    PACKED: tl.constexpr = 1 + G.interleaved
    columns = (PACKED * start + tl.arange(0, PACKED * T.piece))[None, :]
    pointers = row_pointers(X, rows, T.width * (1 + G.gated)) + columns
    return pointers, live & (columns < PACKED * T.width)


@triton.jit
def load_halves(
    X: tl.tuple, block: tl.tuple, T: tl.constexpr, G: tl.constexpr, ACC: tl.constexpr
) -> tl.tuple:
    """A block's gates and ups. Without a gate, the second is a copy that is not used."""
    pointers, exists = _locate(X, block, T, G)
    gate = tl.load(pointers, exists, other=0.0).to(ACC)
    if G.interleaved:
        return tl.split(tl.reshape(gate, (T.rows, T.piece, 2)))
    elif G.gated:
        return gate, tl.load(pointers + T.width, exists, other=0.0).to(ACC)
    else:
        return gate, gate


@triton.jit
def store_halves(
    X: tl.tuple, block: tl.tuple, gate: tl.tensor, up: tl.tensor, T: tl.constexpr, G: tl.constexpr
) -> None:
    pointers, exists = _locate(X, block, T, G)
    if G.interleaved:
        store(pointers, tl.interleave(gate, up), exists)
    else:
        store(pointers, gate, exists)
        if G.gated:
            store(pointers + T.width, up, exists)


@triton.jit
def activate(
    gate: tl.tensor,
    up: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    G: tl.constexpr,
) -> tl.tuple:
    """The activation, and its slopes along the gate and the up."""
    if limit is not None:
        # Comparisons let a NaN through.
        bound = tl.full((), limit, gate.dtype)
        if G.has_slope_at_limit:
            gate_is_clamped, up_is_clamped = gate > bound, tl.abs(up) > bound
        else:
            gate_is_clamped, up_is_clamped = gate >= bound, tl.abs(up) >= bound
        gate = tl.where(gate_is_clamped, bound, gate)
        up = tl.where(up_is_clamped, tl.where(up < 0, -bound, bound), up)
    if up_offset is not None:
        up += tl.full((), up_offset, up.dtype)
    if alpha is None:
        value, along_gate = value_and_slope(gate, G.activation)
    else:
        scaled = gate * tl.full((), alpha, gate.dtype)
        factor, slope = gate_factor(scaled, G.activation)
        value, along_gate = gate * factor, factor + scaled * slope
    along_up = value
    if G.gated:
        value, along_gate = value * up, along_gate * up
    if limit is not None:
        along_gate = tl.where(gate_is_clamped, 0.0, along_gate)
        along_up = tl.where(up_is_clamped, 0.0, along_up)
    return value, along_gate, along_up
