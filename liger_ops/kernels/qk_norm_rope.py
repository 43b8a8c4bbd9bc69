"""Kernels of qk_norm_rope, from the arithmetic of the norm and rotary kernels.

A head is held as two or three parts: the first channels of its pairs, the second ones, and the
channels that pass through. Heads too wide for that go through rms_norm's kernel and then rope's.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

import torch_library_defs as defs
from torch_library_defs.gradients import Gradients
from torch_library_defs.precision import compute_dtype

from ..backend import kernel_for
from ..devices import profile_of
from . import norm_math, norms, planning, rotary, rotary_math
from .launch import TRITON_DTYPES, dense, kernel
from .norm_backward import store_column_sums
from .partial_sums import PartialSums
from .rotary import HeadResults, as_heads, as_table
from .rotary_math import Rotation
from .tiling import Tiling, head_groups


@triton.jit
def _first_tile_after(tiles: tl.tensor) -> tl.tensor:
    """This program's first tile of k, when k's tiles are dealt out after `tiles` of q."""
    programs = tl.num_programs(0)
    shifted = tl.program_id(0) - tiles % programs
    return tl.where(shifted < 0, shifted + programs, shifted)


@triton.jit
def _rest_columns(R: tl.constexpr) -> tl.tensor:
    return (2 * R.pairs + tl.arange(0, R.rest))[None, :]


@triton.jit
def _load_parts(
    pointers: tl.tensor, live: tl.tensor, T: tl.constexpr, R: tl.constexpr, ACC: tl.constexpr
) -> tl.tuple:
    parts = rotary_math.load_pairs(pointers, live, 0, False, T, R, ACC)
    if R.rest > 0:
        columns = _rest_columns(R)
        return parts + (tl.load(pointers + columns, live & (columns < T.width), other=0.0).to(ACC),)
    else:
        return parts


@triton.jit
def _load_group(
    X: tl.tuple,
    place: tl.tuple,
    live: tl.tensor,
    HEADS: tl.constexpr,
    T: tl.constexpr,
    R: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tuple:
    heads = ()
    for member in tl.static_range(HEADS.group):
        exists = rotary_math.member_live(place, live, member, HEADS)
        heads += (_load_parts(rotary_math.head_pointers(X, place, member), exists, T, R, ACC),)
    return heads


@triton.jit
def _store_parts(
    pointers: tl.tensor, live: tl.tensor, parts: tl.tuple, T: tl.constexpr, R: tl.constexpr
) -> None:
    rotary_math.store_pairs(pointers, live, 0, parts, T, R)
    if R.rest > 0:
        tl.store(pointers + _rest_columns(R), parts[2], live & (_rest_columns(R) < T.width))


@triton.jit
def _load_scales(
    W: tl.tensor, offset: tl.tensor, T: tl.constexpr, R: tl.constexpr, ACC: tl.constexpr
) -> tl.tuple:
    if W is None:
        one = tl.full((1, 1), 1.0, ACC)
        return one, one, one
    else:
        parts = _load_parts(W + tl.zeros((T.rows, 1), tl.int32), True, T, R, ACC)
        if offset is not None:
            parts = [part + tl.full((), offset, ACC) for part in parts]
        return parts


@triton.jit
def _sum_parts(terms: tl.tuple) -> tl.tuple:
    """Row sums from each part's terms."""
    sums = norm_math.sum_each(norm_math.add_each(terms[0], terms[1]))
    if len(terms) == 3:
        sums = norm_math.add_each(sums, norm_math.sum_each(terms[2]))
    return sums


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
        heads = _load_group(X, place, live, HEADS, T, R, ACC)
        angles = rotary_math.load_angles(COS, SIN, place, live, 0, T, R, ACC)
        scales = _load_scales(W, offset, T, R, ACC)
        for member in tl.static_range(HEADS.group):
            xs, exists = heads[member], rotary_math.member_live(place, live, member, HEADS)
            squares = _sum_parts([norm_math.forward_terms(x, "rms") for x in xs])[0]
            inverse = norm_math.inverse_rms(squares, exists, eps, T.width)
            ys = ()
            for i in tl.static_range(len(xs)):
                ys += (norm_math.scaled(xs[i], inverse, scales[i], ROUND, X[0].dtype.element_ty),)
            ys = rotary_math.rotated(ys[0], ys[1], angles, False) + ys[2:]
            _store_parts(rotary_math.head_pointers(OUT, place, member), exists, ys, T, R)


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
    scales = _load_scales(W, offset, T, R, ACC)
    weight_sums = (tl.zeros((T.rows, T.piece), ACC), tl.zeros((T.rows, T.piece), ACC))
    if R.rest > 0:
        weight_sums += (tl.zeros((T.rows, R.rest), ACC),)
    tiles = tl.cdiv(n_rows, T.rows)
    for tile in tl.range(first_tile, tiles, tl.num_programs(0), num_stages=T.stages):
        place, live = rotary_math.locate_heads(tile, n_rows, seq, HEADS, T)
        heads = _load_group(X, place, live, HEADS, T, R, ACC)
        upstream = _load_group(G, place, live, HEADS, T, R, ACC)
        angles = rotary_math.load_angles(COS, SIN, place, live, 0, T, R, ACC)
        for member in tl.static_range(HEADS.group):
            xs, turned = heads[member], upstream[member]
            exists = rotary_math.member_live(place, live, member, HEADS)
            grads = rotary_math.rotated(turned[0], turned[1], angles, True) + turned[2:]
            terms = ()
            for i in tl.static_range(len(xs)):
                terms += (norm_math.backward_terms(xs[i], grads[i], scales[i], "rms"),)
            c = norm_math.backward_coefficients(_sum_parts(terms), exists, None, eps, T, "rms")
            dxs, of_weight = (), ()
            for i in tl.static_range(len(xs)):
                dxs += (norm_math.input_gradient(xs[i], grads[i], scales[i], c, "rms"),)
                of_weight += (grads[i] * (xs[i] * c[0]),)
            if DX is not None:
                _store_parts(rotary_math.head_pointers(DX, place, member), exists, dxs, T, R)
            weight_sums = norm_math.add_each(weight_sums, of_weight)
    if AT >= 0:
        PARTIAL = PARTIALS + tl.program_id(0).to(tl.int64) * PARTIAL_WIDTH + AT
        for i in tl.static_range(len(weight_sums)):
            end = T.width if i == 2 else (i + 1) * R.pairs
            store_column_sums(PARTIAL, weight_sums[i], i * R.pairs, end, False)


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
    call = _Call(planning.rotary, *args)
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
