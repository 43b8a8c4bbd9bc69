"""Makes a model's `OutputRequest`, and passes it down to the decoder."""

from typing import Any

from torch import Tensor

from ...engine import guards
from ..decoder.call import zero_padding
from ..decoder.request import REQUEST_KEYWORD, TAKES_REQUEST, OutputRequest
from ..lm_head.runtime import can_fuse, shifts_labels, targets


def _has_target(
    shifts: bool,
    /,
    logits: None,
    labels: Tensor,
    vocab_size: Any = None,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **ignored: Any,
) -> Tensor:
    """True at the positions that transformers' token loss reads, given these arguments."""
    return targets(shifts, labels, ignore_index, shift_labels) != ignore_index


def make_request(
    model: Any,
    lm_head: Any,
    may_fuse: bool,
    computes_loss: bool,
    logits_to_keep: Any,
    masks_router_logits: bool,
    /,
    *loss_args: Any,
    **loss_kwargs: Any,
) -> OutputRequest:
    """`loss_args` and `loss_kwargs` are those of the loss function, with None for the logits."""
    returns_logits = not (may_fuse and can_fuse(model, lm_head, computes_loss))
    request = OutputRequest(returns_logits, masks_router_logits)
    shifts = shifts_labels(model.loss_function) if computes_loss else False
    if shifts is None or not isinstance(logits_to_keep, int) or logits_to_keep != 0:
        request.needs_every_token = True
    elif computes_loss:
        request.has_target = _has_target(shifts, *loss_args, **loss_kwargs)
    return request


def take_request(kwargs: dict[str, Any]) -> OutputRequest | None:
    return kwargs.pop(REQUEST_KEYWORD, None)


def request_keyword(child: Any, request: OutputRequest | None) -> dict[str, OutputRequest]:
    """The extra keyword for the call of a child, which may since have been unpatched or hooked."""
    if request is None or not getattr(child, TAKES_REQUEST, False):
        return {}
    if not guards.only_hooked_by(child, guards.HARMLESS_HOOKS):
        request.needs_every_token = True
    return {REQUEST_KEYWORD: request}


def zero_padded_logits(logits: Any, request: OutputRequest) -> Any:
    """The logits to return: zeros at padded positions, if the decoder left those out."""
    if isinstance(logits, Tensor) and request.real is not None:
        return zero_padding(logits, request.real)
    return logits
