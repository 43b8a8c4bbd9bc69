"""The pairs of channels in a piece of a head, their angles, and their rotation."""

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl

from .head_rows import token_pointers


@cache
@dataclass(frozen=True, eq=False)
class Rotation:
    """Which channels rotate, and where their angles are. Cached, so it compares by identity."""

    pairs: int
    # Whether the two channels of a pair are adjacent, or `pairs` apart.
    adjacent: bool = False
    table_adjacent: bool = False
    # Whether one table holds each pair's cosine and sine. Otherwise there are two tables, with a
    # value for each channel.
    complex: bool = False
    # For qwen2vl_mrope: the first pairs that use the tables' second and third axes.
    second_axis: int = -1
    third_axis: int = -1
    # The width of the tile for the channels that pass through, or 0.
    rest: int = 0
    # Whether the result holds its pairs the other way: apart if they came adjacent, or the reverse.
    regroups: bool = False
    # Whether pieces run over both halves of a head. In the second half, a pair is taken the other
    # way round, with the opposite angle. Only each pair's first channel is stored.
    mirrored: bool = False


@triton.jit
def load_pairs(
    pointers: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    ADJACENT: tl.constexpr,
    T: tl.constexpr,
    R: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tuple:
    """The first and the second channels of a piece of pairs."""
    if ADJACENT:
        columns = 2 * start + tl.arange(0, 2 * T.piece)[None, :]
        both = tl.load(pointers + columns, live & (columns < 2 * R.pairs), other=0.0).to(ACC)
        first, second = tl.split(tl.reshape(both, (T.rows, T.piece, 2)))
    elif R.mirrored:
        columns = start + tl.arange(0, T.piece)[None, :]
        partners = columns + tl.where(start < R.pairs, R.pairs, -R.pairs)
        first = tl.load(pointers + columns, live).to(ACC)
        second = tl.load(pointers + partners, live).to(ACC)
    else:
        columns = start + tl.arange(0, T.piece)[None, :]
        mask = live & (columns < R.pairs)
        first = tl.load(pointers + columns, mask, other=0.0).to(ACC)
        second = tl.load(pointers + R.pairs + columns, mask, other=0.0).to(ACC)
    return first, second


@triton.jit
def store_pairs(
    pointers: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    pairs: tl.tuple,
    T: tl.constexpr,
    R: tl.constexpr,
) -> None:
    if R.adjacent != R.regroups:
        columns = 2 * start + tl.arange(0, 2 * T.piece)[None, :]
        both = tl.reshape(tl.join(pairs[0], pairs[1]), (T.rows, 2 * T.piece))
        tl.store(pointers + columns, both, live & (columns < 2 * R.pairs))
    elif R.mirrored:
        tl.store(pointers + (start + tl.arange(0, T.piece)[None, :]), pairs[0], live)
    else:
        columns = start + tl.arange(0, T.piece)[None, :]
        tl.store(pointers + columns, pairs[0], live & (columns < R.pairs))
        tl.store(pointers + R.pairs + columns, pairs[1], live & (columns < R.pairs))


@triton.jit
def _load_table(
    TABLE: tl.tuple,
    place: tl.tuple,
    live: tl.tensor,
    start: tl.tensor,
    T: tl.constexpr,
    R: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tuple:
    pointers = token_pointers(TABLE, place)
    if R.second_axis >= 0:
        pair = start + tl.arange(0, T.piece)[None, :]
        if R.mirrored:
            pair -= tl.where(start < R.pairs, 0, R.pairs)
        axis = tl.where(pair < R.second_axis, 0, tl.where(pair < R.third_axis, 1, 2))
        pointers += axis.to(tl.int64) * TABLE[3]
    return load_pairs(pointers, live, start, R.table_adjacent, T, R, ACC)


@triton.jit
def load_angles(
    COS: tl.tuple,
    SIN: tl.tuple,
    place: tl.tuple,
    live: tl.tensor,
    start: tl.tensor,
    T: tl.constexpr,
    R: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tuple:
    """The cosines of the first and the second channels, then their sines."""
    first, second = _load_table(COS, place, live, start, T, R, ACC)
    if R.complex:
        return first, first, second, second
    else:
        sines = _load_table(SIN, place, live, start, T, R, ACC)
        if R.mirrored:
            sines = [tl.where(start < R.pairs, sine, -sine) for sine in sines]
        return first, second, sines[0], sines[1]


@triton.jit
def rotated(a: tl.tensor, b: tl.tensor, angles: tl.tuple, TRANSPOSED: tl.constexpr) -> tl.tuple:
    cos_a, cos_b, sin_a, sin_b = angles
    if TRANSPOSED:
        return a * cos_a + b * sin_b, b * cos_b - a * sin_a
    else:
        return a * cos_a - b * sin_a, b * cos_b + a * sin_b
