"""Recognises transformers' losses over tokens, by what they compute now."""

import inspect
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_library_defs.core.torch_internals import constant_while_tracing, without_dispatch_modes

from ...engine import bindings, probe

_POSITIONAL = ("logits", "labels", "vocab_size")
_KEYWORDS = ("num_items_in_batch", "ignore_index", "shift_labels")


class LossArguments(NamedTuple):
    """One call of a cross entropy, with its labels already lined up with the logits."""

    targets: Tensor
    ignore_index: int
    # What the loss is divided by, if anything.
    num_items_in_batch: Any
    reduction: str
    weight: Tensor | None = None
    label_smoothing: float = 0.0


def _bind(
    shifts: bool,
    /,
    logits: Any,
    labels: Tensor,
    vocab_size: Any = None,
    *,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **unread: Any,
) -> LossArguments:
    if shifts and shift_labels is None:
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    targets = shift_labels if shifts and shift_labels is not None else labels
    reduction = "mean" if num_items_in_batch is None else "sum"
    return LossArguments(targets, ignore_index, num_items_in_batch, reduction)


def _is_cross_entropy(function: Any, shifts: bool) -> bool:
    logits, labels = 3 * probe.sample(2, 5, 7), torch.randint(7, (2, 5))
    masked = labels.index_fill(1, torch.tensor([2]), -100)

    def ours(*args: Any, **options: Any) -> Tensor:
        targets, ignored, count, *_ = _bind(shifts, *args, **options)
        total = F.cross_entropy(logits.mT, targets, ignore_index=ignored, reduction="sum")
        return total / ((targets != ignored).sum() if count is None else count)

    def agrees(labels: Tensor, **options: Any) -> bool:
        first, second = (
            probe.attempt(lambda side=side: side(logits, labels, 7, **options))
            for side in (function, ours)
        )
        return probe.same_results(first, second)

    return (
        agrees(masked)
        and agrees(masked, num_items_in_batch=torch.tensor(13))
        and agrees(masked, shift_labels=masked.flip(1))
        and agrees(labels, ignore_index=int(labels[0, 1]))
    )


# Whether the function shifts its labels, the key of its bindings, and the other keywords that it
# may read. It is a plain tuple, which Dynamo can treat as a constant.
_Form = tuple[bool, str, tuple[str, ...]]
_forms: dict[Any, _Form] = {}
_OWN_LOSS = "it has a loss_function of its own; remove it"


def _probe(function: FunctionType) -> _Form | str:
    if bindings.is_foreign(function):
        return _OWN_LOSS
    code = bindings.reach(function)
    if code.foreign:
        return bindings.replaced(*code.foreign[0])
    if tuple(inspect.signature(function).parameters)[: len(_POSITIONAL)] == _POSITIONAL:
        with without_dispatch_modes(), probe.probing():
            for shifts in (True, False):
                if _is_cross_entropy(function, shifts):
                    _forms[function] = shifts, code.key, (*code.words - {*_POSITIONAL, *_KEYWORDS},)
                    return _forms[function]
    return _OWN_LOSS


@constant_while_tracing
def _recognise(function: FunctionType) -> _Form | str:
    if function in _forms and not bindings.first_change(_forms[function][1]):
        return _forms[function]
    return torch.compiler.disable(_probe)(function)


def _form_of(function: Any) -> _Form | str:
    form = _recognise(function) if isinstance(function, FunctionType) else _OWN_LOSS
    return form if isinstance(form, str) else bindings.changed(form[1]) or form


def why_not_token_loss(function: Any) -> str:
    form = _form_of(function)
    return form if isinstance(form, str) else ""


def bind(function: Any, /, *args: Any, **kwargs: Any) -> LossArguments | str:
    """What `function(*args, **kwargs)` is the cross entropy of, or why that is not known."""
    form = _form_of(function)
    if isinstance(form, str):
        return form
    shifts, _, other_keywords = form
    for name, value in kwargs.items():
        if value is not None and name in other_keywords:
            return f"its loss_function reads {name}; leave that argument out"
    if len(args) > len(_POSITIONAL):
        return "its loss_function gets options by position; pass them by name"
    return _bind(shifts, *args, **kwargs)
