"""What the kernels that walk rows of logits share.

A step of the walk gives each lane one vector of logits, so that sums along it stay within a thread.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from torch_library_defs.losses.divergence_math import LOG_FLOOR as _LOG_FLOOR
from torch_library_defs.losses.scores import Scaling

from ..runtime.math_functions import exp, tanh_and_slope
from ..runtime.rows import Operand, as_rows, prefetch

INFINITY = tl.constexpr(float("inf"))
LOG_FLOOR = tl.constexpr(_LOG_FLOOR)


def scaling_arguments(scaling: Scaling) -> tuple[float | None, float | None]:
    scale, softcap = scaling
    return None if scale == 1 else float(scale), None if softcap is None else float(softcap)


def as_logit_rows(logits: Any) -> Operand | None:
    """A matrix always gives its stride, so that a block of one token compiles no new variant."""
    if isinstance(logits, Tensor) and logits.dim() == 2 and logits.stride(1) == 1:
        return logits, logits.stride(0)
    return as_rows(logits)


@triton.jit
def _rounded_product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    # The compiler fuses a plain product into some later sums and not others. The greatest score
    # would then not be exactly 0 from the top.
    return tl.fma(a, b, tl.full((), 0.0, a.dtype))


@triton.jit
def scores(
    logits: tl.tensor, logit_scale: tl.tensor, softcap: tl.tensor, ACC: tl.constexpr
) -> tl.tuple:
    """The logits as the softmax sees them, and the slope of that mapping."""
    z, slope = logits.to(ACC), tl.full((), 1.0, ACC)
    if logit_scale is not None:
        slope = tl.full((), logit_scale, ACC)
        z = _rounded_product(z, slope)
    if softcap is not None:
        cap = tl.full((), softcap, ACC)
        tanh, tanh_slope = tanh_and_slope(z * (1.0 / cap))
        return _rounded_product(tanh, cap), slope * tanh_slope
    else:
        return z, slope


@triton.jit
def body_columns(start: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return start + tl.arange(0, T.rows)[:, None] * T.piece + tl.arange(0, T.piece)[None, :]


@triton.jit
def fetch_ahead(
    source: tl.tensor, start: tl.tensor, DIRECTION: tl.constexpr, body: tl.tensor, T: tl.constexpr
) -> None:
    """Prefetches the step after next."""
    if T.prefetch:
        ahead = start + 2 * DIRECTION * T.rows * T.piece
        if (ahead >= 0) & (ahead + T.rows * T.piece <= body):
            prefetch(source + ahead, T.rows * T.piece)


@triton.jit
def load_target(
    pointer: tl.tensor,
    WEIGHT: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
    ACC: tl.constexpr,
) -> tl.tuple:
    """The target, whether its row counts, and its class's weight."""
    target = tl.load(pointer)
    kept = target != ignore_index
    inside = (target >= 0) & (target < classes)
    tl.device_assert(inside | ~kept, "liger_ops: a loss's target is out of range")
    kept &= inside
    if WEIGHT is None:
        return target, kept, tl.full((), 1.0, ACC)
    else:
        return target, kept, tl.load(WEIGHT + target, kept, other=0.0).to(ACC)


@triton.jit
def last_columns(T: tl.constexpr) -> tl.tensor:
    """The vector that holds the columns after the last whole one."""
    return T.width // T.piece * T.piece + tl.arange(0, T.piece)[None, :]


@triton.jit
def finite_or_zero(top: tl.tensor) -> tl.tensor:
    return tl.where(top == -INFINITY, 0.0, top)


@triton.jit
def _rebased(sums: tl.tuple, top: tl.tensor, new_top: tl.tensor) -> tl.tuple:
    """Sums of e, of e * gap and of e^2, with e = exp(gap), as gaps from a top that is no lower."""
    total, weighted, squares = sums
    drop = tl.maximum(top - finite_or_zero(new_top), LOG_FLOOR)
    ratio = exp(drop)
    return total * ratio, (weighted + drop * total) * ratio, squares * (ratio * ratio)


@triton.jit
def empty_lanes(LANES: tl.constexpr, ACC: tl.constexpr) -> tl.tuple:
    """Each lane's greatest uncapped score, the first column of the vector that holds it, its
    greatest score, the sums of `_rebased`, and the sum of its scores."""
    lowest, zeros = tl.full((LANES,), -INFINITY, ACC), tl.zeros((LANES,), ACC)
    return lowest, tl.zeros((LANES,), tl.int32), lowest, (zeros, zeros, zeros), zeros


