"""Rules for the losses whose shards have to communicate, or may stay partial sums."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from torch_library_defs.core.layout import dense_strides
from torch_library_defs.core.op import Op
from torch_library_defs.core.precision import compute_dtype
from torch_library_defs.losses import linear_cross_entropy, rescale, tvd
from torch_library_defs.losses.labels import kept_rows
from torch_library_defs.losses.linear_cross_entropy import CLASSES

from . import vocabulary
from .rules import on_local_shards
from .split import Split


def _lm_head(over_shards: Callable[..., Any], op: Op, split: Split) -> Any:
    if CLASSES not in split.mesh_axes:
        return on_local_shards(op, split)
    return split.results(over_shards(split, split.locals()), merged=CLASSES)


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


RULES: dict[Op, Any] = {
    linear_cross_entropy.linear_cross_entropy_rows: partial(_lm_head, vocabulary.rows),
    linear_cross_entropy.linear_cross_entropy_rows_backward: partial(
        _lm_head, vocabulary.gradients
    ),
    linear_cross_entropy.linear_cross_entropy_total: partial(_lm_head, vocabulary.total),
    rescale.rescale: _rescale,
    tvd.tvd: _tvd,
    tvd.tvd_backward: _tvd,
}
