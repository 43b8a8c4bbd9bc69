"""The kernel for wide rows, whose segments are each read twice, the second time from cache.

With G, the result's gradient, it is the backward pass, and X is the forward's result. A step loads
`T.pieces` pieces at once.
"""

# Tuples grow in loops that Triton unrolls, where a local cannot be annotated.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from ..losses.logit_rows import INFINITY, finite_or_zero
from ..runtime import exchange
from ..runtime.launch import kernel
from ..runtime.math_functions import exp
from ..runtime.rows import LAST_USE, row_pointers, store


@triton.jit
def _locate(segment: tl.tensor, sizes: tl.tuple, T: tl.constexpr) -> tl.tuple:
    """A segment's row, the rows' width, its first column and its number of steps."""
    width, steps, count = sizes
    start = segment % count * steps * T.width
    return segment // count, width, start, tl.minimum(steps, tl.cdiv(width - start, T.width))


@triton.jit
def _piece(
    X: tl.tuple, place: tl.tuple, step: tl.tensor, INDEX: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    row, width, first, _ = place
    start, columns = first + step * T.width, tl.arange(0, T.piece)
    pointers = row_pointers(X, row, width) + start + columns
    return pointers + INDEX * T.piece, columns < width - start - INDEX * T.piece


@triton.jit
def _load(
    X: tl.tuple,
    place: tl.tuple,
    step: tl.tensor,
    OTHER: tl.constexpr,
    EVICTION: tl.constexpr,
    T: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tuple:
    pieces = ()
    for i in tl.static_range(T.pieces):
        pointers, mask = _piece(X, place, step, i, T)
        pieces += (tl.load(pointers, mask, other=OTHER, eviction_policy=EVICTION).to(ACC),)
    return pieces


@triton.jit
def _merged(tops: tl.tensor, totals: tl.tensor) -> tl.tuple:
    """A part may be all -inf in a row that is not. It then adds nothing."""
    top = tl.max(tops)
    return top, tl.sum(totals * exp(tops - finite_or_zero(top)))


@triton.jit
def _summarize(
    X: tl.tuple, G: tl.tuple, place: tl.tuple, T: tl.constexpr, ACC: tl.constexpr
) -> tl.tuple:
    """The greatest x and the sum of exponentials from it, or else the sum of `y * grad`."""
    tops, totals = tl.full((T.piece,), -INFINITY, ACC), tl.zeros((T.piece,), ACC)
    for step in range(place[3]):
        if G is None:
            xs, earlier = _load(X, place, step, -INFINITY, "", T, ACC), tops
            for i in tl.static_range(T.pieces):
                tops = tl.maximum(tops, xs[i])
            shift = finite_or_zero(tops)
            totals *= exp(earlier - shift)
            for i in tl.static_range(T.pieces):
                totals += exp(xs[i] - shift)
        else:
            ys, grads = (
                _load(X, place, step, 0.0, "", T, ACC),
                _load(G, place, step, 0.0, "", T, ACC),
            )
            for i in tl.static_range(T.pieces):
                totals += ys[i] * grads[i]
    if G is None:
        return _merged(tops, totals)
    else:
        return (tl.sum(totals),)


@triton.jit
def _finish(
    OUT: tl.tuple,
    X: tl.tuple,
    G: tl.tuple,
    place: tl.tuple,
    summaries: tl.tuple,
    count: tl.tensor,
    T: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    if G is None:
        tops = tl.where(tl.arange(0, T.peers) < count, summaries[0], -INFINITY)
        top, total = _merged(tops, summaries[1])
        scale = 1.0 / total
    else:
        mean = tl.sum(summaries[0])
    for done in range(place[3]):
        # Backwards, since the end of the segment is the likeliest part to be in cache still.
        step = place[3] - 1 - done
        xs = _load(X, place, step, 0.0, LAST_USE, T, ACC)
        if G is not None:
            grads = _load(G, place, step, 0.0, LAST_USE, T, ACC)
        for i in tl.static_range(T.pieces):
            pointers, mask = _piece(OUT, place, step, i, T)
            value = exp(xs[i] - top) * scale if G is None else xs[i] * (grads[i] - mean)
            store(pointers, value, mask, LAST_USE)


@kernel
def either_pass(
    OUT: tl.tuple,
    X: tl.tuple,
    G: tl.tuple,
    n_rows: tl.tensor,
    vectors: tl.tensor,
    steps: tl.tensor,
    BOARD: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    lag: tl.tensor,
    T: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    WORDS: tl.constexpr = 2 if G is None else 1
    width = vectors * T.vector
    count = tl.cdiv(tl.cdiv(width, T.width), steps)
    sizes = (width, steps, count)
    for task in tl.range(begin + tl.program_id(0), end, tl.num_programs(0), disable_licm=True):
        own, todo = task - lag, task
        while todo >= 0:
            if todo < n_rows * count:
                exchange.post(BOARD, todo, _summarize(X, G, _locate(todo, sizes, T), T, ACC))
            summaries, todo = exchange.collect(BOARD, own, count, todo == task, T, WORDS, ACC)
            if (todo < 0) & (own >= 0):
                _finish(OUT, X, G, _locate(own, sizes, T), summaries, count, T, ACC)
