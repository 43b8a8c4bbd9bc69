"""A shorter way from the dispatcher to the kernel, for plain tensors in eager mode.

The autograd kernel that `custom_op` generates re-reads the schema and goes round the dispatcher a
second time, which takes longer than everything else in a small call. This one runs the same
formula and the same kernel directly. Tracing, tensor subclasses and dispatch modes take the
generated one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey

from . import sharded

_BACKENDS = {
    "cpu": (DispatchKey.CPU, DispatchKey.AutogradCPU),
    "cuda": (DispatchKey.CUDA, DispatchKey.AutogradCUDA),
}


def function_applier(
    name: str, setup_context: Callable[..., None], formula: Callable[..., Any]
) -> Callable[..., Any]:
    """Returns `apply(*arguments, kernel)`, which records the call for autograd."""

    def forward(ctx: Any, *args: Any) -> Any:
        inputs = args[:-1]
        results = args[-1](*inputs)
        setup_context(ctx, inputs, results)
        return results

    # Formulas return one entry for each of ctx.needs_input_grad, which covers the kernel too.
    members = {"forward": staticmethod(forward), "backward": staticmethod(formula)}
    function = type(name, (torch.autograd.Function,), members)
    # Function.apply's Python half serves torch.func, whose calls never come this way.
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def install(library: torch.library.Library, op: Any) -> None:
    for device_type, (backend, autograd) in _BACKENDS.items():
        generated = torch.library.get_kernel(op.overload, autograd)
        kernel = _autograd_kernel(op, device_type, backend, generated)
        library.impl(op.name, torch._disable_dynamo(kernel), autograd.name, with_keyset=True)


def _autograd_kernel(op: Any, device_type: str, backend: Any, generated: Any) -> Any:
    bodies = op.bodies
    plain: dict[int, bool] = {}

    def kernel(keys: Any, *args: Any) -> Any:
        bits = keys.raw_repr()
        if bits not in plain:
            plain[bits] = (
                keys & torch._C._after_autograd_keyset
            ).highestPriorityTypeId() == backend
        if plain[bits]:
            body = bodies.get(device_type) or bodies[None]
            if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)):
                return body(*args)
            if op.apply is not None:
                return op.apply(*op.with_defaults(args), body)
        sharded.require_rules(op.public_name, args)
        return generated.call_boxed(keys, *args)

    return kernel
