"""The kernel for contiguous groups. It reads a segment twice, the second time from cache.

A group is cut into runs: at most `T.width` positions of one channel. A step takes `T.rows` runs,
each within one warp, and a segment is some steps. With `T.peers` a group has several segments,
whose programs exchange their summaries.

With G, the result's gradient, it is the backward pass, which recomputes the statistics. Each run's
sums for the parameters go to the row of PARTIALS for its sample and positions.
"""

# Tuples grow in loops that Triton unrolls, where a local cannot be annotated.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from ..norms.norm_math import add_each, sum_each
from ..runtime import exchange
from ..runtime.launch import kernel
from ..runtime.rows import LAST_USE, MOST_PREFETCHED, prefetch, store
from .group_math import input_gradient, inverse_deviation, load_parameter, sample_pointer


@triton.jit
def _runs(
    segment: tl.tensor, step: tl.tensor, sizes: tl.tuple, T: tl.constexpr, PER_GROUP: tl.constexpr
) -> tl.tuple:
    """A step's sample, and for each of its runs the channel, place in it, offset and length."""
    groups, positions, steps, count = sizes
    group, per_channel = segment // count, tl.cdiv(positions, T.width)
    runs = (segment % count * steps + step) * T.rows + tl.arange(0, T.rows)[:, None]
    within, part = runs // per_channel, runs % per_channel
    channels = group % groups * PER_GROUP + within
    lengths = tl.where(within < PER_GROUP, tl.minimum(positions - part * T.width, T.width), 0)
    return (
        group // groups,
        channels,
        part,
        channels.to(tl.int64) * positions + part * T.width,
        lengths,
    )


