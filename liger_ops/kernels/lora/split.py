"""An fp32 factor as three bf16 terms, whose sum is exact.

Their products with bf16 activations are exact too, so the matrix units give the accuracy of fp32
without an fp32 copy of the activations.
"""

import triton
import triton.language as tl

from ..runtime.launch import kernel
from ..runtime.rows import block_count, load_block, locate_block, store_block

TERMS = 3


@triton.jit
def as_terms(value: tl.tensor) -> tl.tuple:
    high = value.to(tl.bfloat16)
    rest = value - high.to(tl.float32)
    middle = rest.to(tl.bfloat16)
    return high, middle, (rest - middle.to(tl.float32)).to(tl.bfloat16)


@kernel
def split(
    HIGH: tl.tuple,
    MIDDLE: tl.tuple,
    LOW: tl.tuple,
    FACTOR: tl.tuple,
    scale: tl.tensor,
    n_rows: tl.tensor,
    T: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), block_count(n_rows, T), tl.num_programs(0)):
        block = locate_block(tile, n_rows, T)
        value = load_block(FACTOR, block, T, tl.float32) * tl.cast(scale, tl.float32)
        high, middle, low = as_terms(value)
        store_block(HIGH, block, high, T)
        store_block(MIDDLE, block, middle, T)
        store_block(LOW, block, low, T)
