"""Activations, gated and plain."""

from typing import Literal

from torch import Tensor

import torch_library_defs as defs


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up` for equal shapes, in the promotion of their dtypes."""
    return defs.gated.swiglu(gate, up)


def geglu(gate: Tensor, up: Tensor, approximate: Literal["tanh", "none"] = "tanh") -> Tensor:
    """`gelu(gate) * up` for equal shapes, in the promotion of their dtypes; "none" is exact."""
    return defs.gated.geglu(gate, up, approximate)


def glu(gate: Tensor, up: Tensor) -> Tensor:
    """`sigmoid(gate) * up` for equal shapes, in the promotion of their dtypes."""
    return defs.gated.glu(gate, up)


def clamped_swiglu(
    gate_up: Tensor,
    alpha: float = 1.702,
    limit: float | None = 7.0,
    up_offset: float = 1.0,
    interleaved: bool = True,
) -> Tensor:
    """`gate * sigmoid(alpha * gate) * (up + up_offset)`. The defaults are gpt-oss's.

    Args:
        gate_up: `[..., 2I]`, for a result of `[..., I]`.
        limit: first clamps the gate from above, and the up on both sides.
        interleaved: gates and ups alternate, where otherwise they are two halves.
    """
    return defs.gated.clamped_swiglu(gate_up, alpha, limit, up_offset, interleaved)


def relu_squared(x: Tensor) -> Tensor:
    """`relu(x) ** 2`."""
    return defs.gated.relu_squared(x)


def softmax(x: Tensor) -> Tensor:
    """`F.softmax` over the last dimension, in x's dtype."""
    return defs.softmax.softmax(x)
