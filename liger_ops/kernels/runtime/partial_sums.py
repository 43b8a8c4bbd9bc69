"""Sums across programs, without atomics: each writes a row of partial sums, and a kernel adds them.

The order of additions is fixed, so results are the same on every run, and the scratch memory
depends on the number of programs alone.
"""

from collections.abc import Sequence
from functools import cache

import torch
import triton.language as tl
from torch import Tensor

from ...devices import DeviceProfile
from . import buffered
from .launch import kernel
from .rows import load_piece, store, tile_rows
from .tiling import Tiling, ceil_div, next_power_of_2, power_of_2_within, warps_for

LIVE_VALUES = 5


@cache
def plan(
    profile: DeviceProfile, width: int, few_rows: bool = False, dependent: bool = False
) -> Tiling:
    """Narrow, tall tiles: few columns are shared among the cores, and latency sets the time."""
    if profile.buffer_bytes:
        piece = min(next_power_of_2(ceil_div(width, profile.cores)), 256)
        most_rows = next_power_of_2(profile.cores)
        return buffered.tile(profile, LIVE_VALUES, width, piece, piece, most_rows)
    piece = min(max(power_of_2_within(width // profile.cores), 8), 64)
    threads = 128 if few_rows else 256
    rows, warps = 32 * threads // piece, warps_for(threads, profile)
    return Tiling(profile, width, piece, rows, warps, dependent=dependent)


@kernel
def _add_up(
    FIRST: tl.tensor,
    SECOND: tl.tensor,
    PARTIALS: tl.tensor,
    programs: tl.tensor,
    SCALAR: tl.tensor,
    TERMS: tl.tensor,
    n_terms: tl.tensor,
    T: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    if T.dependent:
        tl.extra.cuda.gdc_wait()
    if SCALAR is not None:
        if tl.program_id(0) == tl.num_programs(0) - 1:
            terms = tl.zeros((T.rows,), TERMS.dtype.element_ty)
            for first in range(0, n_terms, T.rows):
                at = first + tl.arange(0, T.rows)
                terms += tl.load(TERMS + at, at < n_terms, other=0.0)
            store(SCALAR, tl.sum(terms), None)
    if PARTIALS is not None:
        for start in range(tl.program_id(0) * T.piece, T.width, tl.num_programs(0) * T.piece):
            total = tl.zeros((T.rows, T.piece), PARTIALS.dtype.element_ty)
            for tile in range(tl.cdiv(programs, T.rows)):
                rows = tile_rows(tile, T)
                pointers = PARTIALS + rows.to(tl.int64) * T.width
                total += load_piece(pointers, rows < programs, start, T, total.dtype)
            sums, columns = tl.sum(total, 0), start + tl.arange(0, T.piece)
            if FIRST is not None:
                store(FIRST + columns, sums, columns < SPLIT)
            if SECOND is not None:
                store(SECOND + columns - SPLIT, sums, (columns >= SPLIT) & (columns < T.width))


def zero_all(results: Sequence[Tensor | None]) -> None:
    """The gradients of an op on no elements."""
    for result in results:
        if result is not None:
            result.zero_()


class PartialSums:
    """Scratch for two results, either of which may be None. A row holds one, then the other.

    It has a row for each program, unless `rows` gives another number.
    """

    def __init__(
        self,
        first: Tensor | None,
        second: Tensor | None,
        T: Tiling,
        tiles: int,
        dtype: torch.dtype,
        rows: int = 0,
    ) -> None:
        self.first, self.second, self.profile = first, second, T.profile
        self.dependent = T.has_dependent
        self.split = 0 if first is None else first.numel()
        self.width = self.split + (0 if second is None else second.numel())
        like = second if first is None else first
        shape = (rows or T.programs(tiles), self.width)
        self.scratch = None if like is None else like.new_empty(shape, dtype=dtype)
        # For the kernel, as constants: each result's first column or -1, and the row's width.
        self.columns = (
            -1 if first is None else 0,
            -1 if second is None else self.split,
            self.width,
        )

    def add_up(
        self,
        programs: int,
        scalar: Tensor | None = None,
        terms: Tensor | None = None,
        few_rows: bool = False,
    ) -> None:
        """Adds so many rows. In the same launch, a result of one element gets its terms' sum.

        `few_rows` takes tiles of half the height, for a kernel that writes at most about 64 rows.
        """
        some = terms if self.scratch is None else self.scratch
        if some is not None:
            T = plan(self.profile, max(self.width, 1), few_rows, self.dependent)
            count = None if terms is None else len(terms)
            args = (self.first, self.second, self.scratch, programs, scalar, terms, count)
            # The scalar has a program to itself.
            _add_up(some.device, T.pieces + (terms is not None), args, T, self.split)
