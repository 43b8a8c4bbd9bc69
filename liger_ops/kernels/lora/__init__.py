"""Kernels of LoRA's narrow products. The base products are cuBLAS's.

A program seldom takes a second tile, so the outer loops hoist nothing, which saves registers. They
are not pipelined either: where the inner loops had one turn, Triton 3.6 then gave wrong results.
"""

from . import launchers

__all__ = ["launchers"]
