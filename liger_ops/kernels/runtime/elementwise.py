"""Launches a kernel whose elements are independent, over tensors of one shape."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_library_defs.core.precision import compute_dtype

from ...devices import profile_of
from . import planning
from .launch import TRITON_DTYPES, Kernel
from .rows import as_rows, block_tiles, elementwise_width


def launch_elementwise(
    kernel: Kernel,
    results: Sequence[Tensor | None],
    inputs: Sequence[Tensor],
    extra: Sequence[Any] = (),
    constants: Sequence[Any] = (),
) -> None:
    """For a kernel of `(*results, *inputs, *extra, n_rows, T, ACC, *constants)`."""
    first = inputs[0]
    if first.numel() == 0:
        return
    operands = [as_rows(tensor) for tensor in (*results, *inputs)]
    width = elementwise_width(first, *operands)
    rows = first.numel() // width
    T = planning.blocks(profile_of(first.device), width, first.itemsize)
    args = (*operands, *extra, rows)
    wide = TRITON_DTYPES[compute_dtype(*inputs)]
    kernel(first.device, block_tiles(rows, T), args, T, wide, *constants)
