"""Backward of rms_norm and layer_norm for rows whose parameters' sums fit no single core.

A team of programs shares each row. A member keeps the sums of one segment of the columns, which is
`T.loads` pieces, and a team writes one row of PARTIALS. A member posts its summary of a row, and
holds its segment until `LAG` rows later, when the others have posted theirs. If it has waited
too long for one, it summarises that segment itself, so nothing can hang, and results repeat.

The arithmetic is in fp32. The arguments are those of `backward.py`, and a board from `board.py`.
"""

# Tuples grow in loops that Triton unrolls, where a local cannot be annotated.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from ..runtime.exchange import PATIENCE
from ..runtime.launch import kernel
from ..runtime.rows import row_pointers, store
from . import board
from . import norm_math as math
from .backward import store_sums

SUMMARY_WORDS = {"rms": 2, "layer": 4}
# A summary has one step to arrive, and one more to be read.
LAG = tl.constexpr(2)


@triton.jit
def _size(segment: tl.tensor, T: tl.constexpr) -> tl.tensor:
    SPAN: tl.constexpr = T.loads * T.piece
    return tl.minimum(tl.maximum(T.width - segment * SPAN, 0), SPAN)


@triton.jit
def _inside(start: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Unlike in `piece_mask`, whole pieces can lie past the end of the row."""
    if T.width % (T.loads * T.piece) == 0:
        return tl.full((1, T.piece), 1, tl.int1)
    else:
        return (start + tl.arange(0, T.piece) < T.width)[None, :]


@triton.jit
def _load(
    X: tl.tuple, row: tl.tensor, live: tl.tensor, start: tl.tensor, T: tl.constexpr
) -> tl.tensor:
    pointers = row_pointers(X, row, T.width) + start + tl.arange(0, T.piece)[None, :]
    return tl.load(pointers, live & _inside(start, T), other=0.0)


@triton.jit
def _load_scale(W: tl.tensor, offset: tl.tensor, start: tl.tensor, T: tl.constexpr) -> tl.tensor:
    if W is None:
        return tl.full((1, T.piece), 1.0, tl.float32)
    else:
        scale = _load((W,), tl.zeros_like(start), True, start, T).to(tl.float32)
        return scale if offset is None else scale + tl.full((), offset, tl.float32)


@triton.jit
def _pack(x: tl.tensor, grad: tl.tensor) -> tl.tensor:
    """A 16-bit value would take a whole register from one step to the next."""
    if x.dtype.primitive_bitwidth + grad.dtype.primitive_bitwidth == 32:
        low, high = x.to(tl.uint16, bitcast=True), grad.to(tl.uint16, bitcast=True)
        return low.to(tl.uint32) | (high.to(tl.uint32) << 16)
    else:
        return tl.join(x.to(tl.float32), grad.to(tl.float32)).to(tl.uint32, bitcast=True)


@triton.jit
def _widened(x: tl.tensor) -> tl.tensor:
    """As a shift, which the compiler merges with the unpacking."""
    if x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def _unpack(packed: tl.tensor, X: tl.tuple, G: tl.tuple) -> tl.tuple:
    if len(packed.shape) == 2:
        words = packed.to(tl.uint32, bitcast=True)
        x = words.to(tl.uint16).to(X[0].dtype.element_ty, bitcast=True)
        grad = (words >> 16).to(tl.uint16).to(G[0].dtype.element_ty, bitcast=True)
        return _widened(x), _widened(grad)
    else:
        x, grad = tl.split(packed.to(tl.float32, bitcast=True))
        return x, grad


@triton.jit
def _mean(total: tl.tensor, segment: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return tl.fma(tl.sum(tl.sum(total, 1), 0), 1.0 / _size(segment, T).to(tl.float32), 0.0)


@triton.jit
def _add_terms(
    terms: tl.tuple,
    piece: tl.tuple,
    mean: tl.tensor,
    start: tl.tensor,
    T: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tuple:
    """Every fused multiply-add of a summary is written out, so that both its copies round alike."""
    x, grad, scale = piece
    if KIND == "layer":
        # The columns of a vector are all inside the row or all outside, so they share one test.
        vectors = tl.arange(0, T.piece) // T.vector * T.vector
        x -= tl.where((vectors < T.width - start)[None, :], mean, 0.0)
    added = (tl.fma(x, x, terms[0]), tl.fma(grad * scale, x, terms[1]))
    if KIND == "layer":
        added += (tl.fma(grad, scale, terms[2]),)
    return added


@triton.jit
def _summary(terms: tl.tuple, mean: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """The sums of `backward_terms`. For layer_norm, about the segment's mean, which follows."""
    sums = math.sum_last_axis(math.sum_last_axis(terms))
    if KIND == "layer":
        sums += (mean,)
    return sums


@triton.jit
def _summarize_missing(
    inputs: tl.tuple, row: tl.tensor, segment: tl.tensor, T: tl.constexpr, KIND: tl.constexpr
) -> tl.tuple:
    """One piece at a time, since the registers are nearly full."""
    G, X, W, offset = inputs
    first, zeros = segment * (T.loads * T.piece), tl.zeros((1, T.piece), tl.float32)
    total = zeros
    for i in range(T.loads):
        total += _load(X, row, True, first + i * T.piece, T).to(tl.float32)
    mean = _mean(total, segment, T)
    terms = math.repeated(zeros, 3 if KIND == "layer" else 2)
    for i in range(T.loads):
        start = first + i * T.piece
        packed = _pack(_load(X, row, True, start, T), _load(G, row, True, start, T))
        piece = _unpack(packed, X, G) + (_load_scale(W, offset, start, T),)
        terms = _add_terms(terms, piece, mean, start, T, KIND)
    return _summary(terms, mean, KIND)


@triton.jit
def _merge(summaries: tl.tuple, T: tl.constexpr, KIND: tl.constexpr) -> tl.tuple:
    """A row's sums about its mean, and that mean."""
    if KIND == "layer":
        squares, products, grads, means = summaries
        sizes = _size(tl.arange(0, T.peers), T).to(tl.float32)
        mean = tl.sum(means * sizes, 0) * (1.0 / T.width)
        shift = means - mean
        terms = (squares + sizes * shift * shift, products + shift * grads, grads)
        return math.sum_last_axis(terms), mean
    else:
        return math.sum_last_axis(summaries), tl.zeros((), tl.float32)


@kernel
def in_teams(
    DX: tl.tuple,
    PARTIALS: tl.tensor,
    G: tl.tuple,
    GH: tl.tuple,
    X: tl.tuple,
    W: tl.tensor,
    n_rows: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    BOARD: tl.tensor,
    T: tl.constexpr,
    KIND: tl.constexpr,
    COUNT: tl.constexpr,
    WORDS: tl.constexpr,
    BOARD_WIDTH: tl.constexpr,
    W_AT: tl.constexpr,
    B_AT: tl.constexpr,
    PARTIAL_WIDTH: tl.constexpr,
) -> None:
    """For teams of COUNT programs, and summaries of WORDS values."""
    segment, team = tl.program_id(0) % COUNT, tl.program_id(0) // COUNT
    teams = tl.num_programs(0) // COUNT
    if team >= teams:
        return
    first, epsilon = segment * (T.loads * T.piece), tl.full((), eps, tl.float32)
    scales = ()
    for i in tl.static_range(T.loads):
        scales += (_load_scale(W, offset, first + i * T.piece, T),)
    zeros = tl.zeros((1, T.piece), tl.float32)
    weight_sums = math.repeated(zeros, T.loads)
    bias_sums = weight_sums
    nothing = _pack(zeros.to(X[0].dtype.element_ty), zeros.to(G[0].dtype.element_ty))
    # These differ in type because Triton pipelines no loop that passes a value on unchanged.
    newer = math.repeated(nothing, T.loads)
    older = math.repeated(nothing.to(tl.float32, bitcast=True), T.loads)
    words = tl.full((T.peers, WORDS), -1, tl.int32)
    for step in tl.range(team, n_rows + LAG * teams, teams, num_stages=T.stages):
        row = tl.cast(step, n_rows.dtype)
        live, due = row < n_rows, row - LAG * teams
        newest, total = (), None
        for i in tl.static_range(T.loads):
            start = first + i * T.piece
            newest += (_pack(_load(X, row, live, start, T), _load(G, row, live, start, T)),)
            total = math.add_each(total, _unpack(newest[i], X, G)[:1])
        mean = _mean(total[0], segment, T)  # type: ignore[index]
        terms = math.repeated(zeros, 3 if KIND == "layer" else 2)
        for i in tl.static_range(T.loads):
            piece = _unpack(newest[i], X, G) + (scales[i],)
            terms = _add_terms(terms, piece, mean, first + i * T.piece, T, KIND)
        summary = _summary(terms, mean, KIND)
        board.post(BOARD + row.to(tl.int64) * BOARD_WIDTH, segment, summary, live)

        missing = board.first_missing(words)
        # Triton pipelines a loop with inner loops only if they are under a condition.
        if missing < COUNT:
            polls = 0
            while (missing < COUNT) & (polls < PATIENCE):
                words = board.read(BOARD + due.to(tl.int64) * BOARD_WIDTH, COUNT, WORDS, T)
                missing, polls = board.first_missing(words), polls + 1
            while missing < COUNT:
                found = _summarize_missing((G, X, W, offset), due, missing, T, KIND)
                words = board.filled(words, missing, found)
                missing = board.first_missing(words)
        sums, mean = _merge(board.summaries(words), T, KIND)
        # The next step's summaries are on their way while this row is finished.
        if (due + teams >= 0) & (due + teams < n_rows):
            words = board.read(BOARD + (due + teams).to(tl.int64) * BOARD_WIDTH, COUNT, WORDS, T)

        factors = math.backward_factors(sums, due >= 0, (epsilon,), epsilon, T, KIND)
        of_weight, of_bias, aged = (), (), ()
        for i in tl.static_range(T.loads):
            start = first + i * T.piece
            x, grad = _unpack(older[i], X, G)
            x = x - mean if KIND == "layer" else x
            if DX is not None:
                dx = math.input_gradient(x, grad, scales[i], factors, KIND)
                if GH is not None:
                    dx += _load(GH, due, due >= 0, start, T).to(tl.float32)
                pointers = row_pointers(DX, due, T.width) + start + tl.arange(0, T.piece)[None, :]
                store(pointers, dx, (due >= 0) & _inside(start, T))
            of_weight += (weight_sums[i] + grad * (x * factors[0]),)
            of_bias += (bias_sums[i] + grad,)
            aged += (newer[i].to(tl.float32, bitcast=True),)
        weight_sums, bias_sums = of_weight, of_bias
        older, newer = aged, newest
    if PARTIALS is not None:
        PARTIAL = PARTIALS + team.to(tl.int64) * PARTIAL_WIDTH
        store_sums(PARTIAL, weight_sums, bias_sums, None, first, T, KIND, W_AT, B_AT)
