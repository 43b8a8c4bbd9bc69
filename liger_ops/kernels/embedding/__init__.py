"""Kernels of embedding."""

from . import backward, forward

__all__ = ["backward", "forward"]
