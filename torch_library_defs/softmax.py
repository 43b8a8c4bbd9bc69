"""softmax. Backward works from the result, which the next op usually keeps anyway."""

from typing import Any

from torch import Tensor

from .core import checks, gradients
from .core.axes import ROWS, Axes
from .core.layout import empty_like
from .core.op import Op
from .core.precision import compute_dtype


def reference(x: Tensor) -> Tensor:
    return x.to(compute_dtype(x)).softmax(-1).to(x.dtype)


softmax = Op(
    "softmax(Tensor x) -> Tensor",
    check=lambda x: checks.rows("x", x),
    allocate=empty_like,
    reference=reference,
    axes=Axes({"x": ROWS}, results=("x",)),
)


def check_backward(grad: Tensor, y: Tensor) -> None:
    checks.rows("y", y)
    checks.gradient("grad", grad, y.shape, y)


def reference_backward(grad: Tensor, y: Tensor) -> Tensor:
    wide = compute_dtype(grad, y)
    grad, probabilities = grad.to(wide), y.to(wide)
    return (probabilities * (grad - (grad * probabilities).sum(-1, keepdim=True))).to(y.dtype)


softmax_backward = Op(
    "softmax_backward(Tensor grad, Tensor y) -> Tensor",
    check=check_backward,
    allocate=lambda grad, y: empty_like(y),
    reference=reference_backward,
    axes=Axes({"y": ROWS, "grad": ROWS}, gradients=("y",)),
)


def _setup(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(output)


def _formula(ctx: Any, grad: Tensor) -> gradients.Gradients:
    grad_x = gradients.call_backward(softmax_backward, grad, *ctx.saved_tensors)
    return gradients.in_positions(ctx, (0,), (grad_x,))


softmax.register_autograd(_formula, setup_context=_setup)
