"""The fused cross entropy's statistics and gradient in one pass over the logits, not two.

A softmax cannot be written until its sum is known. But the block only goes on into GEMMs, so it may
hold `exp(score - pivot)` and leave a scale for each row to the much smaller matrices on their other
side. The pivot is the target's score, and bf16 has the range of fp32.

A score more than LIMIT above the pivot would overflow later on, and its logit is about to be
overwritten. That logit is stored negated, which no exponential can be mistaken for, and the row is
then passed over again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_library_defs.core.checks import FLOAT32_TINY
from torch_library_defs.losses.cross_entropy_math import LossOptions, RowStats, TotalScales

from ...devices import profile_of
from ..runtime.launch import asserting_kernel, dense
from ..runtime.math_functions import exp
from ..runtime.rows import row_pointers
from . import plans
from .logit_rows import INFINITY, body_columns, fetch_ahead, load_target

LIMIT = tl.constexpr(40.0)


@triton.jit
def _in_buffer(columns: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Rows are padded to whole vectors, so the last one is loaded and stored whole too."""
    return columns < (T.width + T.piece - 1) // T.piece * T.piece


@triton.jit
def _load(
    block: tl.tensor, columns: tl.tensor, kept: tl.tensor, other: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    values = tl.load(block + columns, _in_buffer(columns, T) & kept, other=other)
    values = values.to(tl.float64 if values.dtype == tl.float64 else tl.float32)
    if T.width % T.piece != 0:
        values = tl.where(columns < T.width, values, other)
    return values


@asserting_kernel
def _rows(
    LOSSES: tl.tensor,
    LSE: tl.tensor,
    LSE_LOW: tl.tensor,
    ROW_SCALES: tl.tensor,
    LOSS_SCALE: tl.tensor,
    LOGITS: tl.tuple,
    TARGET: tl.tensor,
    WEIGHT: tl.tensor,
    n_rows: tl.tensor,
    ignore_index: tl.tensor,
    positive_scale: tl.tensor,
    T: tl.constexpr,
) -> None:
    ACC: tl.constexpr = LSE.dtype.element_ty
    STEP: tl.constexpr = T.rows * T.piece
    scale, zeros = tl.full((), positive_scale, ACC), tl.zeros((T.rows,), ACC)
    for index in range(tl.program_id(0), n_rows, tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        target, kept, weight = load_target(TARGET + row, WEIGHT, T.width, ignore_index, ACC)
        target_at = target.to(tl.int32)
        block = row_pointers(LOGITS, row, T.width)
        score = tl.load(block + target_at, kept, other=0.0).to(ACC) * scale
        pivot = score
        if score < -LIMIT:
            # A logit LIMIT above this one might be negative, so negating it would not mark it.
            greatest = zeros - INFINITY
            for start in range(0, T.width, STEP):
                logits = _load(block, body_columns(start, T), kept, -INFINITY, T)
                greatest = tl.maximum(greatest, tl.max(logits, 1))
            pivot = tl.max(greatest) * scale
        # Every thread has read the target's logit before any overwrites it.
        tl.debug_barrier()

        sums, tops = zeros, zeros
        for start in range(0, T.width, STEP):
            fetch_ahead(block, start, 1, tl.where(kept, T.width, 0), T)
            at = body_columns(start, T)
            logits = _load(block, at, kept, -INFINITY, T)
            gaps = logits * scale - pivot
            values = tl.where(at == target_at, 0.0, exp(gaps))
            sums, tops = sums + tl.sum(values, 1), tl.maximum(tops, tl.max(gaps, 1))
            tl.store(block + at, tl.where(gaps > LIMIT, -logits, values), _in_buffer(at, T))
        others, top = tl.sum(sums), tl.max(tops)
        tl.debug_barrier()

        shift = tl.where(top > LIMIT, top, 0.0)
        if top > LIMIT:
            sums = zeros
            for start in range(0, T.width, STEP):
                at = body_columns(start, T)
                stored = _load(block, at, kept, 0.0, T)
                values = tl.where(
                    stored < 0, exp(-stored * scale - pivot - top), stored * exp(-top)
                )
                sums += tl.sum(values, 1)
                tl.store(block + at, values, _in_buffer(at, T))
            others = tl.sum(sums)
            tl.debug_barrier()

        # The target's probability less 1 is minus the sum of the others'.
        tl.store(block + target_at, -others, kept)
        total = others + exp(score - pivot - shift)
        above_pivot = shift + tl.log(total)
        lse = pivot + above_pivot
        tl.store(LOSSES + row, tl.where(kept, weight * (pivot - score + above_pivot), 0.0))
        tl.store(LSE + row, lse)
        tl.store(LSE_LOW + row, pivot - lse + shift + tl.log(total))
        tl.store(
            ROW_SCALES + row, tl.where(kept, tl.load(LOSS_SCALE) * weight * scale / total, 0.0)
        )


def covers(logits: Tensor, options: LossOptions, scales: TotalScales) -> bool:
    """Whether the kernel computes this loss. fp16 lacks the range for the exponentials."""
    plain = not (scales.lse_square_scale or options.label_smoothing) and options.softcap is None
    return plain and options.logit_scale >= FLOAT32_TINY and logits.dtype is not torch.float16


def launch(
    stats: RowStats, logits: Tensor, target: Tensor, options: LossOptions, loss_scale: Tensor
) -> Tensor:
    """Returns the factors that turn the overwritten logits' rows into their gradient."""
    (rows, width), row_scales = logits.shape, torch.empty_like(stats.lse)
    T = plans.logit_rows(profile_of(logits.device), width, logits.itemsize, True)
    labels = (target.contiguous(), dense(options.class_weight), rows, options.ignore_index)
    operands = (*stats, row_scales, loss_scale, (logits, logits.stride(0)))
    _rows(logits.device, rows, (*operands, *labels, float(options.logit_scale)), T)
    return row_scales
