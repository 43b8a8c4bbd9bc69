"""liger-kernel's KL and Jensen-Shannon divergences, of log-probabilities or of a linear head.

Its plain forms do not normalise their inputs, so they run `divergence` without its softmax.
"""

from typing import Any

import torch
from torch import Tensor, nn

from torch_library_defs.core.precision import compute_dtype
from torch_library_defs.losses import divergence

from .. import functional as ops
from .options import check_accum_dtype, check_legacy_reduction, require_triton

# A guard against log(0), which the ops do not need. Only a larger one changes the result.
_GUARD = 1e-10


def _of_log_probs(
    log_s: Tensor, log_t: Tensor, labels: Tensor | None, beta: float, ignore_index: int, how: str
) -> Tensor:
    call = divergence.LogitsCall(log_s, log_t, labels, beta, ignore_index, normalize=0)
    return divergence.evaluate(call, 1.0, how)


def _widened(probs: Tensor) -> Tensor:
    return probs.detach().to(compute_dtype(probs))


def _raised_to_eps(probs: Tensor, eps: float) -> Any:
    """What each row's KL divergence gains if the logarithm sees no probability below `eps`."""
    return torch.xlogy(probs, (eps / probs).clamp(min=1)).sum(-1) if eps > _GUARD else 0


def _check_reduction(reduction: str, choices: tuple[str, ...]) -> None:
    if reduction not in choices:
        raise ValueError(f"reduction must be one of {choices}, got {reduction!r}")


def _kl_div(
    y_pred: Tensor,
    y_true: Tensor,
    reduction: str = "batchmean",
    log_target: bool = False,
    eps: float = _GUARD,
) -> Tensor:
    _check_reduction(reduction, ("none", "sum", "batchmean", "mean"))
    if reduction == "none":
        given = _widened(y_true)
        probs, log_probs = (
            (given.exp(), given) if log_target else (given, given.clamp(min=eps).log())
        )
        return torch.where(probs == 0, 0, probs * (log_probs - y_pred))
    log_t = y_true if log_target else _widened(y_true).log()
    rows = _of_log_probs(y_pred, log_t, None, 0.0, -100, "none")
    if not log_target and eps > _GUARD:
        rows = rows + _raised_to_eps(_widened(y_true), eps)
    count = {"sum": 1, "batchmean": y_pred.shape[0], "mean": y_pred.numel()}[reduction]
    return rows.sum() / max(count, 1)


def liger_kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool = True,
    reduce: bool = True,
    reduction: str = "mean",
    log_target: bool = False,
    eps: float = _GUARD,
) -> Tensor:
    # True is the default here, and so says nothing.
    check_legacy_reduction(None if size_average else False, None if reduce else False, reduction)
    return _kl_div(input, target, reduction, log_target, eps)


class LigerKLDivLossFunction:
    apply = staticmethod(_kl_div)


