"""Activations, and the dynamic tanh that stands in for a norm."""

import torch
from torch import Tensor, nn
from torch.types import Device

from liger_ops import functional as ops

from .layers import check_width


class ReLUSquared(nn.Module):
    """`relu(x) ** 2`."""

    def forward(self, input: Tensor) -> Tensor:
        return ops.relu_squared(input)


class Softmax(nn.Softmax):
    """`torch.nn.Softmax` over the last dimension only."""

    dim: int

    def __init__(self, dim: int = -1) -> None:
        super().__init__(dim)

    def forward(self, input: Tensor) -> Tensor:
        if self.dim not in (-1, input.dim() - 1):
            raise ValueError(
                f"Softmax: dim must be the last of the input's {input.dim()} dimensions, "
                f"got {self.dim}; use torch.nn.Softmax"
            )
        return ops.softmax(input)


class DyT(nn.Module):
    """`dyt`, with `alpha` starting at `init_alpha`, the weight at 1 and the bias at 0."""

    weight: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        num_features: int,
        init_alpha: float = 0.5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_features, self.init_alpha = num_features, init_alpha
        self.alpha = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        for name, present in ("weight", elementwise_affine), ("bias", elementwise_affine and bias):
            empty = torch.empty(num_features, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(empty) if present else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter, value in (self.alpha, self.init_alpha), (self.weight, 1), (self.bias, 0):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    def forward(self, x: Tensor) -> Tensor:
        if self.weight is None:
            check_width("DyT", x, self.num_features)
        return ops.dyt(x, self.alpha, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.num_features}, init_alpha={self.init_alpha}"
