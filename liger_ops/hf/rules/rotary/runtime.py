"""What an edited method calls in place of its rotary function, and of the norms before it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_ops import functional
from torch_library_defs.core.precision import autocasting

from ...engine import bindings, fallback, guards
from ..norms.runtime import fusable_arguments


class RotaryForm(NamedTuple):
    """What a rotary function `function(q, k, *tables)` computes."""

    function: Callable[..., Any]
    # The key of the bindings that its code had when it was probed.
    code: str
    # The constant keyword arguments of the call.
    keywords: tuple[tuple[str, Any], ...]
    # 1 for [B, H, S, D], 2 for [B, S, H, D], and 0 for a vision tower's [S, H, D].
    heads_dim: int
    interleaved: bool
    # "channel": cos and sin have a column for each channel. "pair": one for each pair of channels.
    # "first half": one for each pair, and then as many unused. "complex": one table holds both.
    table_layout: str
    # Whether tables narrower than a head leave the other channels as they are.
    allows_partial: bool = False
    # Whether the results keep q's and k's dtype when the tables have a wider one.
    keeps_dtype: bool = False
    # Whether a function for [B, S, H, D] takes [S, H, D] too, as broadcasting lets most do.
    allows_unbatched: bool = False
    # Whether compiled code runs the stock function. Layers that are compiled one by one are bound
    # by host time, and Inductor's kernels take less of it than a call of our op.
    eager_only: bool = False


def _heads_dim(form: RotaryForm, q: Tensor) -> int:
    return 0 if form.allows_unbatched and q.dim() == 3 else form.heads_dim


def _per_channel(form: RotaryForm, table: Tensor) -> Tensor:
    """The table with a column for each channel, as the ops take it."""
    if form.table_layout == "channel":
        return table
    if form.table_layout == "first half":
        table = table[..., : table.shape[-1] // 2]
    if form.interleaved:
        return torch.stack((table, table), -1).flatten(-2)
    return torch.cat((table, table), -1)


def rotate_with(
    form: RotaryForm, rope: Any, llama4_rope: Any, q: Tensor, k: Tensor, *tables: Tensor
) -> tuple[Tensor, Tensor]:
    """Computes the form with the given two functions: the ops, or in a probe their references."""
    if form.table_layout == "complex":
        return llama4_rope(q, k, *tables)
    cos, sin = tables
    cos, sin = _per_channel(form, cos), _per_channel(form, sin)
    if _heads_dim(form, q) == 0:
        q, k = rope(q[None], k[None], cos, sin, 2, form.interleaved)
        return q[0], k[0]
    return rope(q, k, cos, sin, form.heads_dim, form.interleaved)


def _has_probed_layout(form: RotaryForm, q: Tensor, k: Tensor, table: Tensor) -> bool:
    heads_dim = _heads_dim(form, q)
    rank = 3 if heads_dim == 0 else 4
    if q.dim() != rank or k.dim() != rank or table.dim() != rank - 1:
        return False
    rotary_dim = table.shape[-1] * (2 if form.table_layout in ("pair", "complex") else 1)
    seq_dim = 0 if heads_dim == 0 else 3 - heads_dim
    if rotary_dim != q.shape[-1] and not (form.allows_partial and rotary_dim < q.shape[-1]):
        return False
    return k.shape[-1] == q.shape[-1] and table.shape[-2] == q.shape[seq_dim] == k.shape[seq_dim]


def _why_not(form: RotaryForm, function: Any, q: Any, k: Any, table: Any) -> str:
    """Why the op cannot take this call. Empty if it is like those that were probed."""
    if function is not form.function:
        return fallback.replaced("the rotary function", function, "call patch again")
    # The `kernels` package turns rotary functions into modules.
    if isinstance(function, torch.nn.Module) and not guards.can_bypass(function):
        return fallback.hooked("the rotary function", function)
    if not guards.plain_floats(q, k):
        return fallback.unsupported(q, k)
    if type(table) is not Tensor or not _has_probed_layout(form, q, k, table):
        return "its tables do not have the layout that was probed; pass rotary=False"
    # The op keeps q's dtype. Under autocast, attention rounds the stock fp32 results to it anyway.
    if not (form.keeps_dtype or q.dtype == k.dtype == table.dtype or autocasting(q)):
        return "q, k and the tables differ in dtype; use one dtype, or autocast"
    return bindings.changed(form.code)


def _prefers_op(form: RotaryForm) -> bool:
    return not (form.eager_only and guards.compiling())


def rotate(form: RotaryForm, function: Any, q: Any, k: Any, *tables: Any) -> Any:
    if _prefers_op(form):
        reason = _why_not(form, function, q, k, tables[0])
        if not reason:
            return rotate_with(form, functional.rope, functional.llama4_rope, q, k, *tables)
        fallback.warn("rotary", reason)
    return function(q, k, *tables, **dict(form.keywords))


def norm_then_rotate(
    form: RotaryForm,
    function: Any,
    q_norm: Any,
    k_norm: Any,
    transposed: bool,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
) -> Any:
    """With `transposed`, q and k swap dimensions 1 and 2 between their norms and the rotation."""
    q_arguments = k_arguments = None
    if _prefers_op(form):
        q_arguments = fusable_arguments(q_norm, q, "rotary")
        k_arguments = fusable_arguments(k_norm, k, "rotary")
    if q_arguments is not None and k_arguments is not None:
        q_weight, *q_options = q_arguments
        k_weight, *k_options = k_arguments
        q_heads, k_heads = (q.transpose(1, 2), k.transpose(1, 2)) if transposed else (q, k)
        if (
            q_options == k_options
            and q.dim() == 4
            and not _why_not(form, function, q_heads, k_heads, cos)
        ):
            cos, sin = _per_channel(form, cos), _per_channel(form, sin)
            eps, offset, mode = q_options
            return functional.qk_norm_rope(
                q_heads, k_heads, q_weight, k_weight, cos, sin, eps, offset, mode, form.heads_dim
            )
    q, k = q_norm(q), k_norm(k)
    if transposed:
        q, k = q.transpose(1, 2), k.transpose(1, 2)
    return rotate(form, function, q, k, cos, sin)
