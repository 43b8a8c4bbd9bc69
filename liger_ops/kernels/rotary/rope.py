"""The one kernel of rope, rope_single, llama4_rope and qwen2vl_mrope. Backward is its transpose.

Tables are almost never trained. When they are, the reference supplies their gradients.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import gcd
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import torch_library_defs as defs
from torch_library_defs.core.gradients import Gradients, as_needs
from torch_library_defs.core.op import Op
from torch_library_defs.core.precision import compute_dtype

from ...backend import kernel_for
from ...devices import profile_of
from ..runtime.launch import TRITON_DTYPES, kernel
from ..runtime.rows import Operand
from ..runtime.tiling import next_power_of_2
from . import plans
from . import rotary_math as math
from .plans import head_groups
from .rotary_math import Rotation


@triton.jit
def _rotate_heads(
    OUT: tl.tuple,
    X: tl.tuple,
    COS: tl.tuple,
    SIN: tl.tuple,
    tile: tl.tensor,
    n_rows: tl.tensor,
    seq: tl.tensor,
    T: tl.constexpr,
    R: tl.constexpr,
    HEADS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    place, live = math.locate_heads(tile, n_rows, seq, HEADS, T)
    sources, results, lives = (), (), ()
    for i in tl.static_range(HEADS.group):
        sources += (math.head_pointers(X, place, i),)
        results += (math.head_pointers(OUT, place, i),)
        lives += (math.member_live(place, live, i, HEADS),)
    for start in range(0, R.pairs, T.piece):
        # Every load comes before the first store, which later loads could not overtake.
        pairs = ()
        for i in tl.static_range(HEADS.group):
            pairs += math.load_pairs(sources[i], lives[i], start, R.adjacent, T, R, ACC)
        angles = math.load_angles(COS, SIN, place, live, start, T, R, ACC)
        for i in tl.static_range(HEADS.group):
            turned = math.rotated(pairs[2 * i], pairs[2 * i + 1], angles, TRANSPOSED)
            math.store_pairs(results[i], lives[i], start, turned, T, R)
    if R.rest > 0:
        for start in range(2 * R.pairs, T.width, R.rest):
            columns = (start + tl.arange(0, R.rest))[None, :]
            rests = ()
            for i in tl.static_range(HEADS.group):
                rests += (tl.load(sources[i] + columns, lives[i] & (columns < T.width)),)
            for i in tl.static_range(HEADS.group):
                tl.store(results[i] + columns, rests[i].to(ACC), lives[i] & (columns < T.width))


@kernel
def _rotate(
    Q_OUT: tl.tuple,
    K_OUT: tl.tuple,
    Q: tl.tuple,
    K: tl.tuple,
    COS: tl.tuple,
    SIN: tl.tuple,
    q_rows: tl.tensor,
    k_rows: tl.tensor,
    seq: tl.tensor,
    slots: tl.tensor,
    T: tl.constexpr,
    R: tl.constexpr,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    Q_SLOTS: tl.constexpr,
    K_SLOTS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    # Tiles of q and of k take turns, in proportion, so that both find a token's angles in cache.
    for slot in range(tl.program_id(0), slots, tl.num_programs(0)):
        turn, place = slot // (Q_SLOTS + K_SLOTS), slot % (Q_SLOTS + K_SLOTS)
        if Q_SLOTS > 0:
            if place < Q_SLOTS:
                tile = turn * Q_SLOTS + place
                _rotate_heads(Q_OUT, Q, COS, SIN, tile, q_rows, seq, T, R, Q_HEADS, TRANSPOSED, ACC)
        if K_SLOTS > 0:
            if place >= Q_SLOTS:
                tile = turn * K_SLOTS + place - Q_SLOTS
                _rotate_heads(K_OUT, K, COS, SIN, tile, k_rows, seq, T, R, K_HEADS, TRANSPOSED, ACC)


@lru_cache(maxsize=1024)
def _strides(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, ...]:
    """Four strides. A size of 1 gets 0, which broadcasts it and does not spoil the alignment."""
    own = (stride * (size != 1) for size, stride in zip(shape, strides, strict=True))
    return (0, 0, *own)[-4:]


def _with_adjacent_columns(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    shape, strides = tensor.shape, tensor.stride()
    if strides[-1] != 1 and shape[-1] != 1:
        tensor = tensor.contiguous()
        strides = tensor.stride()
    return tensor, _strides(shape, strides)


def as_heads(tensor: Tensor | None, heads_dim: int) -> Operand | None:
    if tensor is None:
        return None
    tensor, strides = _with_adjacent_columns(tensor)
    return tensor, strides[0], strides[3 - heads_dim], strides[heads_dim]


def as_table(table: Tensor) -> Operand:
    table, (axis, batch, position, _) = _with_adjacent_columns(table)
    return table, batch, position, axis


class HeadResults:
    """Results for q and k as operands. `finish` copies back any that lack adjacent columns."""

    def __init__(self, results: Sequence[Tensor | None], heads_dim: int) -> None:
        self.results = results
        self.operands = [as_heads(result, heads_dim) for result in results]

    def finish(self) -> None:
        for result, operand in zip(self.results, self.operands, strict=True):
            if result is not None and operand is not None and operand[0] is not result:
                result.copy_(operand[0])


def rest_piece(q: Tensor, pairs: int) -> int:
    """The width of the tile for the channels that pass through, or 0 if there are none."""
    rest = q.shape[3] - 2 * pairs
    return rest and min(next_power_of_2(rest), plans.widest_head(profile_of(q.device)))


def _launch(
    results: Sequence[Tensor | None],
    q: Tensor,
    k: Tensor,
    tables: tuple[Tensor, Tensor | None],
    heads_dim: int,
    rotation: Rotation,
    transposed: bool,
) -> None:
    shape, (cos, sin) = q.shape, tables
    seq, head_size = shape[3 - heads_dim], shape[3]
    if head_size == 0:
        return
    T = plans.rope(profile_of(q.device), head_size, rotation.pairs, q.itemsize)
    q_out, k_out = results
    q_heads = head_groups(0 if q_out is None else shape[heads_dim], T)
    k_heads = head_groups(0 if k_out is None else k.shape[heads_dim], T)
    q_rows, k_rows = shape[0] * seq * q_heads.groups, shape[0] * seq * k_heads.groups
    outputs = HeadResults(results, heads_dim)
    inputs = (as_heads(q, heads_dim), as_heads(k, heads_dim))
    angles = (as_table(cos), None if sin is None else as_table(sin))
    common = gcd(q_heads.groups, k_heads.groups)
    shares = (q_heads.groups // (common or 1), k_heads.groups // (common or 1))
    slots = T.row_tiles(shape[0] * seq * common) * sum(shares)
    args = (*outputs.operands, *inputs, *angles, q_rows, k_rows, seq, slots)
    wide = TRITON_DTYPES[compute_dtype(q, k, cos, sin)]
    _rotate(q.device, slots, args, T, rotation, q_heads, k_heads, *shares, transposed, wide)
    outputs.finish()


def fill_table_gradients(
    backward: Op,
    results: Gradients,
    tables: Sequence[Tensor | None],
    grads: Sequence[Tensor],
    *forward_args: Any,
) -> None:
    """Fills the tables' gradients, which end the results, from the reference."""
    if any(table is not None for table in tables):
        only_tables = (None,) * (len(results) - len(tables)) + tuple(tables)
        needs = as_needs([result is not None for result in only_tables])
        backward.portable_kernel(only_tables, *grads, needs, *forward_args)


