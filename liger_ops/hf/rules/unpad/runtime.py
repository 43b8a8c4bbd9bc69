"""Makes a model's `OutputRequest`, and passes it down to the decoder."""

from typing import Any

from torch import Tensor

from torch_library_defs.core.torch_internals import unwrapped

from ...engine import fallback, guards
from ...engine.class_swap import member, warn_if_hidden
from ..decoder.call import zero_padding
from ..decoder.request import REQUEST_KEYWORD, TAKES_REQUEST, OutputRequest
from ..lm_head import token_loss
from ..lm_head.runtime import why_not_fused


def make_request(
    model: Any,
    lm_head: Any,
    skips_logits: bool,
    computes_loss: bool,
    logits_to_keep: Any,
    masks_router_logits: bool,
    /,
    *loss_args: Any,
    **loss_kwargs: Any,
) -> OutputRequest:
    """`loss_args` and `loss_kwargs` are those of the loss function, with None for the logits."""
    is_fused = skips_logits and computes_loss and not why_not_fused(model, lm_head)
    request = OutputRequest(computes_loss, not is_fused, masks_router_logits)
    if not isinstance(logits_to_keep, int) or logits_to_keep != 0:
        request.why_every_token = "the call passes logits_to_keep; mask the labels instead"
    elif computes_loss:
        arguments = token_loss.bind(model.loss_function, *loss_args, **loss_kwargs)
        if isinstance(arguments, str):
            request.why_every_token = arguments
        else:
            request.has_target = arguments.targets != arguments.ignore_index
    return request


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
    if isinstance(logits, Tensor) and request.real is not None:
        return zero_padding(logits, request.real)
    return logits
