"""Rules for the losses. Their fronts reduce in DTensor's own ops, which count all shards."""

from typing import Any

from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import torch_library_defs as defs
from torch_library_defs.core.layout import dense_strides
from torch_library_defs.core.precision import compute_dtype
from torch_library_defs.losses import linear_cross_entropy as head
from torch_library_defs.losses.labels import kept_rows

from . import vocabulary
from .split import Arguments, Axes, Split, decompose, leading, register
from .vocabulary import CLASSES

_PER_TOKEN = ("target", "lse", "lse_low", "grad_losses", "grad_lse")
_HEAD_GRADIENTS = ("x", "weight", "bias", "ce_weight")


def _token_axes(arguments: Arguments, rows: str) -> dict[str, Axes]:
    axes = leading(arguments[rows], arguments[rows].dim() - 1)
    return {rows: axes, **dict.fromkeys(_PER_TOKEN, axes[:-1])}


def _split_logits(op: Any, arguments: Arguments) -> Split:
    renamed = {"class_weight" if key == "weight" else key: x for key, x in arguments.items()}
    return Split(op.public_name, renamed, _token_axes(arguments, "logits"))


def _rows(op: Any, arguments: Arguments) -> Any:
    split = _split_logits(op, arguments)
    return tuple(split.like("target", part) for part in op.overload(*split.locals().values()))


def _rows_backward(op: Any, arguments: Arguments) -> Any:
    split = _split_logits(op, arguments)
    return tuple(
        map(split.gradient, ("logits", "class_weight"), op.overload(*split.locals().values()))
    )


def _split_head(op: Any, arguments: Arguments) -> Split:
    # The weight comes first: if tokens and classes share a mesh dimension, x is what is gathered.
    axes = {"weight": (CLASSES, None), **_token_axes(arguments, "x"), "bias": (CLASSES,)}
    return Split(op.public_name, arguments, axes)


def _head_rows(op: Any, arguments: Arguments) -> Any:
    split = _split_head(op, arguments)
    local = split.locals()
    sharded = CLASSES in split.chosen
    found = vocabulary.rows(split, local) if sharded else op.overload(*local.values())
    return tuple(split.like("target", part, merged=CLASSES) for part in found)


def _head_rows_backward(op: Any, arguments: Arguments) -> Any:
    split = _split_head(op, arguments)
    local = split.locals()
    sharded = CLASSES in split.chosen
    found = vocabulary.rows_backward(split, local) if sharded else op.overload(*local.values())
    return tuple(map(split.gradient, _HEAD_GRADIENTS, found))


def _head_total(op: Any, arguments: Arguments) -> Any:
    split = _split_head(op, arguments)
    local = split.locals()
    sharded = CLASSES in split.chosen
    total, lse, predicted, *grads = (
        vocabulary.total(split, local) if sharded else op.overload(*local.values())
    )
    return (
        split.scalar(total, merged=CLASSES),
        *(split.like("target", part, merged=CLASSES) for part in (lse, predicted)),
        *map(split.gradient, _HEAD_GRADIENTS, grads),
    )


def _rescale(op: Any, arguments: Arguments) -> Any:
    x = arguments["x"]
    split = Split(op.public_name, arguments, {"x": leading(x, x.dim())})
    # The product is linear, so a partial sum stays one.
    if all(type(p) in (Shard, Replicate) or p == Partial() for p in x.placements):
        local = op.overload(x.to_local(), split.local("factor"))
        strides = dense_strides(x.shape, range(x.dim()))
        return DTensor.from_local(
            local, split.mesh, x.placements, shape=x.shape, stride=tuple(strides)
        )
    return split.like("x", op.overload(*split.locals().values()))


def _tvd(op: Any, arguments: Arguments) -> Any:
    """Forward and backward. A mean is each shard's sum over the divisor of all of them."""
    p, labels, reduction = arguments["p"], arguments["shift_labels"], arguments["reduction"]
    names = ("p", "q", "grad") if reduction == "none" else ("p", "q")
    axes: dict[str, Axes] = {**dict.fromkeys(names, ("rows", "columns")), "shift_labels": ("rows",)}
    split = Split(op.public_name, arguments, axes)
    local, divisor = split.locals(), None
    if reduction in ("batchmean", "mean"):
        local["reduction"], ignored = "sum", arguments["ignore_index"]
        if isinstance(labels, DTensor):
            kept = split.all_reduce(kept_rows(local["shift_labels"], ignored).sum(), "sum", "rows")
            divisor = (kept * (p.shape[1] if reduction == "mean" else 1)).clamp(min=1)
        else:
            divisor = defs.tvd.divisor(p, labels, reduction, ignored)
    if "grad" in local:
        if divisor is not None:
            local["grad"] = local["grad"].to(compute_dtype(local["grad"], p)) / divisor
        return tuple(map(split.gradient, ("p", "q"), op.overload(*local.values())))
    found = op.overload(*local.values())
    if reduction == "none":
        return split.like("p", found)
    return split.scalar(found if divisor is None else found / divisor)


register(defs.cross_entropy.cross_entropy, decompose)
register(defs.cross_entropy.cross_entropy_rows, _rows)
register(defs.cross_entropy.cross_entropy_rows_backward, _rows_backward)
register(head.fused_linear_cross_entropy, decompose)
register(head.linear_cross_entropy_rows, _head_rows)
register(head.linear_cross_entropy_rows_backward, _head_rows_backward)
register(head.linear_cross_entropy_total, _head_total)
register(defs.rescale.rescale, _rescale)
register(defs.tvd.tvd, _tvd)
register(defs.tvd.tvd_backward, _tvd)
