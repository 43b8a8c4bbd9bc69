"""fused_linear_cross_entropy: a composite front over two inner ops.

An op's body cannot tell whether gradients are wanted, and the front can. For a sum or a mean it
calls `linear_cross_entropy_total`, which finds the gradients while it has the logits; backward only
scales them. Otherwise `linear_cross_entropy_rows` gives a loss for each token, and its backward
builds the logits again.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from ..core import checks, gradients
from ..core.op import Composite, Op
from ..core.precision import autocast, compute_dtype
from . import cross_entropy as loss
from . import softmax_rows
from .chunked_head import ChunkedHead, HeadGrads
from .rescale import rescale
from .skip_ignored import on_scored_tokens
from .softmax_rows import LossOptions, RowGrads, RowMath, RowStats

NAME = "fused_linear_cross_entropy"
DEFAULT_MEMORY_BUDGET = 2**30

HEAD_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor target, Tensor? bias, Tensor? ce_weight, "
    f"{loss.ROW_OPTIONS}, float logit_scale, SymInt memory_budget"
)
SKIP_IGNORED = "bool skip_ignored=False"
_WRT = (0, 1, 3, 4)


def check_head(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    ce_weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    softcap: float | None,
    logit_scale: float,
    memory_budget: int,
    *flags: int,
) -> None:
    checks.rows("x", x)
    checks.companion("weight", weight, x)
    if weight.dim() != 2 or weight.shape[1] != x.shape[-1] or weight.shape[0] == 0:
        checks.reject("weight", f"have shape [V, {x.shape[-1]}] with V > 0", weight.shape)
    for name, tensor in (("bias", bias), ("ce_weight", ce_weight)):
        if tensor is not None:
            checks.companion(name, tensor, x)
            checks.shape(name, tensor, weight.shape[:1], "the rows of weight")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.dtype is not x.dtype:
            checks.reject(name, f"be {x.dtype} like x, outside autocast", tensor.dtype, TypeError)
    loss.check_labels(target, "x", x, label_smoothing, softcap)
    if memory_budget <= 0:
        checks.reject("memory_budget", "be a positive number of bytes", memory_budget)


def _check_values(x: Tensor, weight: Tensor, target: Tensor, *options: Any) -> None:
    checks.indices_in_range("target", target, weight.shape[0], options[2])


def _head(
    math: RowMath, x: Tensor, weight: Tensor, target: Tensor, bias: Any, *options: Any
) -> ChunkedHead:
    loss_options = LossOptions(weight.shape[0], *options[:5])
    return ChunkedHead(math, x, weight, target, bias, loss_options, options[5])


def _allocate_rows(x: Tensor, weight: Tensor, target: Tensor, *options: Any) -> tuple[Any, ...]:
    predicted = target.new_empty(target.shape, dtype=torch.int64) if options[7] else None
    return *RowStats.empty(target, compute_dtype(x)), predicted


def _rows_reference(
    x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, *options: Any
) -> tuple[Any, ...]:
    loss_options, predict = LossOptions(weight.shape[0], *options[:5]), any(options[6:7])
    with torch.autocast(x.device.type, enabled=False):
        logits = F.linear(x, weight, bias)
    predicted = (logits * loss_options.logit_scale).argmax(-1) if predict else None
    return *softmax_rows.statistics(logits, target, loss_options), predicted


def rows_kernel(math: RowMath, results: tuple[Any, ...], *args: Any) -> None:
    def sweep(results: tuple[Any, ...], *args: Any) -> None:
        _head(math, *args).statistics(RowStats(*results[:3]), results[3])

    on_scored_tokens(sweep, linear_cross_entropy_rows, results, args, per_token=(0, 1, 2))


linear_cross_entropy_rows = Op(
    f"linear_cross_entropy_rows({HEAD_ARGUMENTS}, int predict=0, {SKIP_IGNORED})"
    " -> (Tensor, Tensor, Tensor, Tensor?)",
    check=check_head,
    check_values=_check_values,
    allocate=_allocate_rows,
    reference=_rows_reference,
    kernel=partial(rows_kernel, RowMath()),
    public_name=NAME,
)


def _check_backward(
    grad_losses: Tensor, grad_lse: Any, needs: int, lse: Tensor, lse_low: Tensor, *args: Any
) -> None:
    check_head(*args)
    loss.check_row_gradients(args[0], grad_losses, grad_lse, lse, lse_low)


def _allocate_backward(*args: Any) -> gradients.Gradients:
    return gradients.allocate_needed(args[2], *(args[5 + at] for at in _WRT))


def rows_backward_kernel(math: RowMath, results: gradients.Gradients, *args: Any) -> None:
    def sweep(results: gradients.Gradients, *args: Any) -> None:
        grad_losses, grad_lse, _, lse, lse_low, *head_args = args
        _head(math, *head_args).gradients(results, RowGrads(grad_losses, grad_lse, lse, lse_low))

    on_scored_tokens(sweep, linear_cross_entropy_rows_backward, results, args, per_token=(0,))


linear_cross_entropy_rows_backward = Op(
    f"linear_cross_entropy_rows_backward({loss.ROW_GRADS}, {HEAD_ARGUMENTS}, {SKIP_IGNORED})"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    check=_check_backward,
    allocate=_allocate_backward,
    reference=loss.differentiate_rows(lambda *args: _rows_reference(*args[:-1]), _WRT),
    kernel=partial(rows_backward_kernel, RowMath()),
)
loss.register_row_formula(linear_cross_entropy_rows, linear_cross_entropy_rows_backward, _WRT)


def _check_total(needs: int, loss_scale: Tensor, z_scale: Tensor, _: float, *args: Any) -> None:
    check_head(*args)
    for name, scale in (("loss_scale", loss_scale), ("z_scale", z_scale)):
        checks.gradient(name, scale, (), args[0])


def _allocate_total(needs: int, *args: Any) -> tuple[Any, ...]:
    x, weight, _, bias = args[3:7]
    _, lse, _, predicted = _allocate_rows(*args[3:])
    return lse.new_empty(()), lse, predicted, *gradients.allocate_needed(needs, x, weight, bias)


def _total_reference(
    needs: int, loss_scale: Tensor, z_scale: Tensor, lse_square_scale: float, *args: Any
) -> tuple[Any, ...]:
    losses, lse, _, predicted = _rows_reference(*args)
    total = loss.scaled_total(losses, lse, (loss_scale, z_scale), lse_square_scale)
    return total, lse, predicted, None, None, None


def _sweep_total(math: RowMath, results: tuple[Any, ...], *args: Any) -> None:
    total, lse, predicted, *grads = results
    _, loss_scale, z_scale, lse_square_scale, *head_args = args
    stats, scales = (
        RowStats(torch.empty_like(lse), lse, torch.empty_like(lse)),
        (loss_scale, z_scale),
    )
    _head(math, *head_args).statistics_and_gradients(
        stats, predicted, HeadGrads(*grads), scales, lse_square_scale
    )
    total.copy_(loss.scaled_total(stats.losses, lse, scales, lse_square_scale))


def total_kernel(math: RowMath, results: tuple[Any, ...], *args: Any) -> None:
    sweep = partial(_sweep_total, math)
    on_scored_tokens(sweep, linear_cross_entropy_total, results, args, per_token=(1, 3))


# Returns the total, then lse, the predictions, and the total's gradients for x, weight and bias.
linear_cross_entropy_total = Op(
    "linear_cross_entropy_total(int needs, Tensor loss_scale, Tensor z_scale, "
    f"float lse_square_scale, {HEAD_ARGUMENTS}, int predict=0, {SKIP_IGNORED})"
    " -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
    check=_check_total,
    check_values=lambda *args: _check_values(*args[4:]),
    allocate=_allocate_total,
    reference=_total_reference,
    kernel=partial(total_kernel, RowMath()),
    public_name=NAME,
)


def _setup_total(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*(result for result in output[1:] if result is not None))
    gradients.save_arguments(ctx, (*output[3:], *inputs))


def _formula_total(ctx: Any, grad: Tensor | None, *_: Any) -> gradients.Gradients:
    positions = (*(4 + at for at in _WRT), 1, 2)
    if grad is None:
        return gradients.in_positions(ctx, (), ())
    saved, needs = gradients.saved_arguments(ctx), gradients.needs_of(ctx, positions)
    ready, args = saved[:3], saved[3:]
    if torch.is_grad_enabled() or needs & ~(args[0] & 0b111):
        found = gradients.differentiate(_total_reference, args, positions, needs, (grad,))
        return gradients.in_positions(ctx, positions, found)
    # Inductor scales in place, or fuses the product into whatever reads it.
    scaled = rescale.reference if is_fake(grad) else rescale
    found = tuple(scaled(ready[bit], grad) if needs >> bit & 1 else None for bit in range(3))
    return gradients.in_positions(ctx, positions[:3], found)


linear_cross_entropy_total.register_autograd(_formula_total, setup_context=_setup_total)


def loss_lse_and_predictions(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    ce_weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    softcap: float | None,
    lse_square_scale: float,
    logit_scale: float,
    memory_budget: int,
    predict: bool = False,
    skip_ignored: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    x, weight, bias = autocast(x), autocast(weight), autocast(bias)
    ce_weight = loss.widened_class_weight(ce_weight, x)
    head = (x, weight, target, bias, ce_weight, ignore_index, label_smoothing, softcap)
    args = (*head, logit_scale, memory_budget, int(predict), skip_ignored)
    needs = sum(
        1 << bit
        for bit, tensor in enumerate((x, weight, bias, ce_weight))
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled()
    )
    # fp16 gradients would underflow before the loss scale, which comes with backward, is known.
    # Under vmap, requires_grad does not tell.
    too_early = x.dtype is torch.float16 or torch._C._are_functorch_transforms_active()
    if reduction == "none" or not 0 < needs <= 0b111 or too_early:
        losses, lse, _, predicted = linear_cross_entropy_rows(*args)
        reduced = loss.reduce_rows(
            losses, lse, target, ce_weight, ignore_index, reduction, lse_square_scale
        )
        return reduced, lse, predicted
    # The scales read the target and the class weights before the inner op has checked them.
    linear_cross_entropy_rows.checked(args)
    scales = loss.reduction_scales(target, ce_weight, ignore_index, reduction, compute_dtype(x))
    total, lse, predicted, *_ = linear_cross_entropy_total(needs, *scales, lse_square_scale, *args)
    return total, lse, predicted


def _loss(*args: Any) -> Tensor:
    *head, skip_ignored = args
    return partial(loss_lse_and_predictions, skip_ignored=skip_ignored)(*head)[0]


fused_linear_cross_entropy = Composite(
    f"{NAME}(Tensor x, Tensor weight, Tensor target, Tensor? bias=None, Tensor? ce_weight=None, "
    'SymInt ignore_index=-100, str reduction="mean", float label_smoothing=0.0, '
    "float? softcap=None, float lse_square_scale=0.0, float logit_scale=1.0, "
    f"SymInt memory_budget={DEFAULT_MEMORY_BUDGET}, {SKIP_IGNORED}) -> Tensor",
    # The inner ops check the rest, after autocast has had its say on the dtypes.
    check=lambda *args: loss.check_reduction(args[6], args[9]),
    body=_loss,
)
