"""tvd: the total variation distance between rows of probabilities."""

from typing import Any

import torch
from torch import Tensor

from ..core import checks
from ..core.axes import Axes
from ..core.gradients import define_backward
from ..core.op import Op
from ..core.precision import compute_dtype
from ..core.signature import Arguments
from .labels import kept_rows

REDUCTIONS = ("none", "sum", "batchmean", "mean")


def check(p: Tensor, q: Tensor, labels: Tensor | None, reduction: str, ignore_index: int) -> None:
    checks.floating("p", p)
    checks.rank("p", p, 2, "[N, V]")
    checks.floating_like("q", q, "p", p)
    if labels is not None:
        checks.indices("shift_labels", labels, p)
        checks.shape("shift_labels", labels, p.shape[:1], "the rows of p")
    checks.one_of("reduction", reduction, REDUCTIONS)


def result_shape(p: Tensor, q: Tensor, labels: Any, reduction: str, *_: Any) -> tuple[int, ...]:
    return p.shape if reduction == "none" else ()


def allocate(p: Tensor, q: Tensor, *options: Any) -> Tensor:
    return p.new_empty(result_shape(p, q, *options), dtype=compute_dtype(p, q))


def divisor(p: Tensor, labels: Tensor | None, reduction: str, ignore_index: int) -> Any:
    """What the sum is divided by; at least 1, so that a mean of nothing is 0."""
    if reduction in ("none", "sum"):
        return 1
    per_row = p.shape[1] if reduction == "mean" else 1
    if labels is None:
        return torch.sym_max(p.shape[0] * per_row, 1)
    return (kept_rows(labels, ignore_index).sum() * per_row).clamp(min=1)


def reference(
    p: Tensor, q: Tensor, labels: Tensor | None, reduction: str, ignore_index: int
) -> Tensor:
    dtype = compute_dtype(p, q)
    difference = p.to(dtype) - q.to(dtype)
    if labels is not None:
        difference = torch.where(kept_rows(labels, ignore_index)[:, None], difference, 0)
    distance = 0.5 * difference.abs()
    if reduction == "none":
        return distance
    return distance.sum() / divisor(p, labels, reduction, ignore_index)


def axes(arguments: Arguments) -> Axes:
    return Axes(
        {"p": ("rows", "columns"), "q": ("rows", "columns"), "shift_labels": ("rows",)},
        results=("p" if arguments["reduction"] == "none" else (),),
        may_be_plain=("shift_labels",),
    )


tvd = Op(
    'tvd(Tensor p, Tensor q, Tensor? shift_labels=None, str reduction="batchmean", '
    "SymInt ignore_index=-100) -> Tensor",
    check=check,
    allocate=allocate,
    reference=reference,
    axes=axes,
)
tvd_backward = define_backward(tvd, wrt=("p", "q"), result_shape=result_shape)
