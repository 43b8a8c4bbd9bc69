"""Log-probabilities and entropies of rows of logits, and their gradient, in PyTorch.

A near-certain target's probability rounds to 1. So the other classes are summed apart from it, and
both its log-probability and its gradient come from that sum.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .labels import kept_rows
from .scores import Scaling, at_least, entropy


class TokenStats(NamedTuple):
    """The columns of a `[..., 8]` tensor, whose row is 0 where the token is ignored."""

    log_prob: Tensor
    entropy: Tensor
    # The greatest score, and the log of the sum of `exp(score - top)`.
    top: Tensor
    log_total: Tensor
    # The probability of all the classes but the target.
    miss: Tensor
    # The greatest score before the soft cap, which may round several to one value.
    peak: Tensor
    # These two are 0 unless `moments` is set. The second sums squared probabilities.
    mean_score: Tensor
    log_sum_squares: Tensor

    @classmethod
    def of(cls, stats: Tensor) -> "TokenStats":
        return cls(*stats.unbind(-1))


class TokenGrads(NamedTuple):
    """All that the gradient of a row's logits depends on, besides them and the target."""

    grad_log_probs: Tensor
    grad_entropy: Tensor | None
    stats: Tensor


class TokenOptions(NamedTuple):
    # The logits are those of the classes from `first_class` on, of `classes` in all.
    first_class: int
    classes: int
    ignore_index: int
    scaling: Scaling
    moments: bool


def _is_target(logits: Tensor, target: Tensor, options: TokenOptions) -> Tensor:
    columns = torch.arange(logits.shape[-1], device=logits.device)
    return columns + options.first_class == target[..., None]


def statistics(logits: Tensor, target: Tensor, options: TokenOptions) -> tuple[Tensor, Tensor]:
    """`TokenStats` as one differentiable tensor, and the likeliest classes."""
    kept, is_target = kept_rows(target, options.ignore_index), _is_target(logits, target, options)
    z = options.scaling.scores(logits, kept)
    peak, predicted = Scaling(options.scaling.logit_scale).scores(logits.detach(), kept).max(-1)
    top = z.detach().amax(-1)
    score = torch.where(is_target, z, -torch.inf).amax(-1)
    # With a leading target as the pivot, autograd too finds its gradient from the other classes.
    leads = (score == top) & (top > -torch.inf)
    pivot = torch.where(leads, score, top.nan_to_num(nan=torch.nan, neginf=0.0))
    gap = torch.where(leads, 0, score - pivot)
    gaps = torch.where(is_target, gap[..., None], z - pivot[..., None])
    others = torch.where(is_target, 0, gaps.exp()).sum(-1)
    log_total = torch.where(leads, others, at_least(others + gap.exp() - 1, 0)).log1p()
    log_probs = gaps - log_total[..., None]
    moments = (torch.zeros_like(top),) * 2
    if options.moments:
        moments = (z.detach().mean(-1), (2 * log_probs.detach()).logsumexp(-1))
    miss = others * (-log_total).exp()
    stats = TokenStats(gap - log_total, entropy(log_probs), top, log_total, miss, peak, *moments)
    return (
        torch.where(kept[..., None], torch.stack(stats, -1), 0),
        torch.where(kept, predicted + options.first_class, -1),
    )


def logit_gradient(
    logits: Tensor, target: Tensor, upstream: TokenGrads, options: TokenOptions
) -> Tensor:
    """The gradient of `[N, C]` logits."""
    kept, stats = kept_rows(target, options.ignore_index), TokenStats.of(upstream.stats[:, None])
    log_probs = options.scaling.scores(logits, kept).sub_(stats.top).sub_(stats.log_total)
    probs = log_probs.exp()
    grad = torch.where(_is_target(logits, target, options), stats.miss, -probs)
    grad *= upstream.grad_log_probs[:, None]
    if upstream.grad_entropy is not None:
        spread = log_probs.add_(stats.entropy).masked_fill_(probs == 0, 0).mul_(probs)
        grad -= spread.mul_(upstream.grad_entropy[:, None])
    return options.scaling.backward_(grad, logits, kept)


class LogProbMath:
    """The functions above, on a block of logits. Kernels override it."""

    # How many values they hold for each logit, in the dtype of arithmetic.
    temporaries = 7

    def statistics(
        self,
        stats: Tensor,
        predicted: Tensor,
        logits: Tensor,
        target: Tensor,
        options: TokenOptions,
        grad_logits: Tensor | None = None,
        may_scale_rows: bool = False,
    ) -> Tensor | None:
        """Also writes the gradient of the log-probabilities' sum, if given a place for it.

        If allowed, it may return factors that the rows of that gradient still lack.
        """
        found = statistics(logits, target, options)
        for result, value in zip((stats, predicted), found, strict=True):
            result.copy_(value)
        if grad_logits is not None:
            upstream = TokenGrads(stats.new_ones(len(stats)), None, stats)
            self.gradient(grad_logits, logits, target, upstream, options)
        return None

    def gradient(
        self,
        grad_logits: Tensor,
        logits: Tensor,
        target: Tensor,
        upstream: TokenGrads,
        options: TokenOptions,
    ) -> None:
        """`grad_logits` may be `logits` itself."""
        grad_logits.copy_(logit_gradient(logits, target, upstream, options))
