"""liger-kernel's fused linear cross entropy."""

from functools import partial

import torch
from torch import Tensor

from torch_library_defs.losses.linear_cross_entropy import (
    LMHeadResults,
    fused_linear_cross_entropy,
    loss_lse_and_predictions,
)
from torch_library_defs.losses.reduction import reduce_rows

from .. import functional as ops
from .cross_entropy import LossModule, flat_target
from .options import check_accum_dtype, require_triton
from .reports import CrossEntropyOutput, Request, Results, loss_or_output, reports


def _scaled_by_probability(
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
    predict: bool,
) -> LMHeadResults:
    """`loss_lse_and_predictions`, with each token weighted by its target's detached probability."""
    per_token = partial(
        loss_lse_and_predictions,
        *(x, weight, target, bias),
        ignore_index=ignore_index,
        reduction="none",
        softcap=softcap,
    )
    losses, lse, predicted = per_token(ce_weight, label_smoothing=label_smoothing, predict=predict)
    nll = losses.detach()
    if ce_weight is not None or label_smoothing:
        with torch.no_grad():
            nll = per_token().loss
    # The z-loss squares lse, so lse takes the root of the probability.
    losses, lse = losses * (-nll).exp(), lse * (-0.5 * nll).exp()
    loss = reduce_rows(losses, lse, target, ce_weight, ignore_index, reduction, lse_square_scale)
    return LMHeadResults(loss, lse, predicted)


class LigerFusedLinearCrossEntropyFunction:
    @staticmethod
    def apply(
        _input: Tensor,
        weight: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        ce_weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: ops.Reduction = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        accum_dtype: torch.dtype | None = None,
        use_token_scaling: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        ce_impl: str | None = None,
        ce_mode: str | None = None,
        chunk_mem_const: int = 1,
    ) -> Results:
        require_triton(ce_impl=ce_impl, ce_mode=ce_mode)
        check_accum_dtype(accum_dtype, weight)
        request = Request(return_z_loss, return_token_accuracy, return_predicted_tokens)
        target = flat_target(target, _input)
        bias = None if bias is None else bias.to(weight.dtype)
        options = (ignore_index, reduction, label_smoothing, softcap, lse_square_scale)
        given = (_input, weight, target, bias, ce_weight, *options)
        if not any(request) and not use_token_scaling:
            return ops.fused_linear_cross_entropy(*given), None, None, None
        if use_token_scaling:
            # The reduction happens outside the op, which would otherwise not see its options.
            fused_linear_cross_entropy.checked(given)
            loss, lse, predicted = _scaled_by_probability(*given, request.predictions)
        else:
            loss, lse, predicted = loss_lse_and_predictions(*given, predict=request.predictions)
        return loss, *reports(
            request, lse, predicted, target, ignore_index, reduction, lse_square_scale
        )


def liger_fused_linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ce_weight: Tensor | None = None,
    ignore_index: int = -100,
    lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: ops.Reduction = "mean",
    softcap: float | None = None,
    return_z_loss: bool = False,
    accum_dtype: torch.dtype | None = None,
    use_token_scaling: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    chunk_mem_const: int = 1,
) -> Tensor | CrossEntropyOutput:
    options = (ignore_index, lse_square_scale, label_smoothing, reduction, softcap, return_z_loss)
    rest = (accum_dtype, use_token_scaling, return_token_accuracy, return_predicted_tokens)
    given = (input, weight, target, bias, ce_weight, *options, *rest)
    return loss_or_output(LigerFusedLinearCrossEntropyFunction.apply(*given))


class LigerFusedLinearCrossEntropyLoss(LossModule):
    def __init__(
        self,
        ce_weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: ops.Reduction = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        accum_dtype: torch.dtype | None = None,
        use_token_scaling: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
    ) -> None:
        request = Request(return_z_loss, return_token_accuracy, return_predicted_tokens)
        super().__init__(
            ignore_index, lse_square_scale, label_smoothing, reduction, softcap, request
        )
        self.ce_weight = ce_weight
        self.accum_dtype, self.use_token_scaling = accum_dtype, use_token_scaling

    def forward(
        self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Tensor | CrossEntropyOutput:
        """The weight comes first, unlike in the function."""
        return liger_fused_linear_cross_entropy(
            _input,
            lin_weight,
            target,
            bias,
            self.ce_weight,
            *self._options(),
            self.accum_dtype,
            self.use_token_scaling,
            self.return_token_accuracy,
            self.return_predicted_tokens,
        )
