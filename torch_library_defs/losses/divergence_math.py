"""The divergence between rows of a student's and a teacher's logits, and its gradient, in PyTorch.

With s and t for their probabilities, the gradient of a student's score is `s * (slope - center)`,
where a class's slope is the derivative by s and the center is the mean slope under s.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.precision import compute_dtype
from .scores import Scaling, at_least, entropy

# The exponential of this is 0 even in float64, so lower log-probabilities may be raised to it.
LOG_FLOOR = -1e4


class DivergenceStats(NamedTuple):
    """The columns of a `[..., 7]` tensor, whose row is 0 where the token is ignored."""

    divergence: Tensor
    center: Tensor
    # The student's.
    entropy: Tensor
    # Each side's greatest score, and the log of its sum of `exp(score - top)`.
    top: Tensor
    log_total: Tensor
    teacher_top: Tensor
    teacher_log_total: Tensor

    @classmethod
    def of(cls, stats: Tensor) -> "DivergenceStats":
        return cls(*stats.unbind(-1))


class DivergenceGrads(NamedTuple):
    grad_divergences: Tensor
    stats: Tensor


class DivergenceOptions(NamedTuple):
    beta: float
    student: Scaling
    teacher: Scaling
    # Without it, the scores are taken for log-probabilities as they are.
    normalize: bool = True


def _jensen_shannon(log_s: Tensor, log_t: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    # The two weights add up to exactly 1, so that equal distributions give exactly 0.
    lesser = log_s.new_full((), min(beta, 1 - beta))
    of_student, of_teacher = (1 - lesser, lesser) if beta < 0.5 else (lesser, 1 - lesser)
    log_s, log_t = log_s.clamp(min=LOG_FLOOR), log_t.clamp(min=LOG_FLOOR)
    pivot = torch.maximum(log_s, log_t).detach()
    log_mix = (of_student * (log_s - pivot).exp() + of_teacher * (log_t - pivot).exp()).log()
    pulls = of_student * log_s.exp() * (log_s - pivot - log_mix)
    return pulls + of_teacher * log_t.exp() * (log_t - pivot - log_mix), pulls


def _terms(log_s: Tensor, log_t: Tensor, options: DivergenceOptions) -> tuple[Tensor, Tensor]:
    """Each class's term of the divergence, and its pull: s times its slope."""
    if 0 < options.beta < 1:
        return _jensen_shannon(log_s, log_t, options.beta)
    log_p, log_q = (log_s, log_t) if options.beta else (log_t, log_s)
    p, q = log_p.exp(), log_q.exp()
    terms = p * torch.where(p == 0, 0, log_p - log_q)
    if not options.normalize:
        return terms, terms + p if options.beta else -p
    # These differences add up to 0, and cancel the rounding errors of the two normalisations.
    return terms + (q - p), terms if options.beta else q - p


def _scores(
    logits: Tensor, teacher_logits: Tensor, kept: Tensor, options: DivergenceOptions
) -> tuple[Tensor, Tensor]:
    wide = compute_dtype(logits, teacher_logits)
    z = options.student.scores(logits.to(wide), kept)
    return z, options.teacher.scores(teacher_logits.detach().to(wide), kept)


def _normalizer(scores: Tensor, normalize: bool) -> tuple[Tensor, Tensor]:
    top = scores.detach().amax(-1)
    if not normalize:
        return torch.zeros_like(top), torch.zeros_like(top)
    # A shard of the vocabulary may be masked whole.
    total = (scores - top.nan_to_num(nan=torch.nan, neginf=0.0)[..., None]).exp().sum(-1)
    return top, at_least(total, 1).log()


def _log_probs(scores: Tensor, top: Tensor, log_total: Tensor) -> Tensor:
    return scores - top[..., None] - log_total[..., None]


def statistics(
    logits: Tensor,
    teacher_logits: Tensor,
    kept: Tensor,
    options: DivergenceOptions,
    whole: Tensor | None = None,
) -> Tensor:
    """`DivergenceStats` as one differentiable tensor.

    For a shard of the classes, `whole` has the normalisers of all of them. The first three columns
    are then this shard's terms.
    """
    z, teacher_z = _scores(logits, teacher_logits, kept, options)
    if whole is None:
        own, teachers = _normalizer(z, options.normalize), _normalizer(teacher_z, options.normalize)
    else:
        given = DivergenceStats.of(whole)
        own, teachers = (given.top, given.log_total), (given.teacher_top, given.teacher_log_total)
    log_s = _log_probs(z, *own)
    terms, pulls = _terms(log_s, _log_probs(teacher_z, *teachers), options)
    center = pulls.sum(-1) if options.normalize else torch.zeros_like(own[0])
    stats = DivergenceStats(terms.sum(-1), center, entropy(log_s.detach()), *own, *teachers)
    return torch.where(kept[..., None], torch.stack(stats, -1), 0)


def logit_gradient(
    logits: Tensor,
    teacher_logits: Tensor,
    kept: Tensor,
    upstream: DivergenceGrads,
    options: DivergenceOptions,
) -> Tensor:
    """The gradient of the student's logits, which may be those of only some classes."""
    stats = DivergenceStats.of(upstream.stats)
    z, teacher_z = _scores(logits, teacher_logits, kept, options)
    log_s = _log_probs(z, stats.top, stats.log_total)
    log_t = _log_probs(teacher_z, stats.teacher_top, stats.teacher_log_total)
    _, pulls = _terms(log_s, log_t, options)
    grad = pulls.sub_(log_s.exp_().mul_(stats.center[..., None]))
    return options.student.backward_(grad.mul_(upstream.grad_divergences[..., None]), logits, kept)


class DivergenceMath:
    """The functions above, on blocks of logits. Kernels override it."""

    # How many values they hold for each class of a token, in the dtype of arithmetic.
    temporaries = 14

    def statistics(
        self,
        stats: Tensor,
        logits: Tensor,
        teacher_logits: Tensor,
        kept: Tensor,
        options: DivergenceOptions,
        whole: Tensor | None = None,
        grad_logits: Tensor | None = None,
    ) -> None:
        """Also writes the gradient of the divergences' sum, if given a place for it."""
        stats.copy_(statistics(logits, teacher_logits, kept, options, whole))
        if grad_logits is not None:
            upstream = DivergenceGrads(stats.new_ones(kept.shape), stats)
            self.gradient(grad_logits, logits, teacher_logits, kept, upstream, options)

    def gradient(
        self,
        grad_logits: Tensor,
        logits: Tensor,
        teacher_logits: Tensor,
        kept: Tensor,
        upstream: DivergenceGrads,
        options: DivergenceOptions,
    ) -> None:
        """`grad_logits` may be `logits` itself."""
        grad_logits.copy_(logit_gradient(logits, teacher_logits, kept, upstream, options))
