"""The losses as modules. A fused one takes its head's parameters in `forward`, and owns none."""

from typing import Any, Literal

from torch import Tensor, nn

from liger_ops import functional as ops
from torch_library_defs.losses import tvd
from torch_library_defs.losses.reduction import REDUCTIONS

from .layers import check_choice


class TVDLoss(nn.Module):
    """`tvd`: the total variation distance between rows of probabilities."""

    def __init__(
        self,
        reduction: Literal["none", "sum", "batchmean", "mean"] = "batchmean",
        ignore_index: int = -100,
    ) -> None:
        check_choice("TVDLoss", "reduction", reduction, tvd.REDUCTIONS)
        super().__init__()
        self.reduction = reduction
        self.ignore_index = ignore_index

    def forward(self, p: Tensor, q: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return ops.tvd(p, q, shift_labels, self.reduction, self.ignore_index)

    def extra_repr(self) -> str:
        return f"reduction={self.reduction!r}, ignore_index={self.ignore_index}"


class _CrossEntropy(nn.Module):
    def __init__(
        self,
        ignore_index: int,
        reduction: ops.Reduction,
        label_smoothing: float,
        softcap: float | None,
        lse_square_scale: float,
    ) -> None:
        check_choice(type(self).__name__, "reduction", reduction, REDUCTIONS)
        super().__init__()
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.softcap = softcap
        self.lse_square_scale = lse_square_scale

    def extra_repr(self) -> str:
        names = ("reduction", "ignore_index", "label_smoothing", "softcap", "lse_square_scale")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


class CrossEntropyLoss(_CrossEntropy):
    """`cross_entropy` of logits `[..., V]` against class indices.

    Not a `torch.nn.CrossEntropyLoss`: that one has the classes in dimension 1, not last.
    """

    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: ops.Reduction = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        lse_square_scale: float = 0.0,
    ) -> None:
        super().__init__(ignore_index, reduction, label_smoothing, softcap, lse_square_scale)
        self.register_buffer("weight", weight)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return ops.cross_entropy(
            logits,
            target,
            self.weight,
            self.ignore_index,
            self.reduction,
            self.label_smoothing,
            self.softcap,
            self.lse_square_scale,
        )


class FusedLinearCrossEntropyLoss(_CrossEntropy):
    """`fused_linear_cross_entropy`: the output projection and its loss, in bounded memory.

    The projection's parameters are passed to `forward`, so they can be tied to an embedding.
    """

    ce_weight: Tensor | None
    # The default for pickles that were saved before this attribute existed.
    skip_ignored = False

    def __init__(
        self,
        ce_weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: ops.Reduction = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        lse_square_scale: float = 0.0,
        logit_scale: float = 1.0,
        memory_budget: int = ops.DEFAULT_MEMORY_BUDGET,
        skip_ignored: bool = False,
    ) -> None:
        super().__init__(ignore_index, reduction, label_smoothing, softcap, lse_square_scale)
        self.register_buffer("ce_weight", ce_weight)
        self.logit_scale = logit_scale
        self.memory_budget = memory_budget
        self.skip_ignored = skip_ignored

    def forward(
        self, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        return ops.fused_linear_cross_entropy(
            x,
            weight,
            target,
            bias,
            self.ce_weight,
            self.ignore_index,
            self.reduction,
            self.label_smoothing,
            self.softcap,
            self.lse_square_scale,
            self.logit_scale,
            self.memory_budget,
            self.skip_ignored,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, logit_scale={self.logit_scale}"


class _WithOptions(nn.Module):
    """Keeps its op's options as attributes."""

    def __init__(self, **options: Any) -> None:
        if "reduction" in options:
            check_choice(type(self).__name__, "reduction", options["reduction"], REDUCTIONS)
        super().__init__()
        self._option_names = tuple(options)
        for name, value in options.items():
            setattr(self, name, value)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())


class FusedLinearLogProbs(_WithOptions):
    """`fused_linear_log_probs`: each token's log-probability, entropy and likeliest class."""

    def __init__(
        self,
        *,
        ignore_index: int = -100,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        temperature: float = 1.0,
        memory_budget: int = ops.DEFAULT_MEMORY_BUDGET,
        skip_ignored: bool = False,
        trains_entropy: bool = False,
    ) -> None:
        super().__init__(
            ignore_index=ignore_index,
            logit_scale=logit_scale,
            softcap=softcap,
            temperature=temperature,
            memory_budget=memory_budget,
            skip_ignored=skip_ignored,
            trains_entropy=trains_entropy,
        )

    def forward(
        self, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        return ops.fused_linear_log_probs(x, weight, target, bias, **self._options())


class DivergenceLoss(_WithOptions):
    """`divergence` of a student's logits `[..., V]` from a teacher's."""

    def __init__(
        self,
        beta: float = 0.5,
        *,
        temperature: float = 1.0,
        reduction: ops.Reduction = "mean",
        ignore_index: int = -100,
        logit_scale: float = 1.0,
        teacher_logit_scale: float = 1.0,
        softcap: float | None = None,
        teacher_softcap: float | None = None,
    ) -> None:
        super().__init__(
            beta=beta,
            temperature=temperature,
            reduction=reduction,
            ignore_index=ignore_index,
            logit_scale=logit_scale,
            teacher_logit_scale=teacher_logit_scale,
            softcap=softcap,
            teacher_softcap=teacher_softcap,
        )

    def forward(
        self, logits: Tensor, teacher_logits: Tensor, target: Tensor | None = None
    ) -> Tensor:
        return ops.divergence(logits, teacher_logits, target, **self._options())


class FusedLinearDivergenceLoss(_WithOptions):
    """`fused_linear_divergence`: two output projections and their divergence, in bounded memory."""

    def __init__(
        self,
        beta: float = 0.5,
        *,
        temperature: float = 1.0,
        reduction: ops.Reduction = "mean",
        ignore_index: int = -100,
        logit_scale: float = 1.0,
        teacher_logit_scale: float = 1.0,
        softcap: float | None = None,
        teacher_softcap: float | None = None,
        memory_budget: int = ops.DEFAULT_MEMORY_BUDGET,
        skip_ignored: bool = False,
    ) -> None:
        super().__init__(
            beta=beta,
            temperature=temperature,
            reduction=reduction,
            ignore_index=ignore_index,
            logit_scale=logit_scale,
            teacher_logit_scale=teacher_logit_scale,
            softcap=softcap,
            teacher_softcap=teacher_softcap,
            memory_budget=memory_budget,
            skip_ignored=skip_ignored,
        )

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        teacher_x: Tensor,
        teacher_weight: Tensor | None,
        target: Tensor | None = None,
        bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
    ) -> Tensor:
        heads = (x, weight, teacher_x, teacher_weight)
        return ops.fused_linear_divergence(
            *heads, target, bias=bias, teacher_bias=teacher_bias, **self._options()
        )
