"""One rank's part of a loss head whose classes are split over ranks.

`weight` and `bias` hold the classes from `first_class` on, of `classes` in all. `target` and
`ce_weight` speak of all of them. These ops run below autograd, in `liger_ops.distributed`.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import checks, gradients
from ..core.op import Op
from ..core.precision import compute_dtype
from . import cross_entropy as loss
from . import linear_cross_entropy as head
from . import softmax_rows
from .chunked_head import ChunkedHead, flat_rows
from .labels import kept_rows
from .skip_ignored import on_scored_tokens
from .softmax_rows import LossOptions, RowGrads, RowMath, RowStats

_SLAB = f"SymInt first_class, SymInt classes, {head.HEAD_ARGUMENTS}"


class SlabStats(NamedTuple):
    """For each token. Its loss is the sum over slabs of `losses + mass * (whole lse - lse)`."""

    losses: Tensor
    lse: Tensor
    lse_low: Tensor
    mass: Tensor
    # With `predict`: the slab's greatest logit (least, under a negative scale) and its class.
    best: Tensor | None
    predicted: Tensor | None


class _Shifted(RowMath):
    """Gives a block's gradient the options of the whole head, and its place in it."""

    def __init__(self, math: RowMath, whole: LossOptions, first_class: int) -> None:
        self.math, self.whole, self.first_class = math, whole, first_class
        self.temporaries = math.temporaries

    def backward_(
        self, logits: Tensor, target: Tensor, rows: RowGrads, options: LossOptions, first_class: int
    ) -> None:
        self.math.backward_(logits, target, rows, self.whole, self.first_class + first_class)


class _Slab(ChunkedHead):
    def __init__(self, math: RowMath, first_class: int, classes: int, *args: Any) -> None:
        x, weight, target, bias, *options = args
        self.row_math, self.whole = math, LossOptions(classes, *options[:5])
        self.own = slice(first_class, first_class + weight.shape[0])
        # To the row functions' forward the slab is a head of its own, with targets to match.
        alone = LossOptions(weight.shape[0], None, -1, 0.0, *options[3:5])
        shifted = _Shifted(math, self.whole, first_class)
        super().__init__(shifted, x, weight, target, bias, alone, options[5])

    def slab_statistics(self, stats: SlabStats) -> None:
        whole, own, count = self.whole, self.own, self.options.classes
        target = self.target.long()
        kept = kept_rows(target, whole.ignore_index)
        owned = kept & (target >= own.start) & (target < own.stop)
        # Another slab's target becomes class 0. One outside every slab stays out of range.
        stand_in = torch.where((target >= 0) & (target < whole.classes), 0, count)
        local = torch.where(owned, target - own.start, torch.where(kept, stand_in, -1))
        weight = None if whole.class_weight is None else whole.class_weight[own].to(self.wide)
        smoothed = self.options._replace(class_weight=weight, label_smoothing=1.0)
        hit = RowStats(*(part.view(-1) for part in stats[:3]))
        spread = RowStats.empty(target, self.wide)
        for tokens, logits in self._blocks(self.all_classes, self.budget, self.math):
            self._predict(stats.predicted, tokens, logits)
            if stats.best is not None and stats.predicted is not None:
                found = logits.gather(1, stats.predicted.view(-1, 1)[tokens])
                stats.best.view(-1, 1)[tokens] = found
            self.row_math.forward(flat_rows(hit, tokens), logits, local[tokens], self.options)
            if whole.label_smoothing:
                self.row_math.forward(flat_rows(spread, tokens), logits, local[tokens], smoothed)
        mass = owned.to(self.wide) * (1 - whole.label_smoothing)
        if weight is not None:
            mass *= weight[local.clamp(0, count - 1)]
        hit.losses.copy_(torch.where(owned, hit.losses * mass, 0))
        if whole.label_smoothing:
            each = whole.label_smoothing / whole.classes
            hit.losses.add_(spread.losses, alpha=each * count)
            mass += kept.to(self.wide) * each * (count if weight is None else weight.sum())
        stats.mass.view(-1).copy_(mass)
        if stats.predicted is not None:
            stats.predicted.add_(own.start)

    def class_weight_gradient(self, result: Tensor, rows: RowGrads) -> None:
        """Zero outside the slab, so that the sum over slabs is the gradient."""
        whole, total = self.whole, result.new_zeros(result.shape, dtype=self.wide)
        classes = torch.arange(self.own.start, self.own.stop, device=result.device)
        columns = [part.reshape(-1, 1) for part in (rows.grad_losses, rows.lse, rows.lse_low)]
        for tokens, logits in self._blocks(self.all_classes, self.budget, RowMath()):
            target, (grad, lse, lse_low) = self.target[tokens], (part[tokens] for part in columns)
            kept = kept_rows(target, whole.ignore_index)
            surprise = (lse - softmax_rows.scores(logits, kept, whole)).add_(lse_low).mul_(grad)
            surprise.masked_fill_(~kept[:, None], 0)
            on_target = torch.where(classes == target[:, None], surprise, 0).sum(0)
            total[self.own] += on_target * (1 - whole.label_smoothing)
            if whole.label_smoothing:
                total[self.own] += surprise.sum(0) * (whole.label_smoothing / whole.classes)
        result.copy_(total)


