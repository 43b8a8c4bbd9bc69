"""What each op under `torch.ops.liger` means: checks, reference, fake and autograd formula.

Importing this package registers the ops. It needs only torch; `liger_ops` adds the Triton kernels.
"""

from . import attention, embedding, gated, layer_norm, poly_norm, qk_norm_rope, rms_norm, rotary
from .core import batching, compile_cache
from .losses import cross_entropy, head_slab, linear_cross_entropy, rescale, tvd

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
