"""The log-probability kernel: a program walks a row for its statistics, its gradient or both."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_library_defs.losses import linear_log_probs, per_token
from torch_library_defs.losses.log_probs_math import (
    LogProbMath,
    TokenGrads,
    TokenOptions,
    TokenStats,
)

from ...backend import kernel_for
from ...devices import profile_of
from ..runtime.launch import asserting_kernel, dense
from ..runtime.math_functions import exp, log1p
from ..runtime.rows import row_pointers, store
from . import plans
from .logit_rows import (
    INFINITY,
    LOG_FLOOR,
    accumulate,
    as_logit_rows,
    body_columns,
    body_vectors,
    edge_vectors,
    empty_lanes,
    fetch_ahead,
    finite_or_zero,
    last_columns,
    load_target,
    merged,
    scaling_arguments,
    scores,
    softmax_sums,
    vector_of,
)

COLUMNS = tl.constexpr(len(TokenStats._fields))
LOG_PROB, ENTROPY, TOP, LOG_TOTAL, MISS, PEAK, MEAN_SCORE, LOG_SUM_SQUARES = map(
    tl.constexpr, range(COLUMNS)
)
# bf16 has the range of fp32, in which this leaves room for the sums of a matrix product.
LIMIT = tl.constexpr(40.0)


@triton.jit
def _first_at_peak(
    uncapped: tl.tensor, at: tl.tensor, peak: tl.tensor, T: tl.constexpr
) -> tl.tensor:
    return tl.min(tl.where(uncapped == peak, at, T.width - 1))


@triton.jit
def _read_row(
    source: tl.tensor,
    kept: tl.tensor,
    target_at: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
    T: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tuple:
    """The row's sums, and its likeliest column."""
    row = softmax_sums(source, kept, target_at, logit_scale, softcap, T, ACC)
    at = row[1] + tl.arange(0, T.piece)
    vector = tl.load(source + at, kept & (at >= 0) & (at < T.width), other=0.0)
    predicted = _first_at_peak(scores(vector, logit_scale, None, ACC)[0], at, row[0], T)
    return row, tl.minimum(predicted, T.width - 1)


@triton.jit
def _convert_row(
    source: tl.tensor,
    kept: tl.tensor,
    target_at: tl.tensor,
    of_target: tl.tuple,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
    T: tl.constexpr,
) -> tl.tuple:
    """`_read_row`, in a walk that also overwrites the row with its gradient, up to a factor.

    The row then holds `exp(score - pivot)`, and the pivot is returned too. It is the target's
    score, unless another is more than LIMIT above that. A lane that meets one leaves its logits
    as they are from there on, and a second walk then takes the greatest score for the pivot.
    """
    pivot, target_slope = of_target
    ACC: tl.constexpr = pivot.dtype
    BODY: tl.constexpr = T.width // T.piece * T.piece
    apart, lanes = vector_of(target_at, T), empty_lanes(T.rows, ACC)
    best = tl.full((T.rows, T.piece), -INFINITY, ACC)
    converted = tl.zeros((T.rows,), tl.int32)
    for start in tl.range(0, tl.where(kept, BODY, 0), T.rows * T.piece, num_stages=T.stages):
        fetch_ahead(source, start, 1, BODY, T)
        vectors, peak = body_vectors(start, apart, T), lanes[0]
        lanes, uncapped, values = accumulate(lanes, source, vectors, None, logit_scale, softcap)
        best = tl.where((lanes[0] > peak)[:, None], uncapped, best)
        fits = lanes[2] - pivot <= LIMIT
        converted = tl.where(fits, start + T.rows * T.piece, converted)
        ratio = exp(tl.minimum(lanes[2] - pivot, LIMIT))
        store(source + vectors[1], values * ratio[:, None], vectors[2] & fits[:, None])
    rest = edge_vectors(apart, kept, T)
    edges, last_uncapped, last_values = accumulate(
        empty_lanes(2, ACC), source, rest, rest[1] != target_at, logit_scale, softcap
    )
    row = merged(lanes, edges, softcap, T)
    peak, top, others = row[0], finite_or_zero(row[2]), row[3][0]
    predicted = tl.minimum(
        _first_at_peak(best, lanes[1][:, None] + tl.arange(0, T.piece)[None, :], peak, T),
        _first_at_peak(last_uncapped, rest[1], peak, T),
    )

    # Every thread has read and written its part before any other does so again.
    tl.debug_barrier()
    if ~(kept & (top - pivot <= LIMIT)):
        shrink = exp(tl.minimum(pivot - top, 0.0))
        for start in range(0, BODY, T.rows * T.piece):
            _, at, seen = body_vectors(start, apart, T)
            stored = tl.load(source + at, seen & kept, other=0.0)
            z, slope = scores(scores(stored, logit_scale, None, ACC)[0], None, softcap, ACC)
            was_converted = (start < converted)[:, None]
            again = tl.where(was_converted, stored.to(ACC) * shrink, exp(z - top) * slope)
            store(source + at, tl.where(kept, again, 0.0), seen)
        pivot = top
    last_values *= exp(edges[2] - pivot)[:, None]
    # The target's probability less 1 is minus the sum of the others'.
    on_target = -others * exp(top - pivot) * target_slope
    last_values = tl.where(rest[1] == target_at, on_target, last_values)
    store(source + rest[1], last_values, (rest[1] >= 0) & (rest[1] < T.width))
    return row, predicted, pivot


