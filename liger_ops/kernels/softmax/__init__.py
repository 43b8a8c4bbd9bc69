"""softmax: `held` keeps rows in registers, and `split` shares a wide one among programs.

The width is a run-time value, since it is often a sequence's length.
"""

from . import launchers

__all__ = ["launchers"]
