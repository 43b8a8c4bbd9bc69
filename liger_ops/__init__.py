"""Fused Triton kernels for training language models, registered as `torch.ops.liger`."""

from torch_library_defs.core import compile_cache as _compile_cache

from . import backend, compat, nn
from .backend import enable_triton, implementation, use_reference
from .devices import DeviceProfile
from .functional import (
    clamped_swiglu,
    cross_entropy,
    divergence,
    dyt,
    embedding,
    fused_add_rms_norm,
    fused_linear_cross_entropy,
    fused_linear_divergence,
    fused_linear_log_probs,
    gated_rms_norm,
    geglu,
    glu,
    group_norm,
    layer_norm,
    llama4_rope,
    lora_linear,
    moe_experts,
    poly_norm,
    qk_norm_rope,
    qwen2vl_mrope,
    relu_squared,
    rms_norm,
    rope,
    rope_single,
    softmax,
    swiglu,
    tvd,
    varlen_attention,
)
from .hf import PatchReport, Verification, patch, patch_trainer, unpatch, unpatch_trainer, verify

if backend.HAS_TRITON:
    from . import kernels  # noqa: F401  (attaches the kernels to the ops)

# Now rather than when the rules are imported, so that the keys do not depend on whether they are.
_compile_cache.track(__name__, "distributed")

__version__ = "0.1.0"

__all__ = [
    "DeviceProfile",
    "PatchReport",
    "Verification",
    "clamped_swiglu",
    "compat",
    "cross_entropy",
    "divergence",
    "dyt",
    "embedding",
    "enable_triton",
    "fused_add_rms_norm",
    "fused_linear_cross_entropy",
    "fused_linear_divergence",
    "fused_linear_log_probs",
    "gated_rms_norm",
    "geglu",
    "glu",
    "group_norm",
    "implementation",
    "layer_norm",
    "llama4_rope",
    "lora_linear",
    "moe_experts",
    "nn",
    "patch",
    "patch_trainer",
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
    "unpatch",
    "unpatch_trainer",
    "use_reference",
    "varlen_attention",
    "verify",
]
