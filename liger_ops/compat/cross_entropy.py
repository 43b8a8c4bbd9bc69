"""liger-kernel's cross entropy."""

import torch
from torch import Tensor, nn

from torch_library_defs.losses.cross_entropy import loss_and_lse

from .. import functional as ops
from .options import check_legacy_reduction
from .reports import CrossEntropyOutput, Request, Results, loss_or_output, reports


def flat_target(target: Tensor, rows: Tensor) -> Tensor:
    """liger-kernel takes a column of targets too."""
    return target.squeeze(-1) if target.dim() == rows.dim() == 2 else target


def _check_loss_dtype(loss_dtype: torch.dtype | None) -> None:
    if loss_dtype not in (None, torch.float32):
        raise ValueError(f"loss_dtype must be None or torch.float32, got {loss_dtype!r}")


class LigerCrossEntropyFunction:
    @staticmethod
    def apply(
        _input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: ops.Reduction = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        loss_dtype: torch.dtype | None = None,
        in_place: bool = False,
    ) -> Results:
        _check_loss_dtype(loss_dtype)
        request = Request(return_z_loss, return_token_accuracy, return_predicted_tokens)
        target = flat_target(target, _input)
        options = (ignore_index, reduction, label_smoothing, softcap, lse_square_scale)
        if not any(request):
            loss = ops.cross_entropy(_input, target, weight, *options)
            return loss.to(loss_dtype or loss.dtype), None, None, None
        loss, lse = (
            part.to(loss_dtype or part.dtype)
            for part in loss_and_lse(_input, target, weight, *options)
        )
        predicted = _input.argmax(-1) if request.predictions else None
        return loss, *reports(
            request, lse, predicted, target, ignore_index, reduction, lse_square_scale
        )


def liger_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: ops.Reduction = "mean",
    label_smoothing: float = 0.0,
    lse_square_scale: float = 0.0,
    softcap: float | None = None,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    loss_dtype: torch.dtype | None = None,
    in_place: bool = False,
) -> Tensor | CrossEntropyOutput:
    check_legacy_reduction(size_average, reduce, reduction)
    options = (ignore_index, lse_square_scale, label_smoothing, reduction, softcap)
    request = (return_z_loss, return_token_accuracy, return_predicted_tokens)
    return loss_or_output(
        LigerCrossEntropyFunction.apply(input, target, weight, *options, *request, loss_dtype)
    )


class LossModule(nn.Module):
    """The options that the modules of both cross entropies have."""

    def __init__(
        self,
        ignore_index: int,
        lse_square_scale: float,
        label_smoothing: float,
        reduction: ops.Reduction,
        softcap: float | None,
        request: Request,
    ) -> None:
        super().__init__()
        self.ignore_index, self.reduction = ignore_index, reduction
        self.lse_square_scale, self.label_smoothing = lse_square_scale, label_smoothing
        self.softcap = softcap
        self.return_z_loss, self.return_token_accuracy, self.return_predicted_tokens = request

    def _options(self) -> tuple[int, float, float, ops.Reduction, float | None, bool]:
        return (
            self.ignore_index,
            self.lse_square_scale,
            self.label_smoothing,
            self.reduction,
            self.softcap,
            self.return_z_loss,
        )


class LigerCrossEntropyLoss(LossModule):
    # For modules that were pickled without it.
    loss_dtype: torch.dtype | None = None

    def __init__(
        self,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: ops.Reduction = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        loss_dtype: torch.dtype | None = None,
        in_place: bool = False,
    ) -> None:
        _check_loss_dtype(loss_dtype)
        request = Request(return_z_loss, return_token_accuracy, return_predicted_tokens)
        super().__init__(
            ignore_index, lse_square_scale, label_smoothing, reduction, softcap, request
        )
        # No buffer: state dicts do not hold it, so nothing would restore it after `to_empty`.
        self.weight = weight
        self.loss_dtype, self.in_place = loss_dtype, in_place

    def forward(self, _input: Tensor, target: Tensor) -> Tensor | CrossEntropyOutput:
        rest = (self.return_token_accuracy, self.return_predicted_tokens, self.loss_dtype)
        return loss_or_output(
            LigerCrossEntropyFunction.apply(_input, target, self.weight, *self._options(), *rest)
        )
