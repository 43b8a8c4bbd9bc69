"""Loads and products that the LoRA kernels share. `S` is a `Slot`.

A tile is `(rows, live, columns)`. They broadcast, as do ranks, so they decide which way round it
lies. Adapters are read where they are, and cast to the dtype of the narrow as they are read.
"""

import triton
import triton.language as tl

from ..runtime.rows import row_pointers


@triton.jit
def locate(X: tl.tuple, tile: tl.tuple, T: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """A tile's pointers, and which of them exist."""
    rows, live, columns = tile
    if WIDTH % T.piece != 0:
        live = live & (columns < WIDTH)
    return row_pointers(X, rows, WIDTH) + columns, live


@triton.jit
def load(X: tl.tuple, tile: tl.tuple, T: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    pointers, exists = locate(X, tile, T, WIDTH)
    return tl.load(pointers, exists, other=0)


@triton.jit
def store_at(place: tl.tuple, value: tl.tensor) -> None:
    tl.store(place[0], value, place[1])


@triton.jit
def dropped(
    value: tl.tensor, MASK: tl.tuple, tile: tl.tuple, T: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    if MASK is not None:
        value = tl.where(load(MASK, tile, T, S.inputs) != 0, value, tl.zeros_like(value))
    return value


@triton.jit
def locate_a(A: tl.tensor, ranks: tl.tensor, columns: tl.tensor, S: tl.constexpr) -> tl.tuple:
    return A + ranks.to(tl.int64) * S.inputs + columns, (ranks < S.rank) & (columns < S.inputs)


@triton.jit
def locate_b(B: tl.tensor, ranks: tl.tensor, columns: tl.tensor, S: tl.constexpr) -> tl.tuple:
    return B + columns.to(tl.int64) * S.rank + ranks, (ranks < S.rank) & (columns < S.outputs)


@triton.jit
def locate_narrow(NARROW: tl.tensor, rows: tl.tensor, live: tl.tensor, S: tl.constexpr) -> tl.tuple:
    ranks = tl.arange(0, S.padded_rank)[None, :]
    return NARROW + rows.to(tl.int64) * S.narrow_width + S.offset + ranks, live & (ranks < S.rank)


@triton.jit
def load_at(place: tl.tuple, NARROW: tl.tensor) -> tl.tensor:
    return tl.load(place[0], place[1], other=0.0).to(NARROW.dtype.element_ty)


@triton.jit
def add_product(total: tl.tensor, wide: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """`total + wide @ factor`, as accurate as the factor's dtype."""
    if wide.dtype == factor.dtype:
        return tl.dot(wide, factor, total)
    elif wide.dtype == tl.bfloat16:
        # Three bf16 terms hold an fp32 value exactly, and so do their products with bf16.
        high = factor.to(tl.bfloat16)
        rest = factor - high.to(tl.float32)
        middle = rest.to(tl.bfloat16)
        low = (rest - middle.to(tl.float32)).to(tl.bfloat16)
        # The matrix units truncate as they add, so the long sum is kept outside them.
        return total + tl.dot(wide, high, tl.dot(wide, middle, tl.dot(wide, low)))
    else:
        return tl.dot(wide.to(factor.dtype), factor, total)


@triton.jit
def load_b(B: tl.tensor, NARROW: tl.tensor, columns: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Some columns of `B.T`. In fp32 its product runs as TF32, three bits finer than the result."""
    return load_at(locate_b(B, tl.arange(0, S.padded_rank)[:, None], columns, S), NARROW)
