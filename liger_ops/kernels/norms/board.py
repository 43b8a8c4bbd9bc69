"""Where the programs that share a row post their summaries of it, a few fp32 values each.

As in `runtime/exchange.py`, a word is the complement of a float's bits, and 0 until it is posted.
Here a summary is one vector, and no two rows share a cache line, since each step reads a new row.
"""

# Tuples grow in loops that Triton unrolls, where a local cannot be annotated.
# mypy: disable-error-code="assignment"

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.tiling import ceil_div

_LINE_WORDS = 32


def empty(rows: int, words: int, device: torch.device) -> Tensor:
    """A board with room for so many words in each row."""
    shape = (rows, ceil_div(words, _LINE_WORDS) * _LINE_WORDS)
    return torch.zeros(shape, dtype=torch.int32, device=device)


@triton.jit
def _as_words(summary: tl.tuple) -> tl.tensor:
    at, words = tl.arange(0, len(summary)), tl.zeros((len(summary),), tl.int32)
    for i in tl.static_range(len(summary)):
        words = tl.where(at == i, ~summary[i].to(tl.int32, bitcast=True), words)
    # The float whose complement is 0 is a NaN, and so is that of 1.
    return tl.where(words == 0, 1, words)


@triton.jit
def post(ROW: tl.tensor, segment: tl.tensor, summary: tl.tuple, live: tl.tensor) -> None:
    tl.store(ROW + segment * len(summary) + tl.arange(0, len(summary)), _as_words(summary), live)


@triton.jit
def read(ROW: tl.tensor, COUNT: tl.constexpr, WORDS: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    """The words of a row's COUNT segments, as far as they are posted, in `T.peers` lanes."""
    # With a lane for each thread, no two warps read one word. They could see different values.
    lanes = tl.arange(0, T.peers)[:, None]
    pointers = ROW + lanes * WORDS + tl.arange(0, WORDS)[None, :]
    return tl.load(pointers, lanes < COUNT, other=-1, volatile=True)


@triton.jit
def first_missing(words: tl.tensor) -> tl.tensor:
    """The first segment that is not posted, or the number of lanes."""
    lanes = tl.arange(0, words.shape[0])[:, None]
    return tl.min(tl.min(tl.where(words == 0, lanes, words.shape[0]), 1), 0)


@triton.jit
def filled(words: tl.tensor, segment: tl.tensor, summary: tl.tuple) -> tl.tensor:
    lanes = tl.arange(0, words.shape[0])[:, None]
    return tl.where(lanes == segment, _as_words(summary)[None, :], words)


@triton.jit
def summaries(words: tl.tensor) -> tl.tuple:
    """Each value of the summaries, with zeros after the last segment."""
    at, values = tl.arange(0, words.shape[1])[None, :], ()
    for i in tl.static_range(words.shape[1]):
        values += (tl.sum(tl.where(at == i, ~words, 0), 1).to(tl.float32, bitcast=True),)
    return values
