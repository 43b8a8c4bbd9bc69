"""The cross entropy kernel: a program walks a row for its statistics, its gradient or both.

A row is walked as a body of whole 16-byte vectors, and edges of single elements. With PEEL the
body starts at the row's first aligned address, which keeps a vocabulary such as 50257 vectorised.
The row may hold only some of the classes, from `first_class` on.
"""

import triton
import triton.language as tl
from torch import Tensor

from torch_library_defs.core.gradients import Gradients, as_needs
from torch_library_defs.losses.cross_entropy import (
    LogitsCall,
    cross_entropy_rows,
    cross_entropy_rows_backward,
)
from torch_library_defs.losses.cross_entropy_math import LossOptions, RowGrads

from ...backend import kernel_for
from ...devices import profile_of
from ..runtime.launch import asserting_kernel, dense
from ..runtime.math_functions import exp
from ..runtime.rows import all_contiguous, as_rows, row_pointers
from . import plans
from .logit_rows import INFINITY, body_columns, fetch_ahead, load_target, scores


@triton.jit
def _body_pointer(X: tl.tuple, row: tl.tensor, T: tl.constexpr, PEEL: tl.constexpr) -> tl.tensor:
    if PEEL:
        return X[0] + (row * T.width + (T.piece - 1)) // T.piece * T.piece
    else:
        return row_pointers(X, row, T.width)


