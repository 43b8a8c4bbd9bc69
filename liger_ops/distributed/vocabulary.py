"""The loss head's inner ops, on local tensors, when each rank holds a slab of the classes.

Ranks exchange four numbers for each token, and neither logits nor weights.
"""

from typing import Any

import torch
from torch import Tensor

from torch_library_defs.core.precision import compute_dtype
from torch_library_defs.losses import head_slab
from torch_library_defs.losses.cross_entropy import scaled_total
from torch_library_defs.losses.head_slab import SlabStats
from torch_library_defs.losses.labels import kept_rows
from torch_library_defs.losses.softmax_rows import RowGrads, RowStats

from .split import Arguments, Split

CLASSES = "classes"


def _call(op: Any, split: Split, local: Arguments) -> Any:
    classes = split.arguments["weight"].shape[0]
    named = {**local, "first_class": split.start(CLASSES, classes), "classes": classes}
    return op.overload(*(named[key] for key in op.argument_names))


def _slab_statistics(split: Split, local: Arguments) -> SlabStats:
    if local["weight"].shape[0] > 0:
        return SlabStats(*_call(head_slab.linear_cross_entropy_slab, split, local))
    target = local["target"]
    zeros = torch.zeros_like(target, dtype=compute_dtype(local["x"]))
    worst = zeros - torch.inf if local["logit_scale"] >= 0 else zeros + torch.inf
    no_class = torch.full_like(target, split.arguments["weight"].shape[0], dtype=torch.int64)
    return SlabStats(zeros, zeros - torch.inf, zeros, zeros, worst, no_class)


def _predictions(split: Split, local: Arguments, slab: SlabStats) -> Tensor:
    assert slab.best is not None and slab.predicted is not None
    best = split.all_reduce(slab.best, "max" if local["logit_scale"] >= 0 else "min", CLASSES)
    # As in argmax, the first of equals wins.
    candidates = torch.where(slab.best == best, slab.predicted, split.arguments["weight"].shape[0])
    return split.all_reduce(candidates, "min", CLASSES)


def rows(split: Split, local: Arguments) -> tuple[Any, ...]:
    slab = _slab_statistics(split, local)
    top = split.all_reduce(slab.lse, "max", CLASSES)
    # Distances from the greatest lse keep their digits. A slab may be empty, or masked with -inf.
    gap = torch.where(slab.lse == -torch.inf, torch.inf, top - slab.lse - slab.lse_low)
    losses = slab.losses + torch.where(slab.mass == 0, 0, slab.mass * gap)
    terms = torch.stack(((-gap).exp(), losses, slab.mass))
    exponentials, losses, mass = split.all_reduce(terms, "sum", CLASSES).unbind()
    rest = exponentials.log()
    lse, kept = top + rest, kept_rows(local["target"], local["ignore_index"])
    stats = (losses + mass * rest, lse, top - lse + rest)
    predicted = _predictions(split, local, slab) if local["predict"] else None
    return *(torch.where(kept, part, 0).contiguous() for part in stats), predicted


def rows_backward(split: Split, local: Arguments) -> tuple[Any, ...]:
    if local["weight"].shape[0] > 0:
        return _call(head_slab.linear_cross_entropy_slab_backward, split, local)
    inputs = (local[key] for key in ("x", "weight", "bias", "ce_weight"))
    return tuple(
        like.new_zeros(like.shape) if local["needs"] >> bit & 1 and like is not None else None
        for bit, like in enumerate(inputs)
    )


def total(split: Split, local: Arguments) -> tuple[Any, ...]:
    """The gradient needs every slab's statistics, so the logits are built twice."""
    *parts, predicted = rows(split, local)
    stats, scales = RowStats(*parts), (local["loss_scale"], local["z_scale"])
    upstream = RowGrads.of_total(stats, scales, local["lse_square_scale"])
    grads = rows_backward(split, {**local, **upstream._asdict()})
    summed = scaled_total(stats.losses, stats.lse, scales, local["lse_square_scale"])
    return summed, stats.lse, predicted, *grads[:3]
