"""Addressing and arithmetic of rotary embeddings.

A row is a group of one token's heads, its members, which share the work of finding the token and
loading its angles. A row's `place` is its batch index, its position and its first head.

Heads are `(tensor, batch stride, position stride, head stride)`. Tables are the same with a head
stride of 0; those of qwen2vl_mrope have the stride between their three axes in that place.
"""

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl

from ..runtime.rows import tile_rows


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


@triton.jit
def locate_heads(
    tile: tl.tensor, n_rows: tl.tensor, seq: tl.tensor, H: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    """Each row's batch index, position and first head; and whether it exists."""
    # The count of tiles may fit 32 bits where that of rows does not.
    rows = tile_rows(tl.cast(tile, n_rows.dtype), T)
    token, head = rows // H.groups, rows % H.groups * H.group
    return (token // seq, token % seq, head), rows < n_rows


@triton.jit
def member_live(
    place: tl.tuple, live: tl.tensor, MEMBER: tl.constexpr, H: tl.constexpr
) -> tl.tensor:
    """Whether each row has a head of that number: the last group may be short."""
    if (H.groups - 1) * H.group + MEMBER < H.count:
        return live
    else:
        return live & (place[2] + MEMBER < H.count)


@triton.jit
def token_pointers(X: tl.tuple, place: tl.tuple) -> tl.tensor:
    return X[0] + (place[0].to(tl.int64) * X[1] + place[1].to(tl.int64) * X[2])


@triton.jit
def head_pointers(X: tl.tuple, place: tl.tuple, MEMBER: tl.constexpr) -> tl.tensor:
    return (
        token_pointers(X, place) + place[2].to(tl.int64) * X[3] + tl.cast(X[3], tl.int64) * MEMBER
    )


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
        columns = (2 * start + tl.arange(0, 2 * T.piece))[None, :]
        both = tl.load(pointers + columns, live & (columns < 2 * R.pairs), other=0.0).to(ACC)
        first, second = tl.split(tl.reshape(both, (T.rows, T.piece, 2)))
    else:
        columns = (start + tl.arange(0, T.piece))[None, :]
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
        columns = (2 * start + tl.arange(0, 2 * T.piece))[None, :]
        both = tl.reshape(tl.join(pairs[0], pairs[1]), (T.rows, 2 * T.piece))
        tl.store(pointers + columns, both, live & (columns < 2 * R.pairs))
    else:
        columns = (start + tl.arange(0, T.piece))[None, :]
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
        pair = (start + tl.arange(0, T.piece))[None, :]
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
        return (first, second) + _load_table(SIN, place, live, start, T, R, ACC)


@triton.jit
def rotated(a: tl.tensor, b: tl.tensor, angles: tl.tuple, TRANSPOSED: tl.constexpr) -> tl.tuple:
    cos_a, cos_b, sin_a, sin_b = angles
    if TRANSPOSED:
        return a * cos_a + b * sin_b, b * cos_b - a * sin_a
    else:
        return a * cos_a - b * sin_a, b * cos_b + a * sin_b