@triton.jit
def _edge_columns(lead: tl.tensor, body: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """The columns before the body and after it, counted from the body's start."""
    columns = tl.arange(0, 2 * T.piece)[None, :] - lead
    return tl.where(columns < 0, columns, columns + body)


@triton.jit
def _accumulate(
    state: tl.tuple,
    pointers: tl.tensor,
    classes: tl.tensor,
    mask: tl.tensor,
    WEIGHT: tl.tensor,
    pivot: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
) -> tl.tuple:
    """Each lane's greatest score, sum of `exp(score - greatest)`, and sum for label smoothing."""
    top, total, spread = state
    z = scores(tl.load(pointers, mask, other=-INFINITY), logit_scale, softcap, top.dtype)[0]
    if logit_scale is not None or softcap is not None:
        z = tl.where(mask, z, -INFINITY)
    new_top = tl.maximum(top, tl.max(z, 1))
    shift = tl.where(new_top == -INFINITY, 0.0, new_top)
    total = total * exp(top - shift) + tl.sum(exp(z - shift[:, None]), 1)
    if pivot is not None:
        gaps = tl.where(mask, pivot - z, 0.0)
        if WEIGHT is not None:
            gaps *= tl.load(WEIGHT + classes, mask, other=0.0).to(z.dtype)
        spread += tl.sum(gaps, 1)
    return new_top, total, spread


@triton.jit
def _empty_state(LANES: tl.constexpr, ACC: tl.constexpr) -> tl.tuple:
    return tl.full((LANES,), -INFINITY, ACC), tl.zeros((LANES,), ACC), tl.zeros((LANES,), ACC)


@triton.jit
def _statistics(
    source: tl.tensor,
    lead: tl.tensor,
    body: tl.tensor,
    kept: tl.tensor,
    WEIGHT: tl.tensor,
    pivot: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
    T: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tuple:
    """The greatest score, the log-sum-exp less that, and the weighted sum of `pivot - score`."""
    lanes = _empty_state(T.rows, ACC)
    for start in tl.range(0, tl.where(kept, body, 0), T.rows * T.piece, num_stages=T.stages):
        fetch_ahead(source, start, 1, body, T)
        at = body_columns(start, T)
        lanes = _accumulate(
            lanes, source + at, lead + at, at < body, WEIGHT, pivot, logit_scale, softcap
        )
    top, spread = tl.max(lanes[0]), tl.sum(lanes[2])
    total = tl.sum(lanes[1] * exp(lanes[0] - tl.where(top == -INFINITY, 0.0, top)))
    if T.width % T.piece != 0:
        at = _edge_columns(lead, body, T)
        state = (tl.full((1,), top, ACC), tl.full((1,), total, ACC), tl.full((1,), spread, ACC))
        mask = kept & (lead + at < T.width)
        state = _accumulate(
            state, source + at, lead + at, mask, WEIGHT, pivot, logit_scale, softcap
        )
        top, total, spread = tl.max(state[0]), tl.sum(state[1]), tl.sum(state[2])
    return tl.where(kept, top, 0.0), tl.log(tl.where(kept, total, 1.0)), spread


@triton.jit
def _write_gradient(
    result: tl.tensor,
    source: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    row: tl.tuple,
    WEIGHT: tl.tensor,
    spread: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
) -> None:
    kept, first_class, target_at, lse, lse_low, mass, on_target = row
    logits = tl.load(source + at, mask & kept, other=0.0)
    z, slope = scores(logits, logit_scale, softcap, lse.dtype)
    grad = exp(z - lse - lse_low) * mass - tl.where(at == target_at, on_target, 0.0)
    if spread is not None:
        if WEIGHT is None:
            grad -= spread
        else:
            grad -= spread * tl.load(WEIGHT + first_class + at, mask, other=0.0).to(z.dtype)
    tl.store(result + at, grad * slope, mask)


@asserting_kernel
def _rows(
    LOSSES: tl.tensor,
    LSE: tl.tensor,
    LSE_LOW: tl.tensor,
    GRAD_LOGITS: tl.tuple,
    GRAD_LOSSES: tl.tensor,
    GRAD_LSE: tl.tensor,
    lse_square_scale: tl.tensor,
    LOGITS: tl.tuple,
    TARGET: tl.tensor,
    WEIGHT: tl.tensor,
    WEIGHT_SUM: tl.tensor,
    n_rows: tl.tensor,
    classes: tl.tensor,
    first_class: tl.tensor,
    ignore_index: tl.tensor,
    smoothing: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
    T: tl.constexpr,
    PEEL: tl.constexpr,
) -> None:
    """Finds the statistics if given LOSSES, and the gradient if given GRAD_LOGITS.

    When it does both, GRAD_LOSSES and GRAD_LSE are single values: the scales of the total's sums.
    """
    ACC: tl.constexpr = LSE.dtype.element_ty
    for index in range(tl.program_id(0), n_rows, tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        target, kept, on_target = load_target(TARGET + row, WEIGHT, classes, ignore_index, ACC)
        # The row is `lead` single elements, `body` elements in whole vectors, and a few more.
        lead = (-(row * T.width) & (T.piece - 1)).to(tl.int32) if PEEL else 0
        body = (T.width - lead) // T.piece * T.piece
        source = _body_pointer(LOGITS, row, T, PEEL)
        target_at = (target - first_class - lead).to(tl.int32)

        # The loss is on_target * (lse - target's score) + on_each * sum(weight * (lse - score)).
        on_all = tl.full((), 0.0, ACC)
        if smoothing is not None:
            on_target *= 1.0 - tl.full((), smoothing, ACC)
            on_each = tl.full((), smoothing, ACC) / tl.cast(classes, ACC)
            on_all = on_each * (tl.cast(classes, ACC) if WEIGHT is None else tl.load(WEIGHT_SUM))

        if LOSSES is None:
            lse, lse_low = tl.load(LSE + row), tl.load(LSE_LOW + row)
        else:
            score = scores(tl.load(source + target_at, kept, other=0.0), logit_scale, softcap, ACC)[
                0
            ]
            # Scores are summed as distances from a typical one, which keeps their digits.
            # A masked target's is not typical: the sum of the distances from it would overflow.
            pivot = tl.where(score > -1e20, score, 0.0)
            top, log_total, spread = _statistics(
                source,
                lead,
                body,
                kept,
                WEIGHT,
                None if smoothing is None else pivot,
                logit_scale,
                softcap,
                T,
                ACC,
            )
            loss = on_target * (top - score + log_total)
            if smoothing is not None:
                loss += on_all * (top - pivot + log_total) + on_each * spread
            lse = top + log_total
            lse_low = top - lse + log_total
            tl.store(LOSSES + row, tl.where(kept, loss, 0.0))
            tl.store(LSE + row, lse)
            tl.store(LSE_LOW + row, lse_low)

        if GRAD_LOGITS is not None:
            grad_at = row if LOSSES is None else 0
            grad_loss = tl.load(GRAD_LOSSES + grad_at, kept, other=0.0).to(ACC)
            mass = grad_loss * (on_target + on_all)
            if GRAD_LSE is not None:
                grad_lse = tl.load(GRAD_LSE + grad_at, kept, other=0.0).to(ACC)
                if LOSSES is not None:
                    grad_lse *= 2.0 * tl.full((), lse_square_scale, ACC) * lse
                mass += grad_lse
            state = (kept, first_class + lead, target_at, lse, lse_low, mass, grad_loss * on_target)
            each = None if smoothing is None else grad_loss * on_each
            result = _body_pointer(GRAD_LOGITS, row, T, PEEL)
            if LOSSES is not None:
                # The gradient replaces the logits, so every thread must have finished reading.
                tl.debug_barrier()
            steps = tl.cdiv(body, T.rows * T.piece)
            for step in tl.range(steps, num_stages=T.stages):
                # Backwards, since the end of the row is the likeliest part to be in cache still.
                start = (steps - 1 - step) * (T.rows * T.piece)
                fetch_ahead(source, start, -1, tl.where(kept, body, 0), T)
                at = body_columns(start, T)
                _write_gradient(
                    result, source, at, at < body, state, WEIGHT, each, logit_scale, softcap
                )
            if T.width % T.piece != 0:
                edge = _edge_columns(lead, body, T)
                mask = lead + edge < T.width
                _write_gradient(
                    result, source, edge, mask, state, WEIGHT, each, logit_scale, softcap
                )


def launch(
    logits: Tensor,
    target: Tensor,
    options: LossOptions,
    losses: Tensor | None,
    lse: Tensor,
    lse_low: Tensor,
    grad_logits: Tensor | None = None,
    grad_losses: Tensor | None = None,
    grad_lse: Tensor | None = None,
    lse_square_scale: float | None = None,
    first_class: int = 0,
) -> None:
    """The arguments after `options` are the kernel's. `grad_logits` may be `logits` itself."""
    width, rows, weight = logits.shape[-1], target.numel(), dense(options.class_weight)
    twice = losses is not None and grad_logits is not None
    T = plans.logit_rows(profile_of(logits.device), width, logits.itemsize, twice)
    source = as_rows(logits)
    if grad_logits is logits:
        # A block of the sweep always gives its stride, so that one token compiles no new variant.
        source = (logits, logits.stride(0))
    result = source if grad_logits is logits else as_rows(grad_logits)
    peel = all_contiguous(source, result) and width % T.piece != 0 and width > T.piece
    weight_sum = None
    if weight is not None and options.label_smoothing:
        weight_sum = weight.sum(dtype=lse.dtype)
    args = (
        *(losses, lse, lse_low, result, grad_losses, grad_lse, lse_square_scale),
        *(source, target.contiguous(), weight, weight_sum, rows, options.classes, first_class),
        options.ignore_index,
        options.label_smoothing or None,
        None if options.logit_scale == 1 else options.logit_scale,
        options.softcap,
    )
    _rows(logits.device, rows, args, T, peel)


def launch_backward(
    result: Tensor,
    logits: Tensor,
    target: Tensor,
    upstream: RowGrads,
    options: LossOptions,
    first_class: int = 0,
) -> None:
    stats = (None, upstream.lse.contiguous(), upstream.lse_low.contiguous())
    grads = (upstream.grad_losses.contiguous(), dense(upstream.grad_lse))
    launch(logits, target, options, *stats, result, *grads, first_class=first_class)


@kernel_for(cross_entropy_rows)
def forward(stats: tuple[Tensor, Tensor, Tensor], call: LogitsCall) -> None:
    launch(call.logits, call.target, call.options, *stats)


@kernel_for(cross_entropy_rows_backward)
def backward(results: Gradients, needs: int, upstream: RowGrads, call: LogitsCall) -> None:
    grad_logits, grad_weight = results
    if grad_logits is not None:
        launch_backward(grad_logits, call.logits, call.target, upstream, call.options)
    if grad_weight is not None:
        # Class weights are almost never trained; the reference supplies their gradient.
        portable = cross_entropy_rows_backward.portable_kernel
        portable((None, grad_weight), as_needs((False, True)), upstream, call)
