"""Plans and launches a kernel whose elements are independent, over tensors of one shape."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor

from torch_library_defs.core.precision import compute_dtype

from ...devices import DeviceProfile, profile_of
from . import buffered
from .launch import TRITON_DTYPES, Kernel
from .rows import as_rows, block_tiles, elementwise_width
from .tiling import VECTOR_BYTES, Tiling, snug_piece, warps_for

LIVE_VALUES = 10


@cache
def plan_blocks(
    profile: DeviceProfile, width: int, itemsize: int, persistent: bool = False, vectors: int = 2
) -> Tiling:
    """For kernels whose columns are independent: a tile is one piece of some rows."""
    if profile.buffer_bytes:
        piece = snug_piece(width, buffered.widest_piece(profile, LIVE_VALUES))
        return buffered.tile(profile, LIVE_VALUES, width, piece, piece)
    elements = 128 * vectors * VECTOR_BYTES // itemsize
    piece = snug_piece(width, elements)
    per_core = 16 if persistent else 0
    warps = warps_for(128, profile)
    return Tiling(profile, width, piece, elements // piece, warps, programs_per_core=per_core)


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
    T = plan_blocks(profile_of(first.device), width, first.itemsize)
    args = (*operands, *extra, rows)
    wide = TRITON_DTYPES[compute_dtype(*inputs)]
    kernel(first.device, block_tiles(rows, T), args, T, wide, *constants)
