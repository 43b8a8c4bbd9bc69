"""dyt, the dynamic tanh."""

from torch import Tensor

from .core import checks
from .core.axes import ROWS, Axes
from .core.gradients import define_backward
from .core.layout import empty_like
from .core.op import Op
from .core.precision import compute_dtype


def check(x: Tensor, alpha: Tensor, weight: Tensor | None, bias: Tensor | None) -> None:
    checks.rows("x", x)
    checks.floating_on_device("alpha", alpha, x)
    if alpha.numel() != 1:
        checks.reject("alpha", "have one element", alpha.shape)
    checks.per_channel("weight", weight, "x", x)
    checks.per_channel("bias", bias, "x", x)


def reference(x: Tensor, alpha: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    wide = compute_dtype(x, alpha, weight, bias)
    y = (x.to(wide) * alpha.to(wide).reshape(())).tanh()
    if weight is not None:
        y = y * weight.to(wide)
    if bias is not None:
        y = y + bias.to(wide)
    return y.to(x.dtype)


dyt = Op(
    "dyt(Tensor x, Tensor alpha, Tensor? weight=None, Tensor? bias=None) -> Tensor",
    check=check,
    allocate=lambda x, *_: empty_like(x),
    reference=reference,
    axes=Axes({"x": ROWS}, results=("x",)),
)
dyt_backward = define_backward(dyt, wrt=("x", "alpha", "weight", "bias"))
