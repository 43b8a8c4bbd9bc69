"""What runs in place of the `forward` of one of peft's LoRA layers.

A layer is read afresh in each call, so scaling, active adapters, merging and the like are peft's.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_library_defs.core.precision import autocasting
from torch_library_defs.core.torch_internals import own_modules, wrapped
from torch_library_defs.lora.linear import project
from torch_library_defs.lora.projection import Projection, with_dropout

from ...engine import bindings, fallback, guards

# The member of a layer's edits that holds the key of the bindings that its code had when probed.
CODE = "_liger_lora"
_WRAPPED = "an adapter is wrapped on its own; wrap whole layers, or pass lora=False"


class Adapter(NamedTuple):
    projection: Projection
    dropout: float


def _runs_forward_of(module: Any, cls: type[nn.Module]) -> bool:
    """A child would be a parametrisation, which may change each time that it is read."""
    return type(module).forward is cls.forward and not own_modules(module)


def _why_called(part: nn.Module, cls: type[nn.Module]) -> str:
    """Why a part of an adapter has to be called, rather than taken for a `cls`."""
    if not _runs_forward_of(part, cls):
        if wrapped(part) is not None:
            return _WRAPPED
        return f"an adapter has a {type(part).__name__} that is no plain {cls.__name__}; undo that"
    if guards.can_bypass(part):
        return ""
    if guards.only_hooked_by(part, guards.PLACING_HOOKS):
        return "an adapter's weights are in place only while it is called; pass lora=False"
    return fallback.hooked("an adapter", part)


def _adapter(layer: Any, name: str) -> Adapter | str:
    parts = own_modules(layer)
    down, up, dropout = parts["lora_A"][name], parts["lora_B"][name], parts["lora_dropout"][name]
    if name in layer.lora_variant:
        return "an adapter is a variant of LoRA, such as DoRA; pass lora=False"
    drops = not isinstance(dropout, nn.Identity)
    reason = _why_called(down, nn.Linear) or _why_called(up, nn.Linear)
    if reason := reason or _why_called(dropout, nn.Dropout if drops else nn.Identity):
        return reason
    if down.bias is not None or up.bias is not None:
        return "an adapter has a bias; do without lora_bias, or pass lora=False"
    if drops and dropout.inplace:
        return "an adapter's dropout works in place; undo that"
    scale = layer.scaling[name]
    if isinstance(scale, Tensor):
        return "an adapter's scaling is a tensor; pass lora=False"
    probability = dropout.p if drops and dropout.training else 0.0
    return Adapter(Projection(down.weight, up.weight, scale), probability)


def active_names(module: Any, adapters: Any) -> list[str]:
    """The adapters that one of peft's layers applies beside its base layer."""
    if module.disable_adapters or module.merged:
        return []
    return [name for name in module.active_adapters if name in adapters]


def active_adapters(layer: Any) -> list[Adapter] | str:
    """Those that a call adds to the base layer's result, or the reason why peft has to add them."""
    adapters: list[Adapter] = []
    for name in active_names(layer, own_modules(layer)["lora_A"]):
        adapter = _adapter(layer, name)
        if isinstance(adapter, str):
            return adapter
        adapters.append(adapter)
    return adapters


def adapters_for(layer: Any, code: str, x: Any) -> list[Adapter] | str:
    """`active_adapters`, with the checks that hold only during a call, when FSDP has gathered."""
    adapters = bindings.changed(code) or active_adapters(layer)
    if isinstance(adapters, str):
        return adapters
    for projection, _ in adapters:
        if x is None or not guards.plain_floats(x, projection.lora_a, projection.lora_b):
            return fallback.unsupported(x, projection.lora_a, projection.lora_b)
        if not guards.compiling() and x.is_inference() and torch.is_grad_enabled():
            return "a layer's input was made in inference mode, and cannot be saved; clone it"
    return adapters


def with_weight(layer: Any, adapter: Adapter, x: Tensor) -> Adapter | None:
    """The adapter with the base layer's weight, if the op may take over that product."""
    base = own_modules(layer)["base_layer"]
    if not (_runs_forward_of(base, nn.Linear) and guards.can_bypass(base)):
        return None
    weight, bias = base.weight, base.bias
    if not guards.plain_floats(weight, bias) or not (weight.dtype == x.dtype or autocasting(x)):
        return None
    a, b, scale, *_ = adapter.projection
    return Adapter(Projection(a, b, scale, weight, bias), adapter.dropout)


def for_op(adapter: Adapter, x: Tensor, base: Tensor | None = None) -> Projection:
    """Draws the dropout's mask. x gives the number of tokens."""
    projection = adapter.projection if base is None else adapter.projection._replace(base=base)
    return with_dropout(projection, x, projection.lora_a.shape[-1], adapter.dropout)


def with_base(layer: Any, adapter: Adapter, x: Tensor) -> Projection:
    """A base layer that is quantised, hooked or of another kind is called for its result."""
    fused = with_weight(layer, adapter, x)
    return for_op(adapter, x, layer.base_layer(x)) if fused is None else for_op(fused, x)


def members(stock: Any, code: str, warns: bool) -> dict[str, Any]:
    """The members of a layer's edits. One that the report has as left does not warn."""

    def forward(self: nn.Module, x: Any, *args: Any, **kwargs: Any) -> Any:
        adapters = adapters_for(self, code, x)
        if adapters and (args or kwargs):
            adapters = "a layer is given more than its input, such as adapter_names; do without"
        if isinstance(adapters, str) or not adapters:
            result = stock.forward(self, x, *args, **kwargs)
            if warns and isinstance(adapters, str):
                fallback.warn_if_trained(result, "lora", adapters)
            return result
        (result,) = project(x, [with_base(self, adapters[0], x)])
        for adapter in adapters[1:]:
            (result,) = project(x, [for_op(adapter, x, result)])
        return result

    return {"forward": forward, CODE: code}
