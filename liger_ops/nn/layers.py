"""Norms, gated MLPs and the embedding, as modules over the ops.

Parameters are named as in `torch.nn` and Hugging Face, so their state dicts load unchanged.
"""

from collections.abc import Sequence
from typing import Literal, overload

import torch
from torch import Tensor, nn
from torch.types import Device

from liger_ops import functional as ops
from torch_library_defs.gated_rms_norm import ACTIVATIONS
from torch_library_defs.rms_norm import CASTING_MODES


def check_choice(module: str, name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{module}: {name} must be one of {choices}, got {value!r}")


def _width(module: str, shape: int | Sequence[int]) -> int:
    if not isinstance(shape, Sequence):
        return shape
    if len(shape) != 1:
        raise ValueError(
            f"{module}: normalized_shape must have one dimension, got {tuple(shape)}; "
            "flatten the trailing dimensions first"
        )
    return shape[0]


def check_width(module: str, x: Tensor, width: int) -> None:
    # Without a weight, the op has nothing to compare the width with.
    if x.dim() == 0 or x.shape[-1] != width:
        raise ValueError(f"{module}: x must have shape [..., {width}], got {list(x.shape)}")


class RMSNorm(nn.RMSNorm):
    """`rms_norm` over the last dimension, scaled by `offset + weight`, which starts at 1.

    The defaults are Llama's; Gemma's are `offset=1.0, casting_mode="gemma"`. Unlike in
    `torch.nn.RMSNorm`, `eps` is always a number and does not follow the dtype.
    """

    eps: float

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-6,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        offset: float = 0.0,
        casting_mode: ops.CastingMode = "llama",
    ) -> None:
        check_choice("RMSNorm", "casting_mode", casting_mode, CASTING_MODES)
        if eps is None:
            raise ValueError("RMSNorm: eps must be a number, got None")
        self.offset = offset  # first, because the base class calls reset_parameters
        self.casting_mode = casting_mode
        width = _width("RMSNorm", normalized_shape)
        super().__init__(width, eps, elementwise_affine, device, dtype)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.constant_(self.weight, 1.0 - self.offset)

    @overload
    def forward(self, x: Tensor, residual: None = None) -> Tensor: ...

    @overload
    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]: ...

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """Return `norm(x)`, or given a residual, `(norm(x + residual), x + residual)`."""
        if self.weight is None:
            check_width("RMSNorm", x, self.normalized_shape[0])
        options = self.weight, self.eps, self.offset, self.casting_mode
        if residual is None:
            return ops.rms_norm(x, *options)
        return ops.fused_add_rms_norm(x, residual, *options)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, offset={self.offset}, casting_mode={self.casting_mode!r}"


class GatedRMSNorm(nn.RMSNorm):
    """`gated_rms_norm` of `forward(x, gate)`, with a weight that starts at 1.

    The defaults are those of Qwen3-Next's gated norm; Mamba 2's has `gate_first=True`.
    """

    eps: float

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-6,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Literal["silu", "sigmoid"] = "silu",
        gate_first: bool = False,
        group_size: int | None = None,
        casting_mode: ops.CastingMode = "llama",
    ) -> None:
        check_choice("GatedRMSNorm", "activation", activation, tuple(ACTIVATIONS))
        check_choice("GatedRMSNorm", "casting_mode", casting_mode, CASTING_MODES)
        if eps is None:
            raise ValueError("GatedRMSNorm: eps must be a number, got None")
        width = _width("GatedRMSNorm", normalized_shape)
        if group_size is not None and (group_size <= 0 or width % group_size):
            raise ValueError(f"GatedRMSNorm: group_size must divide {width}, got {group_size}")
        super().__init__(width, eps, elementwise_affine, device, dtype)
        self.activation, self.gate_first = activation, gate_first
        self.group_size, self.casting_mode = group_size, casting_mode

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:  # type: ignore[override]
        if self.weight is None:
            check_width("GatedRMSNorm", x, self.normalized_shape[0])
        options = self.activation, self.gate_first, self.group_size, self.casting_mode
        return ops.gated_rms_norm(x, gate, self.weight, self.eps, *options)

    def extra_repr(self) -> str:
        names = ("activation", "gate_first", "group_size", "casting_mode")
        return ", ".join([super().extra_repr(), *(f"{n}={getattr(self, n)!r}" for n in names)])


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm` over the last dimension only."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        width = _width("LayerNorm", normalized_shape)
        super().__init__(width, eps, elementwise_affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        if self.weight is None:
            check_width("LayerNorm", input, self.normalized_shape[0])
        return ops.layer_norm(input, self.weight, self.bias, self.eps)


class GroupNorm(nn.GroupNorm):
    """`torch.nn.GroupNorm`, with a result in the input's dtype whatever the parameters' are."""

    def forward(self, input: Tensor) -> Tensor:
        return ops.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class PolyNorm(nn.Module):
    """`poly_norm` with three learned weights, starting at 1/3, and a learned bias."""

    def __init__(
        self, eps: float = 1e-6, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        if eps >= 1:  # most likely a width, which the other norms take first
            raise ValueError(f"PolyNorm: eps must be below 1, got {eps}; it takes no width")
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.empty(3, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 1 / 3)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return ops.poly_norm(x, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"eps={self.eps}"


class _GatedMLP(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias, device, dtype)

    def reset_parameters(self) -> None:
        for linear in (self.gate_proj, self.up_proj, self.down_proj):
            linear.reset_parameters()


class SwiGLUMLP(_GatedMLP):
    """`down_proj(silu(gate_proj(x)) * up_proj(x))`, as in Llama."""

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(ops.swiglu(self.gate_proj(x), self.up_proj(x)))


class GEGLUMLP(_GatedMLP):
    """`down_proj(gelu(gate_proj(x)) * up_proj(x))`, as in Gemma."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        approximate: Literal["tanh", "none"] = "tanh",
    ) -> None:
        check_choice("GEGLUMLP", "approximate", approximate, ("tanh", "none"))
        super().__init__(hidden_size, intermediate_size, bias, device, dtype)
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(ops.geglu(self.gate_proj(x), self.up_proj(x), self.approximate))

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"


class Embedding(nn.Embedding):
    """`torch.nn.Embedding` without `max_norm`, `scale_grad_by_freq` and `sparse`."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        # The whole signature is kept for the inherited from_pretrained.
        super().__init__(
            num_embeddings,
            embedding_dim,
            padding_idx,
            max_norm,
            norm_type,
            scale_grad_by_freq,
            sparse,
            _weight,
            _freeze,
            device,
            dtype,
        )
        self._check_options()

    def _check_options(self) -> None:
        if self.max_norm is not None or self.scale_grad_by_freq or self.sparse:
            raise NotImplementedError(
                "Embedding: max_norm, scale_grad_by_freq and sparse are not supported, got "
                f"{self.max_norm}, {self.scale_grad_by_freq} and {self.sparse}; "
                "use torch.nn.Embedding"
            )

    def forward(self, input: Tensor) -> Tensor:
        self._check_options()  # they are plain attributes, which can be set later
        return ops.embedding(self.weight, input, self.padding_idx)
