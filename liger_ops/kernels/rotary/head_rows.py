"""Heads as the rows of tiles: described on the host, addressed in kernels.

A row is a group of one token's heads, its members, which share the work of finding the token and
loading its angles. A row's `place` is its batch index, its position and its group. If a head has
several pieces, so many rows in turn have the same members.

Heads are `(tensor, batch stride, position stride, head stride)`. Tables are the same with a head
stride of 0; those of qwen2vl_mrope have the stride between their three axes in that place.

Programs are short and load nothing until they have their addresses, so one division by a run-time
value shows in their time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import cycle
from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.rows import Operand, tile_rows
from ..runtime.tiling import Tiling, ceil_div

# Parts of the batch, or streams, take turns of so many tiles.
_TURN = tl.constexpr(64)
_MOST_STREAMS = 8
# With more heads, streams cost more in scattered accesses than they save in angles.
_MOST_HEADS_IN_STREAMS = 24
# For a row that has only q's heads or only k's.
_MOST_MEMBERS_OF_ONE = 4


@lru_cache(maxsize=1024)
def _strides(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, ...]:
    """Four strides. A size of 1 gets 0, which broadcasts it and does not spoil the alignment."""
    own = (stride * (size != 1) for size, stride in zip(shape, strides, strict=True))
    return (0, 0, *own)[-4:]


def _with_adjacent_columns(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    shape, strides = tensor.shape, tensor.stride()
    if strides[-1] != 1 and shape[-1] != 1:
        tensor = tensor.contiguous()
        strides = tensor.stride()
    return tensor, _strides(shape, strides)


def as_heads(tensor: Tensor | None, heads_dim: int) -> Operand | None:
    if tensor is None:
        return None
    tensor, strides = _with_adjacent_columns(tensor)
    return tensor, strides[0], strides[3 - heads_dim], strides[heads_dim]


def as_table(table: Tensor) -> Operand:
    table, (axis, batch, position, _) = _with_adjacent_columns(table)
    return table, batch, position, axis


class HeadResults:
    """Results for q and k as operands. `finish` copies back any that lack adjacent columns."""

    def __init__(self, results: Sequence[Tensor | None], heads_dim: int) -> None:
        self.results = results
        self.operands = [as_heads(result, heads_dim) for result in results]

    def finish(self) -> None:
        for result, operand in zip(self.results, self.operands, strict=True):
            if result is not None and operand is not None and operand[0] is not result:
                result.copy_(operand[0])


@dataclass(frozen=True, eq=False)
class HeadGroups:
    """A token's `count` heads, as `groups` groups of `group` heads; some may be short."""

    count: int
    group: int
    groups: int
    # Member i of group g is the head `g * group_step + i * member_step`.
    group_step: int
    member_step: int
    # The stride between heads, if every operand has them side by side; otherwise 0.
    stride: int


@cache
def _head_groups(T: Tiling, counts: tuple[int, ...], dense: bool) -> tuple[HeadGroups, ...]:
    def members(groups: int) -> int:
        return sum(ceil_div(count, groups) for count in counts)

    most = T.heads if all(counts) else min(T.heads, _MOST_MEMBERS_OF_ONE)
    fewest = ceil_div(sum(counts), most)
    fitting = (groups for groups in range(fewest, 2 * fewest + 1) if members(groups) <= most)
    # A missing member takes the time of one that is there, and so do a row's angles.
    groups = min(fitting, key=lambda groups: groups * (members(groups) + 1))
    found = []
    for count in counts:
        group = ceil_div(count, groups)
        # Narrow or ragged heads share lines of the cache, so neighbours go to neighbouring rows.
        steps = (1, groups) if T.width % 128 else (group, 1)
        found.append(HeadGroups(count, group, groups, *steps, T.width * dense))
    return tuple(found)


def head_groups(
    T: Tiling, counts: tuple[int, ...], operands: Sequence[Operand | None]
) -> tuple[HeadGroups, ...]:
    """Deals the heads of q or k, or of both, into rows. For both, their operands alternate."""
    # The heads of a contiguous [B,H,1,D] do not count, so it takes the kernel of longer sequences.
    dense = all(
        x is None or count <= 1 or (x[3] == T.width and x[0].stride(1) != x[0].stride(2))
        for x, count in zip(operands, cycle(counts))
    )
    return _head_groups(T, counts, dense)


