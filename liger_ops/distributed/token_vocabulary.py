"""The rows ops of the log-probabilities and the divergence, when ranks hold shards of the classes.

As in `vocabulary.py`, they take and return local tensors, and exchange a few numbers a token.
"""

from typing import Any

import torch
from torch import Tensor

from torch_library_defs.core.signature import Arguments
from torch_library_defs.losses.divergence import allocate_rows, results_of
from torch_library_defs.losses.divergence_math import DivergenceStats
from torch_library_defs.losses.labels import kept_rows
from torch_library_defs.losses.linear import CLASSES
from torch_library_defs.losses.linear_divergence import linear_divergence_rows
from torch_library_defs.losses.linear_log_probs import LogProbCall, linear_log_probs_rows
from torch_library_defs.losses.log_probs_math import TokenStats

from .split import Split
from .vocabulary import first_best, on_own_shard


def _log_mass(own_top: Tensor, log_total: Tensor, top: Tensor) -> Tensor:
    """The log of a shard's sum of `exp(score - top)`. A shard may be empty, or masked with -inf."""
    return torch.where(own_top == -torch.inf, -torch.inf, own_top - top + log_total)


def _shard_log_probs(split: Split, local: Arguments) -> tuple[TokenStats, Tensor]:
    if local["weight"].shape[0] > 0:
        *_, predicted, stats = on_own_shard(linear_log_probs_rows, split, local)
        return TokenStats.of(stats), predicted
    call = LogProbCall(local["x"], local["weight"], local["target"])
    *_, predicted, stats = linear_log_probs_rows.allocate(call)
    zeros = TokenStats.of(stats.zero_())
    lowest = zeros.top - torch.inf
    predicted.fill_(split.arguments["weight"].shape[0])
    return zeros._replace(log_prob=lowest, top=lowest, peak=lowest), predicted


def log_probs(split: Split, local: Arguments) -> tuple[Any, ...]:
    own, predicted = _shard_log_probs(split, local)
    top, peak = split.all_reduce(torch.stack((own.top, own.peak)), "max", CLASSES).unbind()
    log_mass = _log_mass(own.top, own.log_total, top)
    mass = log_mass.exp()
    # Only one shard holds the target. Its score is summed as a distance from the top.
    start = split.start(CLASSES, classes := split.arguments["weight"].shape[0])
    target, count = local["target"].long(), local["weight"].shape[0]
    terms = (
        torch.where((target >= start) & (target < start + count), log_mass + own.log_prob, 0),
        mass * own.miss,
        torch.where(mass == 0, 0, mass * (own.entropy - log_mass)),
        own.mean_score * (count / classes),
        (2 * log_mass + own.log_sum_squares).exp(),
    )
    summed = split.all_reduce(torch.stack(terms), "sum", CLASSES)
    gap, others, spread, mean_score, squares = summed.unbind()
    log_total = (others + gap.expm1()).clamp(min=0).log1p()
    share = (-log_total).exp()
    # A leading target's distance from the top is rounded, but the other classes' share is not.
    log_prob = torch.where(others * share < 0.5, (-others * share).log1p(), gap - log_total)
    log_sum_squares = (squares.log() - 2 * log_total) * bool(local["moments"])
    entropy = log_total + spread * share
    whole = (log_prob, entropy, top, log_total, others * share, peak, mean_score, log_sum_squares)
    kept = kept_rows(target, local["ignore_index"])
    stats = torch.where(kept[..., None], torch.stack(whole, -1), 0)
    predicted = torch.where(kept, first_best(split, own.peak, peak, predicted), -1)
    found = TokenStats.of(stats)
    return found.log_prob.contiguous(), found.entropy.contiguous(), predicted, stats


def _shard_divergence(split: Split, local: Arguments, whole: Tensor | None) -> DivergenceStats:
    if local["weight"].shape[0] > 0:
        found = on_own_shard(linear_divergence_rows, split, local | {"whole": whole})
        return DivergenceStats.of(found[1])
    zeros = DivergenceStats.of(allocate_rows(local["x"], local["teacher_x"])[1].zero_())
    return zeros._replace(top=zeros.top - torch.inf, teacher_top=zeros.top - torch.inf)


def divergence(split: Split, local: Arguments) -> tuple[Any, ...]:
    """A class's term needs both normalisers, so the logits are built twice."""
    own = _shard_divergence(split, local, None)
    own_tops = torch.stack((own.top, own.teacher_top))
    tops = split.all_reduce(own_tops, "max", CLASSES)
    masses = _log_mass(own_tops, torch.stack((own.log_total, own.teacher_log_total)), tops).exp()
    log_totals = split.all_reduce(masses, "sum", CLASSES).log()
    normalizers = (tops[0], log_totals[0], tops[1], log_totals[1])
    sums = (own.divergence, own.center, own.entropy)
    own = _shard_divergence(split, local, torch.stack((*sums, *normalizers), -1))
    summed = split.all_reduce(
        torch.stack((own.divergence, own.center, own.entropy)), "sum", CLASSES
    )
    return results_of(torch.stack((*summed.unbind(), *normalizers), -1))
