"""The rotary embeddings: rope, rope_single, llama4_rope and qwen2vl_mrope."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .core import checks
from .core.axes import BATCH, Axes, Pattern
from .core.gradients import Gradients, allocate_needed, define_backward
from .core.layout import empty_in_order_of
from .core.op import Op
from .core.precision import compute_dtype
from .core.signature import Arguments

Pair = tuple[Tensor, Tensor]
GRADS = ("grad_q", "grad_k")
SEQUENCE = "sequence"


def allocate(q: Tensor, k: Tensor, *_: Any) -> Pair:
    return empty_in_order_of(q, q.dtype), empty_in_order_of(k, k.dtype)


def allocate_gradients(needs: int, q: Tensor, k: Tensor, *others: Tensor | None) -> Gradients:
    """Those of q and k keep their inputs' order in memory, as the results do."""
    return (
        empty_in_order_of(q, q.dtype) if needs & 1 else None,
        empty_in_order_of(k, k.dtype) if needs & 2 else None,
        *allocate_needed(needs >> 2, *others),
    )


def _table_pattern(table: Tensor, batch: int, seq: int) -> Pattern:
    """A dimension that is broadcast, or is longer than the sequence, stays whole."""
    along_seq = SEQUENCE if table.shape[-2] == seq else None
    if table.dim() == 2:
        return along_seq, None
    along_batch = BATCH if table.shape[-3] == batch else None
    return *(None,) * (table.dim() - 3), along_batch, along_seq, None


def axes(arguments: Arguments) -> Axes:
    # llama4_rope has no such option: its heads follow the sequence.
    heads_first = arguments.get("unsqueeze_dim", 2) == 1
    heads = (BATCH, "heads", SEQUENCE, None) if heads_first else (BATCH, SEQUENCE, "heads", None)
    names = ("q", "k") if "q" in arguments else ("x",)
    batch, seq = (arguments[names[0]].shape[heads.index(axis)] for axis in (BATCH, SEQUENCE))
    tables: dict[str, Pattern] = {
        name: _table_pattern(arguments[name], batch, seq)
        for name in ("cos", "sin", "freqs_cis")
        if name in arguments
    }
    return Axes(dict.fromkeys(names, heads) | tables, names, may_be_plain=tuple(tables))


def check_heads(q: Tensor, k: Tensor, heads_dim: int) -> tuple[int, int, int]:
    """Returns the batch size, the sequence length and the head size."""
    checks.one_of("unsqueeze_dim", heads_dim, (1, 2))
    layout = "[B, H, S, D]" if heads_dim == 1 else "[B, S, H, D]"
    checks.floating("q", q)
    checks.rank("q", q, 4, layout)
    checks.floating_on_device("k", k, q)
    checks.rank("k", k, 4, layout)
    q_shape, k_shape, seq_dim = q.shape, k.shape, 3 - heads_dim
    if k_shape[0] != q_shape[0] or k_shape[seq_dim] != q_shape[seq_dim] or k_shape[3] != q_shape[3]:
        checks.reject("k", f"match q {tuple(q_shape)} in B, S and D of {layout}", k_shape)
    return q_shape[0], q_shape[seq_dim], q_shape[3]


def _covers_tokens(leading: Sequence[int], batch: int, seq: int) -> bool:
    """Whether a table's leading sizes are `[1 or B, S]`."""
    return len(leading) == 2 and (leading[0] == batch or leading[0] == 1) and leading[1] == seq


def check_rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    heads_dim: int,
    interleaved: bool = False,
    deinterleave: bool = False,
) -> None:
    if interleaved and deinterleave:
        checks.reject("deinterleave", "be False if interleaved is set", deinterleave)
    batch, seq, head_size = check_heads(q, k, heads_dim)
    checks.floating_on_device("cos", cos, q)
    shape = cos.shape
    if not (shape[0] == seq if len(shape) == 2 else _covers_tokens(shape[:-1], batch, seq)):
        checks.reject("cos", f"have shape [S, R] or [1 or B, S, R] with B={batch}, S={seq}", shape)
    if shape[-1] % 2 != 0 or shape[-1] > head_size:
        checks.reject("cos", f"have an even last dimension of at most D={head_size}", shape)
    checks.floating_like("sin", sin, "cos", cos)


