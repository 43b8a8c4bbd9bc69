"""Kernels of qk_norm_rope, from the arithmetic of the norm and rotary kernels.

Heads too wide to hold whole go through rms_norm's kernel and then rope's.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

import torch_library_defs as defs
from torch_library_defs.core.gradients import Gradients
from torch_library_defs.core.precision import compute_dtype

from ...backend import INTERPRETING, kernel_for
from ...devices import profile_of
from ..norms import launchers as norms
from ..norms import norm_math
from ..runtime.launch import TRITON_DTYPES, dense, kernel
from ..runtime.partial_sums import PartialSums
from ..runtime.tiling import Tiling
from . import head_rows, plans, whole_head
from .head_rows import HeadResults, as_heads, as_table, head_groups
from .rope import fill_table_gradients, rest_piece, rope
from .rotary_math import Rotation


@triton.jit
def _finish_heads(
    OUT: tl.tuple,
    heads: tl.tuple,
    scales: tl.tuple,
    shared: tl.tuple,
    T: tl.constexpr,
    R: tl.constexpr,
    HEADS: tl.constexpr,
    ROUND: tl.constexpr,
    PAIRED: tl.constexpr,
) -> None:
    place, live, angles, eps = shared
    for member in tl.static_range(HEADS.group):
        xs, exists = heads[member], head_rows.member_live(place, live, member, HEADS)
        squares = whole_head.row_sums([norm_math.forward_terms(x, "rms") for x in xs])[0]
        inverse = norm_math.inverse_rms(squares, exists, eps, T.width)
        normal, ys = [x * inverse for x in xs], ()
        if ROUND:
            normal = whole_head.rounded(normal, OUT[0].dtype.element_ty, PAIRED)
        for i in tl.static_range(len(xs)):
            ys += (normal[i] * scales[i],)
        ys = whole_head.rotated(ys, angles, False)
        whole_head.store(head_rows.head_pointers(OUT, place, member, HEADS), exists, ys, T, R)


@kernel
def _forward(
    Q_OUT: tl.tuple,
    K_OUT: tl.tuple,
    Q: tl.tuple,
    K: tl.tuple,
    n_rows: tl.tensor,
    QW: tl.tensor,
    KW: tl.tensor,
    COS: tl.tuple,
    SIN: tl.tuple,
    seq: tl.tensor,
    reciprocal: tl.tensor,
    shift: tl.tensor,
    stream_bits: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    T: tl.constexpr,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    R: tl.constexpr,
    ACC: tl.constexpr,
    ONE_EACH: tl.constexpr,
    ROUND: tl.constexpr,
    PAIRED: tl.constexpr,
) -> None:
    order = (seq, reciprocal, shift, stream_bits)
    first, end, step = head_rows.own_slots(n_rows, T, ONE_EACH)
    for slot in range(first, end, step):
        place, live, _piece = head_rows.locate(slot, n_rows, order, T, Q_HEADS, 1)
        qs = whole_head.load_group(Q, place, live, Q_HEADS, T, R, ACC)
        ks = whole_head.load_group(K, place, live, K_HEADS, T, R, ACC)
        angles = whole_head.load_angles(COS, SIN, place, live, T, R, ACC)
        q_scales = whole_head.load_scales(QW, offset, T, R, ACC)
        k_scales = whole_head.load_scales(KW, offset, T, R, ACC)
        shared = (place, live, angles, tl.full((), eps, ACC))
        _finish_heads(Q_OUT, qs, q_scales, shared, T, R, Q_HEADS, ROUND, PAIRED)
        _finish_heads(K_OUT, ks, k_scales, shared, T, R, K_HEADS, ROUND, PAIRED)


@triton.jit
def _first_tile_after(tiles: tl.tensor) -> tl.tensor:
    """This program's first tile of k, when k's tiles are dealt out after `tiles` of q."""
    programs = tl.num_programs(0)
    shifted = tl.program_id(0) - tiles % programs
    return tl.where(shifted < 0, shifted + programs, shifted)


@triton.jit
def _backward_heads(
    DX: tl.tuple,
    PARTIALS: tl.tensor,
    G: tl.tuple,
    X: tl.tuple,
    W: tl.tensor,
    shared: tl.tuple,
    offset: tl.tensor,
    first_tile: tl.tensor,
    n_rows: tl.tensor,
    T: tl.constexpr,
    R: tl.constexpr,
    HEADS: tl.constexpr,
    ACC: tl.constexpr,
    AT: tl.constexpr,
    PARTIAL_WIDTH: tl.constexpr,
) -> None:
    COS, SIN, order, eps = shared
    scales = whole_head.load_scales(W, offset, T, R, ACC)
    weight_sums = whole_head.zeros(T, R, ACC)
    tiles = tl.cdiv(n_rows, T.rows)
    for slot in tl.range(first_tile, tiles, tl.num_programs(0), num_stages=T.stages):
        place, live, _piece = head_rows.locate(slot, n_rows, order, T, HEADS, 1)
        heads = whole_head.load_group(X, place, live, HEADS, T, R, ACC)
        upstream = whole_head.load_group(G, place, live, HEADS, T, R, ACC)
        angles = whole_head.load_angles(COS, SIN, place, live, T, R, ACC)
        for member in tl.static_range(HEADS.group):
            xs, exists = heads[member], head_rows.member_live(place, live, member, HEADS)
            grads = whole_head.rotated(upstream[member], angles, True)
            terms = ()
            for i in tl.static_range(len(xs)):
                terms += (norm_math.backward_terms(xs[i], grads[i], scales[i], "rms"),)
            sums = whole_head.row_sums(terms)
            factors = norm_math.backward_factors(sums, exists, None, eps, T, "rms")
            dxs, of_weight = (), ()
            for i in tl.static_range(len(xs)):
                dxs += (norm_math.input_gradient(xs[i], grads[i], scales[i], factors, "rms"),)
                of_weight += (grads[i] * (xs[i] * factors[0]),)
            if DX is not None:
                pointers = head_rows.head_pointers(DX, place, member, HEADS)
                whole_head.store(pointers, exists, dxs, T, R)
            weight_sums = norm_math.add_each(weight_sums, of_weight)
    if AT >= 0:
        PARTIAL = PARTIALS + tl.program_id(0).to(tl.int64) * PARTIAL_WIDTH + AT
        whole_head.store_sums(PARTIAL, weight_sums, T, R)


@kernel
def _backward(
    DQ: tl.tuple,
    DK: tl.tuple,
    GQ: tl.tuple,
    GK: tl.tuple,
    Q: tl.tuple,
    K: tl.tuple,
    PARTIALS: tl.tensor,
    q_rows: tl.tensor,
    k_rows: tl.tensor,
    QW: tl.tensor,
    KW: tl.tensor,
    COS: tl.tuple,
    SIN: tl.tuple,
    seq: tl.tensor,
    reciprocal: tl.tensor,
    shift: tl.tensor,
    stream_bits: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    T: tl.constexpr,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    R: tl.constexpr,
    ACC: tl.constexpr,
    Q_AT: tl.constexpr,
    K_AT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """q goes before k, since registers for both weights and their sums would leave few programs."""
    if T.has_dependent and PARTIALS is not None:
        tl.extra.cuda.gdc_launch_dependents()
    shared = (COS, SIN, (seq, reciprocal, shift, stream_bits), tl.full((), eps, ACC))
    first, after = tl.program_id(0), _first_tile_after(tl.cdiv(q_rows, T.rows))
    _backward_heads(
        DQ, PARTIALS, GQ, Q, QW, shared, offset, first, q_rows, T, R, Q_HEADS, ACC, Q_AT, WIDTH
    )
    _backward_heads(
        DK, PARTIALS, GK, K, KW, shared, offset, after, k_rows, T, R, K_HEADS, ACC, K_AT, WIDTH
    )


class _Call:
    """What the two kernels' launches have in common."""

    def __init__(
        self,
        plan: Callable[..., Tiling],
        q: Tensor,
        k: Tensor,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        eps: float,
        offset: float,
        casting_mode: str,
        heads_dim: int,
    ) -> None:
        head_size, pairs, profile = q.shape[3], cos.shape[-1] // 2, profile_of(q.device)
        self.sides = ((q, q_weight), (k, k_weight))
        self.norm_options, self.heads_dim = (eps, offset, casting_mode), heads_dim
        self.casting_mode = casting_mode
        self.tables = (cos, sin, heads_dim, False)
        self.fits = head_size <= plans.widest_head(profile) and q.numel() > 0 and k.numel() > 0
        if not self.fits:
            return
        self.T = plan(profile, head_size, pairs, q.itemsize)
        batch, seq = q.shape[0], q.shape[3 - heads_dim]
        self.tokens, self.counts = batch * seq, (q.shape[heads_dim], k.shape[heads_dim])
        self.inputs = (as_heads(q, heads_dim), as_heads(k, heads_dim))
        self.wide = compute_dtype(q, k, q_weight, k_weight, cos, sin)
        tables = (as_table(cos), as_table(sin))
        order = head_rows.token_order(batch, seq, sum(self.counts), tables[0])
        self.args = (dense(q_weight), dense(k_weight), *tables, *order, eps, offset or None)
        self.constants = (Rotation(pairs, rest=rest_piece(q, pairs)), TRITON_DTYPES[self.wide])


