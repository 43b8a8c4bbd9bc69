"""What the kernels of both layouts share. An operand is `(tensor, its samples' stride)`."""

import triton
import triton.language as tl


@triton.jit
def sample_pointer(X: tl.tuple, sample: tl.tensor) -> tl.tensor:
    return X[0] + tl.cast(sample, tl.int64) * X[1]


@triton.jit
def load_parameter(
    W: tl.tensor, channels: tl.tensor, live: tl.tensor, ABSENT: tl.constexpr, ACC: tl.constexpr
) -> tl.tensor:
    if W is None:
        return tl.full((), ABSENT, ACC)
    else:
        return tl.load(W + channels, live, other=0.0).to(ACC)


@triton.jit
def input_gradient(
    centered: tl.tensor,
    grad: tl.tensor,
    weight: tl.tensor,
    inverse: tl.tensor,
    plain: tl.tensor,
    along: tl.tensor,
) -> tl.tensor:
    """`plain` is the group's mean of `grad * weight`, and `along` of that times `centered`."""
    return grad * (weight * inverse) - (
        centered * (along * inverse * inverse * inverse) + plain * inverse
    )


@triton.jit
def inverse_deviation(variance: tl.tensor, eps: tl.tensor) -> tl.tensor:
    # Rounding can leave a constant group's variance just below 0.
    return tl.rsqrt(tl.where(variance < 0, 0.0, variance) + tl.full((), eps, variance.dtype))