def token_order(batch: int, seq: int, heads: int, table: Operand) -> tuple[int, ...]:
    """For `locate`: the length, its fixed-point reciprocal, and the logarithm of the streams."""
    shift = 31 + (seq - 1).bit_length()
    shared = table[1] == 0 and heads <= _MOST_HEADS_IN_STREAMS
    streams = gcd(batch, _MOST_STREAMS) if shared else 1
    return seq, ceil_div(1 << shift, seq), shift, streams.bit_length() - 1


def one_tile_each(T: Tiling, tiles: int) -> bool:
    return not T.programs_per_core and T.programs(tiles) == tiles


@triton.jit
def own_slots(n_rows: tl.tensor, T: tl.constexpr, ONE_EACH: tl.constexpr) -> tl.tuple:
    """This program's range. A loop that may turn again holds its invariants in registers."""
    if ONE_EACH:
        return tl.program_id(0), tl.program_id(0) + 1, 1
    else:
        return tl.program_id(0), tl.cdiv(n_rows, T.rows), tl.num_programs(0)


@triton.jit
def _not_negative(value: tl.tensor) -> tl.tensor:
    """Tells the compiler so, which then divides and widens the value in fewer instructions."""
    if value.dtype == tl.int32:
        return value & 0x7FFFFFFF
    else:
        return value


@triton.jit
def _tile_in(slot: tl.tensor, tiles: tl.tensor, stream_bits: tl.tensor) -> tl.tensor:
    """Streams take turns, so that all but the first find the angles that they share in cache."""
    turn, laps = slot // _TURN, tiles // _TURN >> stream_bits
    lap = turn >> stream_bits
    stream = turn - (lap << stream_bits)
    return tl.where(lap < laps, (stream * laps + lap) * _TURN + slot % _TURN, slot)


@triton.jit
def locate(
    slot: tl.tensor,
    n_rows: tl.tensor,
    order: tl.tuple,
    T: tl.constexpr,
    H: tl.constexpr,
    PIECES: tl.constexpr,
) -> tl.tuple:
    """Each row's place, whether it exists, and its piece."""
    seq, reciprocal, shift, stream_bits = order
    # The count of tiles may fit 32 bits where that of rows does not.
    slot = _not_negative(tl.cast(slot, n_rows.dtype))
    tile = _tile_in(slot, _not_negative(n_rows) // T.rows, stream_bits)
    rows = _not_negative(tile_rows(tile, T))
    token, group = rows // (PIECES * H.groups), rows // PIECES % H.groups
    if token.dtype == tl.int32:
        # This is the exact quotient of any token below 2**31.
        batch = (token.to(tl.int64) * (reciprocal & 0xFFFFFFFF) >> shift).to(tl.int32)
    else:
        batch = token // seq
    place = (_not_negative(batch), _not_negative(token - batch * seq), group)
    if PIECES == 1:
        return place, rows < n_rows, 0
    else:
        return place, rows < n_rows, (rows % PIECES).to(tl.int32)


@triton.jit
def member_live(
    place: tl.tuple, live: tl.tensor, MEMBER: tl.constexpr, H: tl.constexpr
) -> tl.tensor:
    """Whether each row has a head of that number."""
    if (H.groups - 1) * H.group_step + MEMBER * H.member_step < H.count:
        return live
    else:
        return live & (place[2] * H.group_step + MEMBER * H.member_step < H.count)


@triton.jit
def token_pointers(X: tl.tuple, place: tl.tuple) -> tl.tensor:
    return X[0] + (place[0].to(tl.int64) * X[1] + place[1].to(tl.int64) * X[2])


@triton.jit
def head_pointers(X: tl.tuple, place: tl.tuple, MEMBER: tl.constexpr, H: tl.constexpr) -> tl.tensor:
    stride = tl.cast(H.stride if H.stride > 0 else X[3], tl.int64)
    first = token_pointers(X, place) + (place[2] * H.group_step).to(tl.int64) * stride
    return first + stride * (MEMBER * H.member_step)
