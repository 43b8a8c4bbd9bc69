"""The kernel of rescale."""

import triton.language as tl
from torch import Tensor

import torch_library_defs as defs

from ...backend import kernel_for
from ..runtime.elementwise import launch_elementwise
from ..runtime.launch import kernel
from ..runtime.rows import block_count, load_block, locate_block, store_block


@kernel
def _multiply(
    OUT: tl.tuple,
    X: tl.tuple,
    FACTOR: tl.tensor,
    n_rows: tl.tensor,
    T: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), block_count(n_rows, T), tl.num_programs(0)):
        block = locate_block(tile, n_rows, T)
        store_block(OUT, block, load_block(X, block, T, ACC) * tl.load(FACTOR).to(ACC), T)


@kernel_for(defs.rescale.rescale)
def rescale(result: Tensor, x: Tensor, factor: Tensor) -> None:
    launch_elementwise(_multiply, (result,), (x,), extra=(factor,))
