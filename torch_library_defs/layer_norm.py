"""layer_norm."""

from typing import Any

from torch import Tensor

from .core import checks
from .core.gradients import define_backward
from .core.layout import empty_like
from .core.op import Op
from .core.precision import compute_dtype
from .rms_norm import AXES, normalized


def check(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> None:
    checks.rows("x", x)
    checks.per_channel("weight", weight, "x", x)
    checks.per_channel("bias", bias, "x", x)
    checks.epsilon(eps)


def allocate(x: Tensor, *_: Any) -> Tensor:
    return empty_like(x)


def reference(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    wide = x.to(compute_dtype(x, weight, bias))
    y = normalized(wide - wide.mean(-1, keepdim=True), eps)
    if weight is not None:
        y = y * weight.to(y.dtype)
    if bias is not None:
        y = y + bias.to(y.dtype)
    return y.to(x.dtype)


layer_norm = Op(
    "layer_norm(Tensor x, Tensor? weight=None, Tensor? bias=None, float eps=1e-05) -> Tensor",
    check=check,
    allocate=allocate,
    reference=reference,
    axes=AXES,
)
layer_norm_backward = define_backward(layer_norm, wrt=("x", "weight", "bias"))