def _attach(forward: Op, backward: Op) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Attaches `rotate(results, transposed, q, k, *options)` to an op and its backward."""

    def attach(rotate: Callable[..., None]) -> Callable[..., None]:
        @kernel_for(forward)
        def _(results: Gradients, *args: Any) -> None:
            rotate(results, False, *args)

        @kernel_for(backward)
        def _(results: Gradients, grad_q: Tensor, grad_k: Tensor, needs: int, *args: Any) -> None:
            (dq, dk, *tables), (_q, _k, *options) = results, args
            rotate((dq, dk), True, grad_q, grad_k, *options)
            fill_table_gradients(backward, results, tables, (grad_q, grad_k), *args)

        return rotate

    return attach


@_attach(defs.rotary.rope, defs.rotary.rope_backward)
def rope(
    results: Gradients,
    transposed: bool,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    heads_dim: int,
    interleaved: bool,
    deinterleave: bool = False,
) -> None:
    pairs = cos.shape[-1] // 2
    # The transpose of deinterleaving reads halves and writes adjacent pairs.
    adjacent = interleaved or (deinterleave and not transposed)
    rest = rest_piece(q, pairs)
    rotation = Rotation(pairs, adjacent, interleaved, rest=rest, regroups=deinterleave)
    _launch(results, q, k, (cos, sin), heads_dim, rotation, transposed)


@kernel_for(defs.rotary.rope_single)
def rope_single(result: Tensor, x: Tensor, *options: Any) -> None:
    rope((result, None), False, x, x, *options)


@kernel_for(defs.rotary.rope_single_backward)
def rope_single_backward(
    results: Gradients, grad: Tensor, needs: int, x: Tensor, *options: Any
) -> None:
    grad_x, *tables = results
    rope((grad_x, None), True, grad, grad, *options)
    fill_table_gradients(defs.rotary.rope_single_backward, results, tables, (grad,), x, *options)


@_attach(defs.rotary.llama4_rope, defs.rotary.llama4_rope_backward)
def llama4_rope(
    results: Gradients, transposed: bool, q: Tensor, k: Tensor, freqs_cis: Tensor
) -> None:
    table = freqs_cis[: q.shape[1]] if freqs_cis.dim() == 2 else freqs_cis
    if table.is_complex():
        table = torch.view_as_real(table.resolve_conj()).flatten(-2)
    rotation = Rotation(q.shape[3] // 2, True, freqs_cis.is_complex(), complex=True)
    _launch(results, q, k, (table, None), 2, rotation, transposed)


@_attach(defs.rotary.qwen2vl_mrope, defs.rotary.qwen2vl_mrope_backward)
def qwen2vl_mrope(
    results: Gradients,
    transposed: bool,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    sections: Sequence[int],
    heads_dim: int,
) -> None:
    time, height, _ = sections
    rotation = Rotation(q.shape[3] // 2, second_axis=time, third_axis=time + height)
    _launch(results, q, k, (cos, sin), heads_dim, rotation, transposed)
