"""What each op under `torch.ops.liger` means: checks, reference, fake and autograd formula.

Importing this package registers the ops. It needs only torch; `liger_ops` adds the Triton kernels.
"""

from . import (
    attention,
    dyt,
    embedding,
    experts,
    gated,
    gated_linear,
    gated_rms_norm,
    group_norm,
    layer_norm,
    poly_norm,
    qk_norm_rope,
    rms_norm,
    rotary,
    softmax,
)
from .core import compile_cache, moved
from .lora import linear as lora_linear
from .lora import mlp as lora_mlp
from .lora import split_mlp
from .losses import (
    cross_entropy,
    divergence,
    linear_cross_entropy,
    linear_divergence,
    linear_log_probs,
    rescale,
    tvd,
    tvd_signs,
)
from .losses import vocabulary_shard as head_slab

__all__ = [
    "attention",
    "cross_entropy",
    "divergence",
    "dyt",
    "embedding",
    "experts",
    "gated",
    "gated_linear",
    "gated_rms_norm",
    "group_norm",
    "head_slab",
    "layer_norm",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_log_probs",
    "lora_linear",
    "lora_mlp",
    "poly_norm",
    "qk_norm_rope",
    "rescale",
    "rms_norm",
    "rotary",
    "softmax",
    "split_mlp",
    "tvd",
    "tvd_signs",
]

compile_cache.track(__name__)
moved.keep_old_paths(
    __name__,
    {
        "batching": "core.batching",
        "checks": "core.checks",
        "chunked_head": "losses.sweep",
        "compile_cache": "core.compile_cache",
        "cross_entropy": "losses.cross_entropy",
        "eager_dispatch": "core.eager_dispatch",
        "gradients": "core.gradients",
        "head_slab": "losses.vocabulary_shard",
        "labels": "losses.labels",
        "layout": "core.layout",
        "linear_cross_entropy": "losses.linear_cross_entropy",
        "op": "core.op",
        "precision": "core.precision",
        "rescale": "losses.rescale",
        "sharded": "core.sharded",
        "softmax_rows": "losses.cross_entropy_math",
        "tvd": "losses.tvd",
    },
)
