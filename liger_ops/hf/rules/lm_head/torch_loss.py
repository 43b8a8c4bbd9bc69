"""Recognises `F.cross_entropy` and `nn.CrossEntropyLoss`, and the calls that an op can serve."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_library_defs.core.torch_internals import constant_while_tracing, has_hooks

from ...engine import bindings, fallback, guards
from .token_loss import LossArguments

# The key of the bindings of torch's own code, once it has been seen intact.
_keys: list[str] = []
_OPTIONS = ("weight", "ignore_index", "reduction", "label_smoothing")
_CURE = "pass loss_head=False"


@constant_while_tracing
def _recognise() -> tuple[str, str]:
    """The key, or else the reason why there is none."""
    if not _keys or bindings.first_change(_keys[-1]):
        code = bindings.reach(nn.CrossEntropyLoss)
        if bindings.is_foreign(nn.CrossEntropyLoss):
            return "", bindings.replaced("nn.CrossEntropyLoss", nn.CrossEntropyLoss)
        if code.foreign:
            return "", bindings.replaced(*code.foreign[0])
        _keys.append(code.key)
    return _keys[-1], ""


def why_not_intact() -> str:
    """Says which part of torch's cross entropy has been replaced. Empty if none has."""
    key, reason = _recognise()
    return reason or bindings.changed(key)


class _TracedLoss:
    """Takes the place of a new `nn.CrossEntropyLoss`, of which Dynamo makes an opaque function."""

    def __init__(
        self,
        weight: Any = None,
        size_average: Any = None,
        ignore_index: int = -100,
        reduce: Any = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        self.weight, self.size_average, self.ignore_index = weight, size_average, ignore_index
        self.reduce, self.reduction, self.label_smoothing = reduce, reduction, label_smoothing

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*_OPTIONS, "size_average", "reduce")}

    def to(self, *args: Any, **kwargs: Any) -> "_TracedLoss":
        self.weight = None if self.weight is None else self.weight.to(*args, **kwargs)
        return self

    def __call__(self, input: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(input, target, **self.options())


def make_loss(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of `CrossEntropyLoss(*args, **kwargs)` in a `forward`."""
    if guards.compiling() and cls is nn.CrossEntropyLoss and not why_not_intact():
        return _TracedLoss(*args, **kwargs)
    return cls(*args, **kwargs)


def is_torch_loss(function: Any) -> bool:
    return type(function) is nn.CrossEntropyLoss or function is F.cross_entropy


def _has_row_for_each(logits: Any, target: Tensor) -> bool:
    if logits.dim() < 2 or target.dim() != logits.dim() - 1:
        return False
    rows = (logits.shape[0], *logits.shape[2:])
    if not guards.compiling():
        return tuple(target.shape) == rows
    # Two sizes that depend on data cannot be compared. The import is slow, so it waits until here.
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    sizes = zip(target.shape, rows, strict=True)
    return all([guard_or_false(first == second) for first, second in sizes])  # noqa: C419


def _bind(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> LossArguments | str:
    if size_average is not None or reduce is not None or reduction not in ("mean", "sum", "none"):
        return 'its cross entropy has an old kind of reduction; pass "mean", "sum" or "none"'
    if type(target) is not Tensor or target.dtype != torch.int64:
        return f"its targets are not class indices in int64; {_CURE}"
    if not _has_row_for_each(input, target):
        return f"its targets are not known to be one for each row of the logits; {_CURE}"
    if reason := fallback.unsupported(weight):
        return reason
    if weight is not None and weight.requires_grad:  # torch refuses that.
        return "its class weights require a gradient; detach them"
    return LossArguments(target, ignore_index, None, reduction, weight, float(label_smoothing))


def bind(function: Any, /, *args: Any, **kwargs: Any) -> LossArguments | str:
    """What `function(*args, **kwargs)` is the cross entropy of, or why an op cannot compute it."""
    if reason := why_not_intact():
        return reason
    if isinstance(function, _TracedLoss):
        return _bind(*args, **(kwargs | function.options()))
    if not is_torch_loss(function):
        return "its loss has been replaced; call patch again, or undo that"
    if not isinstance(function, nn.Module):
        return _bind(*args, **kwargs)
    if has_hooks(function) or guards.forward_is_replaced(function):
        return fallback.hooked("its loss", function)
    return _bind(*args, **(kwargs | {name: getattr(function, name) for name in _OPTIONS}))
