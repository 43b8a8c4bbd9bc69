"""Warns when a part that the report listed as replaced runs the stock code after all."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from torch_library_defs.core.torch_internals import (
    constant_while_tracing,
    has_global_hooks,
    wrapped,
)

from . import bindings, guards

_warned: set[tuple[str, str]] = set()


def forget_warnings() -> None:
    """A new report has been made, so each cause is worth a warning again."""
    _warned.clear()


@constant_while_tracing
def warn(kind: str, reason: str) -> bool:
    """Warns once. The reason is the cause, a semicolon, and the cure."""
    if (kind, reason) not in _warned:
        _warned.add((kind, reason))
        warnings.warn(f"patch: the stock code runs for {kind}, because {reason}", stacklevel=2)
    return True


def warn_if_trained(result: Any, kind: str, reason: str) -> None:
    """Warns once a gradient reaches the result, which shows that the call was a training step."""
    if not (isinstance(result, Tensor) and result.requires_grad):
        return
    if guards.compiling():
        warn(kind, reason)
    elif (kind, reason) not in _warned and not torch.compiler.is_compiling():

        def hook(gradients: Any) -> None:
            warn(kind, reason)

        if result.grad_fn is not None:
            result.grad_fn.register_prehook(hook)


def replaced(what: str, code: Any, cure: str = "undo that") -> str:
    """`bindings.replaced`, in code that may be traced. Dynamo cannot look into every callable."""
    if guards.compiling():
        return f"{what} has been replaced; {cure}"
    return bindings.replaced(what, code, cure)


def hooked(what: str, module: nn.Module) -> str:
    """The reason for a module that has a hook or a `forward` of its own."""
    if has_global_hooks():
        return "a hook is registered for all modules; remove it"
    if not guards.forward_is_replaced(module) or "_hf_hook" in module.__dict__:
        return f"{what} has a hook; remove it"
    if wrapped(module) is not None:
        return "a part of the model is wrapped by torch.compile; patch with compile=True instead"
    return replaced(f"the forward of {what}", module.__dict__["forward"])


def unsupported(*tensors: Any) -> str:
    """The reason for values that `guards.plain_floats` refuses."""
    for tensor in tensors:
        if not guards.plain_floats(tensor):
            if type(tensor) in (Tensor, nn.Parameter):
                return "it got a tensor that is not fp16, bf16, fp32 or fp64; cast the model"
            return f"it got a {type(tensor).__name__}; the ops need ordinary tensors"
    return ""
