"""Rules for the losses whose shards have to communicate, or may stay partial sums."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from torch_library_defs.core.layout import dense_strides
from torch_library_defs.core.op import Op
from torch_library_defs.core.precision import compute_dtype
from torch_library_defs.losses import (
    linear_cross_entropy,
    linear_divergence,
    linear_log_probs,
    rescale,
    tvd,
)
from torch_library_defs.losses.labels import kept_rows
from torch_library_defs.losses.linear import CLASSES
from torch_library_defs.losses.per_token import Early, has_total
from torch_library_defs.losses.vocabulary_shard import linear_cross_entropy_slab_backward

from . import token_vocabulary, vocabulary
from .rules import on_local_shards
from .split import Split


def _lm_head(over_shards: Callable[..., Any], op: Op, split: Split) -> Any:
    if CLASSES not in split.mesh_axes:
        return on_local_shards(op, split)
    return split.results(over_shards(split, split.locals()), merged=CLASSES)


def _early(rows: Op, over_shards: Callable[..., Any], op: Op, split: Split) -> Any:
    """No logits are kept, and no gradient is found before the classes' shards have been merged."""
    needs, splits_classes = split.arguments["needs"], CLASSES in split.mesh_axes
    if needs and not splits_classes:
        return on_local_shards(op, split)
    local = split.locals()
    found = over_shards(split, local) if splits_classes else rows.overload(*rows.in_order(local))
    early = Early(total=found[0].sum() if has_total(needs) else None)
    return split.results((*found, *early), merged=CLASSES)


def _rescale(op: Op, split: Split) -> Any:
    x = split.arguments["x"]
    if not all(type(p) in (Shard, Replicate) or p == Partial() for p in x.placements):
        return on_local_shards(op, split)
    # The product is linear, so a partial sum stays one.
    local = op.overload(x.to_local(), split.local("factor"))
    strides = tuple(dense_strides(x.shape, range(x.dim())))
    return DTensor.from_local(local, split.mesh, x.placements, shape=x.shape, stride=strides)


def _tvd(op: Op, split: Split) -> Any:
    """Forward and backward. A mean is each shard's sum over the divisor of all of them."""
    p, labels, reduction = (split.arguments[key] for key in ("p", "shift_labels", "reduction"))
    if reduction in ("none", "sum"):
        return on_local_shards(op, split)
    local, ignore_index = split.locals(), split.arguments["ignore_index"]
    local["reduction"] = "sum"
    if isinstance(labels, DTensor):
        kept = split.all_reduce(kept_rows(local["shift_labels"], ignore_index).sum(), "sum", "rows")
        divisor = (kept * (p.shape[1] if reduction == "mean" else 1)).clamp(min=1)
    else:
        divisor = tvd.divisor(p, labels, reduction, ignore_index)
    if op is tvd.tvd:
        return split.results(op.overload(*local.values()) / divisor)
    local["grad"] = local["grad"].to(compute_dtype(local["grad"], p)) / divisor
    return split.results(op.overload(*local.values()))


def _per_token_rules(
    rows: Op, backward: Op, early: Op, over_shards: Callable[..., Any], on_shard: Op | None = None
) -> dict[Op, Any]:
    """`on_shard` is the backward op for a shard of the classes, if it is another."""
    return {
        rows: partial(_lm_head, over_shards),
        backward: partial(_lm_head, partial(vocabulary.shard_gradients, on_shard or backward)),
        early: partial(_early, rows, over_shards),
    }


RULES: dict[Op, Any] = {
    **_per_token_rules(
        linear_cross_entropy.linear_cross_entropy_rows,
        linear_cross_entropy.linear_cross_entropy_rows_backward,
        linear_cross_entropy.linear_cross_entropy_early,
        vocabulary.rows,
        linear_cross_entropy_slab_backward,
    ),
    **_per_token_rules(
        linear_log_probs.linear_log_probs_rows,
        linear_log_probs.linear_log_probs_rows_backward,
        linear_log_probs.linear_log_probs_early,
        token_vocabulary.log_probs,
    ),
    **_per_token_rules(
        linear_divergence.linear_divergence_rows,
        linear_divergence.linear_divergence_rows_backward,
        linear_divergence.linear_divergence_early,
        token_vocabulary.divergence,
    ),
    linear_cross_entropy.linear_cross_entropy_total: partial(_lm_head, vocabulary.total),
    rescale.rescale: _rescale,
    tvd.tvd: _tvd,
    tvd.tvd_backward: _tvd,
}
