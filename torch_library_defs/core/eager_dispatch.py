"""A shorter way from the dispatcher to the kernel, for plain tensors in eager mode.

The autograd kernel that `custom_op` generates re-reads the schema and goes through the dispatcher a
second time, which takes longer than everything else in a small call. This one runs the same
formula and the same kernel directly. Tracing, tensor subclasses and dispatch modes take the
generated one, and so does every call if torch lacks the internals that this one needs.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from . import sharded
from .signature import Signature
from .torch_internals import DISPATCHER, hidden_from_dynamo

# For each type of device, the names of its dispatch key and of its autograd key.
_KEYS = {"cpu": ("CPU", "AutogradCPU"), "cuda": ("CUDA", "AutogradCUDA")}


def _apply_then_finish(apply: Callable[..., Any], *args: Any) -> Any:
    """Runs the part that a kernel defers, once autograd has saved its tensors."""
    deferred: list[Callable[[], None]] = []
    results = apply(*args[:-1], partial(args[-1], deferred=deferred))
    with torch.no_grad():
        deferred.pop()()
    return results


class EagerShortcut:
    """Takes the place of one op's autograd kernels. `bodies` is the op's, and may still change."""

    def __init__(
        self,
        library: torch.library.Library,
        op: Signature,
        bodies: Mapping[str | None, Callable[..., Any]],
        defers: bool,
    ) -> None:
        self.op, self.bodies, self.defers = op, bodies, defers
        # `apply(*arguments, body)` runs the body and records the call for autograd.
        self.apply: Callable[..., Any] | None = None
        if DISPATCHER is not None:
            for device_type, (_, autograd_key) in _KEYS.items():
                library.impl(op.name, self._kernel(device_type), autograd_key, with_keyset=True)

    def register_autograd(
        self, formula: Callable[..., Any], setup_context: Callable[..., None]
    ) -> None:
        if DISPATCHER is None:
            return

        def forward(ctx: Any, *args: Any) -> Any:
            inputs, body = args[:-1], args[-1]
            results = body(*inputs)
            setup_context(ctx, inputs, results)
            return results

        # Formulas return one entry for each of ctx.needs_input_grad, which covers the body too.
        members = {"forward": staticmethod(forward), "backward": staticmethod(formula)}
        name = "Liger" + self.op.name.title().replace("_", "")
        apply = DISPATCHER.native_apply(type(name, (torch.autograd.Function,), members))
        self.apply = partial(_apply_then_finish, apply) if self.defers else apply

    def divert(self, applies: Callable[..., bool], instead: Callable[..., Any]) -> None:
        if (apply := self.apply) is None:
            return

        def diverted(*args: Any) -> Any:
            inputs = args[:-1]
            return instead(*inputs) if applies(*inputs) else apply(*args)

        self.apply = diverted

    def _kernel(self, device_type: str) -> Callable[..., Any]:
        assert DISPATCHER is not None
        op, bodies, (device_key, autograd_key) = self.op, self.bodies, _KEYS[device_type]
        generated = torch.library.get_kernel(op.overload, autograd_key)
        is_plain, any_requires_grad = DISPATCHER.leads_to(device_key), DISPATCHER.any_requires_grad

        def kernel(keys: Any, *args: Any) -> Any:
            if is_plain(keys):
                body = bodies.get(device_type) or bodies[None]
                if not (torch.is_grad_enabled() and any_requires_grad(*args)):
                    return body(*args)
                if self.apply is not None:
                    return self.apply(*op.with_defaults(args), body)
            sharded.require_rules(op.public_name, args)
            return generated.call_boxed(keys, *args)

        return hidden_from_dynamo(kernel)
