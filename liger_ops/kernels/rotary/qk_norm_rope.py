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

from ...backend import kernel_for
from ...devices import profile_of
from ..norms import launchers as norms
from ..norms import norm_math
from ..runtime import planning
from ..runtime.launch import TRITON_DTYPES, dense, kernel
from ..runtime.partial_sums import PartialSums
from ..runtime.tiling import Tiling, head_groups
from . import head_parts, rotary_math
from . import rope as rotary
from .rope import HeadResults, as_heads, as_table
from .rotary_math import Rotation


@triton.jit
def _first_tile_after(tiles: tl.tensor) -> tl.tensor:
    """This program's first tile of k, when k's tiles are dealt out after `tiles` of q."""
    programs = tl.num_programs(0)
    shifted = tl.program_id(0) - tiles % programs
    return tl.where(shifted < 0, shifted + programs, shifted)


@triton.jit
def _forward_heads(
    OUT: tl.tuple,
    X: tl.tuple,
    W: tl.tensor,
    shared: tl.tuple,
    offset: tl.tensor,
    first_tile: tl.tensor,
    n_rows: tl.tensor,
    T: tl.constexpr,
    R: tl.constexpr,
    HEADS: tl.constexpr,
    ROUND: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    COS, SIN, seq, eps = shared
    for tile in range(first_tile, tl.cdiv(n_rows, T.rows), tl.num_programs(0)):
        place, live = rotary_math.locate_heads(tile, n_rows, seq, HEADS, T)
        heads = head_parts.load_group(X, place, live, HEADS, T, R, ACC)
        angles = head_parts.load_angles(COS, SIN, place, live, T, R, ACC)
        scales = head_parts.load_scales(W, offset, T, R, ACC)
        for member in tl.static_range(HEADS.group):
            xs, exists = heads[member], rotary_math.member_live(place, live, member, HEADS)
            squares = head_parts.row_sums([norm_math.forward_terms(x, "rms") for x in xs])[0]
            inverse = norm_math.inverse_rms(squares, exists, eps, T.width)
            ys = ()
            for i in tl.static_range(len(xs)):
                ys += (norm_math.scaled(xs[i], inverse, scales[i], ROUND, X[0].dtype.element_ty),)
            ys = head_parts.rotated(ys, angles, False)
            head_parts.store(rotary_math.head_pointers(OUT, place, member), exists, ys, T, R)


@kernel
def _forward(
    Q_OUT: tl.tuple,
    K_OUT: tl.tuple,
    Q: tl.tuple,
    K: tl.tuple,
    QW: tl.tensor,
    KW: tl.tensor,
    COS: tl.tuple,
    SIN: tl.tuple,
    q_rows: tl.tensor,
    k_rows: tl.tensor,
    seq: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    T: tl.constexpr,
    R: tl.constexpr,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    ACC: tl.constexpr,
    ROUND: tl.constexpr,
) -> None:
    shared = (COS, SIN, seq, tl.full((), eps, ACC))
    first, after = tl.program_id(0), _first_tile_after(tl.cdiv(q_rows, T.rows))
    _forward_heads(Q_OUT, Q, QW, shared, offset, first, q_rows, T, R, Q_HEADS, ROUND, ACC)
    _forward_heads(K_OUT, K, KW, shared, offset, after, k_rows, T, R, K_HEADS, ROUND, ACC)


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
    COS, SIN, seq, eps = shared
    scales = head_parts.load_scales(W, offset, T, R, ACC)
    weight_sums = head_parts.zeros(T, R, ACC)
    tiles = tl.cdiv(n_rows, T.rows)
    for tile in tl.range(first_tile, tiles, tl.num_programs(0), num_stages=T.stages):
        place, live = rotary_math.locate_heads(tile, n_rows, seq, HEADS, T)
        heads = head_parts.load_group(X, place, live, HEADS, T, R, ACC)
        upstream = head_parts.load_group(G, place, live, HEADS, T, R, ACC)
        angles = head_parts.load_angles(COS, SIN, place, live, T, R, ACC)
        for member in tl.static_range(HEADS.group):
            xs, exists = heads[member], rotary_math.member_live(place, live, member, HEADS)
            grads = head_parts.rotated(upstream[member], angles, True)
            terms = ()
            for i in tl.static_range(len(xs)):
                terms += (norm_math.backward_terms(xs[i], grads[i], scales[i], "rms"),)
            sums = head_parts.row_sums(terms)
            c = norm_math.backward_coefficients(sums, exists, None, eps, T, "rms")
            dxs, of_weight = (), ()
            for i in tl.static_range(len(xs)):
                dxs += (norm_math.input_gradient(xs[i], grads[i], scales[i], c, "rms"),)
                of_weight += (grads[i] * (xs[i] * c[0]),)
            if DX is not None:
                head_parts.store(rotary_math.head_pointers(DX, place, member), exists, dxs, T, R)
            weight_sums = norm_math.add_each(weight_sums, of_weight)
    if AT >= 0:
        PARTIAL = PARTIALS + tl.program_id(0).to(tl.int64) * PARTIAL_WIDTH + AT
        head_parts.store_sums(PARTIAL, weight_sums, T, R)


@kernel
def _backward(
    DQ: tl.tuple,
    DK: tl.tuple,
    PARTIALS: tl.tensor,
    GQ: tl.tuple,
    GK: tl.tuple,
    Q: tl.tuple,
    K: tl.tuple,
    QW: tl.tensor,
    KW: tl.tensor,
    COS: tl.tuple,
    SIN: tl.tuple,
    q_rows: tl.tensor,
    k_rows: tl.tensor,
    seq: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    T: tl.constexpr,
    R: tl.constexpr,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    ACC: tl.constexpr,
    Q_AT: tl.constexpr,
    K_AT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    shared = (COS, SIN, seq, tl.full((), eps, ACC))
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
        self.tables = (cos, sin, heads_dim, False)
        self.fits = head_size <= planning.widest_head(profile) and q.numel() > 0 and k.numel() > 0
        if not self.fits:
            return
        self.T = T = plan(profile, head_size, pairs, q.itemsize)
        heads = [head_groups(x.shape[heads_dim], T) for x in (q, k)]
        seq = q.shape[3 - heads_dim]
        rows = [q.shape[0] * seq * side.groups for side in heads]
        self.tiles = T.row_tiles(rows[0]) + T.row_tiles(rows[1])
        self.wide = compute_dtype(q, k, q_weight, k_weight, cos, sin)
        inputs = (as_heads(q, heads_dim), as_heads(k, heads_dim), dense(q_weight), dense(k_weight))
        scalars = (*rows, seq, eps, offset or None)
        self.args = (*inputs, as_table(cos), as_table(sin), *scalars)
        rotation = Rotation(pairs, rest=rotary.rest_piece(q, pairs))
        self.constants = (rotation, *heads, TRITON_DTYPES[self.wide])


@kernel_for(defs.qk_norm_rope.qk_norm_rope)
def forward(results: tuple[Tensor, Tensor], *args: Any) -> None:
    call = _Call(planning.rotary_norm_forward, *args)
    if not call.fits:
        normed = [result.new_empty(result.shape) for result in results]
        for y, side in zip(normed, call.sides, strict=True):
            norms.rms_norm(y, *side, *call.norm_options)
        rotary.rope(results, False, *normed, *call.tables)
        return
    outputs, round_first = HeadResults(results, call.heads_dim), call.norm_options[2] == "llama"
    kernel_args = (*outputs.operands, *call.args)
    _forward(results[0].device, call.tiles, kernel_args, call.T, *call.constants, round_first)
    outputs.finish()


def _backward_in_two_steps(results: Gradients, grads: tuple[Tensor, ...], call: _Call) -> None:
    unturned = [grad.new_empty(grad.shape, dtype=compute_dtype(grad)) for grad in grads]
    rotary.rope(unturned, True, *grads, *call.tables)
    for side, (x, weight) in enumerate(call.sides):
        result = results[side]
        grad_x = None if result is None else result.new_empty(result.shape)
        found = (grad_x, results[2 + side])
        norms.rms_norm_backward(found, unturned[side], 0, x, weight, *call.norm_options)
        if result is not None and grad_x is not None:
            result.copy_(grad_x)


@kernel_for(defs.qk_norm_rope.qk_norm_rope_backward)
def backward(results: Gradients, grad_q: Tensor, grad_k: Tensor, needs: int, *args: Any) -> None:
    op, call = defs.qk_norm_rope.qk_norm_rope_backward, _Call(planning.rotary_norm_backward, *args)
    rotary.fill_table_gradients(op, 4, results, grad_q, grad_k, needs, *args)
    if not needs & 0b1111:
        return
    if not call.fits:
        _backward_in_two_steps(results, (grad_q, grad_k), call)
        return
    T, tiles, outputs = call.T, call.tiles, HeadResults(results[:2], call.heads_dim)
    partials = PartialSums(results[2], results[3], T, tiles, call.wide)
    grads = (as_heads(grad_q, call.heads_dim), as_heads(grad_k, call.heads_dim))
    kernel_args = (*outputs.operands, partials.scratch, *grads, *call.args)
    constants = (*call.constants, *partials.columns)
    partials.add_up(_backward(grad_q.device, tiles, kernel_args, T, *constants))
    outputs.finish()
