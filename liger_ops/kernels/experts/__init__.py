"""Kernels of a layer of experts.

A pair is a token and one of its experts, numbered as in the flattened `top_k_index`. The products
work on rows: the pairs, sorted by expert.
"""

from . import launchers

__all__ = ["launchers"]
