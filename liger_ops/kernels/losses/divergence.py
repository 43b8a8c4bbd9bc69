"""The divergence kernel. A program walks a student's row and a teacher's up to three times.

The walks find the two normalisers, then the divergence and the center, then the gradient. Each goes
back the way that the last one came, since those logits are the likeliest to be in cache still.

Arithmetic limits the last two, so they work in bits, the base of the hardware's exponential.
`divergence_math.py` explains the terms.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_library_defs.losses import divergence, linear_divergence, per_token
from torch_library_defs.losses.divergence_math import (
    DivergenceGrads,
    DivergenceMath,
    DivergenceOptions,
    DivergenceStats,
)

from ...backend import INTERPRETING, kernel_for
from ...devices import profile_of
from ..runtime.launch import dense, kernel
from ..runtime.math_functions import LOG2_E, log2
from ..runtime.rows import row_pointers, store
from . import plans
from .logit_rows import (
    LOG_FLOOR,
    as_logit_rows,
    body_columns,
    fetch_ahead,
    last_columns,
    scaling_arguments,
    scores,
    softmax_sums,
)

COLUMNS = tl.constexpr(len(DivergenceStats._fields))
DIVERGENCE, CENTER, ENTROPY, TOP, LOG_TOTAL, TEACHER_TOP, TEACHER_LOG_TOTAL = map(
    tl.constexpr, range(COLUMNS)
)
FORWARD_KL, REVERSE_KL, JENSEN_SHANNON = map(tl.constexpr, range(3))
# In a mixture s is raised to 2**-60 of t if it is less, which no sum can show, so t / s is finite.
MOST_LEAD = tl.constexpr(60.0)


@triton.jit
def _normalizer(
    source: tl.tensor,
    kept: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
    T: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tuple:
    none = tl.full((), -1, tl.int32)
    _, _, top, sums, _ = softmax_sums(source, kept, none, logit_scale, softcap, T, ACC)
    # The total is at least 1, except where a shard of the classes is masked whole.
    return tl.where(kept, top, 0.0), tl.log(tl.where(sums[0] < 1, 1.0, sums[0]))


@triton.jit
def _log_probs(
    side: tl.tuple, at: tl.tensor, mask: tl.tensor, logit_scale: tl.tensor, softcap: tl.tensor
) -> tl.tuple:
    source, top, log_total = side
    z, slope = scores(tl.load(source + at, mask, other=0.0), logit_scale, softcap, top.dtype)
    to_bits = tl.full((), LOG2_E, top.dtype)
    return (z - top) * to_bits - log_total * to_bits, slope


@triton.jit
def _terms(
    log_s: tl.tensor,
    log_t: tl.tensor,
    weights: tl.tuple,
    KIND: tl.constexpr,
    NORMALIZE: tl.constexpr,
    APPROXIMATE_LOG: tl.constexpr,
) -> tl.tuple:
    """Each class's term of the divergence, its pull, s, and a finite log of s."""
    if KIND == JENSEN_SHANNON:
        log_t = tl.maximum(log_t, 2 * LOG_FLOOR, propagate_nan=tl.PropagateNan.ALL)
        log_s = tl.maximum(log_s, log_t - MOST_LEAD, propagate_nan=tl.PropagateNan.ALL)
        s, lead = tl.exp2(log_s), log_t - log_s
        # The mixture is in units of s, so it cannot underflow.
        of_t = weights[1] * tl.exp2(lead)
        mixture = weights[0] + of_t
        log_mixture = log2(mixture, APPROXIMATE_LOG)
        return s * (of_t * lead - mixture * log_mixture), s * (-weights[0] * log_mixture), s, log_s
    else:
        s, t, to_bits = tl.exp2(log_s), tl.exp2(log_t), tl.full((), LOG2_E, log_s.dtype)
        if KIND == FORWARD_KL:
            term = tl.where(t == 0, 0.0, t * (log_t - log_s))
            pull = (s - t if NORMALIZE else -t) * to_bits
            if NORMALIZE:
                term += pull
        else:
            term = tl.where(s == 0, 0.0, s * (log_s - log_t))
            pull = term if NORMALIZE else term + s * to_bits
            if NORMALIZE:
                term += (t - s) * to_bits
        return term, pull, s, tl.maximum(log_s, 2 * LOG_FLOOR)


