"""Tile plans of the norm kernels."""

from dataclasses import replace
from functools import cache

from ...devices import DeviceProfile
from ..runtime import buffered
from ..runtime.tiling import (
    VECTOR_BYTES,
    Tiling,
    ceil_div,
    fits_three_pieces,
    next_power_of_2,
    power_of_2_within,
    snug_piece,
    warps_for,
)

FORWARD_LIVE_VALUES = 12
BACKWARD_LIVE_VALUES = 18
GATED_FORWARD_LIVE_VALUES = 12
GATED_BACKWARD_LIVE_VALUES = 20


def _threads_for(row_bytes: int, vectors: int) -> int:
    """The fewest threads that hold a row in so many vectors each. Few threads exchange less."""
    return max(next_power_of_2(ceil_div(row_bytes, VECTOR_BYTES * vectors)), 16)


def _whole_rows(
    profile: DeviceProfile, width: int, itemsize: int, per_row: int, threads: int, vectors: int = 1
) -> Tiling:
    """Holds whole rows, each in `per_row` threads, in a program of at least `threads` threads.

    The tile has enough rows to give each thread `vectors` vectors.
    A row is cut into equal power-of-two pieces (5120 is 5 x 1024) rather than padded to one.
    """
    vector = VECTOR_BYTES // itemsize
    count = ceil_div(width, vector)
    # Under four threads a row, a load would use too little of each cache line.
    most = next_power_of_2(count) // (4 if fits_three_pieces(count, 4) else 1)
    per_row = min(per_row, most, profile.max_threads)
    piece, threads = per_row * vector, max(threads, per_row)
    repeats = power_of_2_within(vectors // ceil_div(width, piece)) or 1
    return Tiling(profile, width, piece, threads // per_row * repeats, warps_for(threads, profile))


def _pipelined(T: Tiling, tile_bytes: int) -> Tiling:
    """Loads two tiles ahead, if they fit in shared memory beside what the sums exchange."""
    return replace(T, stages=3) if 2 * tile_bytes + 32768 <= T.profile.staging_bytes else T


def _in_buffer(profile: DeviceProfile, width: int, values: int) -> Tiling:
    widest = buffered.widest_piece(profile, values)
    piece = snug_piece(width, widest)
    held = ceil_div(width, piece) * piece
    if held <= buffered.widest_row(profile, values):
        return buffered.tile(profile, values, width, piece, held)
    return buffered.tile(profile, values, width, widest, widest, stream=True)


@cache
def forward(profile: DeviceProfile, width: int, itemsize: int) -> Tiling:
    if profile.buffer_bytes:
        return _in_buffer(profile, width, FORWARD_LIVE_VALUES)
    row_bytes = width * itemsize
    if row_bytes > 65536:
        piece, warps = 32768 // itemsize, warps_for(1024, profile)
        # A core takes one row at a time, so that the rows are still in L2 for the second pass.
        return Tiling(profile, width, piece, 1, warps, programs_per_core=1, stream=True)
    # Two programs of 256 threads fit a core where one of 512 would be alone.
    per_row = max(min(_threads_for(row_bytes, 5), 256), _threads_for(row_bytes, 10))
    T = _whole_rows(profile, width, itemsize, per_row, 128, 4)
    # So few programs fit a core that no load would be under way while they sum.
    return replace(T, prefetch=profile.cores) if profile.bulk_prefetch and row_bytes > 24576 else T


@cache
def backward(profile: DeviceProfile, width: int, itemsize: int, inputs: int, sums: int) -> Tiling:
    """For a kernel that reads `inputs` tensors and keeps `sums` running sums for each column."""
    if profile.buffer_bytes:
        return _in_buffer(profile, width, BACKWARD_LIVE_VALUES)
    row_bytes = width * itemsize
    # A thread takes as many vectors of each tensor as its 255 registers hold.
    per_row = _threads_for(row_bytes, 6 if inputs + sums <= 3 else 5)
    if row_bytes <= 512:
        T = replace(_whole_rows(profile, width, itemsize, per_row, 128, 2), programs_per_core=4)
    elif per_row <= 256 or (inputs + sums == 2 and row_bytes <= 32768):
        # If a row fits one warp, a program is one warp, and never waits at a barrier.
        warp = profile.warp_size
        T = _whole_rows(profile, width, itemsize, max(per_row, warp), warp)
        T = replace(T, programs_per_core=min(512 // per_row, 12))
    elif row_bytes <= _most_reread_bytes(sums):
        return _reread_rows(profile, width, itemsize, sums)
    else:
        return _streamed_rows(profile, width, itemsize, inputs, sums)
    return _pipelined(T, inputs * T.rows * T.pieces * T.piece * itemsize)


def _most_reread_bytes(sums: int) -> int:
    return 40960 if sums == 2 else 49152


def _reread_rows(profile: DeviceProfile, width: int, itemsize: int, sums: int) -> Tiling:
    """The sums fill most of a core's registers, so one program has it alone."""
    # Beside two sums, 512 threads have no registers to spare for narrow loads or more columns.
    crowded = sums == 2 and (width * itemsize % VECTOR_BYTES > 0 or width > 16384)
    threads = min(256 if crowded else 512, profile.max_threads)
    return replace(
        _whole_rows(profile, width, itemsize, threads, threads),
        programs_per_core=1,
        reread=True,
        prefetch=int(profile.bulk_prefetch),
        registers=min(profile.registers_per_core // threads, 255),
        vector=VECTOR_BYTES // itemsize,
    )


@cache
def split_backward(
    profile: DeviceProfile, width: int, itemsize: int, inputs: int, sums: int
) -> Tiling | None:
    """As `backward`, for rows that are best shared among a team of programs. Otherwise None."""
    # A lone program would spill two sums for more than nine pieces of 2048.
    wide = width * itemsize > _most_reread_bytes(sums) or (sums == 2 and width > 9 * 2048)
    # Only NVIDIA's cores are known to see each other's stores soon.
    if not wide or width % 8 or not profile.staging_bytes or profile.buffer_bytes:
        return None
    # A thread's 255 registers hold so many vectors of three rows, beside their columns' sums.
    vector, loads = VECTOR_BYTES // itemsize, 4 if inputs + sums <= 3 else 3
    # A program of one warp never waits at a barrier. Whatever its size, a team must fit the grid.
    most_members = min(64, profile.cores, profile.max_programs)
    threads = next_power_of_2(ceil_div(width, most_members * loads * vector))
    threads = max(threads, profile.warp_size)
    if threads > min(256, profile.max_threads):
        return None
    T = Tiling(
        profile,
        width,
        threads * vector,
        1,
        warps_for(threads, profile),
        programs_per_core=256 // threads,
        vector=vector,
        loads=loads,
    )
    T = replace(T, peers=max(next_power_of_2(team_size(T)), threads))
    return _pipelined(T, inputs * loads * T.piece * itemsize)


def team_size(T: Tiling) -> int:
    return ceil_div(T.pieces, T.loads)


def _streamed_rows(
    profile: DeviceProfile, width: int, itemsize: int, inputs: int, sums: int
) -> Tiling:
    T = Tiling(profile, width, 8192 // itemsize, 4, warps_for(512, profile), 1, 1, stream=True)
    # Twice the rows halve the visits to the sums in memory, where registers allow it.
    tall = _pipelined(replace(T, piece=T.piece // 2, rows=8, warps=warps_for(256, profile)), 81920)
    return tall if (inputs, sums) == (2, 1) and tall.stages > 1 else T


@cache
def gated_forward(profile: DeviceProfile, width: int, itemsize: int) -> Tiling:
    if profile.buffer_bytes:
        return _in_buffer(profile, width, GATED_FORWARD_LIVE_VALUES)
    row_bytes = width * itemsize
    if row_bytes > 32768:
        piece, warps = 16384 // itemsize, warps_for(1024, profile)
        return Tiling(profile, width, piece, 1, warps, programs_per_core=1, stream=True)
    # Padding costs more than long threads do: 5120 as 3 x 2048 takes 23% longer than as 5 x 1024.
    per_row = max(min(_threads_for(row_bytes, 2), 128), _threads_for(row_bytes, 7))
    return _whole_rows(profile, width, itemsize, per_row, 64)


@cache
def gated_backward(profile: DeviceProfile, width: int, wide_size: int, *itemsizes: int) -> Tiling:
    """For arithmetic on `wide_size` bytes, and inputs with elements of these sizes."""
    if profile.buffer_bytes:
        return _in_buffer(profile, width, GATED_BACKWARD_LIVE_VALUES)
    itemsize = 8 if wide_size == 8 else max(itemsizes)
    # Each column keeps six values live, whatever the inputs' size.
    warp, per_row = profile.warp_size, _threads_for(width * wide_size, 8)
    if per_row > 256:
        T = Tiling(profile, width, 4096 // itemsize, 2, warps_for(256, profile), 1, 1, stream=True)
        return _pipelined(T, T.rows * T.piece * sum(itemsizes))
    if width * itemsize <= 512:
        T = replace(_whole_rows(profile, width, itemsize, per_row, 128, 2), programs_per_core=4)
    else:
        T = _whole_rows(profile, width, itemsize, max(per_row, warp), warp)
        T = replace(T, programs_per_core=min(512 // per_row, 12))
    return _pipelined(T, T.rows * T.pieces * T.piece * sum(itemsizes))
