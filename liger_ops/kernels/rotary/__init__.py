"""Kernels of the rotary embeddings, alone and after a norm."""

from . import qk_norm_rope, rope

__all__ = ["qk_norm_rope", "rope"]
