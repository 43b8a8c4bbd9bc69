"""`DocumentMask`, which the layers get in place of a dense causal mask, and attention under it.

A query is "fully masked" if it sees no key at all, as the padding at the start of a row does.
"""

import operator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_ops import functional
from liger_ops.devices import has_flash_attention
from torch_library_defs.core.data_dependent import find_runs, true_indices
from torch_library_defs.core.precision import product_dtype
from torch_library_defs.core.torch_internals import constant_while_tracing

from ...engine import fallback, guards

# Marks a module whose attention can take a `DocumentMask`.
TAKES_DOCUMENT_MASK = "_liger_takes_document_mask"


class AttentionForm(NamedTuple):
    """What one of transformers' attention functions computes."""

    function: Any
    has_sinks: bool
    # Whether a fully masked query gives 0. Under an additive mask it averages its whole row.
    zeroes_fully_masked: bool
    # The options that the function takes and the op does not.
    other_options: tuple[str, ...]


class MaskInputs(NamedTuple):
    """All that a mask is built from, but for its window. The tensors are `[B, S]`."""

    # True at real tokens and False at padding; None if nothing is padded.
    real: Tensor | None
    # A query sees only keys with its own id. They rise along a row, and are None if not packed.
    document_ids: Tensor | None
    # The dtype of an additive mask; None for a boolean one.
    additive_dtype: torch.dtype | None
    causal: bool = True


class VarlenLayout(NamedTuple):
    """The tokens that the layers get, as `varlen_attention` takes them."""

    cu_seqlens: Tensor
    max_seqlen: int
    # The indices of the padding that follows a row's first real token.
    padding: Tensor | None = None
    # True at the padding before a row's first real token, which is a document of its own.
    fully_masked: Tensor | None = None


class DocumentMask(NamedTuple):
    inputs: MaskInputs
    window: int | None
    # The flat indices of the tokens that the layers get, as one row; None if they get the batch.
    kept: Tensor | None
    # These two are None if the stock attention is to run.
    form: AttentionForm | None
    layout: VarlenLayout | None
    # Whether to warn if the stock attention has to run although there is a form.
    warns: bool = False
    # Whether the row may end in tokens that only fill a CUDA graph's bucket.
    has_filler: bool = False


def layout_of_whole_rows(batch_size: int, length: int, device: torch.device) -> VarlenLayout:
    cu_seqlens = torch.arange(batch_size + 1, device=device, dtype=torch.int32) * length
    return VarlenLayout(cu_seqlens, length)


def _after_leading_padding(inputs: MaskInputs, real: Tensor) -> Tensor:
    """A causal row has two documents: what precedes its first real token, and the rest."""
    return real.cumsum(1) > 0 if inputs.causal else torch.ones_like(real)


def count_tokens(inputs: MaskInputs, keep: Tensor) -> tuple[Tensor, VarlenLayout]:
    """The flat indices of a padded batch's tokens to keep, and their layout, in eager mode.

    It waits for the device once. The device is idle from then on, so few launches follow.
    """
    assert inputs.real is not None
    rest = _after_leading_padding(inputs, inputs.real)
    padded, kept_first = rest & ~inputs.real, torch.argsort(~keep.flatten(), stable=True)
    *by_document, padding_counts = (torch.stack((~rest, rest, padded)) & keep).sum(2).tolist()
    lengths = [length for row in zip(*by_document, strict=True) for length in row if length]
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
    kept = kept_first[: sum(lengths)]
    # Every layer is spared the work for a part that is empty.
    return kept, VarlenLayout(
        offsets.to(keep.device, non_blocking=True),
        max(lengths),
        true_indices(padded.flatten()[kept]) if any(padding_counts) else None,
        ~rest.flatten()[kept] if any(by_document[0]) else None,
    )


def find_layout(inputs: MaskInputs, kept: Tensor | None) -> VarlenLayout:
    """The layout of a padded or packed batch. Finding it waits for the device."""

    def of_kept_tokens(grid: Tensor) -> Tensor:
        return grid.flatten() if kept is None else grid.flatten()[kept]

    real = inputs.real
    if real is not None and kept is None and not guards.compiling():
        return count_tokens(inputs, torch.ones_like(real))[1]
    ids = inputs.document_ids if real is None else _after_leading_padding(inputs, real)
    assert ids is not None
    batch_size, length = ids.shape
    # With these added, no two rows have an id in common.
    row_offsets = torch.arange(batch_size, device=ids.device)[:, None] * (length + 1)
    cu_seqlens, max_seqlen = find_runs(of_kept_tokens(ids + row_offsets))
    if real is None:
        return VarlenLayout(cu_seqlens, max_seqlen)
    padding = true_indices(of_kept_tokens(ids & ~real))
    return VarlenLayout(cu_seqlens, max_seqlen, padding, of_kept_tokens(~ids))


def without_padding(grid: Tensor, kept: Tensor) -> Tensor:
    """Turns `[B, S, ...]` into `[1, T, ...]`."""
    # The result must not be a view, for which a compiled first layer would need a graph of its own.
    return grid.flatten(0, 1)[None].index_select(1, kept.to(grid.device))


def with_padding(row: Tensor, kept: Tensor, real: Tensor, fill: float = 0) -> Tensor:
    """Turns `[1, T, ...]` into `[B, S, ...]`, with `fill` for the tokens that were left out."""
    grid = row.new_full((real.numel(), *row.shape[2:]), fill)
    return grid.index_copy(0, kept.to(row.device), row[0]).unflatten(0, real.shape)


