"""Losses. They come back in fp32, or in fp64 for fp64 inputs; a mean over no kept rows is 0."""

from typing import Literal

from torch import Tensor

import torch_library_defs as defs
from torch_library_defs.losses.linear import DEFAULT_MEMORY_BUDGET

Reduction = Literal["none", "sum", "mean"]


def tvd(
    p: Tensor,
    q: Tensor,
    shift_labels: Tensor | None = None,
    reduction: Literal["none", "sum", "batchmean", "mean"] = "batchmean",
    ignore_index: int = -100,
) -> Tensor:
    """The total variation distance `abs(p - q) / 2` of `[N, V]` inputs.

    Args:
        shift_labels: `[N]`. Rows whose label is `ignore_index` count for nothing.
        reduction: "batchmean" divides the sum by the kept rows, and "mean" by V times as many.
    """
    return defs.tvd.tvd(p, q, shift_labels, reduction, ignore_index)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    lse_square_scale: float = 0.0,
) -> Tensor:
    """`F.cross_entropy` on upcast logits `[..., V]`, classes last, and class indices `[...]`.

    Args:
        softcap: replaces the logits z by `softcap * tanh(z / softcap)` first.
        lse_square_scale: adds this times the square of each kept row's log-sum-exp (the z-loss).
            Class weights do not apply to it: its mean is over the number of kept rows.
    """
    return defs.cross_entropy.cross_entropy(
        logits, target, weight, ignore_index, reduction, label_smoothing, softcap, lse_square_scale
    )


def fused_linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ce_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    lse_square_scale: float = 0.0,
    logit_scale: float = 1.0,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    skip_ignored: bool = False,
) -> Tensor:
    """`cross_entropy(logit_scale * F.linear(x, weight, bias), target)` without all the logits.

    Under autocast, x, weight and bias are cast as `F.linear` casts them.

    Args:
        x: `[..., H]`, with `weight` `[V, H]` and `target` `[...]`.
        ce_weight: the class weights of `cross_entropy`.
        memory_budget: bytes of working memory, whatever the number of tokens. One token's logits
            are the least that is used.
        skip_ignored: spends no product on ignored tokens, but waits for the device to count them.
            While a CUDA graph is being captured, it does the full work instead.
    """
    return defs.linear_cross_entropy.fused_linear_cross_entropy(
        x,
        weight,
        target,
        bias,
        ce_weight,
        ignore_index,
        reduction,
        label_smoothing,
        softcap,
        lse_square_scale,
        logit_scale,
        memory_budget,
        skip_ignored,
    )


def fused_linear_log_probs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    skip_ignored: bool = False,
    trains_entropy: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's log-probability of its target, its entropy and its likeliest class.

    The distribution is `softmax(cap(logit_scale * F.linear(x, weight, bias)) / temperature)`. The
    first two results are differentiable. An ignored token gives 0, 0 and -1. The other arguments
    are as in `fused_linear_cross_entropy`.

    Args:
        trains_entropy: says that the entropy will get a gradient, which spares a frozen head one or
            two products. The gradients are right either way.
    """
    options = (ignore_index, logit_scale, softcap, temperature, memory_budget, skip_ignored)
    return defs.linear_log_probs.fused_linear_log_probs(
        x, weight, target, bias, *options, trains_entropy
    )


def divergence(
    logits: Tensor,
    teacher_logits: Tensor,
    target: Tensor | None = None,
    beta: float = 0.5,
    temperature: float = 1.0,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
) -> Tensor:
    """`beta * KL(t || m) + (1 - beta) * KL(s || m)`, with `m = (1 - beta) * s + beta * t`.

    s and t are `softmax(cap(scale * logits) / temperature)` of the student's and the teacher's
    logits `[..., V]`. The teacher gets no gradient, and there is no factor of `temperature ** 2`.

    Args:
        target: `[...]`. It only marks the tokens to ignore.
        beta: 0 gives `KL(t || s)`, and 1 gives `KL(s || t)`.
        reduction: "mean" divides the sum by the number of kept tokens.
    """
    options = (target, beta, temperature, reduction, ignore_index)
    scalings = (logit_scale, teacher_logit_scale, softcap, teacher_softcap)
    return defs.divergence.divergence(logits, teacher_logits, *options, *scalings)


def fused_linear_divergence(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor | None,
    target: Tensor | None = None,
    beta: float = 0.5,
    temperature: float = 1.0,
    reduction: Reduction = "mean",
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    skip_ignored: bool = False,
) -> Tensor:
    """`divergence` of a student's linear head from a teacher's, without all the logits of either.

    Args:
        teacher_x: may be of another width than x. With no `teacher_weight`, it holds the logits.
        memory_budget, skip_ignored: as in `fused_linear_cross_entropy`.
    """
    options = (target, beta, temperature, reduction, bias, teacher_bias, ignore_index)
    scalings = (logit_scale, teacher_logit_scale, softcap, teacher_softcap)
    return defs.linear_divergence.fused_linear_divergence(
        x, weight, teacher_x, teacher_weight, *options, *scalings, memory_budget, skip_ignored
    )
