"""Tiles for a core that keeps every value of a tile in one buffer, as an Ascend vector core does.

A GPU spills what its registers cannot hold; here a tile that is too large does not compile. So a
tile is the largest whose live values fit the profile's share of the buffer.

`values` is how many a kernel has live for each element of its tile, at its peak and with its
costliest options, counting two buffers for each load and store. Each family states its own counts,
and the tests hold them to the compiler's IR.
"""

from typing import Any

from ...devices import DeviceProfile
from .tiling import Tiling, power_of_2_within

# A row's own values, such as its sums, count as so many more columns.
_ROW_OVERHEAD = 8
# Triton's tensors hold 2**20 elements at most, and the norms join four tiles into one.
_LARGEST_TILE = 2**18


def _value_bytes(profile: DeviceProfile) -> int:
    # One fp64 argument widens the whole tile, and plans are not told of it.
    return 8 if profile.float64 else 4


def _elements_that_fit(profile: DeviceProfile, values: int) -> int:
    return min(profile.buffer_budget // (values * _value_bytes(profile)), _LARGEST_TILE)


def widest_row(profile: DeviceProfile, values: int) -> int:
    return _elements_that_fit(profile, values) - _ROW_OVERHEAD


def widest_piece(profile: DeviceProfile, values: int) -> int:
    return power_of_2_within(widest_row(profile, values))


def tile(
    profile: DeviceProfile,
    values: int,
    width: int,
    piece: int,
    held: int,
    most_rows: int = 2**30,
    **settings: Any,
) -> Tiling:
    """As many rows as fit, of which `held` columns are on chip at once."""
    row = held + _ROW_OVERHEAD
    rows = min(power_of_2_within(_elements_that_fit(profile, values) // row), most_rows)
    live_bytes = rows * row * values * _value_bytes(profile)
    return Tiling(
        profile, width, piece, rows, 1, programs_per_core=1, live_bytes=live_bytes, **settings
    )
