"""Chooses tile shapes and launch settings from a row's width and the device's profile.

No plan depends on the number of rows, so new batch sizes compile nothing.
"""

from dataclasses import dataclass, field, replace
from functools import cache

from .device import DeviceProfile

VECTOR_BYTES = 16
MAX_WIDTH = 2**30
WIDEST_HEAD_PIECE = 512


@dataclass(frozen=True, eq=False)
class Tiling:
    """A program works on `rows` rows at a time, in `pieces` pieces of `piece` columns.

    Plans are cached, so they compare by identity. Triton's disk cache keys on their repr.
    """

    profile: DeviceProfile = field(repr=False)
    width: int
    piece: int
    rows: int
    warps: int
    # Depth of the software pipeline of the loop over tiles.
    stages: int = 1
    # A persistent grid of at most so many programs a core; 0 gives each tile its own program.
    programs_per_core: int = field(default=0, repr=False)
    # Read the row again for each pass over it, rather than hold it in registers.
    reread: bool = False
    # Loop over the pieces at run time, keeping nothing per column on chip.
    stream: bool = False
    prefetch: bool = False
    # The most heads of one token that a row of a rotary kernel takes.
    heads: int = 1
    # The most registers that a thread may use, so that the planned programs fit a core; 0 for any.
    registers: int = 0

    def __post_init__(self) -> None:
        # Columns are int32; rows, and so whole tensors, are addressed in int64.
        if self.width > MAX_WIDTH:
            raise NotImplementedError(
                f"liger_ops: the kernels take rows of at most 2**30 elements, got {self.width}"
            )

    @property
    def pieces(self) -> int:
        return ceil_div(self.width, self.piece)

    def row_tiles(self, rows: int) -> int:
        return ceil_div(rows, self.rows)

    def programs(self, tiles: int) -> int:
        most = self.programs_per_core * self.profile.cores or tiles
        return min(tiles, most, self.profile.max_programs)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def next_power_of_2(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


@dataclass(frozen=True, eq=False)
class HeadGroups:
    """A token's `count` heads, as `groups` rows of `group` heads; the last may be short."""

    count: int
    group: int
    groups: int


def _warps(threads: int, profile: DeviceProfile) -> int:
    return max(min(threads, profile.max_threads) // profile.warp_size, 1)


def _threads_for(row_bytes: int, vectors: int) -> int:
    """The fewest threads that hold a row in so many vectors each. Few threads exchange less."""
    return max(next_power_of_2(ceil_div(row_bytes, VECTOR_BYTES * vectors)), 16)


def _whole_rows(
    profile: DeviceProfile, width: int, itemsize: int, per_row: int, threads: int, vectors: int = 1
) -> Tiling:
    """`threads` threads or more, `per_row` to a row, with rows enough for `vectors` each.

    A row is cut into equal power-of-two pieces (5120 is 5 x 1024) rather than padded to one.
    """
    vector = VECTOR_BYTES // itemsize
    per_row = min(per_row, next_power_of_2(ceil_div(width, vector)), profile.max_threads)
    piece, threads = per_row * vector, max(threads, per_row)
    repeats = next_power_of_2(vectors // ceil_div(width, piece) + 1) // 2 or 1
    return Tiling(profile, width, piece, threads // per_row * repeats, _warps(threads, profile))


def _pipelined(T: Tiling, tile_bytes: int) -> Tiling:
    """Loads two tiles ahead, if they fit in shared memory beside what the sums exchange."""
    return replace(T, stages=3) if 2 * tile_bytes + 32768 <= T.profile.staging_bytes else T


@cache
def norm_forward(profile: DeviceProfile, width: int, itemsize: int) -> Tiling:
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
    row_bytes = width * itemsize
    # As many vectors of each tensor as a thread's 255 registers hold.
    per_row = _threads_for(row_bytes, 6 if inputs + sums <= 3 else 5)
    if row_bytes <= 512:
        T = replace(_whole_rows(profile, width, itemsize, per_row, 128, 2), programs_per_core=4)
    elif per_row <= 256 or (inputs + sums == 2 and row_bytes <= 32768):
        # One row a program, on one warp if it fits: programs then never wait for each other.
        T = _whole_rows(profile, width, itemsize, max(per_row, profile.warp_size), 0)
        T = replace(T, programs_per_core=min(512 // per_row, 12))
    elif row_bytes <= (40960 if sums == 2 else 49152):
        return _reread_rows(profile, width, itemsize, sums)
    else:
        return _streamed_rows(profile, width, itemsize, inputs, sums)
    return _pipelined(T, inputs * T.rows * T.pieces * T.piece * itemsize)


def _reread_rows(profile: DeviceProfile, width: int, itemsize: int, sums: int) -> Tiling:
    """The sums fill most of a core's registers; fewer threads leave each more to work with."""
    threads = 256 if sums == 2 else 512
    return replace(
        _whole_rows(profile, width, itemsize, threads, threads),
        programs_per_core=1,
        reread=True,
        prefetch=profile.bulk_prefetch and (sums == 2 or width * itemsize <= 36864),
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
    elements = 128 * vectors * VECTOR_BYTES // itemsize
    piece = min(next_power_of_2(width), elements)
    while piece > 128 and -width % piece > width // 16:
        piece //= 2
    per_core = 16 if persistent else 0
    warps = _warps(128, profile)
    return Tiling(profile, width, piece, elements // piece, warps, programs_per_core=per_core)


@cache
def row_sums(profile: DeviceProfile, width: int, itemsize: int) -> Tiling:
    """For adding up a list of rows, `rows` of them in flight and a vector for each thread."""
    vector = VECTOR_BYTES // itemsize
    piece = min(next_power_of_2(width), 256 * vector)
    return Tiling(profile, width, piece, 4, _warps(piece // vector, profile))


@cache
def partial_sums(profile: DeviceProfile, width: int) -> Tiling:
    """Narrow, tall tiles: there are few columns to share among the cores, and latency is all."""
    piece = min(max(next_power_of_2(width // profile.cores + 1) // 2, 8), 64)
    return Tiling(profile, width, piece, 8192 // piece, _warps(256, profile))


@cache
def rotary(profile: DeviceProfile, head_size: int, pairs: int, itemsize: int) -> Tiling:
    """A piece is that many of a head's pairs. Four pairs of four heads for each thread."""
    piece = min(next_power_of_2(pairs or head_size), WIDEST_HEAD_PIECE)
    # The channels that pass through are a tile of as many rows.
    rows = max(512 // max(piece, next_power_of_2(head_size) // 4), 1)
    heads = 4 if itemsize <= 4 else 2
    return Tiling(profile, head_size, piece, rows, _warps(128, profile), heads=heads)


@cache
def rotary_norm_backward(
    profile: DeviceProfile, head_size: int, pairs: int, itemsize: int
) -> Tiling:
    T = rotary(profile, head_size, pairs, itemsize)
    return replace(T, rows=T.rows * (2 if itemsize == 2 else 1), heads=2, programs_per_core=8)


@cache
def head_groups(count: int, T: Tiling) -> HeadGroups:
    groups = ceil_div(count, T.heads)
    return HeadGroups(count, ceil_div(count, groups or 1), groups)


@cache
def softmax(profile: DeviceProfile, width: int, itemsize: int, twice: bool) -> Tiling:
    """One row a program, walked as `rows` vectors of `piece` logits at a time.

    A row that is walked twice gets a whole core, so that more of it is in cache the second time.
    """
    vector = VECTOR_BYTES // itemsize
    lanes = min(next_power_of_2(ceil_div(width, vector)), 2048 if twice else 1024)
    prefetch = twice and profile.bulk_prefetch and width > 3 * lanes * vector
    return Tiling(profile, width, vector, lanes, _warps(lanes // 2, profile), prefetch=prefetch)
