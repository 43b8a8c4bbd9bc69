"""Allocation of results."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor


def empty_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Contiguous, whatever the strides of x are."""
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def empty_in_order_of(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A dense 4-D tensor whose dimensions lie in memory in the order of x's.

    `torch.empty_like` would do, but its fake and real forms place expanded dimensions differently.
    """
    # Symbolic sizes, which only subclasses have, cannot be hashed.
    find = _cached_strides_like if type(x) is Tensor else _strides_like
    return x.new_empty_strided(x.shape, find(x.shape, x.stride()), dtype=dtype)


def memory_order(sizes: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The dimensions of a 4-D tensor as they lie in memory, outermost first."""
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


def _strides_like(sizes: torch.Size, strides: tuple[int, ...]) -> list[int]:
    return dense_strides(sizes, memory_order(sizes, strides))


_cached_strides_like = lru_cache(maxsize=1024)(_strides_like)
