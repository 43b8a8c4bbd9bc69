"""The arithmetic of the three norms, on one piece of some rows.

Every norm sums a few terms along each row, turns the sums into factors, and applies those to
each element. KIND is "rms", "layer" (whose x arrives centred) or "poly".
"""

import triton
import triton.language as tl

from ...backend import INTERPRETING

# A GPU sums as a tree. Along any axis but the last, the interpreter adds one value at a time.
SERIAL_SUMS = tl.constexpr(INTERPRETING)


@triton.jit
def repeated(value: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values = ()
    for _ in tl.static_range(COUNT):
        values += (value,)
    return values


@triton.jit
def add_each(totals: tl.tuple, terms: tl.tuple) -> tl.tuple:
    """None stands for zeros, since Triton 3.6 misreads `((), (a, b))` as `((a,), (b,))`."""
    if totals is None:
        return terms
    else:
        added = ()
        for index in tl.static_range(len(terms)):
            added += (totals[index] + terms[index],)
        return added


@triton.jit
def _sum_joined(joined: tl.tensor) -> tl.tensor:
    if SERIAL_SUMS:
        return tl.sum(joined.to(tl.float64), 1, keep_dims=True).to(joined.dtype)
    else:
        return tl.sum(joined, 1, keep_dims=True)


@triton.jit
def _sum_four(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    first, second = tl.split(_sum_joined(tl.join(tl.join(a, b), tl.join(c, d))))
    a, b = tl.split(first)
    c, d = tl.split(second)
    return a, b, c, d


@triton.jit
def _add_two(a: tl.tensor, b: tl.tensor, to_a: tl.tensor, to_b: tl.tensor) -> tl.tuple:
    return a + to_a, b + to_b


@triton.jit
def _add_three(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, to_a: tl.tensor, to_b: tl.tensor, to_c: tl.tensor
) -> tl.tuple:
    return a + to_a, b + to_b, c + to_c


@triton.jit
def _add_five(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    d: tl.tensor,
    e: tl.tensor,
    to_a: tl.tensor,
    to_b: tl.tensor,
    to_c: tl.tensor,
    to_d: tl.tensor,
    to_e: tl.tensor,
) -> tl.tuple:
    return a + to_a, b + to_b, c + to_c, d + to_d, e + to_e


@triton.jit
def sum_last_axis(terms: tl.tuple) -> tl.tuple:
    """As `sum_each`, for 2, 3, 5 or 7 terms, but it drops the axis: a vector's sum is a scalar."""
    AXIS: tl.constexpr = len(terms[0].shape) - 1
    if SERIAL_SUMS:
        # The interpreter would call a function of ours for every element.
        sums = ()
        for index in tl.static_range(len(terms)):
            sums += (tl.sum(terms[index], AXIS),)
        return sums
    elif len(terms) == 2:
        return tl.reduce(terms, AXIS, _add_two)
    elif len(terms) == 3:
        return tl.reduce(terms, AXIS, _add_three)
    elif len(terms) == 5:
        return tl.reduce(terms, AXIS, _add_five)
    else:
        return tl.reduce(terms[:5], AXIS, _add_five) + tl.reduce(terms[5:], AXIS, _add_two)


@triton.jit
def sum_each(terms: tl.tuple) -> tl.tuple:
    """Sums each term along its rows. They are joined, to share one exchange between warps."""
    if len(terms) == 1:
        return (tl.sum(terms[0], 1, keep_dims=True),)
    elif len(terms) == 2:
        first, second = tl.split(_sum_joined(tl.join(terms[0], terms[1])))
        return first, second
    elif len(terms) == 3:
        return _sum_four(terms[0], terms[1], terms[2], terms[2])[:3]
    elif len(terms) == 4:
        return _sum_four(terms[0], terms[1], terms[2], terms[3])
    else:
        sums = _sum_four(terms[0], terms[1], terms[2], terms[3])
        return sums + _sum_four(terms[4], terms[5], terms[6], terms[6])[:3]


@triton.jit
def inverse_rms(
    squares: tl.tensor, live: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    # Rows past the end are zeros; with eps = 0 they would put NaN into the weight's gradient.
    return tl.rsqrt(tl.where(live, squares * (1.0 / WIDTH) + eps, 1.0))


@triton.jit
def load_channels(W: tl.tensor, start: tl.tensor, T: tl.constexpr, ACC: tl.constexpr) -> tl.tensor:
    columns = (start + tl.arange(0, T.piece))[None, :]
    if not T.stream:
        # Loaded for every row, from L1: one row's layout would be converted through shared memory.
        columns = tl.broadcast_to(columns, (T.rows, T.piece))
    if T.width % T.piece == 0:
        return tl.load(W + columns).to(ACC)
    else:
        return tl.load(W + columns, columns < T.width, other=0.0).to(ACC)


@triton.jit
def load_scale(
    W: tl.tensor,
    offset: tl.tensor,
    start: tl.tensor,
    T: tl.constexpr,
    KIND: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tensor:
    """What a piece of the normalised row is multiplied by."""
    if W is None or KIND == "poly":
        return tl.full((1, 1), 1.0, ACC)
    elif offset is None:
        return load_channels(W, start, T, ACC)
    else:
        return load_channels(W, start, T, ACC) + tl.full((), offset, ACC)


@triton.jit
def load_powers(W: tl.tensor, KIND: tl.constexpr, ACC: tl.constexpr) -> tl.tuple:
    """poly_norm's weights of x, its square and its cube."""
    if KIND == "poly":
        return tl.load(W + 2).to(ACC), tl.load(W + 1).to(ACC), tl.load(W).to(ACC)
    else:
        return (tl.zeros((), ACC),)


@triton.jit
def centered(
    x: tl.tensor, mean: tl.tensor, start: tl.tensor, T: tl.constexpr, KIND: tl.constexpr
) -> tl.tensor:
    if KIND != "layer":
        return x
    elif T.width % T.piece == 0:
        return x - mean
    else:
        return tl.where((start + tl.arange(0, T.piece) < T.width)[None, :], x - mean, 0.0)


@triton.jit
def forward_terms(x: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    square = x * x
    if KIND == "poly":
        cube = square * x
        return square, square * square, cube * cube
    else:
        return (square,)


@triton.jit
def forward_factors(
    sums: tl.tuple,
    live: tl.tensor,
    powers: tl.tuple,
    eps: tl.tensor,
    T: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tuple:
    """Each row's inverse RMS. For poly, that of each power, times the power's weight."""
    found = ()
    for index in tl.static_range(len(sums)):
        value = inverse_rms(sums[index], live, eps, T.width)
        if KIND == "poly":
            value *= powers[index]
        found += (value,)
    return found


@triton.jit
def scaled(
    x: tl.tensor, inverse: tl.tensor, scale: tl.tensor, ROUND: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    normal = x * inverse
    if ROUND:
        normal = normal.to(DTYPE).to(x.dtype)
    return normal * scale


@triton.jit
def backward_terms(x: tl.tensor, grad: tl.tensor, scale: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    if KIND == "poly":
        square = x * x
        return forward_terms(x, KIND) + (grad * x, grad * square, grad * (square * x), grad)
    elif KIND == "layer":
        return x * x, grad * scale * x, grad * scale
    else:
        return x * x, grad * scale * x


@triton.jit
def backward_factors(
    sums: tl.tuple,
    live: tl.tensor,
    powers: tl.tuple,
    eps: tl.tensor,
    T: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tuple:
    """What `input_gradient` needs of each row. For rms and layer, the first is its inverse RMS.

    For poly, they are two for each power, then the row's gradients of the weights and the bias.
    """
    if KIND == "poly":
        of_powers, of_weights = (), ()
        for index in tl.static_range(3):
            inverse = inverse_rms(sums[index], live, eps, T.width)
            of_weight = inverse * sums[3 + index]
            direct = inverse * powers[index] * (index + 1)
            of_powers += (direct, direct * (inverse * of_weight * (1.0 / T.width)))
            of_weights = (of_weight,) + of_weights
        return of_powers + of_weights + (sums[6],)
    else:
        inverse = inverse_rms(sums[0], live, eps, T.width)
        along_row = inverse * sums[1] * (1.0 / T.width)
        return inverse, along_row, sums[2 if KIND == "layer" else 1] * (1.0 / T.width)


@triton.jit
def input_gradient(
    x: tl.tensor, grad: tl.tensor, scale: tl.tensor, factors: tl.tuple, KIND: tl.constexpr
) -> tl.tensor:
    if KIND == "poly":
        direct_1, via_rms_1, direct_2, via_rms_2, direct_3, via_rms_3 = factors[:6]
        square = x * x
        direct = grad * (direct_1 + x * (direct_2 + x * direct_3))
        return direct - x * (via_rms_1 + square * (via_rms_2 + square * via_rms_3))
    else:
        inverse, along_row, mean_grad = factors
        if KIND == "layer":
            return (grad * scale - x * inverse * along_row - mean_grad) * inverse
        else:
            return (grad * scale - x * inverse * along_row) * inverse
