"""The kernels for channels-last tensors, in which a group is spread over its whole sample.

`summarize` reduces each span of positions of each channel to a few numbers, `merge` turns those of
a group into its statistics, and `apply` writes the result. With G, the result's gradient, they are
the backward pass. A task is one span of one strip of channels.

SUMS is `[samples, spans, WORDS, channels]`: the mean, the sum of squares about it, and with G the
sums of the gradient and of its product with the centred x. STATS is `[samples, GROUPS, WORDS]`: the
mean, the inverse deviation, and with G the two means that `input_gradient` takes.
"""

# Tuples grow in loops that Triton unrolls, where a local cannot be annotated.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from ..runtime.launch import kernel
from ..runtime.rows import LAST_USE, store
from .group_math import input_gradient, inverse_deviation, load_parameter, sample_pointer


@triton.jit
def _locate(
    task: tl.tensor, positions: tl.tensor, span_size: tl.tensor, T: tl.constexpr
) -> tl.tuple:
    """A task's sample, channels, first position and number of positions."""
    spans, row = tl.cdiv(positions, span_size), task // T.pieces
    channels = task % T.pieces * T.piece + tl.arange(0, T.piece)[None, :]
    first = row % spans * span_size
    return row // spans, channels, first, tl.minimum(positions - first, span_size)


