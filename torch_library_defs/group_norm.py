"""group_norm."""

import math

import torch
from torch import Tensor

from .core import checks
from .core.axes import BATCH, Axes
from .core.gradients import Gradients, allocate_needed, define_backward
from .core.layout import empty_like
from .core.op import Op
from .core.precision import compute_dtype
from .rms_norm import normalized


def check(
    x: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> None:
    checks.floating("x", x)
    if x.dim() < 2:
        checks.reject("x", "have shape [N, C, ...]", x.shape)
    if num_groups <= 0 or x.shape[1] % num_groups != 0:
        checks.reject("num_groups", f"divide the {x.shape[1]} channels of x", num_groups)
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            checks.floating_on_device(name, parameter, x)
            checks.shape(name, parameter, (x.shape[1],), "the channels of x")
    checks.epsilon(eps)


def is_channels_last(x: Tensor) -> bool:
    """Whether x is in one of torch's two formats of that name, and not contiguous as well."""
    return x.dim() in (4, 5) and not x.is_contiguous() and x.movedim(1, -1).is_contiguous()


def _empty_in_format_of(x: Tensor) -> Tensor:
    """Keeps a channels-last layout, which the next convolution would otherwise have to restore."""
    if not is_channels_last(x):
        return empty_like(x)
    layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return torch.empty_like(x, memory_format=layout)


def _allocate_gradients(needs: int, x: Tensor, *parameters: Tensor | None) -> Gradients:
    return _empty_in_format_of(x) if needs & 1 else None, *allocate_needed(needs >> 1, *parameters)


def reference(
    x: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    batch, channels, positions = x.shape[0], x.shape[1], math.prod(x.shape[2:])
    wide = x.to(compute_dtype(x, weight, bias))
    groups = wide.reshape(batch, num_groups, channels // num_groups * positions)
    y = normalized(groups - groups.mean(-1, keepdim=True), eps).reshape(batch, channels, positions)
    if weight is not None:
        y = y * weight.to(y.dtype)[:, None]
    if bias is not None:
        y = y + bias.to(y.dtype)[:, None]
    return y.reshape(x.shape).to(x.dtype)


group_norm = Op(
    "group_norm(Tensor x, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1e-05)"
    " -> Tensor",
    check=check,
    allocate=lambda x, *_: _empty_in_format_of(x),
    reference=reference,
    axes=lambda given: Axes({"x": (BATCH, *(None,) * (given["x"].dim() - 1))}, results=("x",)),
)
group_norm_backward = define_backward(
    group_norm, wrt=("x", "weight", "bias"), allocate=_allocate_gradients
)
