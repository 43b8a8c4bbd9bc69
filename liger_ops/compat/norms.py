"""liger-kernel's norms. Results have x's dtype, whatever the weight's is."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import functional as ops
from .options import casting_mode_of, require_triton


def liger_rms_norm(
    X: Tensor,
    W: Tensor | None,
    eps: float,
    offset: float = 0.0,
    casting_mode: str | int = "llama",
    in_place: bool = True,
) -> Tensor:
    return ops.rms_norm(X, W, eps, offset, casting_mode_of(casting_mode)).to(X.dtype)


def liger_fused_add_rms_norm(
    X: Tensor,
    R: Tensor,
    W: Tensor | None,
    eps: float,
    offset: float = 0.0,
    casting_mode: str | int = "llama",
    in_place: bool = True,
) -> tuple[Tensor, Tensor]:
    y, h = ops.fused_add_rms_norm(X, R, W, eps, offset, casting_mode_of(casting_mode))
    return y.to(X.dtype), h.to(X.dtype)


def liger_layer_norm(X: Tensor, W: Tensor | None, B: Tensor | None, eps: float) -> Tensor:
    return ops.layer_norm(X, W, B, eps)


def liger_group_norm(
    X: Tensor,
    affine_scaling_weight: Tensor | None,
    affine_shifting_bias: Tensor | None,
    num_channels: int,
    num_groups: int,
    eps: float,
) -> Tensor:
    if X.dim() < 2 or X.shape[1] != num_channels:
        raise ValueError(
            f"num_channels={num_channels} needs X of [N, {num_channels}, ...], got {list(X.shape)}"
        )
    return ops.group_norm(X, num_groups, affine_scaling_weight, affine_shifting_bias, eps)


def liger_poly_norm(
    X: Tensor, W: Tensor, B: Tensor, eps: float = 1e-6, in_place: bool = True
) -> Tensor:
    return ops.poly_norm(X, W, B, eps)


class LigerRMSNormFunction:
    @staticmethod
    def apply(
        X: Tensor,
        W: Tensor | None,
        eps: float,
        offset: float = 0.0,
        casting_mode: str | int = "llama",
        in_place: bool = True,
        row_mode: bool | None = None,
    ) -> Tensor:
        return liger_rms_norm(X, W, eps, offset, casting_mode)


class LigerFusedAddRMSNormFunction:
    @staticmethod
    def apply(
        X: Tensor,
        R: Tensor,
        W: Tensor | None,
        eps: float,
        offset: float = 0.0,
        casting_mode: str | int = "llama",
        in_place: bool = False,
    ) -> tuple[Tensor, Tensor]:
        return liger_fused_add_rms_norm(X, R, W, eps, offset, casting_mode)


class LigerLayerNormFunction:
    apply = staticmethod(liger_layer_norm)


class LigerGroupNormFunction:
    apply = staticmethod(liger_group_norm)


class LigerPolyNormFunction:
    apply = staticmethod(liger_poly_norm)


def _new_weight(size: Any, init_fn: str) -> nn.Parameter:
    if init_fn not in ("ones", "zeros"):
        raise ValueError(f"init_fn must be 'ones' or 'zeros', got {init_fn!r}")
    if size is None:
        raise ValueError("a norm with a weight needs its size, got None")
    return nn.Parameter(torch.ones(size) if init_fn == "ones" else torch.zeros(size))


def _new_bias(size: int, is_random: bool) -> nn.Parameter:
    return nn.Parameter(torch.randn(size) if is_random else torch.zeros(size))


class _RMSNorm(nn.Module):
    weight: Tensor | None

    def __init__(
        self,
        weight: nn.Parameter | None,
        eps: float,
        offset: float,
        casting_mode: str | int,
        in_place: bool,
    ) -> None:
        casting_mode_of(casting_mode)  # raises now if the mode is unknown
        super().__init__()
        self.register_parameter("weight", weight)
        self.variance_epsilon, self.offset = eps, offset
        self.casting_mode, self.in_place = casting_mode, in_place

    def extra_repr(self) -> str:
        shape = None if self.weight is None else tuple(self.weight.shape)
        return f"{shape}, eps={self.variance_epsilon}, offset={self.offset}"


class LigerRMSNorm(_RMSNorm):
    def __init__(
        self,
        hidden_size: int | None,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str | int = "llama",
        init_fn: str = "ones",
        in_place: bool = True,
        row_mode: bool | None = None,
        elementwise_affine: bool = True,
    ) -> None:
        weight = _new_weight(hidden_size, init_fn) if elementwise_affine else None
        super().__init__(weight, eps, offset, casting_mode, in_place)
        self.row_mode, self.elementwise_affine = row_mode, elementwise_affine

    def forward(self, hidden_states: Tensor) -> Tensor:
        return liger_rms_norm(
            hidden_states, self.weight, self.variance_epsilon, self.offset, self.casting_mode
        )


class LigerFusedAddRMSNorm(_RMSNorm):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str | int = "llama",
        init_fn: str = "ones",
        in_place: bool = False,
    ) -> None:
        super().__init__(_new_weight(hidden_size, init_fn), eps, offset, casting_mode, in_place)

    def forward(self, hidden_states: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        options = (self.variance_epsilon, self.offset, self.casting_mode)
        return liger_fused_add_rms_norm(hidden_states, residual, self.weight, *options)


class LigerLayerNorm(nn.Module):
    """It always has a bias to train. `bias` only says whether that starts random or at zero."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        bias: bool = False,
        init_fn: str = "ones",
        impl: str | None = None,
        mode: str | None = None,
        backend: str | None = None,
    ) -> None:
        require_triton(impl=impl, mode=mode, backend=backend)
        super().__init__()
        self.hidden_size, self.eps, self.variance_epsilon = hidden_size, eps, eps
        self.weight = _new_weight(hidden_size, init_fn)
        self.bias = _new_bias(hidden_size, bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return liger_layer_norm(hidden_states, self.weight, self.bias, self.variance_epsilon)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.variance_epsilon}"


class LigerGroupNorm(nn.Module):
    """The channels come before the groups, unlike in torch. `bias` is as in `LigerLayerNorm`."""

    def __init__(
        self,
        num_channels: int,
        num_groups: int,
        eps: float = 1e-6,
        bias: bool = False,
        init_fn: str = "ones",
    ) -> None:
        if num_groups <= 0 or num_channels % num_groups:
            raise ValueError(
                f"num_groups must divide the {num_channels} channels, got {num_groups}"
            )
        super().__init__()
        self.num_channels, self.num_groups = num_channels, num_groups
        self.eps, self.variance_epsilon = eps, eps
        self.weight, self.bias = _new_weight(num_channels, init_fn), _new_bias(num_channels, bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        options = (self.num_channels, self.num_groups, self.variance_epsilon)
        return liger_group_norm(hidden_states, self.weight, self.bias, *options)

    def extra_repr(self) -> str:
        return f"{self.num_channels}, num_groups={self.num_groups}, eps={self.variance_epsilon}"


class LigerPolyNorm(nn.Module):
    def __init__(self, eps: float = 1e-6, in_place: bool = True) -> None:
        super().__init__()
        self.variance_epsilon, self.in_place = eps, in_place
        self.weight = nn.Parameter(torch.full((3,), 1 / 3))
        self.bias = nn.Parameter(torch.ones(()))

    def forward(self, hidden_states: Tensor) -> Tensor:
        return liger_poly_norm(hidden_states, self.weight, self.bias, self.variance_epsilon)

    def extra_repr(self) -> str:
        return f"eps={self.variance_epsilon}"
