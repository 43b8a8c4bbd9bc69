"""Launches the cross entropy kernel, on whole logits and on the blocks of the chunked loss head."""

from functools import partial
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

import torch_library_defs as defs
from torch_library_defs.core.gradients import Gradients
from torch_library_defs.losses import linear_cross_entropy as head
from torch_library_defs.losses.softmax_rows import LossOptions, RowGrads, RowMath, RowStats

from ...backend import kernel_for
from ...devices import profile_of
from ..runtime import planning
from ..runtime.elementwise import launch_elementwise
from ..runtime.launch import dense, kernel
from ..runtime.rows import (
    all_contiguous,
    as_rows,
    block_count,
    load_block,
    locate_block,
    store_block,
)
from . import one_pass as unnormalized_rows
from .cross_entropy import cross_entropy_rows


def _launch(
    stats: tuple[Tensor | None, Tensor, Tensor],
    logits: Tensor,
    target: Tensor,
    options: LossOptions,
    grad_logits: Tensor | None = None,
    upstream: tuple[Tensor | None, Tensor | None, float | None] = (None, None, None),
    first_class: int = 0,
) -> None:
    width, rows, weight = logits.shape[-1], target.numel(), dense(options.class_weight)
    both = stats[0] is not None and grad_logits is not None
    T = planning.softmax(profile_of(logits.device), width, logits.itemsize, both)
    source = as_rows(logits)
    if grad_logits is logits:  # a block of the loss head: one variant, even for a single token
        source = (logits, logits.stride(0))
    result = source if grad_logits is logits else as_rows(grad_logits)
    peel = all_contiguous(source, result) and width % T.piece != 0 and width > T.piece
    weight_sum = None
    if weight is not None and options.label_smoothing:
        weight_sum = weight.sum(dtype=stats[1].dtype)
    args = (
        *stats,
        result,
        *upstream,
        source,
        target.contiguous(),
        weight,
        weight_sum,
        rows,
        options.classes,
        first_class,
        options.ignore_index,
        options.label_smoothing or None,
        None if options.logit_scale == 1 else options.logit_scale,
        options.softcap,
    )
    cross_entropy_rows(logits.device, rows, args, T, peel)


def _launch_backward(
    result: Tensor,
    logits: Tensor,
    target: Tensor,
    rows: RowGrads,
    options: LossOptions,
    first_class: int = 0,
) -> None:
    stats = (None, rows.lse.contiguous(), rows.lse_low.contiguous())
    upstream = (rows.grad_losses.contiguous(), dense(rows.grad_lse), None)
    _launch(stats, logits, target, options, result, upstream, first_class)


def _launch_unnormalized(
    stats: RowStats, block: Tensor, target: Tensor, options: LossOptions, loss_scale: Tensor
) -> Tensor:
    (rows, width), row_scales = block.shape, torch.empty_like(stats.lse)
    T = planning.softmax(profile_of(block.device), width, block.itemsize, True)
    labels = (target.contiguous(), dense(options.class_weight), rows, options.ignore_index)
    operands = (*stats, row_scales, loss_scale, (block, block.stride(0)))
    args = (*operands, *labels, float(options.logit_scale))
    unnormalized_rows.cross_entropy_rows(block.device, rows, args, T)
    return row_scales


@kernel_for(defs.cross_entropy.cross_entropy_rows)
def forward(stats: RowStats, logits: Tensor, target: Tensor, *options: Any) -> None:
    _launch(stats, logits, target, LossOptions(logits.shape[-1], *options))


@kernel_for(defs.cross_entropy.cross_entropy_rows_backward)
def backward(results: Gradients, *args: Any) -> None:
    grad_losses, grad_lse, needs, lse, lse_low, logits, target, *options = args
    if results[0] is not None:
        rows = RowGrads(grad_losses, grad_lse, lse, lse_low)
        _launch_backward(results[0], logits, target, rows, LossOptions(logits.shape[-1], *options))
    if results[1] is not None:
        # Class weights are almost never trained; the reference supplies their gradient.
        portable = defs.cross_entropy.cross_entropy_rows_backward.portable_kernel
        portable((None, results[1]), grad_losses, grad_lse, needs & 0b10, *args[3:])


class TritonRowMath(RowMath):
    temporaries = 0

    def forward(
        self, stats: RowStats, logits: Tensor, target: Tensor, options: LossOptions
    ) -> None:
        _launch(stats, logits, target, options)

    def backward_(
        self, logits: Tensor, target: Tensor, rows: RowGrads, options: LossOptions, first_class: int
    ) -> None:
        _launch_backward(logits, logits, target, rows, options, first_class)

    def forward_backward_(
        self,
        stats: RowStats,
        logits: Tensor,
        target: Tensor,
        options: LossOptions,
        scales: tuple[Tensor, Tensor],
        lse_square_scale: float,
        may_scale_rows: bool,
    ) -> Tensor | None:
        plain = not (lse_square_scale or options.label_smoothing) and options.softcap is None
        if may_scale_rows and plain and options.logit_scale > 0 and logits.dtype is not torch.half:
            return _launch_unnormalized(stats, logits, target, options, scales[0])
        upstream = (scales[0], scales[1] if lse_square_scale else None, lse_square_scale)
        _launch(stats, logits, target, options, logits, upstream)
        return None


for _op, _chunked in (
    (head.linear_cross_entropy_rows, head.rows_kernel),
    (head.linear_cross_entropy_rows_backward, head.rows_backward_kernel),
    (head.linear_cross_entropy_total, head.total_kernel),
    (defs.head_slab.linear_cross_entropy_slab, defs.head_slab.slab_kernel),
    (defs.head_slab.linear_cross_entropy_slab_backward, defs.head_slab.slab_backward_kernel),
):
    kernel_for(_op)(partial(_chunked, TritonRowMath()))


@kernel
def _rescale(
    OUT: tl.tuple,
    X: tl.tuple,
    FACTOR: tl.tensor,
    n_rows: tl.tensor,
    T: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), block_count(n_rows, T), tl.num_programs(0)):
        block = locate_block(tile, n_rows, T)
        store_block(OUT, block, load_block(X, block, T, ACC) * tl.load(FACTOR).to(ACC), T)


@kernel_for(defs.rescale.rescale)
def rescale(result: Tensor, x: Tensor, factor: Tensor) -> None:
    launch_elementwise(_rescale, (result,), (x,), extra=(factor,))