@kernel_for(defs.qk_norm_rope.qk_norm_rope)
def forward(results: tuple[Tensor, Tensor], *args: Any) -> None:
    call = _Call(plans.norm_forward, *args)
    if not call.fits:
        normed = [result.new_empty(result.shape) for result in results]
        for y, side in zip(normed, call.sides, strict=True):
            norms.rms_norm(y, *side, *call.norm_options)
        rope(results, False, *normed, *call.tables)
        return
    T, outputs = call.T, HeadResults(results, call.heads_dim)
    operands = (*outputs.operands, *call.inputs)
    heads = head_groups(T, call.counts, operands)
    rows = call.tokens * heads[0].groups
    tiles, round_first = T.row_tiles(rows), call.casting_mode == "llama"
    # Only NVIDIA's cores have both of these, from sm_80 on.
    paired = T.profile.approximate_log and T.profile.matrix_units and not INTERPRETING
    constants = (*heads, *call.constants, head_rows.one_tile_each(T, tiles), round_first, paired)
    _forward(results[0].device, tiles, (*operands, rows, *call.args), T, *constants)
    outputs.finish()


def _backward_in_two_steps(
    of_heads: Gradients, of_weights: Gradients, grads: tuple[Tensor, ...], call: _Call
) -> None:
    of_normed = [grad.new_empty(grad.shape, dtype=compute_dtype(grad)) for grad in grads]
    rope(of_normed, True, *grads, *call.tables)
    for side, (x, weight) in enumerate(call.sides):
        result = of_heads[side]
        grad_x = None if result is None else result.new_empty(result.shape)
        found = (grad_x, of_weights[side])
        norms.rms_norm_backward(found, of_normed[side], 0, x, weight, *call.norm_options)
        if result is not None and grad_x is not None:
            result.copy_(grad_x)


