"""Makes a model's `OutputRequest`, and passes it down to the decoder."""

from typing import Any

import torch
from torch import Tensor

from torch_library_defs.core.torch_internals import unwrapped

from ...engine import fallback, guards
from ...engine.class_swap import member, warn_if_hidden
from ..decoder.request import REQUEST_KEYWORD, TAKES_REQUEST, OutputRequest
from ..decoder.tokens import zero_padding
from ..lm_head.lazy_logits import LazyLogits
from ..lm_head.linear_maps import LinearMap, is_linear_layer
from ..lm_head.runtime import READS_LOGITS, bind_loss, logits_in, why_not_fused
from .token_wise import why_padding_would_show

_UNKNOWN_POSITIONS = "it is not known which positions the loss reads; patch with unpad=False"


class _Positions(LazyLogits):
    """Goes the way of the logits before the decoder runs. Its `x` holds each token's index."""

    def otherwise(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._with(head=None)


def make_request(
    model: Any,
    lm_head: Any,
    modules_before_head: tuple[Any, ...],
    is_token_loss: bool,
    skips_logits: bool,
    computes_loss: Any,
    reads_logits: Any,
    logits_to_keep: Any,
    masks_router_logits: bool,
) -> OutputRequest:
    may_fuse = skips_logits and computes_loss and not reads_logits
    is_fused = may_fuse and not why_not_fused(model, lm_head, is_token_loss)
    request = OutputRequest(bool(computes_loss), not is_fused, masks_router_logits)
    if not isinstance(logits_to_keep, int) or logits_to_keep != 0:
        request.why_every_token = "the call passes logits_to_keep; mask the labels instead"
    elif reads_logits:
        request.why_every_token = READS_LOGITS
    for module in (*modules_before_head, *(() if is_linear_layer(lm_head) else (lm_head,))):
        request.why_every_token = request.why_every_token or why_padding_would_show(module)
    return request


def positions(request: OutputRequest, lm_head: Any, mask: Any, *inputs: Any) -> LazyLogits | None:
    """A stand-in for the logits of a batch with this mask, and these tokens or embeddings."""
    head = LinearMap(lm_head)
    fits = isinstance(mask, Tensor) and mask.dim() == 2
    for tokens in inputs:  # The mask also covers a cache, such as that of prefix tuning.
        fits = fits and (not isinstance(tokens, Tensor) or tokens.shape[:2] == mask.shape)
    if not fits or not head.is_known():
        request.why_every_token = _UNKNOWN_POSITIONS
        return None
    request.has_target = torch.zeros_like(mask, dtype=torch.bool)
    indices = torch.arange(mask.numel(), device=mask.device).view(*mask.shape, 1)
    return _Positions(head, indices, head.classes(), torch.float32, mask.device)


def note_targets(
    request: OutputRequest, is_torch: bool, function: Any, /, *args: Any, **kwargs: Any
) -> None:
    """Takes the call of the loss, with `positions` for the logits, or None if they are in order."""
    arguments, read = bind_loss(is_torch, function, *args, **kwargs), logits_in(args, kwargs)
    if isinstance(arguments, str):
        request.why_every_token = arguments
        return
    has_target, unread = arguments.targets != arguments.ignore_index, request.has_target
    if read is None:
        request.has_target = has_target
    elif unread is None or read.head is None or read.x.numel() != has_target.numel():
        request.why_every_token = _UNKNOWN_POSITIONS
    else:
        counts = has_target.flatten().to(unread.device, torch.int32)
        counts = unread.flatten().int().index_add(0, read.rows().flatten(), counts)
        request.has_target = counts.view(unread.shape) > 0


def take_request(kwargs: dict[str, Any]) -> OutputRequest | None:
    return kwargs.pop(REQUEST_KEYWORD, None)


def request_keyword(child: Any, request: OutputRequest | None) -> dict[str, OutputRequest]:
    """The extra keyword for the call of a child, which may since have been unpatched or hooked."""
    if request is None or not member(unwrapped(child), TAKES_REQUEST):
        return {}
    for module in (child, unwrapped(child)):
        if not guards.only_hooked_by(module, guards.HARMLESS_HOOKS):
            request.why_every_token = fallback.hooked(f"a {type(module).__name__}", module)
            warn_if_hidden(module, request.why_every_token)
    return {REQUEST_KEYWORD: request}


def zero_padded_logits(logits: Any, request: OutputRequest) -> Any:
    """The logits to return: zeros at padded positions, if the decoder left those out."""
    real = request.real
    if isinstance(logits, Tensor) and real is not None and logits.shape[:-1] == real.shape:
        return zero_padding(logits, real)
    return logits
