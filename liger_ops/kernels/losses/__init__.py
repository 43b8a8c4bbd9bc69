"""Kernels of the losses."""

from . import launchers, tvd

__all__ = ["launchers", "tvd"]
