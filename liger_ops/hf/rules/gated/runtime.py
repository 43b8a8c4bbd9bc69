"""What an edited method calls in place of `activation(gate) * up`."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from liger_ops import functional
from torch_library_defs.core.torch_internals import traces_checkpoint

from ...engine import bindings, fallback, guards
from ...engine.recomputation import counts_as_hooked

# SiLU, and GELU under each value of its `approximate` argument.
ACTIVATIONS: dict[str, Any] = {
    "silu": F.silu,
    "tanh": partial(F.gelu, approximate="tanh"),
    "none": F.gelu,
}


class ActivationForm(NamedTuple):
    # A key of `ACTIVATIONS`, or None for one that was probed as a part of a larger whole.
    kind: Any
    # The class of the module that was probed, or the function itself.
    probed: Any
    # The key of the bindings that its code had then.
    code: str
    settings: guards.Settings


def why_called(form: ActivationForm, activation: Any) -> str:
    """Why an op cannot stand in for the activation."""
    is_module = isinstance(activation, nn.Module)
    if (type(activation) if is_module else activation) is not form.probed:
        return "an activation has been replaced; call patch again"
    # An activation has no weights, so a hook that would place them has nothing to do.
    if is_module and counts_as_hooked(
        activation, not guards.only_hooked_by(activation, guards.PLACING_HOOKS)
    ):
        return fallback.hooked("an activation", activation)
    return guards.changed_setting(activation, form.settings) or bindings.changed(form.code)


def why_not(form: ActivationForm, activation: Any, gate: Any, up: Any) -> str:
    if reason := why_called(form, activation):
        return reason
    if not (guards.plain_floats(gate, up) or guards.sharded_alike((gate, up), (), 0)):
        return fallback.unsupported(gate, up)
    if gate.shape != up.shape:
        return "the two factors differ in shape; pass gated=False"
    return ""


def gated_product(form: ActivationForm, *, activation: Any, gate: Any, up: Any) -> Any:
    if reason := why_not(form, activation, gate, up):
        fallback.warn("gated", reason)
        return activation(gate) * up
    if not guards.compiling():
        if form.kind == "silu":
            return functional.swiglu(gate, up)
        return functional.geglu(gate, up, form.kind)

    def product(gate: Tensor, up: Tensor) -> Tensor:
        return ACTIVATIONS[form.kind](gate) * up

    # The checkpoint makes backward recompute the product rather than save it. Inductor does that
    # within its backward kernel, whereas the op would need a pass of its own. Inside another
    # checkpoint, torch 2.11 would save this one's inputs.
    if torch.is_grad_enabled() and not traces_checkpoint():
        return checkpoint(product, gate, up, use_reentrant=False)
    return product(gate, up)
