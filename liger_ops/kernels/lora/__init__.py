"""Kernels of LoRA's narrow products. The base products are cuBLAS's.

Where a program seldom takes a second tile, the loop over tiles hoists nothing, to save registers.
"""

from . import launchers

__all__ = ["launchers"]
