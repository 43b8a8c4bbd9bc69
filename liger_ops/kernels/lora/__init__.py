"""Kernels of LoRA: what cuBLAS cannot do in one pass over the activations."""

from . import launchers

__all__ = ["launchers"]
