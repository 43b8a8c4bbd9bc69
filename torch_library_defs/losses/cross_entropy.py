"""cross_entropy: a composite front over `cross_entropy_rows`, which keeps each row's log-sum-exp.

The front adds the z-loss and reduces, in plain PyTorch ops.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core import checks, gradients, sharded
from ..core.op import Composite, Op
from ..core.precision import compute_dtype
from . import softmax_rows
from .labels import kept_rows
from .softmax_rows import LossOptions, RowStats

ROW_OPTIONS = "SymInt ignore_index, float label_smoothing, float? softcap"
ROW_GRADS = "Tensor grad_losses, Tensor? grad_lse, int needs, Tensor lse, Tensor lse_low"


def check_labels(
    target: Tensor, rows_name: str, rows: Tensor, label_smoothing: float, softcap: float | None
) -> None:
    checks.indices("target", target, rows)
    checks.shape("target", target, rows.shape[:-1], f"the leading dimensions of {rows_name}")
    if not 0 <= label_smoothing <= 1:
        checks.reject("label_smoothing", "lie in [0, 1]", label_smoothing)
    if softcap is not None and not 0 < softcap < float("inf"):
        checks.reject("softcap", "be positive and finite, or None", softcap)


def check_reduction(reduction: str, lse_square_scale: float) -> None:
    checks.one_of("reduction", reduction, ("none", "sum", "mean"))
    checks.not_negative("lse_square_scale", lse_square_scale)


def check_row_gradients(
    anchor: Tensor, grad_losses: Tensor, grad_lse: Tensor | None, lse: Tensor, lse_low: Tensor
) -> None:
    named = {"grad_losses": grad_losses, "grad_lse": grad_lse, "lse": lse, "lse_low": lse_low}
    for name, tensor in named.items():
        checks.gradient(name, tensor, anchor.shape[:-1], anchor)


def widened_class_weight(weight: Tensor | None, rows: Tensor) -> Tensor | None:
    """Its gradient in a mean is two terms that cancel, which must meet before any rounding."""
    if weight is None or not weight.requires_grad:
        return weight
    return weight.to(compute_dtype(weight, rows))


def reduction_scales(
    target: Tensor,
    class_weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """What the sums of the losses and of the z-losses are multiplied by."""
    if reduction == "sum":
        one = target.new_ones((), dtype=dtype)
        return one, one
    kept = kept_rows(target, ignore_index)
    per_row = kept.sum(dtype=dtype).clamp(min=1).reciprocal()
    if class_weight is None:
        return per_row, per_row
    # Clamped so that a target out of range is reported by the loss itself.
    safe = target.clamp(0, class_weight.shape[0] - 1)
    if sharded.is_sharded(target) or sharded.is_sharded(class_weight):
        total = sharded.kept_weight(class_weight.to(dtype), safe, kept)
    else:
        total = torch.where(kept, softmax_rows.pick(class_weight.to(dtype), safe), 0).sum()
    return torch.where(total == 0, torch.inf, total).reciprocal(), per_row


def scaled_total(
    losses: Tensor, lse: Tensor, scales: tuple[Tensor, Tensor], lse_square_scale: float
) -> Tensor:
    total = losses.sum() * scales[0]
    if lse_square_scale:
        total = total + lse.square().sum() * (lse_square_scale * scales[1])
    return total


def reduce_rows(
    losses: Tensor,
    lse: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    lse_square_scale: float,
) -> Tensor:
    if reduction == "none":
        return losses + lse_square_scale * lse.square() if lse_square_scale else losses
    scales = reduction_scales(target, class_weight, ignore_index, reduction, losses.dtype)
    total = scaled_total(losses, lse, scales, lse_square_scale)
    return sharded.replicated(total) if sharded.is_sharded(total) else total


def register_row_formula(forward: Op, backward: Op, positions: tuple[int, ...]) -> None:
    """For an op whose results begin with `RowStats`, and whose backward takes `ROW_GRADS`."""
    passed_on = [forward.argument_names.index(name) for name in backward.argument_names[5:]]

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(output[2])
        gradients.save_arguments(ctx, (*output[1:3], *(inputs[at] for at in passed_on)))

    def formula(ctx: Any, grad_losses: Any, grad_lse: Any, *_: Any) -> gradients.Gradients:
        saved = gradients.saved_arguments(ctx)
        if grad_losses is None:
            grad_losses = torch.zeros_like(saved[0])
        needs = gradients.needs_of(ctx, positions)
        found = gradients.call_backward(backward, grad_losses, grad_lse, needs, *saved)
        return gradients.in_positions(ctx, positions, found)

    forward.register_autograd(formula, setup_context=setup_context)


def differentiate_rows(
    reference: Callable[..., Any], positions: tuple[int, ...]
) -> Callable[..., gradients.Gradients]:
    def backward(
        grad_losses: Tensor, grad_lse: Tensor | None, needs: int, lse: Any, lse_low: Any, *args: Any
    ) -> gradients.Gradients:
        return gradients.differentiate(reference, args, positions, needs, (grad_losses, grad_lse))

    return backward


def check_rows(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    softcap: float | None,
) -> None:
    checks.rows("logits", logits)
    if logits.shape[-1] == 0:
        checks.reject("logits", "have at least one class", logits.shape)
    checks.per_channel("weight", weight, "logits", logits)
    check_labels(target, "logits", logits, label_smoothing, softcap)


def _check_values(logits: Tensor, target: Tensor, weight: Any, ignore_index: int, *_: Any) -> None:
    checks.indices_in_range("target", target, logits.shape[-1], ignore_index)


def _allocate_rows(logits: Tensor, target: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(RowStats.empty(target, compute_dtype(logits)))


def rows_reference(logits: Tensor, target: Tensor, *options: Any) -> tuple[Tensor, ...]:
    return tuple(softmax_rows.statistics(logits, target, LossOptions(logits.shape[-1], *options)))


_ROW_ARGUMENTS = f"Tensor logits, Tensor target, Tensor? weight, {ROW_OPTIONS}"

cross_entropy_rows = Op(
    f"cross_entropy_rows({_ROW_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    check=check_rows,
    check_values=_check_values,
    allocate=_allocate_rows,
    reference=rows_reference,
    public_name="cross_entropy",
)


def _check_backward(
    grad_losses: Tensor, grad_lse: Any, needs: int, lse: Tensor, lse_low: Tensor, *args: Any
) -> None:
    check_rows(*args)
    check_row_gradients(args[0], grad_losses, grad_lse, lse, lse_low)


def _allocate_backward(*args: Any) -> gradients.Gradients:
    _, _, needs, _, _, logits, _, weight, *_ = args
    return gradients.allocate_needed(needs, logits, weight)


cross_entropy_rows_backward = Op(
    f"cross_entropy_rows_backward({ROW_GRADS}, {_ROW_ARGUMENTS}) -> (Tensor?, Tensor?)",
    check=_check_backward,
    allocate=_allocate_backward,
    reference=differentiate_rows(rows_reference, (0, 2)),
)
register_row_formula(cross_entropy_rows, cross_entropy_rows_backward, (0, 2))


def check(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    softcap: float | None,
    lse_square_scale: float,
) -> None:
    check_rows(logits, target, weight, ignore_index, label_smoothing, softcap)
    check_reduction(reduction, lse_square_scale)


def loss_and_lse(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    softcap: float | None,
    lse_square_scale: float,
) -> tuple[Tensor, Tensor]:
    weight = widened_class_weight(weight, logits)
    losses, lse, _ = cross_entropy_rows(
        logits, target, weight, ignore_index, label_smoothing, softcap
    )
    return reduce_rows(losses, lse, target, weight, ignore_index, reduction, lse_square_scale), lse


cross_entropy = Composite(
    "cross_entropy(Tensor logits, Tensor target, Tensor? weight=None, SymInt ignore_index=-100, "
    'str reduction="mean", float label_smoothing=0.0, float? softcap=None, '
    "float lse_square_scale=0.0) -> Tensor",
    check=check,
    body=lambda *args: loss_and_lse(*args)[0],
)