@kernel_for(defs.qk_norm_rope.qk_norm_rope_backward)
def backward(results: Gradients, grad_q: Tensor, grad_k: Tensor, needs: int, *args: Any) -> None:
    op, call = defs.qk_norm_rope.qk_norm_rope_backward, _Call(plans.norm_backward, *args)
    dq, dk, of_q_weight, of_k_weight, *of_tables = results
    fill_table_gradients(op, results, of_tables, (grad_q, grad_k), *args)
    if dq is None and dk is None and of_q_weight is None and of_k_weight is None:
        return
    if not call.fits:
        _backward_in_two_steps((dq, dk), (of_q_weight, of_k_weight), (grad_q, grad_k), call)
        return
    T, outputs = call.T, HeadResults((dq, dk), call.heads_dim)
    grads = (as_heads(grad_q, call.heads_dim), as_heads(grad_k, call.heads_dim))
    operands = (*outputs.operands, *grads, *call.inputs)
    heads = [head_groups(T, (call.counts[side],), operands[side::2])[0] for side in range(2)]
    rows = [call.tokens * side.groups for side in heads]
    tiles = sum(map(T.row_tiles, rows))
    partials = PartialSums(of_q_weight, of_k_weight, T, tiles, call.wide)
    kernel_args = (*operands, partials.scratch, *rows, *call.args)
    constants = (*heads, *call.constants, *partials.columns)
    partials.add_up(_backward(grad_q.device, tiles, kernel_args, T, *constants))
    outputs.finish()
