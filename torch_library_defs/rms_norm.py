"""rms_norm and fused_add_rms_norm."""

from typing import Any

import torch
from torch import Tensor

from .core import checks, gradients
from .core.axes import ROWS, Axes
from .core.layout import empty_like
from .core.op import Op
from .core.precision import compute_dtype, promoted, rounded

CASTING_MODES = ("llama", "gemma", "none")
OPTIONS = 'float eps=1e-06, float offset=0.0, str casting_mode="llama"'
# Those of every norm over the last dimension.
AXES = Axes({"x": ROWS}, results=("x",))


def normalized(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def check_options(eps: float, casting_mode: str) -> None:
    checks.epsilon(eps)
    checks.one_of("casting_mode", casting_mode, CASTING_MODES)


def result_dtype(x_dtype: torch.dtype, weight: Tensor | None, casting_mode: str) -> torch.dtype:
    if weight is None or weight.dtype is x_dtype or casting_mode != "llama":
        return x_dtype
    return torch.promote_types(x_dtype, weight.dtype)


def check(x: Tensor, weight: Tensor | None, eps: float, offset: float, casting_mode: str) -> None:
    checks.rows("x", x)
    checks.per_channel("weight", weight, "x", x)
    check_options(eps, casting_mode)


def allocate(
    x: Tensor, weight: Tensor | None, eps: float, offset: float, casting_mode: str
) -> Tensor:
    return empty_like(x, result_dtype(x.dtype, weight, casting_mode))


def reference(
    x: Tensor, weight: Tensor | None, eps: float, offset: float, casting_mode: str
) -> Tensor:
    wide = compute_dtype(x, weight)
    y = normalized(x.to(wide), eps)
    if weight is not None:
        if casting_mode == "llama":
            y = rounded(y, x.dtype)
        y = y * (offset + weight.to(wide))
    return y.to(result_dtype(x.dtype, weight, casting_mode))


rms_norm = Op(
    f"rms_norm(Tensor x, Tensor? weight=None, {OPTIONS}) -> Tensor",
    check=check,
    allocate=allocate,
    reference=reference,
    axes=AXES,
)
rms_norm_backward = gradients.define_backward(rms_norm, wrt=("x", "weight"))


def check_fused(x: Tensor, residual: Tensor, *norm_args: Any) -> None:
    check(x, *norm_args)
    checks.floating_like("residual", residual, "x", x)


def allocate_fused(x: Tensor, residual: Tensor, *norm_args: Any) -> tuple[Tensor, Tensor]:
    h = empty_like(x, promoted(x, residual))
    return allocate(h, *norm_args), h


def reference_fused(x: Tensor, residual: Tensor, *norm_args: Any) -> tuple[Tensor, Tensor]:
    h = x + residual
    return reference(h, *norm_args), h


fused_add_rms_norm = Op(
    f"fused_add_rms_norm(Tensor x, Tensor residual, Tensor? weight=None, {OPTIONS})"
    " -> (Tensor, Tensor)",
    check=check_fused,
    allocate=allocate_fused,
    reference=reference_fused,
    axes=Axes({"residual": ROWS, "x": ROWS}, results=("x", "x")),
)


def check_fused_backward(
    grad_y: Tensor, grad_h: Tensor | None, needs: int, h: Tensor, *norm_args: Any
) -> None:
    check(h, *norm_args)
    checks.gradient("grad_y", grad_y, h.shape, h)
    checks.gradient("grad_h", grad_h, h.shape, h)


def allocate_fused_backward(
    grad_y: Tensor, grad_h: Tensor | None, needs: int, h: Tensor, weight: Tensor | None, *_: Any
) -> gradients.Gradients:
    return gradients.allocate_needed(needs, h, weight)


def reference_fused_backward(
    grad_y: Tensor, grad_h: Tensor | None, needs: int, *args: Any
) -> gradients.Gradients:
    through_norm, grad_weight = rms_norm_backward.reference(grad_y, needs, *args)
    if through_norm is None or grad_h is None:
        return through_norm, grad_weight
    return through_norm + grad_h, grad_weight


# It works from the sum h, which the next layer keeps anyway, so x and residual can be freed.
fused_add_rms_norm_backward = Op(
    "fused_add_rms_norm_backward(Tensor grad_y, Tensor? grad_h, int needs, Tensor h, "
    f"Tensor? weight=None, {OPTIONS}) -> (Tensor?, Tensor?)",
    check=check_fused_backward,
    allocate=allocate_fused_backward,
    reference=reference_fused_backward,
    axes=Axes({"h": ROWS, "grad_y": ROWS, "grad_h": ROWS}, gradients=("h", "weight")),
)
_WRT = fused_add_rms_norm.positions(("x", "residual", "weight"))


def _setup_fused(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    (_y, h), (_x, _residual, *norm_args) = output, inputs
    ctx.set_materialize_grads(False)
    gradients.save_arguments(ctx, (h, *norm_args))


def _formula_fused(ctx: Any, grad_y: Tensor | None, grad_h: Tensor | None) -> gradients.Gradients:
    wants_x, wants_residual, wants_weight = gradients.as_flags(gradients.needs_of(ctx, _WRT), 3)
    grad_sum, grad_weight = grad_h, None
    if grad_y is not None:
        needs = gradients.as_needs((wants_x or wants_residual, wants_weight))
        grad_sum, grad_weight = gradients.call_backward(
            fused_add_rms_norm_backward, grad_y, grad_h, needs, *gradients.saved_arguments(ctx)
        )
    found = (grad_sum if wants_x else None, grad_sum if wants_residual else None, grad_weight)
    return gradients.in_positions(ctx, _WRT, found)


fused_add_rms_norm.register_autograd(_formula_fused, setup_context=_setup_fused)