class LigerKLDIVLoss(nn.KLDivLoss):
    def __init__(self, eps: float = _GUARD, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.eps = eps

    def forward(self, y_pred: Tensor, y_true: Tensor) -> Tensor:
        return _kl_div(y_pred, y_true, self.reduction, self.log_target, self.eps)


def liger_jsd(
    input: Tensor,
    target: Tensor,
    shift_labels: Tensor | None = None,
    beta: float = 0.5,
    ignore_index: int = -100,
) -> Tensor:
    return _of_log_probs(input, target, shift_labels, beta, ignore_index, "mean")


class LigerJSDFunction:
    @staticmethod
    def apply(
        _input: Tensor,
        target: Tensor,
        shift_labels: Tensor | None = None,
        beta: float = 0.5,
        ignore_index: int = -100,
        jsd_impl: str | None = None,
        jsd_mode: str | None = None,
    ) -> Tensor:
        require_triton(jsd_impl=jsd_impl, jsd_mode=jsd_mode)
        return liger_jsd(_input, target, shift_labels, beta, ignore_index)


class LigerJSD(nn.Module):
    def __init__(self, beta: float = 0.5, ignore_index: int = -100) -> None:
        super().__init__()
        self.beta, self.ignore_index = beta, ignore_index

    def forward(self, log_q: Tensor, log_p: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return liger_jsd(log_q, log_p, shift_labels, self.beta, self.ignore_index)


def liger_fused_linear_jsd(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    shift_labels: Tensor | None = None,
    jsd_beta: float = 0.5,
    ignore_index: int = -100,
    temperature: float = 1.0,
    accum_dtype: torch.dtype | None = None,
) -> Tensor:
    check_accum_dtype(accum_dtype, student_weight)
    heads = (student_input, student_weight, teacher_input, teacher_weight)
    return ops.fused_linear_divergence(
        *heads, shift_labels, jsd_beta, temperature, ignore_index=ignore_index
    )


class LigerFusedLinearJSDFunction:
    @staticmethod
    def apply(
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None = None,
        jsd_beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None,
        jsd_impl: str | None = None,
        jsd_mode: str | None = None,
    ) -> Tensor:
        require_triton(jsd_impl=jsd_impl, jsd_mode=jsd_mode)
        heads = (student_input, student_weight, teacher_input, teacher_weight)
        options = (jsd_beta, ignore_index, temperature, accum_dtype)
        return liger_fused_linear_jsd(*heads, shift_labels, *options)


class LigerFusedLinearJSD(nn.Module):
    def __init__(
        self,
        jsd_beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.jsd_beta, self.ignore_index = jsd_beta, ignore_index
        self.temperature, self.accum_dtype = temperature, accum_dtype

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None,
    ) -> Tensor:
        heads = (student_input, student_weight, teacher_input, teacher_weight)
        options = (self.jsd_beta, self.ignore_index, self.temperature, self.accum_dtype)
        return liger_fused_linear_jsd(*heads, shift_labels, *options)


def liger_fused_linear_kl_div(
    student_input: Tensor,
    student_weight: Tensor,
    target: Tensor,
    shift_labels: Tensor | None = None,
    reduction: str = "batchmean",
    ignore_index: int = -100,
    temperature: float = 1.0,
    eps: float = _GUARD,
    accum_dtype: torch.dtype | None = None,
) -> Tensor:
    """`target` holds probabilities. A row may add up to less than 1, as a top-k list does."""
    _check_reduction(reduction, ("sum", "batchmean", "mean"))
    check_accum_dtype(accum_dtype, student_weight)
    probs = _widened(target)
    kept = probs.new_ones(probs.shape[:-1], dtype=torch.bool)
    if shift_labels is not None:
        kept = shift_labels != ignore_index
    mass = torch.where(kept, probs.sum(-1), 0)
    # The temperature is the student's alone, so the teacher's scale undoes it.
    rows = ops.fused_linear_divergence(
        *(student_input, student_weight, probs.log(), None, torch.where(mass == 0, -100, 0)),
        beta=0.0,
        temperature=temperature,
        reduction="none",
        teacher_logit_scale=temperature,
    )
    rows = mass * rows + torch.xlogy(mass, mass) + _raised_to_eps(probs, eps)
    count = kept.sum().clamp(min=1) * (probs.shape[-1] if reduction == "mean" else 1)
    return torch.where(kept, rows, 0).sum() / (1 if reduction == "sum" else count)


class LigerFusedLinearKLDivFunction:
    apply = staticmethod(liger_fused_linear_kl_div)


class LigerFusedLinearKLDivLoss(nn.Module):
    def __init__(
        self,
        reduction: str = "batchmean",
        ignore_index: int = -100,
        temperature: float = 1.0,
        eps: float = _GUARD,
        accum_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.reduction, self.ignore_index = reduction, ignore_index
        self.temperature, self.eps, self.accum_dtype = temperature, eps, accum_dtype

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        target: Tensor,
        shift_labels: Tensor | None = None,
    ) -> Tensor:
        options = (self.reduction, self.ignore_index, self.temperature, self.eps, self.accum_dtype)
        return liger_fused_linear_kl_div(
            student_input, student_weight, target, shift_labels, *options
        )