def dense_mask(inputs: MaskInputs, window: int | None, length: int, device: torch.device) -> Tensor:
    """The `[1 or B, 1, S, S]` mask that transformers builds."""
    real, ids, dtype, causal = inputs
    positions = torch.arange(length, device=device)
    visible = (positions[:, None] >= positions) | (not causal)
    if window is not None:
        visible = visible & (positions[:, None] < positions + window)
    visible = visible[None, None]
    if real is not None:
        visible = visible & real[:, None, None, :]
    if ids is not None:
        visible = visible & (ids[:, None, :, None] == ids[:, None, None, :])
    if dtype is None:
        return visible
    return torch.where(visible, torch.zeros((), dtype=dtype, device=device), torch.finfo(dtype).min)


def _needs_fused_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """For 16 bits on an accelerator, the op's reference is far slower than the stock attention."""
    return device.type != "cpu" and dtype.itemsize <= 2


@constant_while_tracing
def _has_fused_kernel(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    return has_flash_attention(device, dtype, head_size)


def _why_not_op(
    function: Any, module: Any, mask: DocumentMask, qkv: Any, options: dict[str, Any]
) -> str:
    form, layout, (q, k, v) = mask.form, mask.layout, qkv
    assert form is not None and layout is not None
    if function is not form.function or getattr(module, "is_causal", True) != mask.inputs.causal:
        return "a layer's attention has been changed; call patch again"
    # Padding is also fully masked once the window has moved past the row's last real token, or if
    # a bidirectional row has no such token.
    may_be_fully_masked = layout.fully_masked is not None or (
        layout.padding is not None and (mask.window is not None or not mask.inputs.causal)
    )
    if may_be_fully_masked and not form.zeroes_fully_masked:
        return (
            "eager attention gives padding that sees no key the mean of its row; "
            "use sdpa, or remove the padding"
        )
    for name in ("dropout", *form.other_options):
        if options.get(name) is not None and (name != "dropout" or options[name]):
            return f"the attention function is given {name}; leave that out"
    if reason := fallback.unsupported(q, k, v, options.get("s_aux")):
        return reason
    dtype = product_dtype(v)
    if not _needs_fused_kernel(q.device, dtype):
        return ""
    if not _has_fused_kernel(q.device, dtype, operator.index(q.shape[-1])):
        return "there is no fused kernel for this device and head size; pass attention=False"
    # A layout that was traced has both parts, and its padding is usually empty.
    if layout.padding is not None and layout.fully_masked is None and not mask.inputs.causal:
        return "bidirectional attention has no fused kernel around padding; label that -100"
    return ""


def _run_op(
    qkv: Any,
    layout: VarlenLayout,
    causal: bool,
    window: int | None,
    scale: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Takes q, k and v as `[B, H, S, D]`, and returns `[B, S, H, D]`."""
    batch_size, _, length, _ = qkv[0].shape
    q, k, v = (part.transpose(1, 2).flatten(0, 1) for part in qkv)
    value_size = v.shape[-1]
    if value_size != q.shape[-1]:  # Latent attention has narrower values than keys.
        v = F.pad(v, (0, q.shape[-1] - value_size))
    result = functional.varlen_attention(
        q, k, v, layout.cu_seqlens, layout.max_seqlen, causal, window, scale, sinks, layout.padding
    )
    if value_size != q.shape[-1]:
        result = result[..., :value_size].contiguous()
    if layout.fully_masked is not None:
        result = result.masked_fill(layout.fully_masked[:, None, None], 0)
    return result.view(batch_size, length, *result.shape[1:])


def attend(
    function: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, /, **options: Any
) -> Any:
    """Takes the place of `attention_interface(module, q, k, v, mask, ...)`."""
    if not isinstance(mask, DocumentMask):
        return function(module, q, k, v, mask, **options)
    inputs, window, kept, form, layout, warns, has_filler = mask
    if form is not None and layout is not None:
        reason = _why_not_op(function, module, mask, (q, k, v), options)
        if not reason:
            sinks = options.get("s_aux") if form.has_sinks else None
            scale = options.get("scaling")
            return _run_op((q, k, v), layout, inputs.causal, window, scale, sinks), None
        if warns:
            fallback.warn("attention", reason)
    if has_filler:
        ids: Any = inputs.document_ids
        tokens = ids.shape[1] if kept is None else kept.shape[0]
        heads = [x[:, :, :tokens] for x in (q, k, v)]
        stock_mask = DocumentMask(inputs, window, kept, None, None)
        result, _ = attend(function, module, heads[0], heads[1], heads[2], stock_mask, **options)
        return F.pad(result, (0, 0, 0, 0, 0, q.shape[2] - tokens)), None
    # The stock function needs the dense mask after all, and any padding put back.
    real = inputs.real
    if kept is None or real is None:
        dense = dense_mask(inputs, window, q.shape[2], q.device)
        return function(module, q, k, v, dense, **options)
    padded = [with_padding(x.transpose(1, 2), kept, real).transpose(1, 2) for x in (q, k, v)]
    dense = dense_mask(inputs, window, real.shape[1], q.device)
    return without_padding(function(module, *padded, dense, **options)[0], kept), None
