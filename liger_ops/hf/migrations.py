"""Brings a module that was pickled under an older transformers up to the installed one."""

import inspect

from torch import nn


def add_kernel_functions(module: nn.Module, stock: type[nn.Module]) -> None:
    """The `kernels` package makes these in `__init__`, and its wrapper of `forward` needs them."""
    forward = stock.forward
    while inspect.isfunction(forward):
        if forward.__globals__.get("__name__", "").startswith("kernels."):
            for function in inspect.getclosurevars(forward).nonlocals.get("decorator_args", ()):
                name = getattr(function, "__name__", None) or function.kernel_layer_name
                vars(module).setdefault("_kernel_funcs", {}).setdefault(name, type(function)())
        forward = getattr(forward, "__wrapped__", None)  # type: ignore[assignment]