@triton.jit
def _store_statistics(
    stats: tl.tensor,
    row: tl.tuple,
    kept: tl.tensor,
    score: tl.tensor,
    T: tl.constexpr,
    MOMENTS: tl.constexpr,
) -> tl.tuple:
    """Returns those that the gradient needs. `score` is the target's."""
    ACC: tl.constexpr = stats.dtype.element_ty
    peak, _, top, sums, plain_sum = row
    others, weighted, squares = sums
    gap = score - finite_or_zero(top)
    own = exp(gap)
    # The total is at least 1, except where a shard of the classes is masked whole.
    excess = others + (own - 1.0)
    excess = tl.where(excess < 0, 0.0, excess)
    log_total, share = log1p(excess), 1.0 / (1.0 + excess)
    entropy = log_total - (weighted + own * tl.maximum(gap, LOG_FLOOR)) * share
    top = tl.where(kept, top, 0.0)
    tl.store(stats + LOG_PROB, tl.where(kept, gap - log_total, 0.0))
    tl.store(stats + ENTROPY, entropy)
    tl.store(stats + TOP, top)
    tl.store(stats + LOG_TOTAL, log_total)
    tl.store(stats + MISS, others * share)
    tl.store(stats + PEAK, tl.where(kept, peak, 0.0))
    mean_score, log_sum_squares = tl.full((), 0.0, ACC), tl.full((), 0.0, ACC)
    if MOMENTS:
        mean_score = plain_sum / T.width
        log_sum_squares = tl.log(tl.where(kept, squares + own * own, 1.0)) - 2.0 * log_total
    tl.store(stats + MEAN_SCORE, mean_score)
    tl.store(stats + LOG_SUM_SQUARES, log_sum_squares)
    return entropy, top, log_total, others * share


@triton.jit
def _write_gradient(
    result: tl.tensor,
    source: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    row: tl.tuple,
    on_entropy: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
) -> None:
    kept, target_at, top, share, mean_gap, on_log_prob, on_target = row
    z, slope = scores(tl.load(source + at, mask & kept, other=0.0), logit_scale, softcap, top.dtype)
    values = exp(z - top)
    grad = tl.where(at == target_at, on_target, values * (-on_log_prob * share))
    if on_entropy is not None:
        grad -= values * (on_entropy * share) * (tl.maximum(z - top, LOG_FLOOR) - mean_gap)
    store(result + at, grad * slope, mask)


