"""What runs in place of the `forward` of peft's wrapper round a weight of a layer's experts.

peft adds the adapter to the whole weight in each call. The op takes the two factors as they are.
There is one wrapper for each weight, one inside the other, and the outermost does the work of all.
"""

from typing import Any

import torch
from torch import Tensor, nn

from torch_library_defs.core.torch_internals import own_modules

from ...engine import bindings, fallback, guards
from ...engine.class_swap import member
from ...engine.recomputation import counts_as_hooked
from ..experts import runtime as experts
from .layers import active_names

# The member of a wrapper's edits that holds the key of the bindings that its code had when probed.
CODE = "_liger_lora_on_experts"
_UNFUSED = "the experts under an adapter do not run moe_experts; patch with experts=True"
# peft's own way goes through these, and ours does not.
_BYPASSED = (("_activate_lora", guards.INHERITED), ("get_delta_weight", guards.INHERITED))


def _wrappers_and_experts(outermost: nn.Module) -> tuple[list[Any], Any]:
    wrappers, layer = [], outermost
    while member(layer, CODE) is not None:
        wrappers.append(layer)
        layer = own_modules(layer)["base_layer"]
    return wrappers, layer


def _active(wrapper: Any) -> list[str]:
    return active_names(wrapper, own_modules(wrapper)["lora_A"])


def _must_be_called(module: nn.Module) -> bool:
    """Unless it offloads, the hook of a `device_map` only moves the inputs to the weights."""
    offloads = getattr(module.__dict__.get("_hf_hook"), "offload", False)
    return counts_as_hooked(module, offloads or not guards.only_hooked_by(module, ()))


def why_merged(wrappers: list[Any], module: nn.Module, form: experts.ExpertsForm) -> str:
    """What keeps the outermost wrapper from doing the work of all that is inside it."""
    for inner in (*wrappers[1:], module):
        if _must_be_called(inner):
            return "the experts under an adapter have a hook or a wrapper; shard whole layers"
    for wrapper in wrappers:
        if wrapper.parameter_name not in (form.names.gate_up, form.names.down):
            return "an adapter is on a bias of the experts; adapt their weights only"
        if guards.changed_setting(wrapper, _BYPASSED):
            return "an adapter has a method of its own; undo that"
    return ""


def _joined(factors: list[tuple[Tensor, Tensor, float]]) -> tuple[Tensor, Tensor, float]:
    """Several adapters are one of a higher rank."""
    if len(factors) == 1:
        return factors[0]
    left = torch.cat([left * scale for left, _, scale in factors], 2)
    return left, torch.cat([right for _, right, _ in factors], 1), 1.0


def _adapter_operands(wrappers: list[Any], form: experts.ExpertsForm) -> dict[str, Any] | str:
    by_weight: dict[str, list[Any]] = {form.names.gate_up: [], form.names.down: []}
    for wrapper in wrappers:
        if wrapper.disable_adapters and wrapper.merged:
            return "an adapter is both merged and disabled; unmerge it"
        for adapter in _active(wrapper):
            by_weight[wrapper.parameter_name].append(wrapper.get_delta_factors(adapter))
    found: dict[str, Any] = {}
    for name, factors in zip(("gate_up", "down"), by_weight.values(), strict=True):
        for left, right, scale in factors:
            if isinstance(scale, Tensor):
                return "an adapter's scaling is a tensor; pass lora=False"
            if reason := fallback.unsupported(left, right):
                return reason
        if factors:
            # Their product has the shape of the weight as it is stored.
            left, right, scale = _joined(factors)
            a, b = (left.mT, right.mT) if form.transposed else (right, left)
            found |= {f"{name}_lora_a": a, f"{name}_lora_b": b, f"{name}_lora_scale": scale}
    return found


def _call_op(wrappers: list[Any], module: Any, args: Any, kwargs: Any) -> Tensor | str:
    """The result, or the reason why peft has to find it."""
    fused = member(module, experts.FORM)
    if fused is None:
        return _UNFUSED
    form, stock = fused
    if reason := why_merged(wrappers, module, form):
        return reason
    for wrapper in wrappers:
        if reason := bindings.changed(member(wrapper, CODE)):
            return reason
    operands = experts.operands(form, module, stock, args, kwargs)
    if isinstance(operands, str):
        return operands
    if operands["x"].device != operands["down"].device:
        return "the experts are on another device than their input; move their whole layer"
    adapters = _adapter_operands(wrappers, form)
    return adapters if isinstance(adapters, str) else experts.run(form, **operands, **adapters)


def members(stock: Any, code: str) -> dict[str, Any]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        wrappers, module = _wrappers_and_experts(self)
        if not any(_active(wrapper) for wrapper in wrappers):
            return stock.forward(self, *args, **kwargs)
        found = _call_op(wrappers, module, args, kwargs)
        if isinstance(found, Tensor):
            return found
        result = stock.forward(self, *args, **kwargs)
        fallback.warn_if_trained(result, "lora", found)
        return result

    return {"forward": forward, CODE: code}
