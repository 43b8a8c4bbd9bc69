"""Kernels of rms_norm, fused_add_rms_norm, gated_rms_norm, layer_norm and poly_norm."""

from . import launchers

__all__ = ["launchers"]
