"""The one kernel of rope, rope_single, llama4_rope and qwen2vl_mrope. Backward is its transpose.

Tables are almost never trained. When they are, the reference supplies their gradients.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

import torch_library_defs as defs
from torch_library_defs.core.gradients import Gradients, as_needs
from torch_library_defs.core.op import Op
from torch_library_defs.core.precision import compute_dtype

from ...backend import kernel_for
from ...devices import profile_of
from ..runtime.launch import TRITON_DTYPES, kernel
from ..runtime.tiling import ceil_div, next_power_of_2
from . import head_rows, plans
from . import rotary_math as math
from .head_rows import HeadResults, as_heads, as_table
from .rotary_math import Rotation


@kernel
def _rotate(
    Q_OUT: tl.tuple,
    K_OUT: tl.tuple,
    Q: tl.tuple,
    K: tl.tuple,
    COS: tl.tuple,
    SIN: tl.tuple,
    n_rows: tl.tensor,
    seq: tl.tensor,
    reciprocal: tl.tensor,
    shift: tl.tensor,
    stream_bits: tl.tensor,
    T: tl.constexpr,
    R: tl.constexpr,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    PIECES: tl.constexpr,
    ONE_EACH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    order = (seq, reciprocal, shift, stream_bits)
    first, end, step = head_rows.own_slots(n_rows, T, ONE_EACH)
    for slot in range(first, end, step):
        place, live, piece = head_rows.locate(slot, n_rows, order, T, Q_HEADS, PIECES)
        sources, results, lives = (), (), ()
        for i in tl.static_range(Q_HEADS.group):
            sources += (head_rows.head_pointers(Q, place, i, Q_HEADS),)
            results += (head_rows.head_pointers(Q_OUT, place, i, Q_HEADS),)
            lives += (head_rows.member_live(place, live, i, Q_HEADS),)
        for i in tl.static_range(K_HEADS.group):
            sources += (head_rows.head_pointers(K, place, i, K_HEADS),)
            results += (head_rows.head_pointers(K_OUT, place, i, K_HEADS),)
            lives += (head_rows.member_live(place, live, i, K_HEADS),)
        if R.pairs > 0:
            # Every load comes before the first store, which later loads could not overtake.
            start, pairs = piece * T.piece, ()
            for i in tl.static_range(len(sources)):
                pairs += math.load_pairs(sources[i], lives[i], start, R.adjacent, T, R, ACC)
            angles = math.load_angles(COS, SIN, place, live, start, T, R, ACC)
            for i in tl.static_range(len(sources)):
                turned = math.rotated(pairs[2 * i], pairs[2 * i + 1], angles, TRANSPOSED)
                math.store_pairs(results[i], lives[i], start, turned, T, R)
        if R.rest > 0:
            for base in range(2 * R.pairs, T.width, PIECES * R.rest):
                columns = base + piece * R.rest + tl.arange(0, R.rest)[None, :]
                inside, rests = columns < T.width, ()
                for i in tl.static_range(len(sources)):
                    rests += (tl.load(sources[i] + columns, lives[i] & inside),)
                for i in tl.static_range(len(sources)):
                    tl.store(results[i] + columns, rests[i].to(ACC), lives[i] & inside)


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
    (q_out, k_out), (cos, sin), shape = results, tables, q.shape
    batch, seq, head_size = shape[0], shape[3 - heads_dim], shape[3]
    counts = (0 if q_out is None else shape[heads_dim], 0 if k_out is None else k.shape[heads_dim])
    if batch * seq * head_size * sum(counts) == 0:
        return
    T, rotation = plans.rotation(profile_of(q.device), head_size, rotation, q.itemsize, sum(counts))
    outputs = HeadResults(results, heads_dim)
    operands = (*outputs.operands, as_heads(q, heads_dim), as_heads(k, heads_dim))
    heads = head_rows.head_groups(T, counts, operands)
    pieces = ceil_div(rotation.pairs * (1 + rotation.mirrored), T.piece) or 1
    rows = batch * seq * heads[0].groups * pieces
    tiles, angles = T.row_tiles(rows), (as_table(cos), None if sin is None else as_table(sin))
    args = (*operands, *angles, rows, *head_rows.token_order(batch, seq, sum(counts), angles[0]))
    one_each = head_rows.one_tile_each(T, tiles)
    wide = TRITON_DTYPES[compute_dtype(q, k, cos, sin)]
    _rotate(q.device, tiles, args, T, rotation, *heads, pieces, one_each, transposed, wide)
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