@triton.jit
def accumulate(
    lanes: tl.tuple,
    source: tl.tensor,
    vectors: tl.tuple,
    summed: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
) -> tl.tuple:
    """Takes in a vector for each lane. The compiler drops the work for results that go unused.

    Also returns the uncapped scores, and each `exp(score - its lane's top)` times the cap's slope.
    """
    peak, peak_at, top, sums, plain_sum = lanes
    first, at, seen = vectors
    uncapped = scores(tl.load(source + at, seen, other=-INFINITY), logit_scale, None, top.dtype)[0]
    if logit_scale is not None:
        uncapped = tl.where(seen, uncapped, -INFINITY)
    z, slope = scores(uncapped, None, softcap, top.dtype)
    own_peak = tl.max(uncapped, 1)
    own_top = own_peak
    if softcap is not None:
        z = tl.where(seen, z, -INFINITY)
        own_top = tl.max(z, 1)
    new_top = tl.maximum(top, own_top)
    total, weighted, squares = _rebased(sums, top, new_top)
    gaps = z - finite_or_zero(new_top)[:, None]
    values = exp(gaps)
    if summed is not None:
        values = tl.where(summed, values, 0.0)
    sums = (
        total + tl.sum(values, 1),
        weighted + tl.sum(values * tl.maximum(gaps, LOG_FLOOR), 1),
        squares + tl.sum(values * values, 1),
    )
    plain_sum += tl.sum(tl.where(seen, z, 0.0), 1)
    peak_at = tl.where(own_peak > peak, first, peak_at)
    lanes = (tl.maximum(peak, own_peak), peak_at, new_top, sums, plain_sum)
    return lanes, uncapped, values * slope


@triton.jit
def vector_of(column: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """The first column of the whole vector that holds this one; negative if there is none."""
    inside = (column >= 0) & (column < T.width // T.piece * T.piece)
    return tl.where(inside, column // T.piece * T.piece, -T.piece)


@triton.jit
def body_vectors(start: tl.tensor, apart: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """One step's first columns, columns and mask, without the vector that begins at `apart`."""
    first = start + tl.arange(0, T.rows) * T.piece
    seen = (first < T.width // T.piece * T.piece) & (first != apart)
    return first, body_columns(start, T), seen[:, None]


@triton.jit
def edge_vectors(apart: tl.tensor, kept: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """The same for the two vectors that the steps leave: that one, and the incomplete last one."""
    first = tl.where(tl.arange(0, 2) == 0, apart, T.width // T.piece * T.piece)
    at = first[:, None] + tl.arange(0, T.piece)[None, :]
    return first, at, kept & (at >= 0) & (at < T.width)


@triton.jit
def merged(lanes: tl.tuple, edges: tl.tuple, softcap: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """The values of `empty_lanes` for the whole row. Of equal peaks, the first wins."""
    peak = tl.maximum(tl.max(lanes[0]), tl.max(edges[0]))
    peak_at = tl.minimum(
        tl.min(tl.where(lanes[0] == peak, lanes[1], T.width)),
        tl.min(tl.where(edges[0] == peak, edges[1], T.width)),
    )
    top = peak if softcap is None else tl.maximum(tl.max(lanes[2]), tl.max(edges[2]))
    body, rest = _rebased(lanes[3], lanes[2], top), _rebased(edges[3], edges[2], top)
    sums = (
        tl.sum(body[0]) + tl.sum(rest[0]),
        tl.sum(body[1]) + tl.sum(rest[1]),
        tl.sum(body[2]) + tl.sum(rest[2]),
    )
    return peak, peak_at, top, sums, tl.sum(lanes[4]) + tl.sum(edges[4])


@triton.jit
def softmax_sums(
    source: tl.tensor,
    kept: tl.tensor,
    left_out: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
    T: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tuple:
    """`merged` after one walk along a row. The sums of `_rebased` lack the column `left_out`."""
    BODY: tl.constexpr = T.width // T.piece * T.piece
    # That column's vector is taken apart, so that the loop tests no single column.
    apart, lanes = vector_of(left_out, T), empty_lanes(T.rows, ACC)
    for start in tl.range(0, tl.where(kept, BODY, 0), T.rows * T.piece, num_stages=T.stages):
        fetch_ahead(source, start, 1, BODY, T)
        vectors = body_vectors(start, apart, T)
        lanes = accumulate(lanes, source, vectors, None, logit_scale, softcap)[0]
    rest = edge_vectors(apart, kept, T)
    edges = accumulate(empty_lanes(2, ACC), source, rest, rest[1] != left_out, logit_scale, softcap)
    return merged(lanes, edges[0], softcap, T)
