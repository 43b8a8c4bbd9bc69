"""fused_linear_cross_entropy: a composite that chooses between three inner ops.

An op's body cannot tell whether gradients are wanted, but a composite can. For a sum or a mean it
calls `linear_cross_entropy_total`, which finds the gradients while it has the logits; backward only
scales them. Otherwise the rows op or the early op of `per_token.py` gives a loss for each token.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core import checks, gradients
from ..core.axes import Axes
from ..core.op import Composite, Op
from ..core.precision import autocast, compute_dtype
from . import cross_entropy, cross_entropy_math, lm_head, per_token
from .cross_entropy_math import BlockMath, RowGrads, RowStats, TotalScales
from .labels import kept_rows
from .linear import (
    DEFAULT_MEMORY_BUDGET,
    LINEAR,
    LINEAR_AXES,
    SKIP_IGNORED,
    check_budget,
    check_linear,
)
from .lm_head import LMHeadCall
from .reduction import Reduction, check_reduction, reduce_rows, total_scales, widened_class_weight
from .rescale import rescaled

NAME = "fused_linear_cross_entropy"

HEAD_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor target, Tensor? bias, Tensor? ce_weight, "
    f"{cross_entropy.ROW_OPTIONS}, float logit_scale, SymInt memory_budget"
)

_WRT = (*LINEAR, "ce_weight")
_AXES = Axes(
    {**LINEAR_AXES, **cross_entropy.PER_TOKEN},
    may_be_plain=("target", "ce_weight", "loss_scale", "z_scale"),
)


def check(call: LMHeadCall) -> None:
    x = call.x
    check_linear(x, call.weight, call.bias)
    if call.ce_weight is not None:
        checks.floating_on_device("ce_weight", call.ce_weight, x)
        checks.shape("ce_weight", call.ce_weight, call.weight.shape[:1], "the rows of weight")
    cross_entropy.check_labels(call.target, "x", x, call.label_smoothing, call.softcap)
    check_budget(call.memory_budget)


def check_values(call: LMHeadCall) -> None:
    checks.indices_in_range("target", call.target, call.options.classes, call.ignore_index)


def allocate_predicted(call: LMHeadCall) -> Tensor | None:
    return call.target.new_empty(call.target.shape, dtype=torch.int64) if call.predict else None


def allocate_gradients(needs: int, upstream: RowGrads, call: LMHeadCall) -> gradients.Gradients:
    return gradients.allocate_needed(needs, call.x, call.weight, call.bias, call.ce_weight)


def _allocate_rows(call: LMHeadCall) -> tuple[Any, ...]:
    return *RowStats.empty(call.target, compute_dtype(call.x)), allocate_predicted(call)


def _rows_reference(call: LMHeadCall) -> tuple[Any, ...]:
    # An ignored token's x may be NaN, which its zero gradient would not keep out of the weight's.
    x = torch.where(kept_rows(call.target, call.ignore_index)[..., None], call.x, 0)
    predicted = None
    with torch.autocast(x.device.type, enabled=False):
        if call.predict:  # Ignored tokens get predictions too.
            predicted = (F.linear(call.x, call.weight, call.bias) * call.logit_scale).argmax(-1)
        logits = F.linear(x, call.weight, call.bias)
    return *cross_entropy_math.statistics(logits, call.target, call.options), predicted


# Returns `RowStats`, then the predictions.
linear_cross_entropy_rows = Op(
    f"linear_cross_entropy_rows({HEAD_ARGUMENTS}, int predict=0, {SKIP_IGNORED})"
    " -> (Tensor, Tensor, Tensor, Tensor?)",
    bind=(LMHeadCall,),
    check=check,
    check_values=check_values,
    allocate=_allocate_rows,
    reference=_rows_reference,
    kernel=partial(lm_head.fill_rows, BlockMath()),
    axes=_AXES._replace(results=("target",) * 4),
    public_name=NAME,
)


def _check_backward(needs: int, upstream: RowGrads, call: LMHeadCall) -> None:
    check(call)
    cross_entropy.check_row_gradients(upstream, call.x)


linear_cross_entropy_rows_backward = Op(
    f"linear_cross_entropy_rows_backward({cross_entropy.ROW_GRADS}, {HEAD_ARGUMENTS}, "
    f"{SKIP_IGNORED}, {per_token.BUILT_LOGITS}) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    bind=("needs", RowGrads, LMHeadCall),
    check=_check_backward,
    allocate=allocate_gradients,
    reference=cross_entropy.differentiate_rows(_rows_reference, _WRT),
    kernel=partial(lm_head.fill_gradients, BlockMath()),
    axes=_AXES._replace(gradients=_WRT),
)
linear_cross_entropy_early = per_token.define_early(
    linear_cross_entropy_rows,
    linear_cross_entropy_rows_backward,
    LMHeadCall,
    (*RowStats._fields, "predicted"),
    _WRT,
)


def _check_total(needs: int, scales: TotalScales, call: LMHeadCall) -> None:
    check(call)
    checks.gradient("loss_scale", scales.loss_scale, (), call.x)
    checks.gradient("z_scale", scales.z_scale, (), call.x)


def _allocate_total(needs: int, scales: TotalScales, call: LMHeadCall) -> tuple[Any, ...]:
    lse = call.target.new_empty(call.target.shape, dtype=compute_dtype(call.x))
    grads = gradients.allocate_needed(needs, call.x, call.weight, call.bias)
    return lse.new_empty(()), lse, allocate_predicted(call), *grads


def _total_reference(needs: int, scales: TotalScales, call: LMHeadCall) -> tuple[Any, ...]:
    losses, lse, _, predicted = _rows_reference(call)
    return scales.total(losses, lse), lse, predicted, None, None, None


# Returns the total, then lse, the predictions, and the total's gradients for x, weight and bias.
linear_cross_entropy_total = Op(
    "linear_cross_entropy_total(int needs, Tensor loss_scale, Tensor z_scale, "
    f"float lse_square_scale, {HEAD_ARGUMENTS}, int predict=0, {SKIP_IGNORED})"
    " -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
    bind=("needs", TotalScales, LMHeadCall),
    check=_check_total,
    check_values=lambda needs, scales, call: check_values(call),
    allocate=_allocate_total,
    reference=_total_reference,
    kernel=partial(lm_head.fill_total, BlockMath()),
    axes=_AXES._replace(results=((), "target", "target"), gradients=LINEAR),
    public_name=NAME,
)
# The arguments whose gradients the forward can find, and those whose gradients it cannot.
_FOUND_IN_FORWARD = linear_cross_entropy_total.positions(LINEAR)
_FOUND_IN_BACKWARD = linear_cross_entropy_total.positions(("ce_weight", "loss_scale", "z_scale"))


def _setup_total(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    _total, lse, predicted, *grads = output
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*(part for part in (lse, predicted, *grads) if part is not None))
    gradients.save_arguments(ctx, (*grads, *inputs))


def _formula_total(ctx: Any, grad: Tensor | None, *_: Any) -> gradients.Gradients:
    if grad is None:
        return gradients.in_positions(ctx, (), ())
    grad_x, grad_weight, grad_bias, *args = gradients.saved_arguments(ctx)
    asked = gradients.as_flags(gradients.needs_of(ctx, _FOUND_IN_FORWARD), len(LINEAR))
    early = list(zip(asked, (grad_x, grad_weight, grad_bias), strict=True))
    all_found = all(found is not None for wanted, found in early if wanted)
    if torch.is_grad_enabled() or not all_found or gradients.needs_of(ctx, _FOUND_IN_BACKWARD):
        positions = _FOUND_IN_FORWARD + _FOUND_IN_BACKWARD
        reference = linear_cross_entropy_total.decomposed
        needs = gradients.needs_of(ctx, positions)
        grads = gradients.differentiate(reference, args, positions, needs, (grad,))
        return gradients.in_positions(ctx, positions, grads)
    grads = tuple(rescaled(found, grad) if wanted else None for wanted, found in early)
    return gradients.in_positions(ctx, _FOUND_IN_FORWARD, grads)


linear_cross_entropy_total.register_autograd(_formula_total, setup_context=_setup_total)


class LMHeadResults(NamedTuple):
    loss: Tensor
    # Each token's log-sum-exp, which is 0 where the token is ignored.
    lse: Tensor
    predicted: Tensor | None


def _evaluate(call: LMHeadCall, reduce_args: Reduction) -> LMHeadResults:
    x, weight, bias = autocast(call.x), autocast(call.weight), autocast(call.bias)
    ce_weight = widened_class_weight(call.ce_weight, x)
    call = call._replace(x=x, weight=weight, bias=bias, ce_weight=ce_weight)
    rows, total, named = linear_cross_entropy_rows, linear_cross_entropy_total, call._asdict()
    is_summed, trains_classes = reduce_args.reduction != "none", per_token.is_trained(ce_weight)
    # A token's own z-loss is added outside the op, where forward cannot find its gradient.
    first_only = not trains_classes and (is_summed or not reduce_args.lse_square_scale)
    needs = per_token.early_needs(x, weight, bias, is_summed, first_only)
    if not (is_summed and needs):
        losses, lse, _, predicted, _ = per_token.evaluate(
            rows, linear_cross_entropy_early, call, needs
        )
        loss = reduce_rows(losses, lse, call.target, ce_weight, call.ignore_index, *reduce_args)
        return LMHeadResults(loss, lse, predicted)
    if ce_weight is not None:
        # The scales index the class weights, before the inner op could check them.
        rows.checked(rows.in_order(named))
    scales = total_scales(reduce_args, call.target, ce_weight, call.ignore_index, compute_dtype(x))
    loss, lse, predicted, *_ = total(*total.in_order({**named, **scales._asdict(), "needs": needs}))
    return LMHeadResults(loss, lse, predicted)


fused_linear_cross_entropy = Composite(
    f"{NAME}(Tensor x, Tensor weight, Tensor target, Tensor? bias=None, Tensor? ce_weight=None, "
    'SymInt ignore_index=-100, str reduction="mean", float label_smoothing=0.0, '
    "float? softcap=None, float lse_square_scale=0.0, float logit_scale=1.0, "
    f"SymInt memory_budget={DEFAULT_MEMORY_BUDGET}, {SKIP_IGNORED}) -> Tensor",
    bind=(LMHeadCall, Reduction),
    # The inner ops check the rest, after autocast has cast the dtypes.
    check=lambda call, reduce_args: check_reduction(reduce_args),
    body=lambda call, reduce_args: _evaluate(call, reduce_args).loss,
)


def loss_lse_and_predictions(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ce_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    lse_square_scale: float = 0.0,
    logit_scale: float = 1.0,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    predict: bool = False,
    skip_ignored: bool = False,
) -> LMHeadResults:
    """`fused_linear_cross_entropy` with its by-products. `predict` adds the likeliest classes."""
    tensors = (x, weight, target, bias, ce_weight)
    options = (ignore_index, reduction, label_smoothing, softcap, lse_square_scale, logit_scale)
    call, reduce_args = fused_linear_cross_entropy.checked(
        (*tensors, *options, memory_budget, skip_ignored)
    )
    return _evaluate(call._replace(predict=int(predict)), reduce_args)
