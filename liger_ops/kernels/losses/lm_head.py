"""Runs the fused cross entropy's blocks of logits through the Triton kernels."""

from functools import partial

from torch import Tensor

from torch_library_defs.losses import linear_cross_entropy, lm_head, per_token, vocabulary_shard
from torch_library_defs.losses.cross_entropy_math import (
    BlockMath,
    LossOptions,
    RowGrads,
    RowStats,
    TotalScales,
)

from ...backend import kernel_for
from . import cross_entropy, one_pass


class TritonBlockMath(BlockMath):
    temporaries = 0

    def statistics(
        self, stats: RowStats, logits: Tensor, target: Tensor, options: LossOptions
    ) -> None:
        cross_entropy.launch(logits, target, options, *stats)

    def gradient(
        self,
        grad_logits: Tensor,
        logits: Tensor,
        target: Tensor,
        rows: RowGrads,
        options: LossOptions,
        first_class: int,
    ) -> None:
        cross_entropy.launch_backward(grad_logits, logits, target, rows, options, first_class)

    def statistics_and_gradient_(
        self,
        stats: RowStats,
        logits: Tensor,
        target: Tensor,
        options: LossOptions,
        scales: TotalScales,
        may_scale_rows: bool,
    ) -> Tensor | None:
        if may_scale_rows and one_pass.covers(logits, options, scales):
            return one_pass.launch(stats, logits, target, options, scales.loss_scale)
        cross_entropy.launch(
            logits,
            target,
            options,
            *stats,
            grad_logits=logits,
            grad_losses=scales.loss_scale,
            grad_lse=scales.z_scale if scales.lse_square_scale else None,
            lse_square_scale=scales.lse_square_scale,
        )
        return None


for _op, _fill in (
    (linear_cross_entropy.linear_cross_entropy_rows, lm_head.fill_rows),
    (linear_cross_entropy.linear_cross_entropy_rows_backward, lm_head.fill_gradients),
    (linear_cross_entropy.linear_cross_entropy_total, lm_head.fill_total),
    (vocabulary_shard.linear_cross_entropy_slab, vocabulary_shard.fill_statistics),
    (vocabulary_shard.linear_cross_entropy_slab_backward, vocabulary_shard.fill_gradients),
):
    kernel_for(_op)(partial(_fill, TritonBlockMath()))
kernel_for(linear_cross_entropy.linear_cross_entropy_early)(
    per_token.early_kernel(partial(lm_head.fill_rows, TritonBlockMath()))
)
