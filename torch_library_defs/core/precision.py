"""The dtypes of arithmetic, of results and of matrix products under autocast."""

from typing import Any

import torch
from torch import Tensor


def compute_dtype(*tensors: Tensor | None) -> torch.dtype:
    """The dtype that arithmetic runs in: fp32, or fp64 when any operand is."""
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


def product_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which autocast would hand the tensor to a matrix product."""
    if tensor.is_floating_point() and tensor.dtype is not torch.float64 and autocasting(tensor):
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype


def autocast(tensor: Any) -> Any:
    """Casts an operand of a matrix product as autocast would. None passes through."""
    if tensor is None or (dtype := product_dtype(tensor)) is tensor.dtype:
        return tensor
    return tensor.to(dtype)


def rounded(value: Tensor, dtype: torch.dtype) -> Tensor:
    """`value` rounded to `dtype` but kept in its own, with a gradient that is not rounded."""
    if value.dtype is dtype:
        return value
    plain = value.detach()
    # A gradient rounded to fp16 half-way could overflow under a loss scale.
    return plain.to(dtype).to(value.dtype) + (value - plain).nan_to_num()
