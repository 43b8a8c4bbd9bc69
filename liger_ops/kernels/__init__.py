"""Triton kernels. Importing this package attaches them to the ops."""

from . import attention, embedding, gated, losses, norms, rotary

__all__ = ["attention", "embedding", "gated", "losses", "norms", "rotary"]
