"""One rank's part of a fused cross entropy whose classes are split over ranks: its shard.

`weight` and `bias` hold the classes from `first_class` on, of `classes` in all. `target` and
`ce_weight` refer to all of them. These ops run below autograd, inside the rule for DTensors.
They call a shard a slab, and exported programs keep those names fixed.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import checks
from ..core.gradients import Gradients
from ..core.op import Op
from ..core.precision import compute_dtype
from . import cross_entropy, linear_cross_entropy, lm_head
from .cross_entropy_math import BlockMath, RowGrads, RowStats
from .labels import kept_rows
from .linear import SKIP_IGNORED
from .linear_cross_entropy import HEAD_ARGUMENTS, NAME
from .lm_head import LMHeadCall
from .sweep import Block, rows_of

_ARGUMENTS = f"SymInt first_class, SymInt classes, {HEAD_ARGUMENTS}"


class ShardStats(NamedTuple):
    """For each token. Its loss is the sum over shards of `losses + mass * (whole lse - lse)`."""

    losses: Tensor
    lse: Tensor
    lse_low: Tensor
    # The weight of the token's smoothed label that falls on this shard's classes.
    mass: Tensor
    # With `predict`: the shard's greatest logit (least, under a negative scale) and its class.
    best: Tensor | None
    predicted: Tensor | None


def _own_classes(call: LMHeadCall) -> slice:
    return slice(call.first_class, call.first_class + call.weight.shape[0])


def _find_statistics(math: BlockMath, stats: ShardStats, call: LMHeadCall) -> None:
    """Scores the shard as a head of its own, then weighs that by its part of the label."""
    whole, own, count = call.options, _own_classes(call), call.weight.shape[0]
    target, wide, smoothing = call.target.long(), compute_dtype(call.x), call.label_smoothing
    kept = kept_rows(target, call.ignore_index)
    owned = kept & (target >= own.start) & (target < own.stop)
    # Another shard's target becomes class 0. One outside every shard stays out of range.
    stand_in = torch.where((target >= 0) & (target < whole.classes), 0, count)
    local = torch.where(owned, target - own.start, torch.where(kept, stand_in, -1))
    weight = None if call.ce_weight is None else call.ce_weight[own].to(wide)
    one_hot = whole._replace(classes=count, class_weight=None, ignore_index=-1, label_smoothing=0.0)
    uniform = one_hot._replace(class_weight=weight, label_smoothing=1.0)
    of_target = RowStats(stats.losses, stats.lse, stats.lse_low)
    of_uniform = RowStats.empty(target, wide)
    for block in call.sweep(math).blocks():
        lm_head.predict(stats.predicted, block, call.logit_scale)
        if stats.best is not None and stats.predicted is not None:
            stats.best[block.tokens, None] = block.logits.gather(
                1, stats.predicted[block.tokens, None]
            )
        math.statistics(rows_of(block, of_target), block.logits, local[block.tokens], one_hot)
        if smoothing:
            math.statistics(rows_of(block, of_uniform), block.logits, local[block.tokens], uniform)
    mass = owned.to(wide) * (1 - smoothing)
    if weight is not None:
        mass *= weight[local.clamp(0, count - 1)]
    stats.losses.copy_(torch.where(owned, stats.losses * mass, 0))
    if smoothing:
        per_class = smoothing / whole.classes
        stats.losses.add_(of_uniform.losses, alpha=per_class * count)
        mass += kept.to(wide) * per_class * (count if weight is None else weight.sum())
    stats.mass.copy_(mass)
    if stats.predicted is not None:
        stats.predicted.add_(own.start)


def fill_statistics(math: BlockMath, results: tuple[Any, ...], call: LMHeadCall) -> None:
    with call.tokens() as tokens:
        _find_statistics(math, ShardStats(*map(tokens.result, results)), call.flattened(tokens))


def _class_weight_term(block: Block, upstream: RowGrads, call: LMHeadCall) -> Tensor:
    """Zero outside the shard, so that the sum over shards is the gradient."""
    whole, own, target = call.options, _own_classes(call), call.target[block.tokens]
    kept = kept_rows(target, call.ignore_index)
    nll = upstream.lse[:, None] - whole.scaling.scores(block.logits, kept)
    terms = nll.add_(upstream.lse_low[:, None]).mul_(upstream.grad_losses[:, None])
    terms.masked_fill_(~kept[:, None], 0)
    is_target = torch.arange(own.start, own.stop, device=target.device) == target[:, None]
    total = terms.new_zeros(whole.classes)
    total[own] = torch.where(is_target, terms, 0).sum(0) * (1 - call.label_smoothing)
    if call.label_smoothing:
        total[own] += terms.sum(0) * (call.label_smoothing / whole.classes)
    return total


def fill_gradients(
    math: BlockMath, results: Gradients, needs: int, upstream: RowGrads, call: LMHeadCall
) -> None:
    lm_head.fill_gradients(math, results, needs, upstream, call, _class_weight_term)


def _check(call: LMHeadCall) -> None:
    linear_cross_entropy.check(call._replace(ce_weight=None))
    classes = call.options.classes
    if call.first_class < 0 or call.first_class + call.weight.shape[0] > classes:
        checks.reject("first_class", f"put the shard within {classes} classes", call.first_class)
    if call.ce_weight is not None:
        checks.floating_on_device("ce_weight", call.ce_weight, call.x)
        checks.shape("ce_weight", call.ce_weight, (classes,), "the number of classes")


def _allocate(call: LMHeadCall) -> tuple[Any, ...]:
    losses, lse, lse_low = RowStats.empty(call.target, compute_dtype(call.x))
    mass, best = torch.empty_like(lse), torch.empty_like(lse) if call.predict else None
    return losses, lse, lse_low, mass, best, linear_cross_entropy.allocate_predicted(call)


def _check_backward(needs: int, upstream: RowGrads, call: LMHeadCall) -> None:
    _check(call)
    cross_entropy.check_row_gradients(upstream, call.x)


def _no_reference(*args: Any) -> Any:
    raise NotImplementedError(f"{NAME}: a shard of the classes cannot be transformed")


# Returns `ShardStats`.
linear_cross_entropy_slab = Op(
    f"linear_cross_entropy_slab({_ARGUMENTS}, int predict=0, {SKIP_IGNORED})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor?, Tensor?)",
    bind=(LMHeadCall,),
    check=_check,
    check_values=linear_cross_entropy.check_values,
    allocate=_allocate,
    reference=_no_reference,
    kernel=partial(fill_statistics, BlockMath()),
    public_name=NAME,
)

# `lse` and `lse_low` are those of the whole head. The gradient of x is this shard's term of it.
linear_cross_entropy_slab_backward = Op(
    f"linear_cross_entropy_slab_backward({cross_entropy.ROW_GRADS}, {_ARGUMENTS}, {SKIP_IGNORED})"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    bind=("needs", RowGrads, LMHeadCall),
    check=_check_backward,
    allocate=linear_cross_entropy.allocate_gradients,
    reference=_no_reference,
    kernel=partial(fill_gradients, BlockMath()),
)
