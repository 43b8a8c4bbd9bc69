"""Kernels of the losses."""

from . import cross_entropy, lm_head, rescale, tvd

__all__ = ["cross_entropy", "lm_head", "rescale", "tvd"]
