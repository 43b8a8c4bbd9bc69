"""The activation between an expert's projections. A tile is some pairs, and `G` is a `Form`."""

import triton.language as tl

from ..activation_math import activate, load_halves, store_halves
from ..runtime.launch import kernel
from ..runtime.rows import block_count, load_block, locate_block, store, store_block, tile_rows
from .pairs import early_scale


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
        gate, up = load_halves(PRODUCT, block, T, G, ACC)
        if BIAS is not None:
            experts = tl.load(INDEX + pairs, live, other=0)
            gate_bias, up_bias = load_halves(BIAS, (experts, rows >= 0, start), T, G, ACC)
            # Backward sees them rounded, and must find the same ones clamped.
            gate = (gate + gate_bias).to(PRODUCT[0].dtype.element_ty).to(ACC)
            up = (up + up_bias).to(PRODUCT[0].dtype.element_ty).to(ACC)
        store_halves(PREACTIVATION, (pairs, live, start), gate, up, T, G)
        store_block(HIDDEN, block, activate(gate, up, alpha, limit, up_offset, G)[0], T)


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
            gate, up = load_halves(PREACTIVATION, (pairs, is_local, start), T, G, ACC)
            hidden, along_gate, along_up = activate(gate, up, alpha, limit, up_offset, G)
            if GRAD_HIDDEN is not None:
                grad = load_block(GRAD_HIDDEN, block, T, ACC)
                total += grad * hidden
                if GRAD_PRODUCT is not None:
                    grad *= weights
                    store_halves(GRAD_PRODUCT, block, grad * along_gate, grad * along_up, T, G)
            if WEIGHTED_HIDDEN is not None:
                store_block(WEIGHTED_HIDDEN, block, weights * hidden, T)
        if GRAD_WEIGHTS is not None:
            grad_weights = tl.sum(total, 1, keep_dims=True) / scale
            if BIAS_TERMS is not None:
                experts = tl.load(INDEX + pairs, live, other=0)
                terms_at = BIAS_TERMS + (pairs // TOP_K).to(tl.int64) * EXPERTS + experts
                grad_weights += tl.load(terms_at, is_local, other=0.0).to(ACC)
            store(GRAD_WEIGHTS + pairs, grad_weights, live)
