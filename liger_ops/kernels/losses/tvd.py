"""Kernels of tvd. The divisor of a mean is in DIVISOR where labels decide it, else in `divisor`."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

import torch_library_defs as defs
from torch_library_defs.core.gradients import Gradients
from torch_library_defs.core.precision import compute_dtype

from ...backend import kernel_for
from ...devices import profile_of
from ..runtime.elementwise import plan_blocks
from ..runtime.launch import TRITON_DTYPES, dense, kernel
from ..runtime.partial_sums import PartialSums
from ..runtime.rows import (
    Operand,
    as_rows,
    block_count,
    block_tiles,
    elementwise_width,
    load_block,
    locate_block,
    store_block,
)

_PER_WORD = tl.constexpr(defs.tvd_signs.PER_WORD)


@triton.jit
def _without_ignored_rows(block: tl.tuple, LABELS: tl.tensor, ignore_index: tl.tensor) -> tl.tuple:
    rows, live, start = block
    if LABELS is not None:
        live &= tl.load(LABELS + rows, live) != ignore_index
    return rows, live, start


@triton.jit
def _half_over_divisor(DIVISOR: tl.tensor, divisor: tl.tensor, ACC: tl.constexpr) -> tl.tensor:
    if DIVISOR is None:
        return 0.5 / tl.full((), divisor, ACC)
    else:
        return 0.5 / tl.load(DIVISOR).to(ACC)


@triton.jit
def _words(SIGNS: tl.tensor, block: tl.tuple, T: tl.constexpr) -> tl.tuple:
    """The addresses of a block's signs, and which of them exist."""
    rows, live, start = block
    width: tl.constexpr = T.width // _PER_WORD
    words = (tl.arange(0, T.piece // _PER_WORD) + start // _PER_WORD)[None, :]
    return SIGNS + rows.to(tl.int64) * width + words, live & (words < width)


@triton.jit
def _store_signs(
    SIGNS: tl.tensor, block: tl.tuple, p: tl.tensor, q: tl.tensor, T: tl.constexpr
) -> None:
    codes = tl.where(p > q, 1, tl.where(p < q, 2, 0))
    codes = tl.reshape(codes, (T.rows, T.piece // _PER_WORD, _PER_WORD))
    pointers, mask = _words(SIGNS, block, T)
    tl.store(pointers, tl.sum(codes << 2 * tl.arange(0, _PER_WORD), 2).to(tl.int16), mask)


@triton.jit
def _load_signs(SIGNS: tl.tensor, block: tl.tuple, T: tl.constexpr) -> tl.tuple:
    """Where p is above q, and where it is below."""
    pointers, mask = _words(SIGNS, block, T)
    words = tl.load(pointers, mask, other=0).to(tl.int32)
    codes = tl.reshape(words[:, :, None] >> 2 * tl.arange(0, _PER_WORD), (T.rows, T.piece))
    return codes & 1 != 0, codes & 2 != 0


@kernel
def _forward(
    DISTANCES: tl.tuple,
    SIGNS: tl.tensor,
    PARTIALS: tl.tensor,
    P: tl.tuple,
    Q: tl.tuple,
    LABELS: tl.tensor,
    DIVISOR: tl.tensor,
    divisor: tl.tensor,
    ignore_index: tl.tensor,
    n_rows: tl.tensor,
    T: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    total = tl.zeros((T.rows, T.piece), ACC)
    for tile in range(tl.program_id(0), block_count(n_rows, T), tl.num_programs(0)):
        block = locate_block(tile, n_rows, T)
        kept = _without_ignored_rows(block, LABELS, ignore_index)
        p, q = load_block(P, kept, T, ACC), load_block(Q, kept, T, ACC)
        if SIGNS is not None:
            _store_signs(SIGNS, block, p, q, T)
        if DISTANCES is None:
            total += tl.abs(p - q)
        else:
            store_block(DISTANCES, block, 0.5 * tl.abs(p - q), T)
    if DISTANCES is None:
        tl.store(
            PARTIALS + tl.program_id(0), tl.sum(total) * _half_over_divisor(DIVISOR, divisor, ACC)
        )


@kernel
def _backward(
    GRAD_P: tl.tuple,
    GRAD_Q: tl.tuple,
    GRAD_EACH: tl.tuple,
    GRAD_TOTAL: tl.tensor,
    SIGNS: tl.tensor,
    P: tl.tuple,
    Q: tl.tuple,
    LABELS: tl.tensor,
    DIVISOR: tl.tensor,
    divisor: tl.tensor,
    ignore_index: tl.tensor,
    n_rows: tl.tensor,
    T: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), block_count(n_rows, T), tl.num_programs(0)):
        block = locate_block(tile, n_rows, T)
        kept = _without_ignored_rows(block, LABELS, ignore_index)
        if SIGNS is None:
            p, q = load_block(P, kept, T, ACC), load_block(Q, kept, T, ACC)
            above, below = p > q, p < q
        else:
            above, below = _load_signs(SIGNS, block, T)
        if GRAD_EACH is None:
            size = tl.load(GRAD_TOTAL).to(ACC) * _half_over_divisor(DIVISOR, divisor, ACC)
        else:
            size = 0.5 * load_block(GRAD_EACH, kept, T, ACC)
        grad = tl.where(above, size, tl.where(below, -size, 0.0))
        if GRAD_P is not None:
            store_block(GRAD_P, block, grad, T)
        if GRAD_Q is not None:
            store_block(GRAD_Q, block, -grad, T)


def _arguments(
    grad: Operand | None,
    p: Tensor,
    q: Tensor,
    labels: Tensor | None,
    reduction: str,
    ignore_index: int,
) -> tuple[int, int, tuple[Any, ...]]:
    """The width and the number of rows, and the arguments that both kernels end with."""
    operands = (as_rows(p), as_rows(q))
    width = elementwise_width(p, *operands, grad) if labels is None else p.shape[1]
    rows, divisor = p.numel() // width, defs.tvd.divisor(p, labels, reduction, ignore_index)
    divisors = (divisor, None) if isinstance(divisor, Tensor) else (None, float(divisor))
    return width, rows, (*operands, dense(labels), *divisors, ignore_index, rows)


@kernel_for(defs.tvd.tvd)
def forward(result: Tensor, p: Tensor, *rest: Any, signs: Tensor | None = None) -> None:
    if p.numel() == 0:
        result.zero_()
        return
    width, rows, shared = _arguments(None, p, *rest)
    summed = result.dim() == 0
    T = plan_blocks(profile_of(p.device), width, p.itemsize, summed)
    tiles = block_tiles(rows, T)
    partials = PartialSums(result if summed else None, None, T, tiles, result.dtype)
    args = (None if summed else (result,), signs, partials.scratch, *shared)
    partials.add_up(_forward(p.device, tiles, args, T, TRITON_DTYPES[result.dtype]))


@kernel_for(defs.tvd.tvd_backward)
def backward(
    results: Gradients,
    grad: Tensor,
    needs: int,
    p: Tensor,
    q: Tensor,
    *rest: Any,
    signs: Tensor | None = None,
) -> None:
    if p.numel() == 0:
        return
    each, total = (None, grad) if grad.dim() == 0 else (as_rows(grad), None)
    width, rows, shared = _arguments(each, p, q, *rest)
    T = plan_blocks(profile_of(p.device), width, p.itemsize)
    args = (*map(as_rows, results), each, total, dense(signs), *shared)
    _backward(p.device, block_tiles(rows, T), args, T, TRITON_DTYPES[compute_dtype(p, q)])


@kernel_for(defs.tvd_signs.tvd_signs)
def forward_with_signs(results: tuple[Tensor, Tensor], *args: Any) -> None:
    forward(results[0], *args, signs=results[1])


@kernel_for(defs.tvd_signs.tvd_signs_backward)
def backward_from_signs(
    results: Gradients, grad: Tensor, needs: int, signs: Tensor, *args: Any
) -> None:
    backward(results, grad, needs, *args, signs=signs)
