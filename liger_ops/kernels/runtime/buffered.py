"""Plans for a core that keeps every value of a tile in one buffer, as an Ascend vector core does.

A GPU spills what its registers cannot hold; here a tile that is too large does not compile. So a
tile is the largest whose live values fit the profile's share of the buffer.
"""

from typing import Any

from torch_library_defs.losses.chunked_head import CLASS_TILE

from ...devices import DeviceProfile
from .tiling import (
    WIDEST_HEAD_PIECE,
    Tiling,
    ceil_div,
    next_power_of_2,
    power_of_2_within,
    snug_piece,
)

# The values that a kernel has live for each element of its tile, at its peak and with its costliest
# options, counting two buffers for each load and store. The tests hold these to the IR.
NORM_FORWARD = 12
NORM_BACKWARD = 18
BLOCKS = 10
ROW_SUMS = 7
PARTIAL_SUMS = 5
ROTARY = 12
ROTARY_NORM_BACKWARD = 16
SOFTMAX = 14

# A row's own values, such as its sums, count as so many more columns.
_ROW_OVERHEAD = 8
# Triton's tensors hold 2**20 elements at most, and the norms join four tiles into one.
_LARGEST_TILE = 2**18


def _value_bytes(profile: DeviceProfile) -> int:
    # One fp64 argument widens the whole tile, and plans are not told of it.
    return 8 if profile.float64 else 4


def _room(profile: DeviceProfile, values: int) -> int:
    """How many elements fit."""
    return min(profile.buffer_budget // (values * _value_bytes(profile)), _LARGEST_TILE)


def _widest_piece(profile: DeviceProfile, values: int) -> int:
    return power_of_2_within(_room(profile, values) - _ROW_OVERHEAD)


def _tile(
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
    rows = min(power_of_2_within(_room(profile, values) // row), most_rows)
    live_bytes = rows * row * values * _value_bytes(profile)
    return Tiling(
        profile, width, piece, rows, 1, programs_per_core=1, live_bytes=live_bytes, **settings
    )


def norm(profile: DeviceProfile, width: int, values: int) -> Tiling:
    widest = _widest_piece(profile, values)
    piece = snug_piece(width, widest)
    held = ceil_div(width, piece) * piece
    if held + _ROW_OVERHEAD <= _room(profile, values):
        return _tile(profile, values, width, piece, held)
    return _tile(profile, values, width, widest, widest, stream=True)


def blocks(profile: DeviceProfile, width: int) -> Tiling:
    piece = snug_piece(width, _widest_piece(profile, BLOCKS))
    return _tile(profile, BLOCKS, width, piece, piece)


def row_sums(profile: DeviceProfile, width: int) -> Tiling:
    piece = min(next_power_of_2(width), _widest_piece(profile, ROW_SUMS))
    return _tile(profile, ROW_SUMS, width, piece, piece, most_rows=1)


def partial_sums(profile: DeviceProfile, width: int) -> Tiling:
    piece = min(next_power_of_2(ceil_div(width, profile.cores)), 256)
    return _tile(profile, PARTIAL_SUMS, width, piece, piece, next_power_of_2(profile.cores))


def widest_head(profile: DeviceProfile) -> int:
    # Its pairs and the channels that pass through are each padded to a power of two.
    return min(_widest_piece(profile, ROTARY_NORM_BACKWARD) // 2, WIDEST_HEAD_PIECE)


def rotary(profile: DeviceProfile, head_size: int, pairs: int, values: int) -> Tiling:
    widest, rest = widest_head(profile), head_size - 2 * pairs
    piece = min(next_power_of_2(pairs), widest // 2)
    held = 2 * piece + (rest and min(next_power_of_2(rest), widest))
    return _tile(profile, values, head_size, piece, held)


def softmax(profile: DeviceProfile, width: int) -> Tiling:
    # The one-pass kernel reads whole pieces, so they must divide the loss head's padding.
    piece = min(next_power_of_2(width), CLASS_TILE)
    lanes = next_power_of_2(ceil_div(width, piece))
    # The edges of a row are a tile of two pieces.
    return _tile(profile, SOFTMAX, width, piece, piece, max(lanes, 2))
