"""Finds the `forward` that transformers' expert or tensor parallelism took from a layer's experts.

It gives the instance a wrapper that communicates, and then calls the method that the module had at
that time. Models are sharded as they are loaded, so that is before any patch.
"""

from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from .bindings import module_of

_PACKAGE = "transformers.distributed."


def _places(holder: Any) -> list[tuple[Any, str]]:
    if isinstance(holder, FunctionType):
        return [(cell, "cell_contents") for cell in holder.__closure__ or ()]
    return [(holder, name) for name in getattr(holder, "__dict__", ())]


def captured_forwards(module: nn.Module) -> Iterator[tuple[Any, str]]:
    """Each owner and attribute in which the wrapper keeps a method of the module."""
    # The wrappers of other modules pass DTensors on, which their rules were not made for.
    holders = [vars(module).get("forward")] if hasattr(module, "_apply_gate") else []
    for holder in holders:
        if isinstance(holder, (type, MethodType)) or not module_of(holder).startswith(_PACKAGE):
            continue
        for owner, name in _places(holder):
            value = getattr(owner, name)
            if isinstance(value, MethodType) and value.__self__ is module:
                yield owner, name
            elif not any(value is seen for seen in holders):
                holders.append(value)
