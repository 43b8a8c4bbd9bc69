"""Tile plans of the kernels that walk rows of logits."""

from functools import cache

from torch_library_defs.losses.sweep import CLASS_TILE

from ...devices import DeviceProfile
from ..runtime import buffered
from ..runtime.tiling import VECTOR_BYTES, Tiling, ceil_div, next_power_of_2, warps_for

# The values that each kernel keeps live for an element of its tile.
CROSS_ENTROPY_VALUES, LOG_PROB_VALUES, DIVERGENCE_VALUES = 14, 16, 22


def _in_buffer(profile: DeviceProfile, width: int, values: int) -> Tiling:
    # The one-pass kernel reads whole pieces, so they must divide the sweep's padding.
    piece = min(next_power_of_2(width), CLASS_TILE)
    lanes = next_power_of_2(ceil_div(width, piece))
    # The edges of a row are a tile of two pieces.
    return buffered.tile(profile, values, width, piece, piece, max(lanes, 2))


@cache
def logit_rows(
    profile: DeviceProfile,
    width: int,
    itemsize: int,
    twice: bool,
    values: int = CROSS_ENTROPY_VALUES,
) -> Tiling:
    """A program walks one row, as `rows` vectors of `piece` logits at a time.

    A row that is walked twice gets a whole core, so that more of it is in cache the second time.
    """
    if profile.buffer_bytes:
        return _in_buffer(profile, width, values)
    vector = VECTOR_BYTES // itemsize
    lanes = min(next_power_of_2(ceil_div(width, vector)), 2048 if twice else 1024)
    prefetch = twice and profile.bulk_prefetch and width > 3 * lanes * vector
    return Tiling(profile, width, vector, lanes, warps_for(lanes // 2, profile), prefetch=prefetch)


@cache
def divergence_rows(profile: DeviceProfile, width: int, itemsize: int, again: bool) -> Tiling:
    """As `logit_rows`, for a row of each side."""
    return logit_rows(profile, width, itemsize, again, DIVERGENCE_VALUES)
