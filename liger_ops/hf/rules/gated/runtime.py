"""What an edited method calls in place of an MLP's activation and its gate."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from liger_ops import functional
from torch_library_defs import gated, gated_linear
from torch_library_defs.core.precision import autocast, autocasting, product_dtype
from torch_library_defs.core.torch_internals import in_selective_checkpoint, traces_checkpoint

from ...engine import bindings, fallback, guards
from ...engine.class_swap import runs_as
from ...engine.recomputation import counts_as_hooked

# SiLU, the sigmoid, and GELU under each value of its `approximate` argument.
ACTIVATIONS: dict[str, Any] = {
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": partial(F.gelu, approximate="tanh"),
    "none": F.gelu,
}
RELU_SQUARED = "relu_squared"


class ActivationForm(NamedTuple):
    # A key of `ACTIVATIONS`, `RELU_SQUARED`, or None if it was probed as a part of a larger whole.
    kind: Any
    # The class of the module that was probed, or the function itself.
    probed: Any
    # The key of the bindings that its code had then.
    code: str
    settings: guards.Settings


class FragmentForm(NamedTuple):
    """Some of a method's code, as `function(module, x)`, and what that computes."""

    function: Callable[[Any, Any], Any]
    code: str
    # The attributes of the module that it reads, and the activations among them that it calls.
    settings: guards.Settings
    parts: tuple[tuple[str, ActivationForm], ...]
    # The arguments of `clamped_swiglu` after the first. None stands for `relu_squared`.
    clamp: tuple[float, float | None, float, bool] | None = None


def why_called(form: ActivationForm, activation: Any) -> str:
    """Why an op cannot stand in for the activation."""
    is_module = isinstance(activation, nn.Module)
    if not (runs_as(activation, form.probed) if is_module else activation is form.probed):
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


def _recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """What compiled code runs in place of an op."""
    # The checkpoint makes backward recompute the result rather than save it. Inductor does that
    # within its backward kernel, whereas the op would need a pass of its own. Inside another
    # checkpoint, torch 2.11 would save this one's inputs.
    if torch.is_grad_enabled() and not traces_checkpoint():
        return checkpoint(function, *inputs, use_reentrant=False)
    return function(*inputs)


def gated_product(form: ActivationForm, *, activation: Any, gate: Any, up: Any) -> Any:
    if reason := why_not(form, activation, gate, up):
        fallback.warn("gated", reason)
        return activation(gate) * up
    if not guards.compiling():
        if form.kind == "silu":
            return functional.swiglu(gate, up)
        if form.kind == "sigmoid":
            return functional.glu(gate, up)
        return functional.geglu(gate, up, form.kind)

    def product(gate: Tensor, up: Tensor) -> Tensor:
        return ACTIVATIONS[form.kind](gate) * up

    return _recomputed(product, gate, up)


def _trained_weights(layer: Any, code: str, gate: Any, up: Any) -> tuple[Any, Any] | None:
    """The layer's weight and bias, if it would save its input and an op may do its work."""
    if type(layer) is not nn.Linear or not (code and guards.can_bypass(layer)):
        return None
    weight, bias = layer.weight, layer.bias
    if not (guards.plain_floats(gate, up, weight, bias) and weight.requires_grad):
        return None
    if weight.layout is not torch.strided or weight.dim() != 2 or bindings.changed(code):
        return None
    dtype, (outputs, width) = gate.dtype, weight.shape
    if bias is not None and (bias.shape != (outputs,) or product_dtype(bias) is not dtype):
        return None
    fits = gate.shape[-1:] == (width,) and up.dtype is dtype and product_dtype(weight) is dtype
    return (weight, bias) if fits else None


def projected_product(
    form: ActivationForm, code: str, layer: Any, *, activation: Any, gate: Any, up: Any
) -> Any:
    """`layer(activation(gate) * up)`. `code` is the key of nn.Linear's bindings, or empty."""
    # Inductor recomputes the product by itself, and a selective checkpoint's policy names the
    # layer's own product.
    if not guards.compiling() and torch.is_grad_enabled() and form.kind in gated.ACTIVATIONS:
        weights = _trained_weights(layer, code, gate, up)
        if weights and not (why_not(form, activation, gate, up) or in_selective_checkpoint()):
            operands = gate, up, *map(autocast, weights)
            if form.kind == "silu":
                return gated_linear.swiglu_linear(*operands)
            return gated_linear.geglu_linear(*operands, form.kind)
    product = gated_product(form, activation=activation, gate=gate, up=up)
    del gate, up  # They live no longer than in the stock code.
    return layer(product)


def activate_alone(activation: Any, gate: Any) -> Any:
    """For a branch between the activation and the product, which was not taken at the patch."""
    fallback.warn("gated", "an MLP now changes its activation's result; call patch again")
    return activation(gate)


def _why_unsupported(x: Any, unsplit_dims: int) -> str:
    is_supported = guards.plain_floats(x) or guards.sharded_alike((x,), (), unsplit_dims)
    return "" if is_supported else fallback.unsupported(x)


def _relu_squared(x: Tensor) -> Tensor:
    if guards.compiling():
        return _recomputed(lambda x: F.relu(x).square(), x)
    # A GPU's autocast squares in fp32. That matters for fp16, where a square soon overflows.
    is_upcast = x.dtype is torch.float16 and x.device.type != "cpu" and autocasting(x)
    return functional.relu_squared(x.float() if is_upcast else x)


def relu_squared_members(stock: Any, form: ActivationForm) -> dict[str, Any]:
    """The members of the edits of a module that computes `relu(x) ** 2`."""

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        reason = "an activation has more than one plain argument; pass gated=False"
        if len(args) == 1 and not kwargs:
            reason = guards.changed_setting(self, form.settings) or bindings.changed(form.code)
            reason = reason or _why_unsupported(args[0], 0)
        if not reason:
            return _relu_squared(args[0])
        fallback.warn("gated", reason)
        return stock.forward(self, *args, **kwargs)

    return {"forward": forward}


def run_fragment(form: FragmentForm, module: nn.Module, x: Any) -> Any:
    reason = guards.changed_setting(module, form.settings) or bindings.changed(form.code)
    for name, part in form.parts:
        reason = reason or why_called(part, getattr(module, name))
    if reason := reason or _why_unsupported(x, 0 if form.clamp is None else 1):
        fallback.warn("gated", reason)
        return form.function(module, x)
    if form.clamp is None:
        return _relu_squared(x)
    if guards.compiling():
        return _recomputed(lambda x: form.function(module, x), x)
    return functional.clamped_swiglu(x, *form.clamp)
