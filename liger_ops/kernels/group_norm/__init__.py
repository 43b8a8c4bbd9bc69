"""group_norm, in either layout. The number of positions is a run-time value."""

from . import launchers

__all__ = ["launchers"]
