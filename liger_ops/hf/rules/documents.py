"""`Documents`, which the layers get in place of a dense causal mask, and attention under it."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_library_defs.core.data_dependent import find_runs, true_indices
from torch_library_defs.core.precision import product_dtype
from torch_library_defs.core.torch_internals import constant_while_tracing

from ... import functional
from ...devices import has_flash_attention
from .. import guards


class AttentionForm(NamedTuple):
    """What a probe found one of transformers' attention functions to compute."""

    function: Any
    has_sinks: bool
    # Whether a query that sees no key gives 0. Under an additive mask it averages its whole row.
    blind_is_zero: bool
    # The options that the function takes and the op does not.
    other_options: tuple[str, ...]


class Rows(NamedTuple):
    """The batch as the caller gave it. Every tensor is `[B, S]`."""

    real: Tensor | None
    # A query sees only keys with the same number, which rises along a row.
    segments: Tensor | None
    # That of an additive mask; None for a boolean one.
    mask_dtype: torch.dtype | None


class Layout(NamedTuple):
    """The tokens that the layers get, as `varlen_attention` takes them."""

    cu_seqlens: Tensor
    max_seqlen: int
    padding: Tensor | None = None
    # Flags the padding before a row's first real token, which is a document of its own.
    blind: Tensor | None = None


class Documents(NamedTuple):
    rows: Rows
    window: int | None
    # The flat indices of the tokens that the layers get, as one row; None if they get the batch.
    kept: Tensor | None
    # Both are None where the stock attention is to run.
    form: AttentionForm | None
    layout: Layout | None


def whole_rows(count: int, length: int, device: torch.device) -> Layout:
    return Layout(torch.arange(count + 1, device=device, dtype=torch.int32) * length, length)


def find_layout(rows: Rows, kept: Tensor | None) -> Layout:
    """Waits for the device. In eager mode it leaves out the parts that turn out to be empty."""

    def tokens(grid: Tensor) -> Tensor:
        return grid.flatten() if kept is None else grid.flatten()[kept]

    real = rows.real
    segments = rows.segments if real is None else real.cumsum(1) > 0
    assert segments is not None
    count, length = segments.shape
    apart = torch.arange(count, device=segments.device)[:, None] * (length + 1)
    offsets, longest = find_runs(tokens(segments + apart))
    if real is None:
        return Layout(offsets, longest)
    blind, padded = tokens(~segments), tokens(segments & ~real)
    if guards.compiling():
        return Layout(offsets, longest, true_indices(padded), blind)
    any_padded, any_blind = torch.stack((padded, blind)).any(1).tolist()
    return Layout(
        offsets, longest, true_indices(padded) if any_padded else None, blind if any_blind else None
    )


def without_padding(grid: Tensor, kept: Tensor) -> Tensor:
    """`[B, S, ...]` as `[1, T, ...]`."""
    # Not a view, for which a compiled first layer would need a graph of its own.
    return grid.flatten(0, 1)[None].index_select(1, kept.to(grid.device))


def with_padding(row: Tensor, kept: Tensor, real: Tensor) -> Tensor:
    """`[1, T, ...]` as `[B, S, ...]`, with zeros for the tokens that were left out."""
    grid = row.new_zeros((real.numel(), *row.shape[2:]))
    return grid.index_copy(0, kept.to(row.device), row[0]).unflatten(0, real.shape)


def dense_mask(rows: Rows, window: int | None, length: int, device: torch.device) -> Tensor:
    """`[1 or B, 1, S, S]`, as transformers builds it."""
    positions = torch.arange(length, device=device)
    visible = positions[:, None] >= positions
    if window is not None:
        visible = visible & (positions[:, None] < positions + window)
    visible = visible[None, None]
    if rows.real is not None:
        visible = visible & rows.real[:, None, None, :]
    if rows.segments is not None:
        visible = visible & (rows.segments[:, None, :, None] == rows.segments[:, None, None, :])
    if rows.mask_dtype is None:
        return visible
    zero = torch.zeros((), dtype=rows.mask_dtype, device=device)
    return torch.where(visible, zero, torch.finfo(rows.mask_dtype).min)


@constant_while_tracing
def _op_is_faster(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """On an accelerator, the stock kernels for 16 bits outrun the op's reference."""
    return (
        device.type == "cpu" or dtype.itemsize > 2 or has_flash_attention(device, dtype, head_size)
    )


def _op_serves(function: Any, documents: Documents, heads: Any, options: dict[str, Any]) -> bool:
    form, layout, (q, k, v) = documents.form, documents.layout, heads
    if form is None or layout is None or function is not form.function or options.get("dropout"):
        return False
    # Padding sees no key before a row's first token, or when the window has passed its last.
    may_be_blind = layout.blind is not None or not (
        layout.padding is None or documents.window is None
    )
    if may_be_blind and not form.blind_is_zero:
        return False
    for name in form.other_options:
        if options.get(name) is not None:
            return False
    if not guards.ordinary(q, k, v, options.get("s_aux")):
        return False
    return _op_is_faster(q.device, product_dtype(v), int(q.shape[-1]))


def fused_attention(
    heads: Any, layout: Layout, window: int | None, scale: float | None, sinks: Tensor | None
) -> Tensor:
    """From q, k and v as `[B, H, S, D]`, the result as `[B, S, H, D]`."""
    q, k, v = (part.transpose(1, 2).flatten(0, 1) for part in heads)
    value_size = v.shape[-1]
    if value_size != q.shape[-1]:  # Latent attention has narrower values than keys.
        v = F.pad(v, (0, q.shape[-1] - value_size))
    result = functional.varlen_attention(
        q, k, v, layout.cu_seqlens, layout.max_seqlen, True, window, scale, sinks, layout.padding
    )
    if value_size != q.shape[-1]:
        result = result[..., :value_size].contiguous()
    if layout.blind is not None:
        result = result.masked_fill(layout.blind[:, None, None], 0)
    return result.view(heads[0].shape[0], heads[0].shape[2], *result.shape[1:])


def attend(
    function: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, /, **options: Any
) -> Any:
    """Takes the place of `attention_interface(module, q, k, v, mask, ...)`."""
    if not isinstance(mask, Documents):
        return function(module, q, k, v, mask, **options)
    rows, window, kept, form, layout = mask
    if form is not None and layout is not None and _op_serves(function, mask, (q, k, v), options):
        sinks = options.get("s_aux") if form.has_sinks else None
        return fused_attention((q, k, v), layout, window, options.get("scaling"), sinks), None
    if kept is None or rows.real is None:
        return function(module, q, k, v, dense_mask(rows, window, q.shape[2], q.device), **options)
    heads = [with_padding(x.transpose(1, 2), kept, rows.real).transpose(1, 2) for x in (q, k, v)]
    dense = dense_mask(rows, window, rows.real.shape[1], q.device)
    return without_padding(function(module, *heads, dense, **options)[0], kept), None
