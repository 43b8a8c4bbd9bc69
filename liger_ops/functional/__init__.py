"""The ops as typed functions. None of them writes to an argument, and all sum in fp32 or wider."""

from .activations import clamped_swiglu, geglu, glu, relu_squared, softmax, swiglu
from .layers import embedding, lora_linear, moe_experts, varlen_attention
from .losses import (
    DEFAULT_MEMORY_BUDGET,
    Reduction,
    cross_entropy,
    divergence,
    fused_linear_cross_entropy,
    fused_linear_divergence,
    fused_linear_log_probs,
    tvd,
)
from .norms import (
    CastingMode,
    dyt,
    fused_add_rms_norm,
    gated_rms_norm,
    group_norm,
    layer_norm,
    poly_norm,
    rms_norm,
)
from .rotary import llama4_rope, qk_norm_rope, qwen2vl_mrope, rope, rope_single

__all__ = [
    "DEFAULT_MEMORY_BUDGET",
    "CastingMode",
    "Reduction",
    "clamped_swiglu",
    "cross_entropy",
    "divergence",
    "dyt",
    "embedding",
    "fused_add_rms_norm",
    "fused_linear_cross_entropy",
    "fused_linear_divergence",
    "fused_linear_log_probs",
    "gated_rms_norm",
    "geglu",
    "glu",
    "group_norm",
    "layer_norm",
    "llama4_rope",
    "lora_linear",
    "moe_experts",
    "poly_norm",
    "qk_norm_rope",
    "qwen2vl_mrope",
    "relu_squared",
    "rms_norm",
    "rope",
    "rope_single",
    "softmax",
    "swiglu",
    "tvd",
    "varlen_attention",
]
