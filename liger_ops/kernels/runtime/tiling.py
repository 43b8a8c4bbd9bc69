"""The plan of one launch: the shape of a tile, and how many programs share the tiles.

Each kernel family makes its own plans, from a row's width and the device's profile. None depends on
the number of rows, so new batch sizes compile nothing.
"""

import math
from dataclasses import dataclass, field

from ...devices import DeviceProfile

VECTOR_BYTES = 16
MAX_WIDTH = 2**30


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
    # Whether each pass reads the row again, rather than holding it in registers.
    reread: bool = False
    # Whether the loop over pieces is a run-time one, which keeps nothing per column on chip.
    stream: bool = False
    # How many steps ahead the input is brought into L2; 0 for not at all.
    prefetch: int = 0
    # How many segments lie between the one that a program summarises and the one that it finishes.
    lag: int = field(default=0, repr=False, kw_only=True)
    # The most heads of one token that a row of a rotary kernel takes.
    heads: int = 1
    # The most registers that a thread may use, so that the planned programs fit a core; 0 for any.
    registers: int = 0
    # The elements in a thread's vector. Where the rows' width is a run-time value, they divide it.
    vector: int = 1
    # How many tiles a step loads before it uses any.
    loads: int = 1
    # The most programs that share a row by way of `exchange.py`; 0 if each works alone.
    peers: int = 0
    # Whether the launch that adds up its partial sums is a dependent one.
    has_dependent: bool = field(default=False, kw_only=True)
    # Whether it may start while the kernel before it runs, and waits for that by itself (sm_90).
    dependent: bool = field(default=False, kw_only=True)
    # What the tile's values take at their peak, in a core that works in one buffer.
    live_bytes: int = field(default=0, repr=False)

    def __post_init__(self) -> None:
        check_width(self.width)

    @property
    def pieces(self) -> int:
        return ceil_div(self.width, self.piece)

    def row_tiles(self, rows: int) -> int:
        return ceil_div(rows, self.rows)

    def programs(self, tiles: int) -> int:
        most = self.programs_per_core * self.profile.cores or tiles
        return min(tiles, most, self.profile.max_programs)


def check_width(width: int) -> None:
    # Columns are int32; rows, and so whole tensors, are addressed in int64.
    if width > MAX_WIDTH:
        raise NotImplementedError(
            f"liger_ops: the kernels take rows of at most 2**30 elements, got {width}"
        )


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def next_power_of_2(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def power_of_2_within(limit: int) -> int:
    return next_power_of_2(limit + 1) // 2


def snug_piece(width: int, widest: int) -> int:
    """A power of two up to `widest`, halved until a row's last piece wastes little."""
    piece = min(next_power_of_2(width), widest)
    while piece > 128 and -width % piece > width // 16:
        piece //= 2
    return piece


def vector_in(width: int, itemsize: int) -> int:
    """The most elements that one access can take, if every row is to start with a whole one."""
    return math.gcd(width, VECTOR_BYTES // itemsize)


def warps_for(threads: int, profile: DeviceProfile) -> int:
    return max(min(threads, profile.max_threads) // profile.warp_size, 1)


def fits_three_pieces(count: int, least: int) -> bool:
    """Whether the last quarter of the next power of two would be padding, and `least` or more."""
    quarter = next_power_of_2(count) // 4
    return quarter >= least and count <= 3 * quarter
