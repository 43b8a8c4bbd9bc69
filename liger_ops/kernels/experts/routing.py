"""Sorts the pairs by expert, with a stable counting sort in two launches.

Each span of pairs is counted first. Its pairs then follow those of all the spans before it.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...devices import DeviceProfile, profile_of
from ..runtime.launch import asserting_kernel, kernel
from ..runtime.tiling import Tiling, ceil_div, next_power_of_2, warps_for

_MOST_SPANS = 256
_MOST_PAIRS = 2**30


class Routing(NamedTuple):
    # The expert of each pair, as it was given.
    experts: Tensor
    # For each pair its row, or -1 if its expert is on another rank.
    rows: Tensor
    # For each row its pair. Rows from the last expert's end on are never read or written.
    pairs: Tensor
    # For each expert, the row after its last.
    ends: Tensor
    top_k: int


@cache
def plan_sort(profile: DeviceProfile, experts: int) -> Tiling:
    """A program compares some pairs with a piece of the experts."""
    piece = min(max(next_power_of_2(experts), 8), 128)
    return Tiling(profile, experts, piece, 64, warps_for(128, profile))


@triton.jit
def _load_index(INDEX: tl.tensor, pairs: tl.tensor, end: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return tl.load(INDEX + pairs, pairs < end, other=T.width)


@triton.jit
def _hits(index: tl.tensor, experts: tl.tensor) -> tl.tensor:
    return tl.sum((index[:, None] == experts[None, :]).to(tl.int32), 0)


@asserting_kernel
def _count(
    COUNTS: tl.tensor,
    INDEX: tl.tensor,
    n_pairs: tl.tensor,
    span_size: tl.tensor,
    T: tl.constexpr,
) -> None:
    n_tiles = tl.cdiv(n_pairs, span_size) * T.pieces
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        span, experts = tile // T.pieces, tile % T.pieces * T.piece + tl.arange(0, T.piece)
        end = tl.minimum((span + 1) * span_size, n_pairs)
        hits = tl.zeros((T.piece,), tl.int32)
        for first in range(span * span_size, end, T.rows):
            index = _load_index(INDEX, first + tl.arange(0, T.rows), end, T)
            inside = (index >= 0) & (index <= T.width)
            tl.device_assert(inside, "moe_experts: an index in top_k_index is out of range")
            hits += _hits(index, experts)
        tl.store(COUNTS + span * T.width + experts, hits, experts < T.width)


@triton.jit
def _sum_counts(
    COUNTS: tl.tensor, experts: tl.tensor, n_spans: tl.tensor, span: tl.tensor, T: tl.constexpr
) -> tl.tuple:
    """How many pairs these experts have in all, and how many before this span."""
    in_all, before = tl.zeros((T.piece,), tl.int32), tl.zeros((T.piece,), tl.int32)
    for first in range(0, n_spans, T.rows):
        spans = (first + tl.arange(0, T.rows))[:, None]
        exists = (spans < n_spans) & (experts < T.width)[None, :]
        counts = tl.load(COUNTS + spans * T.width + experts[None, :], exists, other=0)
        in_all += tl.sum(counts, 0)
        before += tl.sum(tl.where(spans < span, counts, 0), 0)
    return in_all, before


@kernel
def _place(
    ROWS: tl.tensor,
    PAIRS: tl.tensor,
    ENDS: tl.tensor,
    COUNTS: tl.tensor,
    INDEX: tl.tensor,
    n_pairs: tl.tensor,
    span_size: tl.tensor,
    T: tl.constexpr,
) -> None:
    n_spans = tl.cdiv(n_pairs, span_size)
    for tile in range(tl.program_id(0), n_spans * T.pieces, tl.num_programs(0)):
        span, first_expert = tile // T.pieces, tile % T.pieces * T.piece
        experts = first_expert + tl.arange(0, T.piece)
        earlier = tl.zeros((T.piece,), tl.int32)
        for start in range(0, first_expert, T.piece):
            earlier += _sum_counts(COUNTS, start + tl.arange(0, T.piece), n_spans, span, T)[0]
        in_all, before = _sum_counts(COUNTS, experts, n_spans, span, T)
        ends = tl.sum(earlier, 0) + tl.cumsum(in_all, 0)
        tl.store(ENDS + experts, ends, (experts < T.width) & (span == 0))
        next_rows = ends - in_all + before
        end = tl.minimum((span + 1) * span_size, n_pairs)
        for first in range(span * span_size, end, T.rows):
            pairs = first + tl.arange(0, T.rows)
            index = _load_index(INDEX, pairs, end, T)
            is_local = (index >= 0) & (index < T.width)
            index = tl.where(is_local, index, -1).to(tl.int32)
            # Every sum is along the first axis, where it needs few exchanges between threads.
            is_ahead = (index[:, None] == index[None, :]) & (pairs[:, None] < pairs[None, :])
            rows = tl.sum(tl.where(experts[:, None] == index[None, :], next_rows[:, None], 0), 0)
            rows += tl.sum(is_ahead.to(tl.int32), 0)
            is_here = (index >= first_expert) & (index < first_expert + T.piece)
            is_skipped = ~is_local & (pairs < end) & (first_expert == 0)
            tl.store(ROWS + pairs, tl.where(is_here, rows, -1), is_here | is_skipped)
            tl.store(PAIRS + rows, pairs, is_here)
            next_rows += _hits(index, experts)


def route(top_k_index: Tensor, experts: int) -> Routing:
    index, device, n_pairs = top_k_index.contiguous(), top_k_index.device, top_k_index.numel()
    if n_pairs >= _MOST_PAIRS:
        raise NotImplementedError(
            f"moe_experts: the kernels take fewer than 2**30 indices, got {n_pairs}"
        )
    T = plan_sort(profile_of(device), experts)
    span_size = ceil_div(T.row_tiles(n_pairs), _MOST_SPANS) * T.rows
    n_spans = ceil_div(n_pairs, span_size)
    rows, pairs, ends, counts = [
        index.new_empty(size, dtype=torch.int32)
        for size in (n_pairs, n_pairs, experts, n_spans * experts)
    ]
    args = (counts, index, n_pairs, span_size)
    _count(device, n_spans * T.pieces, args, T)
    _place(device, n_spans * T.pieces, (rows, pairs, ends, *args), T)
    return Routing(index, rows, pairs, ends, top_k_index.shape[-1])


@triton.jit
def rows_of(ENDS: tl.tensor, expert: tl.tensor) -> tl.tuple:
    """An expert's first row, and the one after its last."""
    start = tl.where(expert > 0, tl.load(ENDS + tl.maximum(expert - 1, 0)), 0)
    return start, tl.load(ENDS + expert)
