"""Elementary functions that are accurate in fp32 and fp64 and need no vendor's library."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        return tl.exp(x)
    else:
        # tl.exp spends three more instructions on results below 1e-38.
        return tl.exp2(x * LOG2_E)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    # The quotient undoes the rounding of the sum.
    rounded = (1.0 + x) - 1.0
    return tl.where(rounded == 0, x, tl.log(1.0 + x) * (x / tl.where(rounded == 0, 1.0, rounded)))


@triton.jit
def log2(x: tl.tensor, APPROXIMATE: tl.constexpr) -> tl.tensor:
    """APPROXIMATE takes NVIDIA's one instruction, in place of 25, for an error of 2**-22."""
    if APPROXIMATE:
        return tl.inline_asm_elementwise(
            "lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1
        )
    else:
        return tl.log2(x)


@triton.jit
def tanh_and_slope(x: tl.tensor) -> tl.tuple:
    # Near 0, where 1 - exp cancels: the continued fraction x / (1 + x^2 / (3 + x^2 / (5 + ...))).
    LEVELS: tl.constexpr = 9 if x.dtype == tl.float64 else 4
    near = tl.abs(x) < 0.75
    square = tl.minimum(x * x, 1.0)
    denominator, numerator = tl.full(x.shape, 2 * LEVELS + 1, x.dtype), tl.full(x.shape, 1, x.dtype)
    for level in tl.static_range(LEVELS):
        denominator, numerator = (
            (2 * (LEVELS - level) - 1) * denominator + square * numerator,
            denominator,
        )
    decay = exp(-2.0 * tl.abs(x))
    far = tl.where(x < 0, decay - 1.0, 1.0 - decay)
    tanh = tl.where(near, x * numerator, far) / tl.where(near, denominator, 1.0 + decay)
    # 1 - tanh^2 cancels as tanh saturates. Since 1 - |tanh| = decay * (1 + |tanh|), this does not.
    above_one = 1.0 + tl.abs(tanh)
    return tanh, decay * above_one * above_one


@triton.jit
def quick_tanh_and_slope(x: tl.tensor) -> tl.tuple:
    """For fp32 that comes from 16 bits: half the instructions, for a relative error of 2e-6."""
    decay = tl.exp2(tl.abs(x) * (-2.0 * LOG2_E))
    above_one = 1.0 + decay
    inverse = tl.rsqrt(above_one * above_one)
    far = inverse - decay * inverse
    near = x + x * (x * x) * (-1.0 / 3.0)
    tanh = tl.where(tl.abs(x) < 0.05, near, tl.where(x < 0, -far, far))
    return tanh, 4.0 * (decay * inverse) * inverse


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + exp(-x))
