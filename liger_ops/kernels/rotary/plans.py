"""Tile plans of the rotary kernels. A piece is a number of a head's pairs."""

from dataclasses import dataclass, replace
from functools import cache

from ...devices import DeviceProfile
from ..runtime import buffered
from ..runtime.tiling import Tiling, ceil_div, fits_three_pieces, next_power_of_2, warps_for

LIVE_VALUES = 12
NORM_BACKWARD_LIVE_VALUES = 16
_WIDEST_PIECE = 512


@cache
def widest_head(profile: DeviceProfile) -> int:
    """The widest head that a program holds whole."""
    if not profile.buffer_bytes:
        return _WIDEST_PIECE
    # Its pairs and the channels that pass through are each padded to a power of two.
    return min(buffered.widest_piece(profile, NORM_BACKWARD_LIVE_VALUES) // 2, _WIDEST_PIECE)


def _in_buffer(profile: DeviceProfile, head_size: int, pairs: int, values: int) -> Tiling:
    widest, rest = widest_head(profile), head_size - 2 * pairs
    piece = min(next_power_of_2(pairs), widest // 2)
    held = 2 * piece + (rest and min(next_power_of_2(rest), widest))
    return buffered.tile(profile, values, head_size, piece, held)


@cache
def rope(
    profile: DeviceProfile, head_size: int, pairs: int, itemsize: int, threads: int = 64
) -> Tiling:
    """Each thread takes four pairs of each of four heads."""
    if profile.buffer_bytes:
        return _in_buffer(profile, head_size, pairs, LIVE_VALUES)
    piece = min(next_power_of_2(pairs or head_size), _WIDEST_PIECE)
    # The channels that pass through are a tile of as many rows.
    rows = max(4 * threads // max(piece, next_power_of_2(head_size) // 4), 1)
    heads = 4 if itemsize <= 4 else 2
    return Tiling(profile, head_size, piece, rows, warps_for(threads, profile), heads=heads)


@cache
def norm_forward(profile: DeviceProfile, head_size: int, pairs: int, itemsize: int) -> Tiling:
    """Arithmetic bounds these kernels, so 40 pairs are three pieces of 16 rather than one of 64."""
    T = rope(profile, head_size, pairs, itemsize, threads=128)
    if profile.buffer_bytes or 2 * pairs < head_size or not fits_three_pieces(pairs, 16):
        return T
    return replace(T, piece=T.piece // 4, rows=2 * T.rows)


@cache
def norm_backward(profile: DeviceProfile, head_size: int, pairs: int, itemsize: int) -> Tiling:
    if profile.buffer_bytes:
        return _in_buffer(profile, head_size, pairs, NORM_BACKWARD_LIVE_VALUES)
    T = norm_forward(profile, head_size, pairs, itemsize)
    taller = itemsize == 2 and T.piece >= pairs
    return replace(T, rows=T.rows * (1 + taller), heads=2, programs_per_core=8)


@dataclass(frozen=True, eq=False)
class HeadGroups:
    """A token's `count` heads, as `groups` rows of `group` heads; the last may be short."""

    count: int
    group: int
    groups: int


@cache
def head_groups(count: int, T: Tiling) -> HeadGroups:
    groups = ceil_div(count, T.heads)
    return HeadGroups(count, ceil_div(count, groups or 1), groups)
