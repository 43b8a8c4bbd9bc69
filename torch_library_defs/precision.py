"""The dtype that arithmetic runs in: fp32, or fp64 when any operand is."""

from typing import Any

import torch
from torch import Tensor


def compute_dtype(*tensors: Tensor | None) -> torch.dtype:
    for tensor in tensors:
        if tensor is not None and tensor.dtype is torch.float64:
            return torch.float64
    return torch.float32


def promoted(first: Tensor, second: Tensor | None) -> torch.dtype:
    if second is None or second.dtype is first.dtype:
        return first.dtype
    return torch.promote_types(first.dtype, second.dtype)


def autocasting(tensor: Tensor) -> bool:
    kind = tensor.device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def autocast(tensor: Any) -> Any:
    """The tensor as autocast would hand it to a matrix product."""
    if tensor is None or not tensor.is_floating_point() or tensor.dtype is torch.float64:
        return tensor
    return (
        tensor.to(torch.get_autocast_dtype(tensor.device.type)) if autocasting(tensor) else tensor
    )


def rounded(value: Tensor, dtype: torch.dtype) -> Tensor:
    """`value` rounded to `dtype` but kept in its own, with a gradient that is not rounded."""
    if value.dtype is dtype:
        return value
    plain = value.detach()
    # A gradient rounded to fp16 half-way could overflow under a loss scale.
    return plain.to(dtype).to(value.dtype) + (value - plain).nan_to_num()
