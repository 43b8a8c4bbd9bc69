"""What an edited method calls in place of `activation(gate) * up`."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from liger_ops import functional

from ...engine import guards

# SiLU, and GELU under each value of its `approximate` argument.
ACTIVATIONS: dict[str, Any] = {
    "silu": F.silu,
    "tanh": partial(F.gelu, approximate="tanh"),
    "none": F.gelu,
}


class ActivationForm(NamedTuple):
    # A key of `ACTIVATIONS`.
    kind: Any
    # The class of the module that was probed, or the function itself.
    probed: Any
    settings: guards.Settings


def gated_product(form: ActivationForm, *, activation: Any, gate: Any, up: Any) -> Any:
    if isinstance(activation, nn.Module):
        as_probed = type(activation) is form.probed and guards.can_bypass(activation)
        as_probed = as_probed and guards.settings_unchanged(activation, form.settings)
    else:
        as_probed = activation is form.probed
    supported = guards.plain_floats(gate, up) or guards.sharded_alike((gate, up), (), 0)
    if not (as_probed and supported and gate.shape == up.shape):
        return activation(gate) * up
    if not guards.compiling():
        if form.kind == "silu":
            return functional.swiglu(gate, up)
        return functional.geglu(gate, up, form.kind)

    def product(gate: Tensor, up: Tensor) -> Tensor:
        return ACTIVATIONS[form.kind](gate) * up

    # The checkpoint makes backward recompute the product rather than save it. Inductor does that
    # within its backward kernel, whereas the op would need a pass of its own.
    if torch.is_grad_enabled():
        return checkpoint(product, gate, up, use_reentrant=False)
    return product(gate, up)
