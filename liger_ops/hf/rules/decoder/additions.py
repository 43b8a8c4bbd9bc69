"""Decides whether code that a user has added to a decoder can do without the padding.

A probe sees one short batch take one path. That is enough for straight-line code, but not for code
that picks positions, keeps what it sees, or could mix tokens in a branch that was not taken.
"""

import dis
import inspect
from logging import Logger
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_library_defs.core.torch_internals import unwrapped

from ...engine import bindings, probe
from ...engine.class_swap import stock_class

_TORCH_WORDS = frozenset({*dir(torch), *dir(F), *dir(Tensor)})
# Whichever way these are called, each token's result depends on that token alone.
_TOKENWISE_WORDS = frozenset(
    {
        *("torch", "nn", "functional", "dtype", "device", "to", "type_as", "float", "half"),
        *("bfloat16", "float16", "float32", "clone", "detach", "contiguous", "Tensor", "weight"),
        *("linear", "T", "t", "dropout", "relu", "gelu", "silu", "tanh", "sigmoid", "clamp"),
        *("exp", "abs", "add", "mul", "no_grad", "is_grad_enabled", "autocast"),
    }
)
_POSITION_WORDS = frozenset({"slice", "narrow", "split", "tensor_split", "__setitem__"})


def _steps(function: FunctionType) -> list[dis.Instruction]:
    codes = bindings.nested_code(function.__code__)
    return [step for code in codes for step in dis.get_instructions(code)]


def _slices(step: dis.Instruction) -> bool:
    constants = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return "SLICE" in step.opname or any(isinstance(value, slice) for value in constants)


def _is_opaque(value: Any) -> bool:
    """Whether it can change without `probe.switches` noticing. A model's config is trusted."""
    is_plain = bindings.is_immutable(value) or isinstance(value, Tensor) or callable(value)
    return not (is_plain or hasattr(value, "model_type"))


def _why_needs_padding(module: nn.Module) -> str | None:
    cls, attributes = stock_class(module), probe.own_attributes(module)
    code = bindings.reach(cls, *filter(callable, attributes.values()), numbers=False)
    steps = [step for function in code.foreign_functions for step in _steps(function)]
    words = {step.argval for step in steps if step.opcode in dis.hasname}
    if code.stores or any(step.opname == "STORE_SUBSCR" for step in steps):
        return "stores values"
    opaque = [value for name, value in attributes.items() if name in words and _is_opaque(value)]
    if not all(isinstance(value, Logger) for value in (*code.state, *opaque)):
        return "reads an object that may hold values for each position"
    if any(map(_slices, steps)) or words & _POSITION_WORDS:
        return "slices its tensors"
    calls = {word for word in words & _TORCH_WORDS - _TOKENWISE_WORDS if not hasattr(module, word)}
    if calls and any(step.opcode in dis.hasjrel for step in steps):
        return f"has branches, and may mix tokens by {min(calls)}"
    return None


def why_padding_stays(decoder: nn.Module) -> str | None:
    """Names an added module that may need it. The decoder's own file is left to the probe."""
    home = bindings.module_of(inspect.unwrap(stock_class(decoder).forward))
    for name, child in decoder.named_children():
        # Rotary tables and embeddings are made before the padding is removed.
        if "rotary" in name or any(isinstance(x, nn.Embedding) for x in (child, *child.children())):
            continue
        for module in map(unwrapped, child.modules()):
            cls = stock_class(module)
            is_added = bindings.is_foreign(cls) and cls.__module__ != home
            if is_added and (reason := _why_needs_padding(module)):
                return f"a {cls.__name__} in it {reason}"
    return None