@triton.jit
def _add_terms(sums: tl.tuple, found: tl.tuple, mask: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """Adds the sums along AXIS of what `_terms` found, to those of the lanes that `mask` flags."""
    term, pull, s, log_s = found
    return (
        sums[0] + tl.where(mask, tl.sum(term, AXIS), 0.0),
        sums[1] + tl.where(mask, tl.sum(pull, AXIS), 0.0),
        sums[2] - tl.where(mask, tl.sum(s * log_s, AXIS), 0.0),
    )


@triton.jit
def _write_gradient(
    pointers: tl.tensor, mask: tl.tensor, found: tl.tuple, slope: tl.tensor, row: tl.tuple
) -> None:
    center, upstream = row
    store(pointers, (found[1] - found[2] * center) * (upstream * slope), mask)


@kernel
def _rows(
    STATS: tl.tensor,
    NORMALIZERS: tl.tensor,
    GRAD_LOGITS: tl.tuple,
    GRAD_DIVERGENCES: tl.tensor,
    LOGITS: tl.tuple,
    TEACHER_LOGITS: tl.tuple,
    KEPT: tl.tensor,
    n_rows: tl.tensor,
    beta: tl.tensor,
    one_less_beta: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    teacher_scale: tl.tensor,
    teacher_softcap: tl.tensor,
    T: tl.constexpr,
    KIND: tl.constexpr,
    NORMALIZE: tl.constexpr,
    APPROXIMATE_LOG: tl.constexpr,
) -> None:
    """Finds the statistics unless given GRAD_DIVERGENCES, and the gradient if given GRAD_LOGITS."""
    ACC: tl.constexpr = STATS.dtype.element_ty
    BODY: tl.constexpr = T.width // T.piece * T.piece
    STEP: tl.constexpr = T.rows * T.piece
    to_bits, to_nats = tl.full((), LOG2_E, ACC), tl.full((), 1.0 / LOG2_E, ACC)
    # The two weights add up to exactly 1, so that equal distributions give exactly 0.
    of_s, of_t = tl.full((), one_less_beta, ACC), tl.full((), beta, ACC)
    weights = (tl.where(of_s < of_t, of_s, 1.0 - of_t), tl.where(of_s < of_t, 1.0 - of_s, of_t))
    for index in range(tl.program_id(0), n_rows, tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        kept, stats = tl.load(KEPT + row) != 0, STATS + row * COLUMNS
        source = row_pointers(LOGITS, row, T.width)
        teacher_source = row_pointers(TEACHER_LOGITS, row, T.width)
        read, last = tl.where(kept, BODY, 0), last_columns(T)

        top, log_total = tl.full((), 0.0, ACC), tl.full((), 0.0, ACC)
        teacher_top, teacher_log_total = top, log_total
        if NORMALIZERS is not None:
            given = NORMALIZERS + row * COLUMNS
            top, log_total = tl.load(given + TOP), tl.load(given + LOG_TOTAL)
            teacher_top = tl.load(given + TEACHER_TOP)
            teacher_log_total = tl.load(given + TEACHER_LOG_TOTAL)
        elif NORMALIZE:
            top, log_total = _normalizer(source, kept, scale, softcap, T, ACC)
            teacher_top, teacher_log_total = _normalizer(
                teacher_source, kept, teacher_scale, teacher_softcap, T, ACC
            )
        student = (source, top, log_total)
        teacher = (teacher_source, teacher_top, teacher_log_total)

        if GRAD_DIVERGENCES is None:
            zeros, ends = tl.zeros((T.rows,), ACC), tl.zeros((T.piece,), ACC)
            lanes, edge = (zeros, zeros, zeros), (ends, ends, ends)
            for step in tl.range(tl.cdiv(read, STEP), num_stages=T.stages):
                start = (tl.cdiv(BODY, STEP) - 1 - step) * STEP
                fetch_ahead(source, start, -1, BODY, T)
                fetch_ahead(teacher_source, start, -1, BODY, T)
                at = body_columns(start, T)
                log_s = _log_probs(student, at, at < BODY, scale, softcap)[0]
                log_t = _log_probs(teacher, at, at < BODY, teacher_scale, teacher_softcap)[0]
                found = _terms(log_s, log_t, weights, KIND, NORMALIZE, APPROXIMATE_LOG)
                live = start + tl.arange(0, T.rows) * T.piece < BODY
                lanes = _add_terms(lanes, found, live, 1)
            if T.width != BODY:
                seen = kept & (last < T.width)
                last_s = _log_probs(student, last, seen, scale, softcap)[0]
                last_t = _log_probs(teacher, last, seen, teacher_scale, teacher_softcap)[0]
                last_found = _terms(last_s, last_t, weights, KIND, NORMALIZE, APPROXIMATE_LOG)
                edge = _add_terms(edge, last_found, tl.reshape(seen, (T.piece,)), 0)
            center = tl.sum(lanes[1]) + tl.sum(edge[1]) if NORMALIZE else tl.full((), 0.0, ACC)
            tl.store(stats + DIVERGENCE, (tl.sum(lanes[0]) + tl.sum(edge[0])) * to_nats)
            tl.store(stats + CENTER, center * to_nats)
            tl.store(stats + ENTROPY, (tl.sum(lanes[2]) + tl.sum(edge[2])) * to_nats)
            tl.store(stats + TOP, top)
            tl.store(stats + LOG_TOTAL, log_total)
            tl.store(stats + TEACHER_TOP, teacher_top)
            tl.store(stats + TEACHER_LOG_TOTAL, teacher_log_total)
            upstream = tl.where(kept, to_nats, 0.0)
            # The gradient replaces the logits, so every thread must have finished reading.
            tl.debug_barrier()
        else:
            center = tl.load(stats + CENTER, kept, other=0.0) * to_bits
            upstream = tl.load(GRAD_DIVERGENCES + row, kept, other=0.0).to(ACC) * to_nats

        if GRAD_LOGITS is not None:
            result, state = row_pointers(GRAD_LOGITS, row, T.width), (center, upstream)
            for start in tl.range(0, BODY, STEP, num_stages=T.stages):
                fetch_ahead(source, start, 1, read, T)
                fetch_ahead(teacher_source, start, 1, read, T)
                at = body_columns(start, T)
                log_s, slope = _log_probs(student, at, at < read, scale, softcap)
                log_t = _log_probs(teacher, at, at < read, teacher_scale, teacher_softcap)[0]
                found = _terms(log_s, log_t, weights, KIND, NORMALIZE, APPROXIMATE_LOG)
                _write_gradient(result + at, at < BODY, found, slope, state)
            if T.width != BODY:
                seen = kept & (last < T.width)
                last_s, last_slope = _log_probs(student, last, seen, scale, softcap)
                last_t = _log_probs(teacher, last, seen, teacher_scale, teacher_softcap)[0]
                last_found = _terms(last_s, last_t, weights, KIND, NORMALIZE, APPROXIMATE_LOG)
                _write_gradient(result + last, last < T.width, last_found, last_slope, state)


class TritonDivergenceMath(DivergenceMath):
    """`built_here` says that the op itself rounds the logits to their dtype."""

    temporaries = 0

    def __init__(self, built_here: bool) -> None:
        self._built_here = built_here

    def _launch(
        self,
        stats: Tensor,
        normalizers: Tensor | None,
        grad_logits: Tensor | None,
        upstream: Tensor | None,
        logits: Tensor,
        teacher_logits: Tensor,
        kept: Tensor,
        options: DivergenceOptions,
    ) -> None:
        rows, beta, profile = kept.numel(), float(options.beta), profile_of(logits.device)
        itemsize = max(logits.itemsize, teacher_logits.itemsize)
        T = plans.divergence_rows(profile, logits.shape[-1], itemsize)
        kind = FORWARD_KL if beta == 0 else REVERSE_KL if beta == 1 else JENSEN_SHANNON
        # Beside the rounding of 16-bit logits, the error of the quick logarithm is lost.
        is_rough = self._built_here and logits.itemsize == 2 and stats.dtype is torch.float32
        approximate_log = is_rough and profile.approximate_log and not INTERPRETING
        args = (
            *(stats, dense(normalizers), as_logit_rows(grad_logits), dense(upstream)),
            *(as_logit_rows(logits), as_logit_rows(teacher_logits)),
            *(kept.contiguous().view(torch.uint8), rows, beta, 1 - beta),
            *(*scaling_arguments(options.student), *scaling_arguments(options.teacher)),
        )
        _rows(logits.device, rows, args, T, kind.value, options.normalize, approximate_log)

    def statistics(
        self,
        stats: Tensor,
        logits: Tensor,
        teacher_logits: Tensor,
        kept: Tensor,
        options: DivergenceOptions,
        whole: Tensor | None = None,
        grad_logits: Tensor | None = None,
    ) -> None:
        self._launch(stats, whole, grad_logits, None, logits, teacher_logits, kept, options)

    def gradient(
        self,
        grad_logits: Tensor,
        logits: Tensor,
        teacher_logits: Tensor,
        kept: Tensor,
        upstream: DivergenceGrads,
        options: DivergenceOptions,
    ) -> None:
        stats, given = upstream.stats.contiguous(), upstream.grad_divergences
        self._launch(stats, stats, grad_logits, given, logits, teacher_logits, kept, options)


_OF_LOGITS, _FUSED = TritonDivergenceMath(built_here=False), TritonDivergenceMath(built_here=True)
_fill_rows = partial(linear_divergence.fill_rows, _FUSED)
kernel_for(divergence.divergence_rows)(partial(divergence.fill_rows, _OF_LOGITS))
kernel_for(divergence.divergence_rows_backward)(partial(divergence.fill_gradient, _OF_LOGITS))
kernel_for(linear_divergence.linear_divergence_rows)(_fill_rows)
kernel_for(linear_divergence.linear_divergence_early)(per_token.early_kernel(_fill_rows))
kernel_for(linear_divergence.linear_divergence_rows_backward)(
    partial(linear_divergence.fill_gradients, _FUSED)
)
