"""Fills a result from one of ATen's kernels, which allocate for themselves."""

from torch import Tensor


def release(result: Tensor) -> None:
    """Frees the memory of a result that `hand_over` is going to fill."""
    result.untyped_storage().resize_(0)


def hand_over(result: Tensor, value: Tensor) -> None:
    """The result takes the value's memory, with no copy."""
    value = value.contiguous()
    result.set_(value.untyped_storage(), value.storage_offset(), result.shape, result.stride())
