"""liger-kernel's softmax, squared ReLU and dynamic tanh."""

import torch
from torch import Tensor, nn

from .. import functional as ops


def liger_softmax(x: Tensor) -> Tensor:
    return ops.softmax(x)


def liger_relu_squared(x: Tensor) -> Tensor:
    return ops.relu_squared(x)


def liger_dyt(x: Tensor, alpha: Tensor, gamma: Tensor, beta: Tensor | None) -> Tensor:
    return ops.dyt(x, alpha, gamma, beta)


class LigerSoftmaxFunction:
    @staticmethod
    def apply(input_: Tensor) -> Tensor:
        return liger_softmax(input_)


class LigerReLUSquaredFunction:
    @staticmethod
    def apply(X: Tensor) -> Tensor:
        return liger_relu_squared(X)


class LigerDyTFunction:
    apply = staticmethod(liger_dyt)


class LigerSoftmax(nn.Module):
    def __init__(self) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        return liger_softmax(x)


class LigerReLUSquared(nn.Module):
    def __init__(self) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        return liger_relu_squared(x)


class LigerDyT(nn.Module):
    def __init__(self, hidden_size: int, beta: bool = True, init_alpha: float = 0.5) -> None:
        super().__init__()
        self.hidden_size, self.init_alpha = hidden_size, init_alpha
        self.alpha = nn.Parameter(torch.full((1,), float(init_alpha)))
        self.gamma = nn.Parameter(torch.ones(hidden_size))
        self.beta = nn.Parameter(torch.zeros(hidden_size)) if beta else None

    def forward(self, x: Tensor) -> Tensor:
        return liger_dyt(x, self.alpha, self.gamma, self.beta)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, init_alpha={self.init_alpha}, beta={self.beta is not None}"
