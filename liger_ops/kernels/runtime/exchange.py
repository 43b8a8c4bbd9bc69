"""Splits a wide row into segments, whose programs exchange their sums within one launch.

A program summarises one segment and posts that on a board in memory. It then collects the
summaries of a row, and finishes a segment of that row while it is still in cache. Programs start in
order, so what one needs is being posted by then. Nothing relies on that: a program that has waited
too long summarises the missing segment itself. The same instructions give the same bits whoever
runs them, so there are no atomics, and results repeat. A kernel's loop is:

    for task in range(begin + tl.program_id(0), end, tl.num_programs(0)):
        own, todo = task - lag, task
        while todo >= 0:
            if todo < segments:
                post(BOARD, todo, summarize(todo))
            summaries, todo = collect(BOARD, own, count, todo == task, ...)
            if (todo < 0) & (own >= 0):
                finish(own, summaries)
"""

# Tuples grow in loops that Triton unrolls, where a local cannot be annotated.
# mypy: disable-error-code="assignment"

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ...backend import INTERPRETING
from .launch import Kernel
from .tiling import Tiling

# How often a program polls before it gives up. The interpreter runs one program at a time.
PATIENCE = tl.constexpr(1 if INTERPRETING else 256)


def launch(
    kernel: Kernel,
    device: torch.device,
    shape: tuple[int, int, int],
    wide: torch.dtype,
    args: Sequence[Any],
    T: Tiling,
    *constants: Any,
) -> None:
    """For a kernel of `(*args, BOARD, begin, end, lag, T, *constants)`.

    `shape` is the number of rows, of segments in each, and of words in a summary.
    """
    rows, count, _ = shape
    segments = rows * count
    # A word is the complement of a float's bits, and 0 until it is posted.
    board = torch.zeros(
        shape, dtype=torch.int64 if wide.itemsize == 8 else torch.int32, device=device
    )
    if T.profile.staging_bytes:
        # If a row's programs might not all run at once, each finishes a segment of the row before.
        lag = min(max(T.lag, 0 if count <= T.profile.cores else count), segments)
        kernel(device, segments + lag, (*args, board, 0, segments + lag, lag), T, *constants)
        return
    # Only NVIDIA's cores are known to see each other's stores soon. Others finish in a new launch.
    for begin in (0, segments):
        kernel(device, segments, (*args, board, begin, begin + segments, segments), T, *constants)


@triton.jit
def post(BOARD: tl.tensor, segment: tl.tensor, summary: tl.tuple) -> None:
    for i in tl.static_range(len(summary)):
        word = ~summary[i].to(BOARD.dtype.element_ty, bitcast=True)
        # The float whose complement is 0 is a NaN, and so is that of 1.
        tl.store(
            BOARD + tl.cast(segment, tl.int64) * len(summary) + i, tl.where(word == 0, 1, word)
        )
    tl.debug_barrier()


@triton.jit
def collect(
    BOARD: tl.tensor,
    own: tl.tensor,
    count: tl.tensor,
    patient: tl.tensor,
    T: tl.constexpr,
    WORDS: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tuple:
    """The summaries of the `count` segments in the row of `own`, and one that is missing or -1.

    Each word comes in `T.peers` lanes, with zeros after the last segment.
    """
    # With a lane for each thread, no two warps read one word. They could see different values.
    lanes, first = tl.arange(0, T.peers), own // count * count
    slots, words = BOARD + (tl.cast(first, tl.int64) + lanes) * WORDS, ()
    for _ in tl.static_range(WORDS):
        words += (tl.zeros((T.peers,), BOARD.dtype.element_ty),)
    missing, polls = tl.where(own >= 0, 0, T.peers), tl.where(patient, PATIENCE, 1)
    while (missing < count) & (polls > 0):
        seen, absent = (), lanes < 0
        for i in tl.static_range(WORDS):
            seen += (tl.load(slots + i, lanes < count, other=-1, volatile=True),)
            absent |= seen[i] == 0
        words, missing, polls = seen, tl.min(tl.where(absent, lanes, T.peers)), polls - 1
    summaries = ()
    for i in tl.static_range(WORDS):
        summaries += ((~words[i]).to(ACC, bitcast=True),)
    return summaries, tl.where(missing < count, first + missing, -1)
