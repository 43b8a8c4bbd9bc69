"""What a model with a loss head tells its decoder about the results that it will read."""

from typing import Any

from torch import Tensor

from .. import guards, unbuilt
from .batch import zero_padding

# The keyword that carries a `Request`, and the mark on the class of a module that takes it.
REQUEST = "liger_request"
TAKES_REQUEST = "_liger_takes_request"


class Request:
    def __init__(self, returns_logits: bool, masks_router_logits: bool) -> None:
        self.returns_logits, self.masks_router_logits = returns_logits, masks_router_logits
        self.needs_every_token = False
        # The positions that have a target.
        self.scored: Tensor | None = None
        # The decoder's answer: its attention mask, if it removed the padding.
        self.real: Tensor | None = None


def _scored(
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
    return unbuilt.targets(shifts, labels, ignore_index, shift_labels) != ignore_index


def make_request(
    model: Any,
    head: Any,
    fuses: bool,
    for_loss: bool,
    logits_to_keep: Any,
    masks_router_logits: bool,
    /,
    *loss_args: Any,
    **loss_kwargs: Any,
) -> Request:
    """`loss_args` and `loss_kwargs` are those of the loss function, with None for the logits."""
    request = Request(not (fuses and unbuilt.can_fuse(model, head, for_loss)), masks_router_logits)
    shifts = unbuilt.shifts_labels(model.loss_function) if for_loss else False
    if shifts is None or not isinstance(logits_to_keep, int) or logits_to_keep != 0:
        request.needs_every_token = True
    elif for_loss:
        request.scored = _scored(shifts, *loss_args, **loss_kwargs)
    return request


def take_request(kwargs: dict[str, Any]) -> Request | None:
    return kwargs.pop(REQUEST, None)


def handed_to(child: Any, request: Request | None) -> dict[str, Request]:
    """The keyword for the call of a child, which may since have been unpatched or hooked."""
    if request is None or not getattr(child, TAKES_REQUEST, False):
        return {}
    if not guards.only_hooked_by(child, guards.HARMLESS_HOOKS):
        request.needs_every_token = True
    return {REQUEST: request}


def cleared(logits: Any, request: Request) -> Any:
    """The logits to return: zeros at padded positions, if the decoder left those out."""
    if isinstance(logits, Tensor) and request.real is not None:
        return zero_padding(logits, request.real)
    return logits
