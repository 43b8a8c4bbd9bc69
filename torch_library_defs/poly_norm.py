"""poly_norm (arXiv 2411.03884)."""

from torch import Tensor

from .core import checks
from .core.gradients import define_backward
from .core.op import Op
from .core.precision import compute_dtype
from .layer_norm import allocate
from .rms_norm import AXES, normalized


def check(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> None:
    checks.rows("x", x)
    checks.floating_on_device("weight", weight, x)
    checks.shape("weight", weight, (3,), "the powers 3, 2 and 1")
    checks.floating_on_device("bias", bias, x)
    if bias.dim() > 1 or bias.numel() != 1:
        checks.reject("bias", "have shape () or (1,)", bias.shape)
    checks.epsilon(eps)


def reference(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    dtype = compute_dtype(x, weight, bias)
    wide, y = x.to(dtype), bias.to(dtype)
    for power, coefficient in zip((3, 2, 1), weight.to(dtype).unbind(), strict=True):
        y = y + coefficient * normalized(wide**power, eps)
    return y.to(x.dtype)


poly_norm = Op(
    "poly_norm(Tensor x, Tensor weight, Tensor bias, float eps=1e-06) -> Tensor",
    check=check,
    allocate=allocate,
    reference=reference,
    axes=AXES,
)
poly_norm_backward = define_backward(poly_norm, wrt=("x", "weight", "bias"))
