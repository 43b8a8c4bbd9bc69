"""Norms."""

from typing import Literal

from torch import Tensor

import torch_library_defs as defs

CastingMode = Literal["llama", "gemma", "none"]


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting_mode: CastingMode = "llama",
) -> Tensor:
    """`n * (offset + weight)` with `n = x / sqrt(mean(x ** 2) + eps)` over the last dimension.

    Args:
        weight: `[x.shape[-1]]`. Without it the result is `n`, whatever the offset.
        casting_mode: "llama" rounds `n` to x's dtype before the product, and returns the promotion
            of x's and weight's dtypes. "gemma" rounds once, at the end, to x's dtype. "none"
            returns x's dtype and promises no rounding points.
    """
    return defs.rms_norm.rms_norm(x, weight, eps, offset, casting_mode)


def fused_add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting_mode: CastingMode = "llama",
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(h), h)` with `h = x + residual`, in one pass. x and residual have one shape."""
    return defs.rms_norm.fused_add_rms_norm(x, residual, weight, eps, offset, casting_mode)


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    activation: Literal["silu", "sigmoid"] = "silu",
    gate_first: bool = False,
    group_size: int | None = None,
    casting_mode: CastingMode = "llama",
) -> Tensor:
    """`rms_norm(x, weight) * activation(gate)` for equal shapes, in the dtype of that `rms_norm`.

    Args:
        gate_first: gives `rms_norm(x * activation(gate), weight)`, as in Mamba 2.
        group_size: normalises each run of so many channels apart. The weight covers all of them.
    """
    return defs.gated_rms_norm.gated_rms_norm(
        x, gate, weight, eps, activation, gate_first, group_size, casting_mode
    )


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`F.layer_norm` over the last dimension, in x's dtype whatever the parameters' are."""
    return defs.layer_norm.layer_norm(x, weight, bias, eps)


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`F.group_norm` of `[N, C, ...]`, in x's dtype whatever the parameters' are."""
    return defs.group_norm.group_norm(x, num_groups, weight, bias, eps)


def poly_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-6) -> Tensor:
    """`weight[0] * n(x ** 3) + weight[1] * n(x ** 2) + weight[2] * n(x) + bias`, in x's dtype.

    `n` is `rms_norm` without a weight (arXiv 2411.03884). weight is `[3]`; bias is `[]` or `[1]`.
    """
    return defs.poly_norm.poly_norm(x, weight, bias, eps)


def dyt(
    x: Tensor, alpha: Tensor, weight: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """`tanh(alpha * x) * weight + bias`, in x's dtype (arXiv 2503.10622). alpha has one element."""
    return defs.dyt.dyt(x, alpha, weight, bias)
