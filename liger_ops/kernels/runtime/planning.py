"""Chooses tile shapes and launch settings from a row's width and the device's profile.

No plan depends on the number of rows, so new batch sizes compile nothing. The rules here are for
GPUs; `buffered.py` has those for a core that works in one buffer.
"""

from dataclasses import replace
from functools import cache

from ...devices import DeviceProfile
from . import buffered
from .tiling import (
    VECTOR_BYTES,
    WIDEST_HEAD_PIECE,
    Tiling,
    ceil_div,
    next_power_of_2,
    power_of_2_within,
    snug_piece,
)


def _warps(threads: int, profile: DeviceProfile) -> int:
    return max(min(threads, profile.max_threads) // profile.warp_size, 1)


def _threads_for(row_bytes: int, vectors: int) -> int:
    """The fewest threads that hold a row in so many vectors each. Few threads exchange less."""
    return max(next_power_of_2(ceil_div(row_bytes, VECTOR_BYTES * vectors)), 16)


def _fits_three_pieces(count: int, least: int) -> bool:
    """Whether the last quarter of the next power of two would be padding, and `least` or more."""
    quarter = next_power_of_2(count) // 4
    return quarter >= least and count <= 3 * quarter


def _whole_rows(
    profile: DeviceProfile, width: int, itemsize: int, per_row: int, threads: int, vectors: int = 1
) -> Tiling:
    """`threads` threads or more, `per_row` to a row, with rows enough for `vectors` each.

    A row is cut into equal power-of-two pieces (5120 is 5 x 1024) rather than padded to one.
    """
    vector = VECTOR_BYTES // itemsize
    count = ceil_div(width, vector)
    # Under four threads a row, a load would use too little of each cache line.
    most = next_power_of_2(count) // (4 if _fits_three_pieces(count, 4) else 1)
    per_row = min(per_row, most, profile.max_threads)
    piece, threads = per_row * vector, max(threads, per_row)
    repeats = power_of_2_within(vectors // ceil_div(width, piece)) or 1
    return Tiling(profile, width, piece, threads // per_row * repeats, _warps(threads, profile))


def _pipelined(T: Tiling, tile_bytes: int) -> Tiling:
    """Loads two tiles ahead, if they fit in shared memory beside what the sums exchange."""
    return replace(T, stages=3) if 2 * tile_bytes + 32768 <= T.profile.staging_bytes else T


@cache
def norm_forward(profile: DeviceProfile, width: int, itemsize: int) -> Tiling:
    if profile.buffer_bytes:
        return buffered.norm(profile, width, buffered.NORM_FORWARD)
    row_bytes = width * itemsize
    if row_bytes > 65536:
        piece, warps = 32768 // itemsize, _warps(1024, profile)
        # One row a core at a time, so that the rows are still in L2 for the second pass.
        return Tiling(profile, width, piece, 1, warps, programs_per_core=1, stream=True)
    # Two programs of 256 threads fit a core where one of 512 would be alone.
    per_row = max(min(_threads_for(row_bytes, 5), 256), _threads_for(row_bytes, 10))
    return _whole_rows(profile, width, itemsize, per_row, 128, 4)


@cache
def norm_backward(
    profile: DeviceProfile, width: int, itemsize: int, inputs: int, sums: int
) -> Tiling:
    """For a kernel that reads `inputs` tensors and keeps `sums` running sums for each column."""
    if profile.buffer_bytes:
        return buffered.norm(profile, width, buffered.NORM_BACKWARD)
    row_bytes = width * itemsize
    # As many vectors of each tensor as a thread's 255 registers hold.
    per_row = _threads_for(row_bytes, 6 if inputs + sums <= 3 else 5)
    if row_bytes <= 512:
        T = replace(_whole_rows(profile, width, itemsize, per_row, 128, 2), programs_per_core=4)
    elif per_row <= 256 or (inputs + sums == 2 and row_bytes <= 32768):
        # One warp a program, if a row fits: programs then never wait for each other.
        warp = profile.warp_size
        T = _whole_rows(profile, width, itemsize, max(per_row, warp), warp)
        T = replace(T, programs_per_core=min(512 // per_row, 12))
    elif row_bytes <= (40960 if sums == 2 else 49152):
        return _reread_rows(profile, width, itemsize, sums)
    else:
        return _streamed_rows(profile, width, itemsize, inputs, sums)
    return _pipelined(T, inputs * T.rows * T.pieces * T.piece * itemsize)


def _reread_rows(profile: DeviceProfile, width: int, itemsize: int, sums: int) -> Tiling:
    """The sums fill most of a core's registers, so one program has it alone."""
    row_bytes, widest_piece = width * itemsize, 512 * VECTOR_BYTES
    ragged = row_bytes % VECTOR_BYTES > 0 or -row_bytes % widest_piece >= widest_piece // 2
    # Beside two sums, 512 threads have no registers to spare for that, or for more columns.
    crowded = sums == 2 and (ragged or row_bytes > 32768)
    threads = min(256 if crowded else 512, profile.max_threads)
    # As far ahead as L2 has room for every core's rows.
    ahead = (1 + (row_bytes <= 24576)) if sums == 2 else int(row_bytes <= 36864)
    return replace(
        _whole_rows(profile, width, itemsize, threads, threads),
        programs_per_core=1,
        reread=True,
        prefetch=ahead if profile.bulk_prefetch else 0,
        registers=min(profile.registers_per_core // threads, 255),
    )


def _streamed_rows(
    profile: DeviceProfile, width: int, itemsize: int, inputs: int, sums: int
) -> Tiling:
    T = Tiling(profile, width, 8192 // itemsize, 4, _warps(512, profile), 1, 1, stream=True)
    # Twice the rows halve the visits to the sums in memory, where registers allow it.
    tall = _pipelined(replace(T, piece=T.piece // 2, rows=8, warps=_warps(256, profile)), 81920)
    return tall if (inputs, sums) == (2, 1) and tall.stages > 1 else T


@cache
def blocks(
    profile: DeviceProfile, width: int, itemsize: int, persistent: bool = False, vectors: int = 2
) -> Tiling:
    """For kernels whose columns are independent: a tile is one piece of some rows."""
    if profile.buffer_bytes:
        return buffered.blocks(profile, width)
    elements = 128 * vectors * VECTOR_BYTES // itemsize
    piece = snug_piece(width, elements)
    per_core = 16 if persistent else 0
    warps = _warps(128, profile)
    return Tiling(profile, width, piece, elements // piece, warps, programs_per_core=per_core)


@cache
def row_sums(profile: DeviceProfile, width: int, itemsize: int) -> Tiling:
    """For adding up a list of rows, `rows` of them in flight and a vector for each thread."""
    if profile.buffer_bytes:
        return buffered.row_sums(profile, width)
    vector = VECTOR_BYTES // itemsize
    piece = min(next_power_of_2(width), 256 * vector)
    return Tiling(profile, width, piece, 4, _warps(piece // vector, profile))


@cache
def partial_sums(profile: DeviceProfile, width: int) -> Tiling:
    """Narrow, tall tiles: there are few columns to share among the cores, and latency is all."""
    if profile.buffer_bytes:
        return buffered.partial_sums(profile, width)
    piece = min(max(power_of_2_within(width // profile.cores), 8), 64)
    return Tiling(profile, width, piece, 8192 // piece, _warps(256, profile))


@cache
def widest_head(profile: DeviceProfile) -> int:
    """The widest head that a program holds whole."""
    return buffered.widest_head(profile) if profile.buffer_bytes else WIDEST_HEAD_PIECE


@cache
def rotary(
    profile: DeviceProfile, head_size: int, pairs: int, itemsize: int, threads: int = 64
) -> Tiling:
    """A piece is that many of a head's pairs. Four pairs of four heads for each thread."""
    if profile.buffer_bytes:
        return buffered.rotary(profile, head_size, pairs, buffered.ROTARY)
    piece = min(next_power_of_2(pairs or head_size), WIDEST_HEAD_PIECE)
    # The channels that pass through are a tile of as many rows.
    rows = max(4 * threads // max(piece, next_power_of_2(head_size) // 4), 1)
    heads = 4 if itemsize <= 4 else 2
    return Tiling(profile, head_size, piece, rows, _warps(threads, profile), heads=heads)


@cache
def rotary_norm_forward(
    profile: DeviceProfile, head_size: int, pairs: int, itemsize: int
) -> Tiling:
    """Arithmetic bounds these kernels, so 40 pairs are three pieces of 16 rather than one of 64."""
    T = rotary(profile, head_size, pairs, itemsize, threads=128)
    if profile.buffer_bytes or 2 * pairs < head_size or not _fits_three_pieces(pairs, 16):
        return T
    return replace(T, piece=T.piece // 4, rows=2 * T.rows)


@cache
def rotary_norm_backward(
    profile: DeviceProfile, head_size: int, pairs: int, itemsize: int
) -> Tiling:
    if profile.buffer_bytes:
        return buffered.rotary(profile, head_size, pairs, buffered.ROTARY_NORM_BACKWARD)
    T = rotary_norm_forward(profile, head_size, pairs, itemsize)
    taller = itemsize == 2 and T.piece >= pairs
    return replace(T, rows=T.rows * (1 + taller), heads=2, programs_per_core=8)


@cache
def softmax(profile: DeviceProfile, width: int, itemsize: int, twice: bool) -> Tiling:
    """One row a program, walked as `rows` vectors of `piece` logits at a time.

    A row that is walked twice gets a whole core, so that more of it is in cache the second time.
    """
    if profile.buffer_bytes:
        return buffered.softmax(profile, width)
    vector = VECTOR_BYTES // itemsize
    lanes = min(next_power_of_2(ceil_div(width, vector)), 2048 if twice else 1024)
    prefetch = twice and profile.bulk_prefetch and width > 3 * lanes * vector
    return Tiling(profile, width, vector, lanes, _warps(lanes // 2, profile), prefetch=prefetch)
