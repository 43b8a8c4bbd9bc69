"""Allocation of results."""

from functools import lru_cache

import torch
from torch import Tensor


def empty_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Contiguous, whatever x is."""
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def empty_in_order_of(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A dense 4-D tensor whose dimensions lie in memory in the order of x's.

    `torch.empty_like` would do, but its fake and real forms place expanded dimensions differently.
    """
    # Symbolic sizes, which only subclasses have, cannot be hashed.
    find = _remembered_strides if type(x) is Tensor else _dense_strides
    return x.new_empty_strided(x.shape, find(x.shape, x.stride()), dtype=dtype)


def _dense_strides(sizes: torch.Size, strides: tuple[int, ...]) -> list[int]:
    # Dimensions that take no room say nothing about order, and stay where they are.
    slots = [dim for dim in range(4) if sizes[dim] != 1 and strides[dim] != 0]
    order = [0, 1, 2, 3]
    for slot, dim in zip(slots, sorted(slots, key=strides.__getitem__, reverse=True), strict=True):
        order[slot] = dim
    dense, step = [0, 0, 0, 0], 1
    for dim in reversed(order):
        dense[dim] = step
        step = step * sizes[dim]
    return dense


_remembered_strides = lru_cache(maxsize=1024)(_dense_strides)
