"""Cross entropy of rows of logits and its gradient, in PyTorch, for both losses to share."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .labels import kept_rows
from .scores import Scaling


class LossOptions(NamedTuple):
    classes: int
    class_weight: Tensor | None
    ignore_index: int
    label_smoothing: float
    softcap: float | None
    logit_scale: float = 1.0

    @property
    def scaling(self) -> Scaling:
        return Scaling(self.logit_scale, self.softcap)


class RowStats(NamedTuple):
    """One value for each row; 0 where the row is ignored."""

    losses: Tensor
    lse: Tensor
    # The rounding error of lse. Without it, probabilities lose digits as the logits grow.
    lse_low: Tensor

    @classmethod
    def empty(cls, target: Tensor, dtype: torch.dtype) -> "RowStats":
        losses = target.new_empty(target.shape, dtype=dtype)
        return cls(losses, torch.empty_like(losses), torch.empty_like(losses))


class RowGrads(NamedTuple):
    """All that the gradient of a row's logits depends on, besides them and the target."""

    grad_losses: Tensor
    grad_lse: Tensor | None
    lse: Tensor
    lse_low: Tensor


class TotalScales(NamedTuple):
    """A sum or a mean: `loss_scale * sum(losses) + z_scale * lse_square_scale * sum(lse ** 2)`."""

    loss_scale: Tensor
    z_scale: Tensor
    lse_square_scale: float

    def total(self, losses: Tensor, lse: Tensor) -> Tensor:
        total = losses.sum() * self.loss_scale
        if self.lse_square_scale:
            total = total + lse.square().sum() * (self.lse_square_scale * self.z_scale)
        return total

    def row_grads(self, stats: RowStats) -> RowGrads:
        """The total's gradient for each row."""
        grad_lse = None
        if self.lse_square_scale:
            grad_lse = stats.lse * (2 * self.lse_square_scale * self.z_scale)
        return RowGrads(self.loss_scale.expand(stats.lse.shape), grad_lse, stats.lse, stats.lse_low)


def pick(values: Tensor, target: Tensor) -> Tensor:
    """`values[target]`, where a negative index is an error too."""
    if not values.requires_grad:
        return values.index_select(0, target.flatten()).view(target.shape)
    # index_select sums its gradient in no fixed order. embedding sums serially, so it gets float64.
    return F.embedding(target, values.double()[:, None]).squeeze(-1).to(values.dtype)


def statistics(logits: Tensor, target: Tensor, options: LossOptions) -> RowStats:
    kept = kept_rows(target, options.ignore_index)
    in_range = torch.where(kept, target, 0).long()
    z = options.scaling.scores(logits, kept)
    log_probs = z.log_softmax(-1)
    losses = -log_probs.gather(-1, in_range[..., None]).squeeze(-1)
    weight = None if options.class_weight is None else options.class_weight.to(z.dtype)
    if weight is not None:
        losses = losses * pick(weight, in_range)
    if options.label_smoothing:
        uniform = -(log_probs if weight is None else log_probs * weight).mean(-1)
        losses = (1 - options.label_smoothing) * losses + options.label_smoothing * uniform
    lse = z.logsumexp(-1)
    lse_low = (z.detach() - lse.detach()[..., None]).logsumexp(-1)
    return RowStats(*(torch.where(kept, value, 0) for value in (losses, lse, lse_low)))


def logit_gradient(
    logits: Tensor, target: Tensor, rows: RowGrads, options: LossOptions, first_class: int
) -> Tensor:
    """The gradient of `[N, C]` logits that are the classes from `first_class` on."""
    kept = kept_rows(target, options.ignore_index)
    z = options.scaling.scores(logits, kept)
    classes = torch.arange(first_class, first_class + z.shape[1], device=z.device)
    weight = z.new_ones(options.classes) if options.class_weight is None else options.class_weight
    weight, smoothing = weight.to(z.dtype), options.label_smoothing
    # The gradient is mass * softmax, less the smoothed label's weight on each class.
    on_target = rows.grad_losses * (1 - smoothing) * pick(weight, torch.where(kept, target, 0))
    on_each = rows.grad_losses * (smoothing / options.classes)
    mass = on_target + on_each * weight.sum()
    if rows.grad_lse is not None:
        mass = mass + rows.grad_lse
    grad = (z - rows.lse[:, None]).sub_(rows.lse_low[:, None]).exp_().mul_(mass[:, None])
    grad -= torch.where(classes == target[:, None], on_target[:, None], 0)
    if smoothing:
        grad -= on_each[:, None] * weight[classes]
    return options.scaling.backward_(grad, logits, kept)


def class_weight_gradient(
    logits: Tensor, target: Tensor, rows: RowGrads, options: LossOptions
) -> Tensor:
    """The gradient of the class weights from `[N, V]` logits."""
    kept = kept_rows(target, options.ignore_index)
    in_range = torch.where(kept, target, 0).long()
    nll = -options.scaling.scores(logits, kept).log_softmax(-1)
    grad = torch.where(kept, rows.grad_losses, 0)[:, None]
    on_target = nll.gather(1, in_range[:, None]) * grad * (1 - options.label_smoothing)
    # Unlike index_add, this sums in the same order on every run.
    summed = torch.ops.aten.embedding_dense_backward(
        on_target.double(), in_range, options.classes, -1, False
    )
    total = summed[:, 0].to(on_target.dtype)
    if options.label_smoothing:
        total += (nll * grad).sum(0) * (options.label_smoothing / options.classes)
    return total


class BlockMath:
    """The functions above, on a block of logits that may be overwritten. Kernels override it."""

    # How many values the functions above hold for each logit, in the dtype of arithmetic.
    temporaries = 6

    def statistics(
        self, stats: RowStats, logits: Tensor, target: Tensor, options: LossOptions
    ) -> None:
        for result, value in zip(stats, statistics(logits, target, options), strict=True):
            result.copy_(value)

    def gradient(
        self,
        grad_logits: Tensor,
        logits: Tensor,
        target: Tensor,
        rows: RowGrads,
        options: LossOptions,
        first_class: int,
    ) -> None:
        """`grad_logits` may be `logits` itself."""
        grad_logits.copy_(logit_gradient(logits, target, rows, options, first_class))

    def statistics_and_gradient_(
        self,
        stats: RowStats,
        logits: Tensor,
        target: Tensor,
        options: LossOptions,
        scales: TotalScales,
        may_scale_rows: bool,
    ) -> Tensor | None:
        """Both, in place, for a total. If allowed, it may return factors that the rows lack."""
        self.statistics(stats, logits, target, options)
        self.gradient(logits, logits, target, scales.row_grads(stats), options, 0)
        return None
