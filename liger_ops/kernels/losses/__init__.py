"""Kernels of the losses."""

from . import cross_entropy, divergence, lm_head, log_probs, rescale, tvd

__all__ = ["cross_entropy", "divergence", "lm_head", "log_probs", "rescale", "tvd"]
