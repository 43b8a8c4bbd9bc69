"""What each op under `torch.ops.liger` means: checks, reference, fake and autograd formula.

Importing this package registers the ops. It needs only torch; `liger_ops` adds the Triton kernels.
"""

from . import (
    attention,
    batching,
    compile_cache,
    cross_entropy,
    embedding,
    gated,
    head_slab,
    layer_norm,
    linear_cross_entropy,
    poly_norm,
    qk_norm_rope,
    rescale,
    rms_norm,
    rotary,
    tvd,
)

__all__ = [
    "attention",
    "cross_entropy",
    "embedding",
    "gated",
    "head_slab",
    "layer_norm",
    "linear_cross_entropy",
    "poly_norm",
    "qk_norm_rope",
    "rescale",
    "rms_norm",
    "rotary",
    "tvd",
]

batching.register_rules()
compile_cache.track(__name__)