@triton.jit
def _mask(runs: tl.tuple, INDEX: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    return tl.arange(0, T.piece)[None, :] < runs[4] - INDEX * T.piece


@triton.jit
def _pointers(X: tl.tuple, runs: tl.tuple, INDEX: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    return sample_pointer(X, runs[0]) + runs[3] + tl.arange(0, T.piece)[None, :] + INDEX * T.piece


@triton.jit
def _load(
    X: tl.tuple, runs: tl.tuple, EVICTION: tl.constexpr, T: tl.constexpr, ACC: tl.constexpr
) -> tl.tuple:
    pieces = ()
    for i in tl.static_range(T.pieces):
        pieces += (
            tl.load(
                _pointers(X, runs, i, T), _mask(runs, i, T), other=0.0, eviction_policy=EVICTION
            ).to(ACC),
        )
    return pieces


@triton.jit
def _prefetch(
    X: tl.tuple, segment: tl.tensor, sizes: tl.tuple, T: tl.constexpr, PER_GROUP: tl.constexpr
) -> None:
    """Asks for a segment at once, so that only its first step waits for memory."""
    groups, positions, steps, count = sizes
    group, per_channel = segment // count, tl.cdiv(positions, T.width)
    first = segment % count * steps * T.rows
    last = tl.minimum(first + steps * T.rows, PER_GROUP * per_channel)
    start = tl.cast(first // per_channel, tl.int64) * positions + first % per_channel * T.width
    end = tl.cast(last // per_channel, tl.int64) * positions + last % per_channel * T.width
    if (steps > 1) & (end - start >= 64):
        base = (
            sample_pointer(X, group // groups)
            + tl.cast(group % groups * PER_GROUP, tl.int64) * positions
        )
        prefetch(base + start, tl.minimum(end - start, MOST_PREFETCHED).to(tl.int32))


@triton.jit
def _sum_both(first: tl.tensor, second: tl.tensor) -> tl.tuple:
    """The sums of two vectors, for one exchange between warps."""
    sums = tl.split(tl.sum(tl.join(first, second), 0, keep_dims=True))
    return tl.sum(sums[0]), tl.sum(sums[1])


@triton.jit
def _merged(summaries: tl.tuple) -> tl.tuple:
    """Joins a vector of summaries into one.

    A summary is a count, a mean, and the sum of squares about it. Backward adds the sums of
    `grad * weight`, and of its product with the centred x.
    """
    counts, means = summaries[:2]
    count, total = _sum_both(counts, counts * means)
    mean = total / count
    gaps = means - mean
    squares = summaries[2] + counts * gaps * gaps
    if len(summaries) == 3:
        return count, mean, tl.sum(squares)
    else:
        plain, along = _sum_both(summaries[3], summaries[4] + gaps * summaries[3])
        return count, mean, tl.sum(squares), plain, along


@triton.jit
def _summarize(
    X: tl.tuple,
    G: tl.tuple,
    W: tl.tensor,
    segment: tl.tensor,
    sizes: tl.tuple,
    T: tl.constexpr,
    ACC: tl.constexpr,
    PER_GROUP: tl.constexpr,
) -> tl.tuple:
    if T.prefetch:
        _prefetch(X, segment, sizes, T, PER_GROUP)
        if G is not None:
            _prefetch(G, segment, sizes, T, PER_GROUP)
    counts = tl.zeros((T.rows, 1), ACC)
    means, squares, plain, along = counts, counts, counts, counts
    for step in range(sizes[2]):
        runs = _runs(segment, step, sizes, T, PER_GROUP)
        xs, lengths = _load(X, runs, "", T, ACC), runs[4]
        if G is not None:
            grads, weight = (
                _load(G, runs, "", T, ACC),
                load_parameter(W, runs[1], lengths > 0, 1.0, ACC),
            )
        # Sums about the first piece's mean do not cancel, however far from 0 the values lie.
        pivot = tl.sum(xs[0], 1, keep_dims=True) / tl.minimum(tl.maximum(lengths, 1), T.piece).to(
            ACC
        )
        terms = None
        for i in tl.static_range(T.pieces):
            x = tl.where(_mask(runs, i, T), xs[i] - pivot, 0.0)
            terms = add_each(terms, (x, x * x) if G is None else (x, x * x, grads[i], grads[i] * x))
        sums, added = sum_each(terms), lengths.to(ACC)
        offset = sums[0] / tl.maximum(added, 1.0)
        # Chan's update: the running mean moves by its share of the gap to this run's.
        gap = pivot + offset - means
        move = gap * (added / tl.maximum(counts + added, 1.0))
        squares += sums[1] - offset * sums[0] + counts * move * gap
        if G is not None:
            along += weight * (sums[3] + (gap - move - offset) * sums[2]) - move * plain
            plain += weight * sums[2]
        counts, means = counts + added, means + move
    summaries = (tl.sum(counts, 1), tl.sum(means, 1), tl.sum(squares, 1))
    if G is not None:
        summaries += (tl.sum(plain, 1), tl.sum(along, 1))
    return _merged(summaries)


@triton.jit
def _finish(
    OUT: tl.tuple,
    PARTIALS: tl.tensor,
    G: tl.tuple,
    X: tl.tuple,
    W: tl.tensor,
    B: tl.tensor,
    segment: tl.tensor,
    summary: tl.tuple,
    sizes: tl.tuple,
    eps: tl.tensor,
    T: tl.constexpr,
    ACC: tl.constexpr,
    PER_GROUP: tl.constexpr,
    W_AT: tl.constexpr,
    B_AT: tl.constexpr,
    PARTIAL_WIDTH: tl.constexpr,
) -> None:
    count, mean, squares = summary[:3]
    inverse = inverse_deviation(squares / count, eps)
    for done in range(sizes[2]):
        # Backwards, since the end of the segment is the likeliest part to be in cache still.
        runs = _runs(segment, sizes[2] - 1 - done, sizes, T, PER_GROUP)
        sample, channels, part, _, lengths = runs
        xs, weight = (
            _load(X, runs, LAST_USE, T, ACC),
            load_parameter(W, channels, lengths > 0, 1.0, ACC),
        )
        if G is None:
            bias = load_parameter(B, channels, lengths > 0, 0.0, ACC)
        else:
            grads, plain, along = (
                _load(G, runs, LAST_USE, T, ACC),
                summary[3] / count,
                summary[4] / count,
            )
        terms = None
        for i in tl.static_range(T.pieces):
            centered = xs[i] - mean
            if G is None:
                result = centered * (inverse * weight) + bias
            else:
                result = input_gradient(centered, grads[i], weight, inverse, plain, along)
                terms = add_each(terms, (grads[i] * centered, grads[i]))
            if OUT is not None:
                store(_pointers(OUT, runs, i, T), result, _mask(runs, i, T), LAST_USE)
        if PARTIALS is not None:
            of_weight, of_bias = sum_each(terms)
            rows = tl.cast(sample, tl.int64) * tl.cdiv(sizes[1], T.width) + part
            PARTIAL = PARTIALS + rows * PARTIAL_WIDTH + channels
            if W_AT >= 0:
                tl.store(PARTIAL + W_AT, of_weight * inverse, lengths > 0)
            if B_AT >= 0:
                tl.store(PARTIAL + B_AT, of_bias, lengths > 0)


@kernel
def either_pass(
    OUT: tl.tuple,
    PARTIALS: tl.tensor,
    G: tl.tuple,
    X: tl.tuple,
    W: tl.tensor,
    B: tl.tensor,
    segments: tl.tensor,
    vectors: tl.tensor,
    steps: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    BOARD: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    lag: tl.tensor,
    T: tl.constexpr,
    ACC: tl.constexpr,
    GROUPS: tl.constexpr,
    PER_GROUP: tl.constexpr,
    W_AT: tl.constexpr,
    B_AT: tl.constexpr,
    PARTIAL_WIDTH: tl.constexpr,
) -> None:
    WORDS: tl.constexpr = 3 if G is None else 5
    sizes = (GROUPS, vectors * T.vector, steps, count if T.peers else 1)
    for task in tl.range(begin + tl.program_id(0), end, tl.num_programs(0), disable_licm=True):
        if T.peers:
            own, todo = task - lag, task
            while todo >= 0:
                if todo < segments:
                    exchange.post(BOARD, todo, _summarize(X, G, W, todo, sizes, T, ACC, PER_GROUP))
                summaries, todo = exchange.collect(BOARD, own, count, todo == task, T, WORDS, ACC)
                if (todo < 0) & (own >= 0):
                    _finish(
                        OUT,
                        PARTIALS,
                        G,
                        X,
                        W,
                        B,
                        own,
                        _merged(summaries),
                        sizes,
                        eps,
                        T,
                        ACC,
                        PER_GROUP,
                        W_AT,
                        B_AT,
                        PARTIAL_WIDTH,
                    )
        else:
            summary = _summarize(X, G, W, task, sizes, T, ACC, PER_GROUP)
            _finish(
                OUT,
                PARTIALS,
                G,
                X,
                W,
                B,
                task,
                summary,
                sizes,
                eps,
                T,
                ACC,
                PER_GROUP,
                W_AT,
                B_AT,
                PARTIAL_WIDTH,
            )
