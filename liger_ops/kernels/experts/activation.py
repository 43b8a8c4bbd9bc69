"""The activation between an expert's projections. A tile is some pairs, and `G` is a `Form`."""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_library_defs.core.gradients import differentiate
from torch_library_defs.experts_math import Gate

from ..gated import gate_factor
from ..runtime.launch import kernel
from ..runtime.rows import (
    block_count,
    load_block,
    locate_block,
    row_pointers,
    store,
    store_block,
    tile_rows,
)
from .pairs import early_scale

# What `gate_factor` calls each activation.
_FACTORS = {"silu": "silu", "gelu": "none", "gelu_tanh": "tanh", "relu_squared": "relu_squared"}


@dataclass(frozen=True, eq=False)
class Form:
    """What the kernels are compiled for. Forms are cached, so they compare by identity."""

    factor: str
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
    return Form(_FACTORS[activation], gated, interleaved, bool(slope))


def operands_of(gate: Gate) -> tuple[tuple[float | None, ...], Form]:
    """`alpha`, `limit` and `up_offset`, None where they do nothing, and the kernels' `G`."""
    numbers = (
        None if gate.alpha == 1 else float(gate.alpha),
        None if gate.limit is None else float(gate.limit),
        float(gate.up_offset) or None,
    )
    return numbers, _form(gate.activation, gate.gated, gate.interleaved)


@triton.jit
def _locate(X: tl.tuple, block: tl.tuple, T: tl.constexpr, G: tl.constexpr) -> tl.tuple:
    """The pointers to a block's gates, and which exist. Interleaved gates come with their ups."""
    rows, live, start = block
    PACKED: tl.constexpr = 1 + G.interleaved
    columns = (PACKED * start + tl.arange(0, PACKED * T.piece))[None, :]
    pointers = row_pointers(X, rows, T.width * (1 + G.gated)) + columns
    return pointers, live & (columns < PACKED * T.width)


@triton.jit
def _load_halves(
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
def _store_halves(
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
def _activate(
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
    scaled = gate if alpha is None else gate * tl.full((), alpha, gate.dtype)
    factor, slope = gate_factor(scaled, G.factor)
    value, along_gate = gate * factor, factor + scaled * slope
    along_up = value
    if G.gated:
        value, along_gate = value * up, along_gate * up
    if limit is not None:
        along_gate = tl.where(gate_is_clamped, 0.0, along_gate)
        along_up = tl.where(up_is_clamped, 0.0, along_up)
    return value, along_gate, along_up


@kernel
def forward(
    HIDDEN: tl.tuple,
    PREACTIVATION: tl.tuple,
    PRODUCT: tl.tuple,
    BIAS: tl.tuple,
    INDEX: tl.tensor,
    ROWS: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    n_pairs: tl.tensor,
    T: tl.constexpr,
    G: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    """Fills the rows of HIDDEN, and PREACTIVATION in the order of the pairs."""
    for tile in range(tl.program_id(0), block_count(n_pairs, T), tl.num_programs(0)):
        pairs, live, start = locate_block(tile, n_pairs, T)
        rows = tl.load(ROWS + pairs, live, other=-1)
        block = (rows, rows >= 0, start)
        gate, up = _load_halves(PRODUCT, block, T, G, ACC)
        if BIAS is not None:
            experts = tl.load(INDEX + pairs, live, other=0)
            gate_bias, up_bias = _load_halves(BIAS, (experts, rows >= 0, start), T, G, ACC)
            # Backward sees them rounded, and must find the same ones clamped.
            gate = (gate + gate_bias).to(PRODUCT[0].dtype.element_ty).to(ACC)
            up = (up + up_bias).to(PRODUCT[0].dtype.element_ty).to(ACC)
        _store_halves(PREACTIVATION, (pairs, live, start), gate, up, T, G)
        store_block(HIDDEN, block, _activate(gate, up, alpha, limit, up_offset, G)[0], T)


@kernel
def backward(
    GRAD_PRODUCT: tl.tuple,
    WEIGHTED_HIDDEN: tl.tuple,
    GRAD_WEIGHTS: tl.tensor,
    GRAD_HIDDEN: tl.tuple,
    PREACTIVATION: tl.tuple,
    WEIGHTS: tl.tensor,
    BIAS_TERMS: tl.tensor,
    INDEX: tl.tensor,
    ROWS: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    n_pairs: tl.tensor,
    T: tl.constexpr,
    G: tl.constexpr,
    ACC: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    IS_SCALED: tl.constexpr,
) -> None:
    """GRAD_HIDDEN lacks the router's weight, and WEIGHTED_HIDDEN has it.

    With IS_SCALED, the weight's `early_scale` has moved from the second to the first.

    A weight's gradient is `grad . output`. That equals `GRAD_HIDDEN . hidden + grad . bias`, so the
    experts' outputs are not needed. BIAS_TERMS holds the second for each token and expert.
    """
    for tile in range(tl.program_id(0), tl.cdiv(n_pairs, T.rows), tl.num_programs(0)):
        pairs = tile_rows(tile, T)
        live = pairs < n_pairs
        rows = tl.load(ROWS + pairs, live, other=-1)
        is_local = rows >= 0
        weights = tl.load(WEIGHTS + pairs, is_local, other=0.0).to(ACC)
        scale = early_scale(weights) if IS_SCALED else tl.full(weights.shape, 1, ACC)
        weights /= scale
        total = tl.zeros((T.rows, T.piece), ACC)
        for start in range(0, T.width, T.piece):
            block = (rows, is_local, start)
            gate, up = _load_halves(PREACTIVATION, (pairs, is_local, start), T, G, ACC)
            hidden, along_gate, along_up = _activate(gate, up, alpha, limit, up_offset, G)
            if GRAD_HIDDEN is not None:
                grad = load_block(GRAD_HIDDEN, block, T, ACC)
                total += grad * hidden
                if GRAD_PRODUCT is not None:
                    grad *= weights
                    _store_halves(GRAD_PRODUCT, block, grad * along_gate, grad * along_up, T, G)
            if WEIGHTED_HIDDEN is not None:
                store_block(WEIGHTED_HIDDEN, block, weights * hidden, T)
        if GRAD_WEIGHTS is not None:
            grad_weights = tl.sum(total, 1, keep_dims=True) / scale
            if BIAS_TERMS is not None:
                experts = tl.load(INDEX + pairs, live, other=0)
                terms_at = BIAS_TERMS + (pairs // TOP_K).to(tl.int64) * EXPERTS + experts
                grad_weights += tl.load(terms_at, is_local, other=0.0).to(ACC)
            store(GRAD_WEIGHTS + pairs, grad_weights, live)
