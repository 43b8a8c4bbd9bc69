"""Allocation of results."""

from collections.abc import Sequence

import torch
from torch import Tensor


def empty_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Contiguous, whatever x is."""
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def order_of(x: Tensor) -> list[int]:
    """The dimensions of a 4-D tensor as they lie in memory, outermost first."""
    sizes, strides = x.shape, x.stride()
    # Dimensions that take no room say nothing about order, and stay where they are.
    slots = [dim for dim in range(4) if sizes[dim] != 1 and strides[dim] != 0]
    order = [0, 1, 2, 3]
    for slot, dim in zip(slots, sorted(slots, key=strides.__getitem__, reverse=True), strict=True):
        order[slot] = dim
    return order


def dense_strides(sizes: Sequence[int], order: Sequence[int]) -> list[int]:
    dense, step = [0] * len(sizes), 1
    for dim in reversed(order):
        dense[dim] = step
        step = step * sizes[dim]
    return dense


def empty_in_order_of(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A dense 4-D tensor whose dimensions lie in memory in the order of x's.

    `torch.empty_like` would do, but its fake and real forms place expanded dimensions differently.
    """
    sizes = x.shape
    return x.new_empty_strided(sizes, dense_strides(sizes, order_of(x)), dtype=dtype)