def _check(first_class: int, classes: int, x: Tensor, weight: Tensor, *args: Any) -> None:
    target, bias, ce_weight, *options = args
    head.check_head(x, weight, target, bias, None, *options)
    if first_class < 0 or first_class + weight.shape[0] > classes:
        checks.reject("first_class", f"put the slab within {classes} classes", first_class)
    if ce_weight is not None:
        checks.companion("ce_weight", ce_weight, x)
        checks.shape("ce_weight", ce_weight, (classes,), "the number of classes")


def _check_values(first_class: int, classes: int, *args: Any) -> None:
    checks.indices_in_range("target", args[2], classes, args[5])


def _allocate(first_class: int, classes: int, *args: Any) -> tuple[Any, ...]:
    x, target, predict = args[0], args[2], args[-2]
    floats = [target.new_empty(target.shape, dtype=compute_dtype(x)) for _ in range(4 + predict)]
    if not predict:
        return *floats, None, None
    return *floats, target.new_empty(target.shape, dtype=torch.int64)


def slab_kernel(math: RowMath, results: tuple[Any, ...], *args: Any) -> None:
    def sweep(results: tuple[Any, ...], *args: Any) -> None:
        _Slab(math, *args).slab_statistics(SlabStats(*results))

    on_scored_tokens(sweep, linear_cross_entropy_slab, results, args, per_token=(0, 1, 2, 3))


def _check_backward(*args: Any) -> None:
    grad_losses, grad_lse, _, lse, lse_low, *slab_args = args
    _check(*slab_args)
    loss.check_row_gradients(slab_args[2], grad_losses, grad_lse, lse, lse_low)


def _allocate_backward(*args: Any) -> gradients.Gradients:
    x, weight, _, bias, ce_weight = args[7:12]
    return gradients.allocate_needed(args[2], x, weight, bias, ce_weight)


def slab_backward_kernel(math: RowMath, results: gradients.Gradients, *args: Any) -> None:
    def sweep(results: gradients.Gradients, *args: Any) -> None:
        grad_losses, grad_lse, _, lse, lse_low, *slab_args = args
        _Slab(math, *slab_args).gradients(results, RowGrads(grad_losses, grad_lse, lse, lse_low))

    on_scored_tokens(sweep, linear_cross_entropy_slab_backward, results, args, per_token=(0,))


def _no_reference(*args: Any) -> Any:
    raise NotImplementedError(f"{head.NAME}: a slab of the classes cannot be transformed")


linear_cross_entropy_slab = Op(
    f"linear_cross_entropy_slab({_SLAB}, int predict=0, {head.SKIP_IGNORED})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor?, Tensor?)",
    check=_check,
    check_values=_check_values,
    allocate=_allocate,
    reference=_no_reference,
    kernel=partial(slab_kernel, RowMath()),
    public_name=head.NAME,
)

# `lse` and `lse_low` are those of the whole head. The gradient of x is this slab's term of it.
linear_cross_entropy_slab_backward = Op(
    f"linear_cross_entropy_slab_backward({loss.ROW_GRADS}, {_SLAB}, {head.SKIP_IGNORED})"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    check=_check_backward,
    allocate=_allocate_backward,
    reference=_no_reference,
    kernel=partial(slab_backward_kernel, RowMath()),
)
