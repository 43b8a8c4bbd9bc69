"""Probes of transformers' mask functions and attention functions."""

import inspect
import itertools
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_library_defs import blockwise_attention
from torch_library_defs.blockwise_attention import Attention

from .. import probe
from ..engine.twin import SPAN
from . import documents
from .batch import CACHES, read_rows
from .documents import AttentionForm, Rows

# What the op takes, or what makes no difference beside an explicit mask.
_UNDERSTOOD = {"dropout", "scaling", "s_aux", "is_causal", "sliding_window"}


def mask_internals(implementation: str) -> tuple[Any, ...]:
    """All that a mask function may call, any of which can be rebound."""
    from transformers import masking_utils

    registry = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    return *vars(masking_utils).values(), registry.get(implementation)


def _is_foreign(function: Any) -> bool:
    """By its globals, since `functools.wraps` gives a wrapper the name of what it wraps."""
    if not isinstance(function, FunctionType):
        return isinstance(function, partial)
    return not function.__globals__["__name__"].startswith(("transformers.", "torch."))


def _builds_our_mask(create: Any, config: Any, window: int | None) -> bool:
    from transformers import DynamicCache

    mask = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 0], [1, 1, 0, 1, 1, 1, 0, 0]])
    packed = torch.tensor([[0, 1, 0, 1, 2, 3, 4, 0], [5, 6, 7, 8, 9, 11, 12, 12]])
    cache_name = next(name for name in CACHES[::-1] if name in inspect.signature(create).parameters)
    for given, positions, cached in itertools.product((mask, None), (packed, None), (False, True)):
        arguments = {
            "config": config,
            "inputs_embeds": probe.sample(2, 8, 1),
            "attention_mask": given,
            "position_ids": positions,
            cache_name: DynamicCache() if cached else None,
        }
        stock, rows = create(**arguments), read_rows(arguments, False, False)
        ours = documents.dense_mask(rows, window, 8, mask.device)
        if stock is None:
            stock = documents.dense_mask(Rows(None, None, None), None, 8, mask.device)
        if stock.dtype != ours.dtype or not bool((stock == ours).all()):
            return False
    return True


def has_window(create: Any, config: Any) -> bool | None:
    """Whether a mask function has a window; None if `Documents` cannot stand in for it."""
    code = (create, *mask_internals(config._attn_implementation))
    if not isinstance(create, FunctionType) or any(map(_is_foreign, code)):
        return None
    for window in (None, SPAN):
        try:
            if _builds_our_mask(create, config, window):
                return window is not None
        except Exception:  # A function that rejects the probe is not what it was taken for.
            return None
    return None


class AttentionCall(NamedTuple):
    """What a twin's attention module gave to its attention function."""

    function: Any
    module: nn.Module
    heads: tuple[Tensor, Tensor, Tensor]
    options: dict[str, Any]


def _reference(scale: Any, sinks: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One causal document, in the layouts of transformers."""
    length, value_size = q.shape[2], v.shape[-1]
    v = torch.nn.functional.pad(v, (0, q.shape[-1] - value_size))
    q, k, v = (part[0].transpose(0, 1) for part in (q, k, v))
    offsets = torch.tensor([0, length], dtype=torch.int32)
    call = Attention(q, k, v, offsets, length, True, None, scale, sinks, None)
    return blockwise_attention.forward(call)[0][None, ..., :value_size]


def attention_form(call: AttentionCall, mask_dtype: torch.dtype | None) -> AttentionForm | str:
    """The form, or why the op cannot stand in."""
    if call.options.get("softcap") is not None:
        return "its attention has a softcap"
    if _is_foreign(call.function) and call.function.__module__ != type(call.module).__module__:
        return "its attention function has been replaced"
    parameters = list(inspect.signature(call.function).parameters.values())[5:]
    named = {p.name for p in parameters if p.kind is not p.VAR_KEYWORD} - _UNDERSTOOD
    if given := sorted(name for name in named if call.options.get(name) is not None):
        return f"its attention takes {given[0]}"
    heads = [probe.sample(1, part.shape[1], 6, part.shape[3]) for part in call.heads]

    def stock(real: Tensor | None, *heads: Tensor) -> Tensor:
        mask = documents.dense_mask(Rows(real, None, mask_dtype), None, 6, heads[0].device)
        return call.function(call.module, *heads, mask, **{**call.options, "dropout": 0.0})[0]

    scale = call.options.get("scaling")
    spread = (scale or heads[0].shape[-1] ** -0.5) * heads[0].shape[-1] ** 0.5
    # Small scores show sinks, and large ones a cap or a clamp.
    trials = [(heads[0] * size / spread, *heads[1:]) for size in (1, 20)]
    for sinks in (None, call.options.get("s_aux")):
        ours = partial(_reference, scale, sinks)
        if heads[2].shape[-1] <= heads[0].shape[-1] and all(
            probe.agree(partial(stock, None), ours, *trial, tolerance=2e-4) for trial in trials
        ):
            blind_is_zero = not stock(torch.arange(6)[None] > 0, *heads)[0, 0].any()
            options = tuple(sorted({*named, "softcap"}))
            return AttentionForm(call.function, sinks is not None, blind_is_zero, options)
    return "its attention function is not a softmax of scaled products"
