"""Tile plans of group_norm."""

from functools import cache

from ...devices import DeviceProfile
from ..runtime import buffered
from ..runtime.tiling import VECTOR_BYTES, Tiling, ceil_div, next_power_of_2, warps_for

LIVE_VALUES = 18
# The most that one program reads as a whole group, and what it reads of a larger one.
_WHOLE_BYTES, _SEGMENT_BYTES = 160 * 1024, 128 * 1024
_WIDEST_RUN = 1024


def _buffered_piece(profile: DeviceProfile) -> int:
    return min(buffered.widest_piece(profile, LIVE_VALUES), 256)


@cache
def runs(
    profile: DeviceProfile, per_group: int, bound: int, vector: int, splits: bool, lag: int = 0
) -> Tiling:
    """For channels of up to `bound` positions, a power of two. A tile's row is a run."""
    if profile.buffer_bytes:
        width = min(bound, _buffered_piece(profile))
        return buffered.tile(profile, LIVE_VALUES, width, width, width, 8, peers=64 * splits)
    # A thread's loads in a step, and the fewest elements that a run's threads take with each.
    loads, least = (4, 64) if vector == 8 else (8, 32) if vector > 1 else (16, 16)
    piece = min(max(bound // loads, least), bound, profile.warp_size * vector)
    width, lanes = min(bound, piece * loads), piece // vector
    # A small group gets no more threads than it has work for.
    enough = next_power_of_2(per_group) * (bound // width) * lanes
    warps = warps_for(256 if bound == _WIDEST_RUN else min(enough, 128), profile)
    threads = warps * profile.warp_size
    return Tiling(
        profile,
        width,
        piece,
        threads // lanes,
        warps,
        prefetch=profile.bulk_prefetch and vector < 8,
        lag=lag,
        vector=vector,
        peers=threads * splits,
    )


def channels_first(
    profile: DeviceProfile, per_group: int, positions: int, vector: int, element_bytes: int
) -> tuple[Tiling, int, int]:
    """The plan, the steps in a segment, and the segments in a group."""
    size, bound = (
        per_group * positions * element_bytes,
        min(next_power_of_2(positions), _WIDEST_RUN),
    )
    # The programs of a group that takes up much of the device would wait long for each other.
    lags = size > max(profile.cores // 4, 1) * _SEGMENT_BYTES
    T = runs(profile, per_group, bound, vector, size > _WHOLE_BYTES, profile.cores * lags)
    segment_bytes = _SEGMENT_BYTES // 2 if lags else _SEGMENT_BYTES  # More then stay in cache.
    total = T.row_tiles(per_group * ceil_div(positions, T.width))
    steps = ceil_div(total, min(ceil_div(size, segment_bytes), T.peers or 1))
    return T, steps, ceil_div(total, steps)


@cache
def channels_last(profile: DeviceProfile, channels: int, itemsize: int, inputs: int) -> Tiling:
    """A tile is `rows` positions of a strip of `piece` channels."""
    piece = min(next_power_of_2(channels), 64)
    if profile.buffer_bytes:
        return buffered.tile(profile, LIVE_VALUES, channels, piece, piece)
    rows = 128 * VECTOR_BYTES // itemsize // piece
    return Tiling(profile, channels, piece, rows, warps_for(128, profile), loads=8 // inputs)


@cache
def merge(profile: DeviceProfile) -> Tiling:
    """A program takes the summaries of one group, so many at a time."""
    if profile.buffer_bytes:
        piece = _buffered_piece(profile)
        return buffered.tile(profile, LIVE_VALUES, piece, piece, piece, 1)
    return Tiling(profile, 512, 512, 1, warps_for(128, profile))


def span(T: Tiling, strips: int, positions: int) -> int:
    """How many positions of a strip a program takes: whole steps, few enough to fill the device."""
    step, spans = T.rows * T.loads, max(4 * T.profile.cores // strips, 1)
    # A longer run of additions in one accumulator would lose digits.
    return step * min(ceil_div(positions, step * spans), 32)
