"""Kernels of LoRA's narrow products. The base products are cuBLAS's.

A program seldom takes a second tile, so loops over tiles hoist nothing, which saves registers.
"""

from . import launchers

__all__ = ["launchers"]
