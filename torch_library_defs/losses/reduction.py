"""From each token's cross entropy and log-sum-exp to the loss: the z-loss, and a sum or a mean.

This is plain PyTorch outside the inner ops, so that a DTensor's mean counts every shard.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core import checks
from ..core.precision import compute_dtype
from ..core.sharded import is_sharded, replicated
from .cross_entropy_math import TotalScales, pick
from .labels import kept_rows

REDUCTIONS = ("none", "sum", "mean")


class Reduction(NamedTuple):
    reduction: str
    lse_square_scale: float


def check_reduction(reduce_args: Reduction) -> None:
    checks.one_of("reduction", reduce_args.reduction, REDUCTIONS)
    checks.not_negative("lse_square_scale", reduce_args.lse_square_scale)


def widened_class_weight(weight: Tensor | None, rows: Tensor) -> Tensor | None:
    """Upcasts trained class weights: in a mean, their gradient is two terms that nearly cancel."""
    if weight is None or not weight.requires_grad:
        return weight
    return weight.to(compute_dtype(weight, rows))


def total_scales(
    reduce_args: Reduction,
    target: Tensor,
    class_weight: Tensor | None,
    ignore_index: int,
    dtype: torch.dtype,
) -> TotalScales:
    """For a sum or a mean. A mean over no kept token, or over no weight, is 0."""
    if reduce_args.reduction == "sum":
        one = target.new_ones((), dtype=dtype)
        return TotalScales(one, one, reduce_args.lse_square_scale)
    kept = kept_rows(target, ignore_index)
    per_row = kept.sum(dtype=dtype).clamp(min=1).reciprocal()
    if class_weight is None:
        return TotalScales(per_row, per_row, reduce_args.lse_square_scale)
    # The clamp leaves it to the loss itself to report a target that is out of range.
    in_range = target.clamp(0, class_weight.shape[0] - 1)
    if is_sharded(target) or is_sharded(class_weight):
        total = _sharded_kept_weight(class_weight.to(dtype), in_range, kept)
    else:
        total = torch.where(kept, pick(class_weight.to(dtype), in_range), 0).sum()
    per_weight = torch.where(total == 0, torch.inf, total).reciprocal()
    return TotalScales(per_weight, per_row, reduce_args.lse_square_scale)


def _sharded_kept_weight(class_weight: Any, target: Any, kept: Any) -> Tensor:
    """The sum of the kept targets' weights, when the weights or the targets are a DTensor."""
    from torch.distributed.tensor import DTensor

    mesh = (class_weight if is_sharded(class_weight) else target).device_mesh
    class_weight, target, kept = (
        tensor if is_sharded(tensor) else DTensor.from_local(tensor, mesh)
        for tensor in (class_weight, target, kept)
    )
    # Unlike index_select, this needs no flat target, which a sharded sequence could not give.
    picked = F.embedding(target, replicated(class_weight).double()[:, None]).squeeze(-1)
    return replicated((picked * kept).sum()).to(class_weight.dtype)


def reduce_rows(
    losses: Tensor,
    lse: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    lse_square_scale: float,
) -> Tensor:
    if reduction == "none":
        return losses + lse_square_scale * lse.square() if lse_square_scale else losses
    reduce_args = Reduction(reduction, lse_square_scale)
    scales = total_scales(reduce_args, target, class_weight, ignore_index, losses.dtype)
    total = scales.total(losses, lse)
    return replicated(total) if is_sharded(total) else total
