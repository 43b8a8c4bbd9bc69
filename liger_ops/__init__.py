"""Fused Triton kernels for training language models, registered as `torch.ops.liger`."""

from torch_library_defs.core import compile_cache as _compile_cache

from . import backend, compat, nn
from .backend import enable_triton, implementation, use_reference
from .devices import DeviceProfile
from .functional import (
    cross_entropy,
    embedding,
    fused_add_rms_norm,
    fused_linear_cross_entropy,
    geglu,
    layer_norm,
    llama4_rope,
    poly_norm,
    qk_norm_rope,
    qwen2vl_mrope,
    rms_norm,
    rope,
    swiglu,
    tvd,
    varlen_attention,
)
from .hf import PatchReport, Verification, patch, unpatch, verify

if backend.HAS_TRITON:
    from . import kernels  # noqa: F401  (attaches the kernels to the ops)

# Now rather than when the rules are imported, so that the keys do not depend on whether they are.
_compile_cache.track(__name__, "distributed")

__version__ = "0.1.0"

__all__ = [
    "DeviceProfile",
    "PatchReport",
    "Verification",
    "compat",
    "cross_entropy",
    "embedding",
    "enable_triton",
    "fused_add_rms_norm",
    "fused_linear_cross_entropy",
    "geglu",
    "implementation",
    "layer_norm",
    "llama4_rope",
    "nn",
    "patch",
    "poly_norm",
    "qk_norm_rope",
    "qwen2vl_mrope",
    "rms_norm",
    "rope",
    "swiglu",
    "tvd",
    "unpatch",
    "use_reference",
    "varlen_attention",
    "verify",
]