@asserting_kernel
def _rows(
    STATS: tl.tensor,
    PREDICTED: tl.tensor,
    ROW_SCALES: tl.tensor,
    GRAD_LOGITS: tl.tuple,
    GRAD_LOG_PROBS: tl.tensor,
    GRAD_ENTROPY: tl.tensor,
    LOGITS: tl.tuple,
    TARGET: tl.tensor,
    n_rows: tl.tensor,
    first_class: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
    T: tl.constexpr,
    MOMENTS: tl.constexpr,
) -> None:
    """Finds the statistics if given PREDICTED, and the gradient if given GRAD_LOGITS.

    Given ROW_SCALES instead, it overwrites the logits with rows that those turn into the gradient.
    """
    ACC: tl.constexpr = STATS.dtype.element_ty
    BODY: tl.constexpr = T.width // T.piece * T.piece
    STEP: tl.constexpr = T.rows * T.piece
    for index in range(tl.program_id(0), n_rows, tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        target, kept, _ = load_target(TARGET + row, None, classes, ignore_index, ACC)
        owned = kept & (target >= first_class) & (target - first_class < T.width)
        target_at = tl.where(owned, target - first_class, -1).to(tl.int32)
        source, stats = row_pointers(LOGITS, row, T.width), STATS + row * COLUMNS
        if PREDICTED is None:
            entropy, top = tl.load(stats + ENTROPY), tl.load(stats + TOP)
            log_total, miss = tl.load(stats + LOG_TOTAL), tl.load(stats + MISS)
        else:
            logit = tl.load(source + target_at, owned, other=0.0)
            score, slope = scores(scores(logit, logit_scale, None, ACC)[0], None, softcap, ACC)
            score = tl.where(owned, score, -INFINITY)
            if ROW_SCALES is None:
                sums, predicted = _read_row(source, kept, target_at, logit_scale, softcap, T, ACC)
            else:
                sums, predicted, pivot = _convert_row(
                    source, kept, target_at, (score, slope), logit_scale, softcap, T
                )
            entropy, top, log_total, miss = _store_statistics(stats, sums, kept, score, T, MOMENTS)
            if ROW_SCALES is not None:
                factor = -exp(pivot - top - log_total) * scores(pivot, logit_scale, None, ACC)[1]
                tl.store(ROW_SCALES + row, tl.where(kept, factor, 0.0))
            tl.store(PREDICTED + row, tl.where(kept, predicted + first_class, -1))

        if GRAD_LOGITS is not None:
            if GRAD_LOG_PROBS is None:
                on_log_prob = tl.where(kept, 1.0, 0.0).to(ACC)
                # The gradient replaces the logits, so every thread must have finished reading.
                tl.debug_barrier()
            else:
                on_log_prob = tl.load(GRAD_LOG_PROBS + row, kept, other=0.0).to(ACC)
            on_entropy = (
                None
                if GRAD_ENTROPY is None
                else tl.load(GRAD_ENTROPY + row, kept, other=0.0).to(ACC)
            )
            top, share, mean_gap = finite_or_zero(top), exp(-log_total), log_total - entropy
            state = (kept, target_at, top, share, mean_gap, on_log_prob, on_log_prob * miss)
            result = row_pointers(GRAD_LOGITS, row, T.width)
            for step in tl.range(tl.cdiv(BODY, STEP), num_stages=T.stages):
                # Backwards, since the end of the row is the likeliest part to be in cache still.
                start = (tl.cdiv(BODY, STEP) - 1 - step) * STEP
                fetch_ahead(source, start, -1, tl.where(kept, BODY, 0), T)
                at = body_columns(start, T)
                _write_gradient(
                    result, source, at, at < BODY, state, on_entropy, logit_scale, softcap
                )
            if T.width != BODY:
                last = last_columns(T)
                _write_gradient(
                    result, source, last, last < T.width, state, on_entropy, logit_scale, softcap
                )


def _launch(
    stats: Tensor,
    predicted: Tensor | None,
    row_scales: Tensor | None,
    grad_logits: Tensor | None,
    upstream: tuple[Tensor | None, Tensor | None],
    logits: Tensor,
    target: Tensor,
    options: TokenOptions,
) -> None:
    rows, width = logits.shape
    walks = (predicted is not None) + (grad_logits is not None)
    writes = grad_logits is not None or row_scales is not None
    T = plans.log_prob_rows(profile_of(logits.device), width, logits.itemsize, walks, writes)
    args = (
        *(stats, predicted, row_scales, as_logit_rows(grad_logits), *map(dense, upstream)),
        *(as_logit_rows(logits), target.contiguous(), rows),
        *(options.first_class, options.classes, options.ignore_index),
        *scaling_arguments(options.scaling),
    )
    _rows(logits.device, rows, args, T, options.moments and predicted is not None)


class TritonLogProbMath(LogProbMath):
    temporaries = 0

    def statistics(
        self,
        stats: Tensor,
        predicted: Tensor,
        logits: Tensor,
        target: Tensor,
        options: TokenOptions,
        grad_logits: Tensor | None = None,
        may_scale_rows: bool = False,
    ) -> Tensor | None:
        row_scales = None
        if may_scale_rows and grad_logits is logits and logits.dtype is not torch.float16:
            row_scales, grad_logits = stats.new_empty(len(stats)), None
        _launch(stats, predicted, row_scales, grad_logits, (None, None), logits, target, options)
        return row_scales

    def gradient(
        self,
        grad_logits: Tensor,
        logits: Tensor,
        target: Tensor,
        upstream: TokenGrads,
        options: TokenOptions,
    ) -> None:
        given = (upstream.grad_log_probs, upstream.grad_entropy)
        _launch(
            upstream.stats.contiguous(), None, None, grad_logits, given, logits, target, options
        )


_fill_rows = partial(linear_log_probs.fill_rows, TritonLogProbMath())
kernel_for(linear_log_probs.linear_log_probs_rows)(_fill_rows)
kernel_for(linear_log_probs.linear_log_probs_early)(per_token.early_kernel(_fill_rows))
kernel_for(linear_log_probs.linear_log_probs_rows_backward)(
    partial(linear_log_probs.fill_gradients, TritonLogProbMath())
)