@triton.jit
def _tile(
    X: tl.tuple, place: tl.tuple, start: tl.tensor, INDEX: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    """The pointers and the mask of a step's tile."""
    sample, channels, first, length = place
    rows = tl.arange(0, T.rows)[:, None]
    pointers = (
        sample_pointer(X, sample) + (tl.cast(first + start, tl.int64) + rows) * T.width + channels
    )
    return pointers + INDEX * T.rows * T.width, (rows < length - start - INDEX * T.rows) & (
        channels < T.width
    )


@triton.jit
def _load(
    X: tl.tuple,
    place: tl.tuple,
    start: tl.tensor,
    EVICTION: tl.constexpr,
    T: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tuple:
    tiles = ()
    for i in tl.static_range(T.loads):
        pointers, mask = _tile(X, place, start, i, T)
        tiles += (tl.load(pointers, mask, other=0.0, eviction_policy=EVICTION).to(ACC),)
    return tiles


@kernel
def summarize(
    SUMS: tl.tensor,
    G: tl.tuple,
    X: tl.tuple,
    tasks: tl.tensor,
    positions: tl.tensor,
    span_size: tl.tensor,
    T: tl.constexpr,
) -> None:
    ACC: tl.constexpr = SUMS.dtype.element_ty
    WORDS: tl.constexpr = 2 if G is None else 4
    for task in tl.range(tl.program_id(0), tasks, tl.num_programs(0), disable_licm=True):
        place = _locate(task, positions, span_size, T)
        _, channels, _, length = place
        # Sums about the first tile's mean do not cancel, however far from 0 the values lie.
        pointers, mask = _tile(X, place, 0, 0, T)
        head = tl.load(pointers, mask, other=0.0).to(ACC)
        pivot = tl.sum(head, 0, keep_dims=True) / tl.minimum(length, T.rows).to(ACC)
        totals = tl.zeros((T.rows, T.piece), ACC)
        squares, plain, along = totals, totals, totals
        for start in range(0, length, T.rows * T.loads):
            xs = _load(X, place, start, "", T, ACC)
            if G is not None:
                grads = _load(G, place, start, "", T, ACC)
            for i in tl.static_range(T.loads):
                x = tl.where(_tile(X, place, start, i, T)[1], xs[i] - pivot, 0.0)
                totals += x
                squares += x * x
                if G is not None:
                    plain += grads[i]
                    along += grads[i] * x
        total, live = tl.sum(totals, 0, keep_dims=True), channels < T.width
        gap = total / length.to(ACC)
        OWN = SUMS + tl.cast(task // T.pieces, tl.int64) * (WORDS * T.width) + channels
        tl.store(OWN, pivot + gap, live)
        tl.store(OWN + T.width, tl.sum(squares, 0, keep_dims=True) - gap * total, live)
        if G is not None:
            of_bias = tl.sum(plain, 0, keep_dims=True)
            tl.store(OWN + 2 * T.width, of_bias, live)
            tl.store(OWN + 3 * T.width, tl.sum(along, 0, keep_dims=True) - gap * of_bias, live)


@triton.jit
def _entries(
    start: tl.tensor,
    group: tl.tensor,
    positions: tl.tensor,
    span_size: tl.tensor,
    T: tl.constexpr,
    GROUPS: tl.constexpr,
    PER_GROUP: tl.constexpr,
) -> tl.tuple:
    """Some of a group's summaries: their rows of SUMS, channels, mask and counts of positions."""
    spans, entries = tl.cdiv(positions, span_size), start + tl.arange(0, T.piece)
    span, channels = entries // PER_GROUP, group % GROUPS * PER_GROUP + entries % PER_GROUP
    counts = tl.where(span < spans, tl.minimum(positions - span * span_size, span_size), 0)
    return tl.cast(group // GROUPS, tl.int64) * spans + span, channels, span < spans, counts


@triton.jit
def _word(
    SUMS: tl.tensor,
    entries: tl.tuple,
    INDEX: tl.constexpr,
    WORDS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    rows, channels, live, _ = entries
    return tl.load(SUMS + (rows * WORDS + INDEX) * CHANNELS + channels, live, other=0.0)


@kernel
def merge(
    STATS: tl.tensor,
    PARTIALS: tl.tensor,
    SUMS: tl.tensor,
    W: tl.tensor,
    n_groups: tl.tensor,
    positions: tl.tensor,
    span_size: tl.tensor,
    eps: tl.tensor,
    T: tl.constexpr,
    WORDS: tl.constexpr,
    GROUPS: tl.constexpr,
    PER_GROUP: tl.constexpr,
    W_AT: tl.constexpr,
    B_AT: tl.constexpr,
    PARTIAL_WIDTH: tl.constexpr,
) -> None:
    """Also writes the parameters' partial sums, with a row for each row of SUMS."""
    ACC: tl.constexpr = SUMS.dtype.element_ty
    CHANNELS: tl.constexpr = GROUPS * PER_GROUP
    count, size = tl.cdiv(positions, span_size) * PER_GROUP, tl.cast(positions, ACC) * PER_GROUP
    for group in range(tl.program_id(0), n_groups, tl.num_programs(0)):
        totals = tl.zeros((T.piece,), ACC)
        squares, plain, along = totals, totals, totals
        for start in range(0, count, T.piece):
            entries = _entries(start, group, positions, span_size, T, GROUPS, PER_GROUP)
            totals += _word(SUMS, entries, 0, WORDS, CHANNELS) * entries[3].to(ACC)
        mean = tl.sum(totals) / size
        for start in range(0, count, T.piece):
            entries = _entries(start, group, positions, span_size, T, GROUPS, PER_GROUP)
            gaps = _word(SUMS, entries, 0, WORDS, CHANNELS) - mean
            squares += _word(SUMS, entries, 1, WORDS, CHANNELS) + entries[3].to(ACC) * gaps * gaps
            if WORDS == 4:
                weight = load_parameter(W, entries[1], entries[2], 1.0, ACC)
                of_bias = _word(SUMS, entries, 2, WORDS, CHANNELS)
                plain += weight * of_bias
                along += weight * (_word(SUMS, entries, 3, WORDS, CHANNELS) + gaps * of_bias)
        inverse = inverse_deviation(tl.sum(squares) / size, eps)
        OWN = STATS + tl.cast(group, tl.int64) * WORDS
        tl.store(OWN, mean)
        tl.store(OWN + 1, inverse)
        if WORDS == 4:
            tl.store(OWN + 2, tl.sum(plain) / size)
            tl.store(OWN + 3, tl.sum(along) / size)
        if PARTIALS is not None:
            for start in range(0, count, T.piece):
                entries = _entries(start, group, positions, span_size, T, GROUPS, PER_GROUP)
                rows, channels, live, _ = entries
                PARTIAL = PARTIALS + rows * PARTIAL_WIDTH + channels
                of_bias = _word(SUMS, entries, 2, WORDS, CHANNELS)
                if W_AT >= 0:
                    gaps = _word(SUMS, entries, 0, WORDS, CHANNELS) - mean
                    of_weight = _word(SUMS, entries, 3, WORDS, CHANNELS) + gaps * of_bias
                    tl.store(PARTIAL + W_AT, of_weight * inverse, live)
                if B_AT >= 0:
                    tl.store(PARTIAL + B_AT, of_bias, live)


@kernel
def apply(
    OUT: tl.tuple,
    STATS: tl.tensor,
    G: tl.tuple,
    X: tl.tuple,
    W: tl.tensor,
    B: tl.tensor,
    tasks: tl.tensor,
    positions: tl.tensor,
    span_size: tl.tensor,
    T: tl.constexpr,
    PER_GROUP: tl.constexpr,
) -> None:
    """It goes backwards, since what `summarize` read last is the likeliest to be in cache still."""
    ACC: tl.constexpr = STATS.dtype.element_ty
    WORDS: tl.constexpr = 2 if G is None else 4
    for task in tl.range(tl.program_id(0), tasks, tl.num_programs(0), disable_licm=True):
        place = _locate(tasks - 1 - task, positions, span_size, T)
        sample, channels, _, length = place
        live = channels < T.width
        OWN = (
            STATS
            + (tl.cast(sample, tl.int64) * (T.width // PER_GROUP) + channels // PER_GROUP) * WORDS
        )
        mean, inverse = tl.load(OWN, live, other=0.0), tl.load(OWN + 1, live, other=0.0)
        weight = load_parameter(W, channels, live, 1.0, ACC)
        if G is None:
            bias = load_parameter(B, channels, live, 0.0, ACC)
        else:
            plain, along = tl.load(OWN + 2, live, other=0.0), tl.load(OWN + 3, live, other=0.0)
        steps = tl.cdiv(length, T.rows * T.loads)
        for done in range(steps):
            start = (steps - 1 - done) * (T.rows * T.loads)
            xs = _load(X, place, start, LAST_USE, T, ACC)
            if G is not None:
                grads = _load(G, place, start, LAST_USE, T, ACC)
            for i in tl.static_range(T.loads):
                if G is None:
                    result = (xs[i] - mean) * (inverse * weight) + bias
                else:
                    result = input_gradient(xs[i] - mean, grads[i], weight, inverse, plain, along)
                pointers, mask = _tile(OUT, place, start, i, T)
                store(pointers, result, mask, LAST_USE)
