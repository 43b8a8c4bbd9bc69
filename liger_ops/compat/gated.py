"""liger-kernel's gated activations, and the MLPs that it builds from a Hugging Face config."""

from typing import Any

from torch import Tensor, nn

from .. import functional as ops


def liger_swiglu(a: Tensor, b: Tensor) -> Tensor:
    return ops.swiglu(a, b).to(a.dtype)


def liger_geglu(a: Tensor, b: Tensor) -> Tensor:
    return ops.geglu(a, b).to(a.dtype)


def _scaled(x: Tensor, multiplier: float) -> Tensor:
    return x * multiplier if isinstance(multiplier, Tensor) or multiplier != 1 else x


class LigerSiLUMulFunction:
    @staticmethod
    def apply(
        a: Tensor, b: Tensor, gate_multiplier: float = 1.0, down_multiplier: float = 1.0
    ) -> Tensor:
        return _scaled(liger_swiglu(_scaled(a, gate_multiplier), b), down_multiplier)


class LigerGELUMulFunction:
    apply = staticmethod(liger_geglu)


def require_silu(config: Any, field: str = "hidden_act") -> None:
    activation = getattr(config, field)
    if activation not in ("silu", "swish"):
        raise ValueError(f"a SwiGLU MLP needs config.{field} to be 'silu', got {activation!r}")


class _GatedMLP(nn.Module):
    def __init__(self, config: Any, intermediate_size: int | None = None) -> None:
        super().__init__()
        self.config, self.hidden_size = config, config.hidden_size
        self.intermediate_size = intermediate_size or config.intermediate_size
        bias = bool(getattr(config, "mlp_bias", False))
        self.gate_proj = nn.Linear(self.hidden_size, self.intermediate_size, bias)
        self.up_proj = nn.Linear(self.hidden_size, self.intermediate_size, bias)
        self.down_proj = nn.Linear(self.intermediate_size, self.hidden_size, bias)


class LigerSwiGLUMLP(_GatedMLP):
    def __init__(self, config: Any, intermediate_size: int | None = None) -> None:
        require_silu(config)
        super().__init__(config, intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(liger_swiglu(self.gate_proj(x), self.up_proj(x)))


class LigerQwen3MoeSwiGLUMLP(LigerSwiGLUMLP):
    pass


class LigerSwiGLUMLPForMuseGlimmer(LigerSwiGLUMLP):
    def __init__(self, config: Any) -> None:
        require_silu(config, "hidden_activation")
        _GatedMLP.__init__(self, config)


class LigerHunyuanV1SwiGLUMLP(LigerSwiGLUMLP):
    def __init__(
        self, config: Any, layer_idx: int | None = None, is_shared_mlp: bool = False
    ) -> None:
        super().__init__(config)
        self.layer_idx = layer_idx


class LigerFalconH1SwiGLUMLP(LigerSwiGLUMLP):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.gate_multiplier, self.down_multiplier = config.mlp_multipliers

    def forward(self, x: Tensor) -> Tensor:
        gate = _scaled(self.gate_proj(x), self.gate_multiplier)
        return _scaled(self.down_proj(liger_swiglu(gate, self.up_proj(x))), self.down_multiplier)


class LigerPhi3SwiGLUMLP(nn.Module):
    def __init__(self, config: Any) -> None:
        require_silu(config)
        super().__init__()
        self.config = config
        self.hidden_size, self.intermediate_size = config.hidden_size, config.intermediate_size
        self.gate_up_proj = nn.Linear(self.hidden_size, 2 * self.intermediate_size, bias=False)
        self.down_proj = nn.Linear(self.intermediate_size, self.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(liger_swiglu(*self.gate_up_proj(x).chunk(2, dim=-1)))


class LigerBlockSparseTop2MLP(nn.Module):
    """One of Mixtral's experts: w1 is the gate, w3 the up and w2 the down projection."""

    def __init__(self, config: Any) -> None:
        require_silu(config)
        super().__init__()
        self.hidden_dim, self.ffn_dim = config.hidden_size, config.intermediate_size
        self.w1 = nn.Linear(self.hidden_dim, self.ffn_dim, bias=False)
        self.w2 = nn.Linear(self.ffn_dim, self.hidden_dim, bias=False)
        self.w3 = nn.Linear(self.hidden_dim, self.ffn_dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(liger_swiglu(self.w1(x), self.w3(x)))


class LigerGEGLUMLP(_GatedMLP):
    """Always the tanh GELU, which Gemma's first configs meant when they said "gelu"."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(liger_geglu(self.gate_proj(x), self.up_proj(x)))


class LigerGEGLUMLPForGemma4(LigerGEGLUMLP):
    """With `use_double_wide_mlp`, twice as wide in the layers that share keys and values."""

    def __init__(self, config: Any, layer_idx: int | None = None) -> None:
        wide = (
            layer_idx is not None
            and getattr(config, "use_double_wide_mlp", False)
            and layer_idx >= config.num_hidden_layers - getattr(config, "num_kv_shared_layers", 0)
        )
        _GatedMLP.__init__(self, config, config.intermediate_size * (2 if wide else 1))
