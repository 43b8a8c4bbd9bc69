"""Triton kernels. Importing this package attaches them to the ops."""

from . import attention, cross_entropy, embedding, gated, norms, qk_norm_rope, rotary, tvd

__all__ = [
    "attention",
    "cross_entropy",
    "embedding",
    "gated",
    "norms",
    "qk_norm_rope",
    "rotary",
    "tvd",
]