def rotate(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    heads_dim: int,
    interleaved: bool,
    deinterleave: bool = False,
) -> Tensor:
    dtype = compute_dtype(x, cos, sin)
    cos, sin = (
        (table if table.dim() == 3 else table[None]).to(dtype).unsqueeze(heads_dim)
        for table in (cos, sin)
    )
    width = cos.shape[-1]
    rotary_part = x[..., :width].to(dtype)
    if deinterleave:
        rotary_part = torch.cat((rotary_part[..., 0::2], rotary_part[..., 1::2]), dim=-1)
    if interleaved:
        swapped = torch.stack((-rotary_part[..., 1::2], rotary_part[..., 0::2]), dim=-1).flatten(-2)
    else:
        swapped = torch.cat(
            (-rotary_part[..., width // 2 :], rotary_part[..., : width // 2]), dim=-1
        )
    # The parts are joined while wide: under CPU autocast, torch.cat refuses the other 16-bit dtype.
    return torch.cat((rotary_part * cos + swapped * sin, x[..., width:].to(dtype)), dim=-1).to(
        x.dtype
    )


def rope_reference(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    heads_dim: int,
    interleaved: bool,
    deinterleave: bool = False,
) -> Pair:
    # The tables are widened once, so that their gradients from q and k are added before rounding.
    dtype = compute_dtype(q, k, cos, sin)
    cos, sin = cos.to(dtype), sin.to(dtype)
    options = heads_dim, interleaved, deinterleave
    return rotate(q, cos, sin, *options), rotate(k, cos, sin, *options)


_OPTIONS = "int unsqueeze_dim=1, bool interleaved=False, bool deinterleave=False"

rope = Op(
    f"rope(Tensor q, Tensor k, Tensor cos, Tensor sin, {_OPTIONS}) -> (Tensor, Tensor)",
    check=check_rope,
    allocate=allocate,
    reference=rope_reference,
    axes=axes,
)
rope_backward = define_backward(
    rope, grads=GRADS, wrt=("q", "k", "cos", "sin"), allocate=allocate_gradients, linear=True
)


def check_single(x: Tensor, *others: Any) -> None:
    checks.floating("x", x)
    checks.rank("x", x, 4, "[B, H, S, D] or [B, S, H, D]")
    check_rope(x, x, *others)


def allocate_single(x: Tensor, *_: Any) -> Tensor:
    return empty_in_order_of(x, x.dtype)


def allocate_single_gradients(needs: int, x: Tensor, *tables: Tensor) -> Gradients:
    return allocate_single(x) if needs & 1 else None, *allocate_needed(needs >> 1, *tables)


rope_single = Op(
    f"rope_single(Tensor x, Tensor cos, Tensor sin, {_OPTIONS}) -> Tensor",
    check=check_single,
    allocate=allocate_single,
    reference=rotate,
    axes=axes,
)
rope_single_backward = define_backward(
    rope_single, wrt=("x", "cos", "sin"), allocate=allocate_single_gradients, linear=True
)


def check_llama4(q: Tensor, k: Tensor, freqs_cis: Tensor) -> None:
    batch, seq, head_size = check_heads(q, k, 2)
    if head_size % 2 != 0:
        checks.reject("q", "have an even head size", q.shape)
    if freqs_cis.dtype in (torch.complex64, torch.complex128):
        checks.on_device("freqs_cis", freqs_cis, q)
        width = head_size // 2
    elif freqs_cis.dtype in checks.FLOATS:
        checks.on_device("freqs_cis", freqs_cis, q)
        width = head_size
    else:
        checks.reject("freqs_cis", "be complex64, complex128 or float", freqs_cis.dtype, TypeError)
    shape = freqs_cis.shape
    if len(shape) == 2:
        covered = shape[0] >= seq or shape[0] == 1
    else:
        covered = _covers_tokens(shape[:-1], batch, seq) or _covers_tokens(shape[:-1], batch, 1)
    if not covered or shape[-1] != width:
        layouts = f"[1 or at least S, {width}] or [1 or B, 1 or S, {width}]"
        checks.reject("freqs_cis", f"have shape {layouts} with B={batch}, S={seq}", shape)


def llama4_reference(q: Tensor, k: Tensor, freqs_cis: Tensor) -> Pair:
    table = freqs_cis[: q.shape[1]] if freqs_cis.dim() == 2 else freqs_cis
    if table.is_complex():
        parts = (table.real, table.imag)
    else:
        table, half = table.to(compute_dtype(q, k, table)), table.shape[-1] // 2
        parts = (table[..., :half], table[..., half:])
    cos, sin = (torch.stack((part, part), dim=-1).flatten(-2) for part in parts)
    return rope_reference(q, k, cos, sin, 2, True)


llama4_rope = Op(
    "llama4_rope(Tensor q, Tensor k, Tensor freqs_cis) -> (Tensor, Tensor)",
    check=check_llama4,
    allocate=allocate,
    reference=llama4_reference,
    axes=axes,
)
llama4_rope_backward = define_backward(
    llama4_rope, grads=GRADS, wrt=("q", "k", "freqs_cis"), allocate=allocate_gradients, linear=True
)


def check_mrope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, sections: Sequence[int], heads_dim: int
) -> None:
    batch, seq, head_size = check_heads(q, k, heads_dim)
    checks.floating_on_device("cos", cos, q)
    shape = cos.shape
    if not (_covers_tokens(shape[1:-1], batch, seq) and shape[0] == 3 and shape[3] == head_size):
        sizes = f"B={batch}, S={seq}, D={head_size}"
        checks.reject("cos", f"have shape [3, 1 or B, S, D] with {sizes}", shape)
    checks.floating_like("sin", sin, "cos", cos)
    if len(sections) != 3 or any(size < 0 for size in sections) or 2 * sum(sections) != head_size:
        expected = f"be three sizes that sum to half of the head size {head_size}"
        checks.reject("mrope_section", expected, list(sections))


def mrope_reference(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, sections: Sequence[int], heads_dim: int
) -> Pair:
    def mixed(table: Tensor) -> Tensor:
        pieces = table.to(compute_dtype(table)).split([*sections, *sections], dim=-1)
        return torch.cat([piece[index % 3] for index, piece in enumerate(pieces)], dim=-1)

    return rope_reference(q, k, mixed(cos), mixed(sin), heads_dim, False)


qwen2vl_mrope = Op(
    "qwen2vl_mrope(Tensor q, Tensor k, Tensor cos, Tensor sin, SymInt[] mrope_section, "
    "int unsqueeze_dim=1) -> (Tensor, Tensor)",
    check=check_mrope,
    allocate=allocate,
    reference=mrope_reference,
    axes=axes,
)
qwen2vl_mrope_backward = define_backward(
    qwen2vl_mrope,
    grads=GRADS,
    wrt=("q", "k", "cos", "sin"),
    allocate=allocate_gradients,
    linear=True,
)
