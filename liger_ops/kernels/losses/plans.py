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


def _lanes(
    profile: DeviceProfile, width: int, itemsize: int, most: int, per_thread: int, fetches: bool
) -> Tiling:
    """A program walks one row, as `rows` vectors of `piece` logits at a time."""
    vector = VECTOR_BYTES // itemsize
    lanes = min(next_power_of_2(ceil_div(width, vector)), most)
    prefetch = fetches and profile.bulk_prefetch and width > 3 * lanes * vector
    warps = warps_for(lanes // per_thread, profile)
    return Tiling(profile, width, vector, lanes, warps, prefetch=prefetch)


@cache
def logit_rows(profile: DeviceProfile, width: int, itemsize: int, twice: bool) -> Tiling:
    """A row that is walked twice gets a whole core, so more of it is in cache the second time."""
    if profile.buffer_bytes:
        return _in_buffer(profile, width, CROSS_ENTROPY_VALUES)
    return _lanes(profile, width, itemsize, 2048 if twice else 1024, 2, twice)


@cache
def log_prob_rows(
    profile: DeviceProfile, width: int, itemsize: int, walks: int, writes: bool
) -> Tiling:
    """A lane's sums take many registers, so a single walk does best in small programs."""
    if profile.buffer_bytes:
        return _in_buffer(profile, width, LOG_PROB_VALUES)
    lanes = 2048 if walks > 1 else 512
    per_thread = 1 if writes and walks == 1 else 2
    return _lanes(profile, width, itemsize, lanes, per_thread, True)


@cache
def divergence_rows(profile: DeviceProfile, width: int, itemsize: int) -> Tiling:
    if profile.buffer_bytes:
        return _in_buffer(profile, width, DIVERGENCE_VALUES)
    return _lanes(profile, width, itemsize, 512, 1, True)
