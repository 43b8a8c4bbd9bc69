"""gated_rms_norm."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import rms_norm
from .core import checks
from .core.axes import ROWS, Axes
from .core.gradients import define_backward
from .core.layout import empty_like
from .core.op import Op
from .core.precision import compute_dtype, rounded

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": F.silu, "sigmoid": torch.sigmoid}


def check(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    eps: float,
    activation: str,
    gate_first: bool,
    group_size: int | None,
    casting_mode: str,
) -> None:
    rms_norm.check(x, weight, eps, 0.0, casting_mode)
    checks.floating_like("gate", gate, "x", x)
    checks.one_of("activation", activation, tuple(ACTIVATIONS))
    if group_size is not None and (group_size <= 0 or x.shape[-1] % group_size != 0):
        checks.reject("group_size", f"divide the last dimension of x, {x.shape[-1]}", group_size)


def allocate(x: Tensor, gate: Tensor, weight: Tensor | None, *options: Any) -> Tensor:
    *_, casting_mode = options
    return empty_like(x, rms_norm.result_dtype(x.dtype, weight, casting_mode))


def reference(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    eps: float,
    activation: str,
    gate_first: bool,
    group_size: int | None,
    casting_mode: str,
) -> Tensor:
    wide = compute_dtype(x, gate, weight)
    factor = ACTIVATIONS[activation](gate.to(wide))
    y = x.to(wide) * factor if gate_first else x.to(wide)
    if group_size is None:
        y = rms_norm.normalized(y, eps)
    else:
        groups = y.reshape(*y.shape[:-1], y.shape[-1] // group_size, group_size)
        y = rms_norm.normalized(groups, eps).reshape(y.shape)
    if weight is not None:
        y = (rounded(y, x.dtype) if casting_mode == "llama" else y) * weight.to(wide)
    y = y if gate_first else y * factor
    return y.to(rms_norm.result_dtype(x.dtype, weight, casting_mode))


gated_rms_norm = Op(
    "gated_rms_norm(Tensor x, Tensor gate, Tensor? weight=None, float eps=1e-06, "
    'str activation="silu", bool gate_first=False, int? group_size=None, str casting_mode="llama")'
    " -> Tensor",
    check=check,
    allocate=allocate,
    reference=reference,
    axes=Axes({"x": ROWS, "gate": ROWS}, results=("x",)),
)
gated_rms_norm_backward = define_backward(gated_rms_norm, wrt=("x", "gate", "weight"))
