"""Tile plans of the rotary kernels. A piece is a number of a head's pairs."""

from dataclasses import replace
from functools import cache

from ...backend import INTERPRETING
from ...devices import DeviceProfile
from ..runtime import buffered
from ..runtime.tiling import (
    VECTOR_BYTES,
    Tiling,
    fits_three_pieces,
    next_power_of_2,
    vector_in,
    warps_for,
)
from .rotary_math import Rotation

LIVE_VALUES = 12
NORM_BACKWARD_LIVE_VALUES = 16
_WIDEST_PIECE = 512
_CACHE_LINE_BYTES = 128
# With so few heads a thread has little work, and fewer, larger programs are faster.
_FEW_HEADS = 12


@cache
def widest_head(profile: DeviceProfile) -> int:
    """The widest head that a program holds whole."""
    if not profile.buffer_bytes:
        return _WIDEST_PIECE
    # Its pairs and the channels that pass through are each padded to a power of two.
    values = max(2 * LIVE_VALUES, NORM_BACKWARD_LIVE_VALUES)
    return min(buffered.widest_piece(profile, values) // 2, _WIDEST_PIECE)


def _in_buffer(
    profile: DeviceProfile, head_size: int, pairs: int, values: int, heads: int
) -> Tiling:
    widest, rest = widest_head(profile), head_size - 2 * pairs
    piece = min(next_power_of_2(pairs), widest // 2)
    held = 2 * piece + (rest and min(next_power_of_2(rest), widest))
    return buffered.tile(profile, values, head_size, piece, heads * held, heads=heads)


@cache
def rope(
    profile: DeviceProfile, head_size: int, pairs: int, itemsize: int, threads: int = 64
) -> Tiling:
    """Each thread takes four pairs of each of its heads."""
    if profile.buffer_bytes:
        return _in_buffer(profile, head_size, pairs, LIVE_VALUES, heads=2)
    piece = min(next_power_of_2(pairs or head_size), _WIDEST_PIECE)
    # The channels that pass through are a tile of as many rows, which leaves room for fewer heads.
    rows = max(4 * threads // max(piece, next_power_of_2(head_size) // 4), 1)
    heads = min(16 // itemsize, 8 if 2 * pairs == head_size else 4)
    return Tiling(profile, head_size, piece, rows, warps_for(threads, profile), heads=heads)


@cache
def rotation(
    profile: DeviceProfile, head_size: int, R: Rotation, itemsize: int, all_heads: int
) -> tuple[Tiling, Rotation]:
    """Where half a head is no whole number of cache lines, a warp takes consecutive vectors."""
    T, vector = rope(profile, head_size, R.pairs, itemsize), vector_in(R.pairs, itemsize)
    in_halves = not (R.adjacent or R.regroups or R.rest)
    ragged = R.pairs * itemsize % _CACHE_LINE_BYTES
    if profile.buffer_bytes or not (in_halves and ragged and vector * itemsize >= 8):
        return T, R
    heads = T.heads if vector * itemsize == VECTOR_BYTES else min(T.heads, 4)
    threads = 256 if all_heads <= _FEW_HEADS else 128
    T = replace(T, piece=vector, rows=threads, warps=warps_for(threads, profile), heads=heads)
    return T, replace(R, mirrored=True)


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
        return _in_buffer(profile, head_size, pairs, NORM_BACKWARD_LIVE_VALUES, heads=1)
    T = norm_forward(profile, head_size, pairs, itemsize)
    taller = itemsize == 2 and T.piece >= pairs
    T = replace(T, rows=T.rows * (1 + taller), heads=2, programs_per_core=8)
    # With few heads, the wait for a second launch shows in the time.
    T = replace(T, has_dependent=profile.bulk_prefetch and not INTERPRETING)
    if taller and 2 * pairs == head_size and profile.staging_bytes:
        # Three programs fit a core. Unless told so, NVIDIA's assembler may delay a head's loads to
        # save registers.
        registers = profile.registers_per_core // (3 * T.warps * profile.warp_size) // 8 * 8
        return replace(T, registers=min(registers, 255))
    return T
