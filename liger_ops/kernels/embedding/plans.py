"""Tile plans of the embedding kernels."""

from functools import cache

from ...devices import DeviceProfile
from ..runtime import buffered
from ..runtime.elementwise import plan_blocks
from ..runtime.tiling import VECTOR_BYTES, Tiling, next_power_of_2, warps_for

LIVE_VALUES = 9
# So many indices are sorted among themselves before the merge.
CHUNK = 512
_THREADS = 128


def table_blocks(profile: DeviceProfile, width: int, itemsize: int) -> Tiling:
    """For copying rows of the table, and for zeroing those of its gradient."""
    return plan_blocks(profile, width, itemsize, vectors=4)


@cache
def ranks(profile: DeviceProfile, piece: int) -> Tiling:
    """A program ranks `rows` keys against `piece` other keys, or other chunks, at a time."""
    if profile.buffer_bytes:
        return buffered.tile(profile, LIVE_VALUES, CHUNK, piece, piece, most_rows=16)
    return Tiling(profile, CHUNK, piece, 16, warps_for(_THREADS, profile))


@cache
def row_sums(profile: DeviceProfile, width: int, itemsize: int) -> Tiling:
    """For adding up a list of rows, `rows` of them in flight and a vector for each thread."""
    if profile.buffer_bytes:
        piece = min(next_power_of_2(width), buffered.widest_piece(profile, LIVE_VALUES))
        return buffered.tile(profile, LIVE_VALUES, width, piece, piece, most_rows=1)
    vector = VECTOR_BYTES // itemsize
    piece = min(next_power_of_2(width), _THREADS * vector)
    return Tiling(profile, width, piece, 8, warps_for(piece // vector, profile))
