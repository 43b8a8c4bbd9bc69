"""A whole head in registers, as a tuple of parts.

Each piece of its pairs gives two parts: their first channels and their second ones. The channels
that pass through, if there are any, are a last part.
"""

import triton
import triton.language as tl

from ..norms import norm_math
from ..norms.backward import store_column_sums
from . import head_rows, rotary_math


@triton.constexpr_function
def _pieces(pairs: int, piece: int) -> int:
    return max(-(-pairs // piece), 1)


@triton.jit
def _rest_columns(R: tl.constexpr) -> tl.tensor:
    return (2 * R.pairs + tl.arange(0, R.rest))[None, :]


@triton.jit
def zeros(T: tl.constexpr, R: tl.constexpr, ACC: tl.constexpr) -> tl.tuple:
    parts = norm_math.repeated(tl.zeros((T.rows, T.piece), ACC), 2 * _pieces(R.pairs, T.piece))
    if R.rest > 0:
        parts += (tl.zeros((T.rows, R.rest), ACC),)
    return parts


@triton.jit
def _load(
    pointers: tl.tensor, live: tl.tensor, T: tl.constexpr, R: tl.constexpr, ACC: tl.constexpr
) -> tl.tuple:
    parts = ()
    for i in tl.static_range(_pieces(R.pairs, T.piece)):
        parts += rotary_math.load_pairs(pointers, live, i * T.piece, False, T, R, ACC)
    if R.rest > 0:
        columns = _rest_columns(R)
        parts += (tl.load(pointers + columns, live & (columns < T.width), other=0.0).to(ACC),)
    return parts


@triton.jit
def load_group(
    X: tl.tuple,
    place: tl.tuple,
    live: tl.tensor,
    HEADS: tl.constexpr,
    T: tl.constexpr,
    R: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tuple:
    heads = ()
    for member in tl.static_range(HEADS.group):
        exists = head_rows.member_live(place, live, member, HEADS)
        heads += (_load(head_rows.head_pointers(X, place, member, HEADS), exists, T, R, ACC),)
    return heads


@triton.jit
def load_scales(
    W: tl.tensor, offset: tl.tensor, T: tl.constexpr, R: tl.constexpr, ACC: tl.constexpr
) -> tl.tuple:
    if W is None:
        return norm_math.repeated(tl.full((1, 1), 1.0, ACC), 2 * _pieces(R.pairs, T.piece) + 1)
    else:
        parts = _load(W + tl.zeros((T.rows, 1), tl.int32), True, T, R, ACC)
        if offset is not None:
            parts = [part + tl.full((), offset, ACC) for part in parts]
        return parts


@triton.jit
def load_angles(
    COS: tl.tuple,
    SIN: tl.tuple,
    place: tl.tuple,
    live: tl.tensor,
    T: tl.constexpr,
    R: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tuple:
    angles = ()
    for i in tl.static_range(_pieces(R.pairs, T.piece)):
        angles += (rotary_math.load_angles(COS, SIN, place, live, i * T.piece, T, R, ACC),)
    return angles


@triton.jit
def rounded(parts: tl.tuple, DTYPE: tl.constexpr, PAIRED: tl.constexpr) -> tl.tuple:
    """PAIRED takes NVIDIA's instruction for two values, which is faster than that for one."""
    done = ()
    if PAIRED and tl.bfloat16 == DTYPE and parts[0].dtype == tl.float32:
        for i in tl.static_range(len(parts) // 2):
            first, second = tl.inline_asm_elementwise(
                "{ .reg .b32 both; cvt.rn.bf16x2.f32 both, $3, $2; "
                "shl.b32 $0, both, 16; and.b32 $1, both, 0xffff0000; }",
                "=r,=r,r,r",
                [parts[2 * i], parts[2 * i + 1]],
                dtype=(tl.float32, tl.float32),
                is_pure=True,
                pack=1,
            )
            done += (first, second)
    for i in tl.static_range(len(done), len(parts)):
        done += (parts[i].to(DTYPE).to(parts[i].dtype),)
    return done


@triton.jit
def rotated(parts: tl.tuple, angles: tl.tuple, TRANSPOSED: tl.constexpr) -> tl.tuple:
    turned = ()
    for i in tl.static_range(len(angles)):
        turned += rotary_math.rotated(parts[2 * i], parts[2 * i + 1], angles[i], TRANSPOSED)
    if len(parts) % 2 == 1:
        turned += (parts[len(parts) - 1],)
    return turned


@triton.jit
def row_sums(terms: tl.tuple) -> tl.tuple:
    """Sums each kind of term over a whole head, given the terms of each of its parts."""
    of_pairs = None
    for i in tl.static_range(len(terms) // 2 * 2):
        of_pairs = norm_math.add_each(of_pairs, terms[i])
    sums = norm_math.sum_each(of_pairs)
    if len(terms) % 2 == 1:
        sums = norm_math.add_each(sums, norm_math.sum_each(terms[len(terms) - 1]))
    return sums


@triton.jit
def store(
    pointers: tl.tensor, live: tl.tensor, parts: tl.tuple, T: tl.constexpr, R: tl.constexpr
) -> None:
    for i in tl.static_range(len(parts) // 2):
        rotary_math.store_pairs(pointers, live, i * T.piece, (parts[2 * i], parts[2 * i + 1]), T, R)
    if R.rest > 0:
        columns = _rest_columns(R)
        tl.store(pointers + columns, parts[len(parts) - 1], live & (columns < T.width))


@triton.jit
def store_sums(PARTIAL: tl.tensor, parts: tl.tuple, T: tl.constexpr, R: tl.constexpr) -> None:
    """Each channel's sum over the tile's rows."""
    for i in tl.static_range(len(parts) // 2 * 2):
        half = i % 2 * R.pairs
        store_column_sums(PARTIAL, parts[i], half + i // 2 * T.piece, half + R.pairs, False)
    if R.rest > 0:
        store_column_sums(PARTIAL, parts[len(parts) - 1], 2 * R.pairs, T.width, False)
