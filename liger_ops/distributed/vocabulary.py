"""The fused cross entropy's inner ops, when each rank holds a shard of the classes.

They take and return local tensors. Ranks exchange four numbers for each token, and neither logits
nor weights.
"""

from typing import Any

import torch
from torch import Tensor

from torch_library_defs.core.gradients import Gradients, allocate_needed
from torch_library_defs.core.op import Op
from torch_library_defs.core.precision import compute_dtype
from torch_library_defs.core.signature import Arguments
from torch_library_defs.losses.cross_entropy_math import RowStats, TotalScales
from torch_library_defs.losses.labels import kept_rows
from torch_library_defs.losses.linear import CLASSES, LINEAR
from torch_library_defs.losses.vocabulary_shard import (
    ShardStats,
    linear_cross_entropy_slab,
    linear_cross_entropy_slab_backward,
)

from .split import Split


def on_own_shard(op: Op, split: Split, local: Arguments) -> Any:
    classes = split.arguments["weight"].shape[0]
    named = {**local, "first_class": split.start(CLASSES, classes), "classes": classes}
    return op.overload(*op.in_order(named))


def _shard_statistics(split: Split, local: Arguments) -> ShardStats:
    if local["weight"].shape[0] > 0:
        return ShardStats(*on_own_shard(linear_cross_entropy_slab, split, local))
    # A rank with no class must change neither the sums nor the predictions.
    target = local["target"]
    zeros = torch.zeros_like(target, dtype=compute_dtype(local["x"]))
    worst = zeros - torch.inf if local["logit_scale"] >= 0 else zeros + torch.inf
    no_class = torch.full_like(target, split.arguments["weight"].shape[0], dtype=torch.int64)
    return ShardStats(zeros, zeros - torch.inf, zeros, zeros, worst, no_class)


def first_best(split: Split, own_best: Tensor, best: Tensor, predicted: Tensor) -> Tensor:
    """The prediction of the first shard that holds the best logit, as argmax would pick it."""
    candidates = torch.where(own_best == best, predicted, split.arguments["weight"].shape[0])
    return split.all_reduce(candidates, "min", CLASSES)


def _predictions(split: Split, local: Arguments, shard: ShardStats) -> Tensor:
    assert shard.best is not None and shard.predicted is not None
    best = split.all_reduce(shard.best, "max" if local["logit_scale"] >= 0 else "min", CLASSES)
    return first_best(split, shard.best, best, shard.predicted)


def rows(split: Split, local: Arguments) -> tuple[Any, ...]:
    """Merges the shards' statistics into those of the whole vocabulary."""
    shard = _shard_statistics(split, local)
    top = split.all_reduce(shard.lse, "max", CLASSES)
    # Distances from the greatest lse keep their digits. A shard may be empty, or masked with -inf.
    gap = torch.where(shard.lse == -torch.inf, torch.inf, top - shard.lse - shard.lse_low)
    losses = shard.losses + torch.where(shard.mass == 0, 0, shard.mass * gap)
    terms = torch.stack(((-gap).exp(), losses, shard.mass))
    exponentials, losses, mass = split.all_reduce(terms, "sum", CLASSES).unbind()
    log_sum = exponentials.log()
    lse, kept = top + log_sum, kept_rows(local["target"], local["ignore_index"])
    stats = (losses + mass * log_sum, lse, top - lse + log_sum)
    predicted = _predictions(split, local, shard) if local["predict"] else None
    return *(torch.where(kept, part, 0).contiguous() for part in stats), predicted


def shard_gradients(backward: Op, split: Split, local: Arguments) -> Gradients:
    """Any fused loss's gradients, from the whole vocabulary's statistics. Nothing is exchanged."""
    if local["weight"].shape[0] > 0:
        return on_own_shard(backward, split, local)
    inputs = (local[key] for key in (*LINEAR, "ce_weight") if key in local)
    grads = allocate_needed(local["needs"], *inputs)
    return tuple(None if grad is None else grad.zero_() for grad in grads)


def total(split: Split, local: Arguments) -> tuple[Any, ...]:
    """The gradient needs every shard's statistics, so the logits are built twice."""
    *parts, predicted = rows(split, local)
    stats, scales = RowStats(*parts), TotalScales(*(local[key] for key in TotalScales._fields))
    named = local | scales.row_grads(stats)._asdict()
    grad_x, grad_weight, grad_bias, _ = shard_gradients(
        linear_cross_entropy_slab_backward, split, named
    )
    summed = scales.total(stats.losses, stats.lse)
    return summed, stats.lse, predicted, grad_x, grad_weight, grad_bias
