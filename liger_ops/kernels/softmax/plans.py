"""Tile plans of softmax."""

from functools import cache

from ...devices import DeviceProfile
from ..runtime import buffered
from ..runtime.tiling import Tiling, ceil_div, next_power_of_2, warps_for

LIVE_VALUES = 12
# The widest row that a program holds, as the values that it computes with.
_HELD_BYTES = 128 * 1024
# What a program reads of a wider row. The segments of all running programs should fit in L2.
_SEGMENT_BYTES = 16 * 1024


def piece_for(width: int) -> int:
    """Rows are padded to at most eight such pieces, so that few variants serve every width."""
    bound = next_power_of_2(width)
    return max(bound // 8, min(bound, 32 if width % 2 else 64))


@cache
def held(
    profile: DeviceProfile, piece: int, pieces: int, vector: int, itemsize: int
) -> Tiling | None:
    """None if a program cannot hold such a row."""
    width = piece * pieces
    if profile.buffer_bytes:
        fits = width <= buffered.widest_row(profile, LIVE_VALUES)
        return buffered.tile(profile, LIVE_VALUES, width, piece, width) if fits else None
    if width * max(itemsize, 4) > _HELD_BYTES:
        return None
    # What a thread takes of each piece. Narrow rows then stay within a warp, and need no barrier.
    each = max(vector, 4)
    warps = warps_for(piece // each, profile)
    rows = max(warps * profile.warp_size * each // piece, 1) * max(4 // next_power_of_2(pieces), 1)
    return Tiling(profile, width, piece, rows, warps, vector=vector)


@cache
def split(profile: DeviceProfile, vector: int) -> Tiling:
    """`width` is what a program loads in one step."""
    if profile.buffer_bytes:
        piece = buffered.widest_piece(profile, LIVE_VALUES)
        return buffered.tile(profile, LIVE_VALUES, piece, piece, piece, 1, peers=64)
    warps = warps_for(256, profile)
    threads = warps * profile.warp_size
    piece = threads * max(vector, 4)
    return Tiling(
        profile,
        4 * piece,
        piece,
        1,
        warps,
        lag=2 * profile.cores,
        vector=vector,
        peers=threads,
    )


def steps(T: Tiling, width: int, column_bytes: int) -> int:
    """How many steps make a segment."""
    count = min(ceil_div(width * column_bytes, _SEGMENT_BYTES), T.peers)
    return ceil_div(width, T.width * count)
