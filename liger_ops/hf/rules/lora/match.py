"""Finds peft's LoRA layers, and the methods that call several of them on one input."""

from functools import partial
from typing import Any

from torch import nn

from torch_library_defs.core.sharded import is_sharded
from torch_library_defs.core.torch_internals import own_modules, own_parameter, unwrapped

from ...engine import bindings, guards
from ...engine.class_swap import stock_class
from ...engine.plan import Plan
from ..experts import match as experts_rule
from . import call_sites, layers, on_experts
from .probe import adapts_a_parameter, has_adapters, recognise

# For each class that computes LoRA, the key of the bindings that its code had when it was probed.
_recognised: dict[type, str] = {}


def _code_or_reason(plan: Plan) -> tuple[str, str]:
    code = _recognised.get(plan.stock)
    if code is None or bindings.first_change(code):
        found = recognise(plan.module, plan.stock)
        if isinstance(found, str):
            return "", found
        code = _recognised[plan.stock] = found.key
    return code, ""


def _why_not_linear(layer: nn.Module) -> str:
    factors = [unwrapped(factor) for factor in own_modules(layer)["lora_A"].children()]
    if factors and all(isinstance(factor, nn.Linear) for factor in factors):
        return ""
    return "its adapters are not those of a linear layer"


def _detail(layer: Any) -> str:
    base = unwrapped(layer.base_layer)
    weight = own_parameter(base, "weight")
    if stock_class(base).forward is not nn.Linear.forward:
        return f"lora_linear, beside the product of its {type(base).__name__}"
    if not (guards.plain_floats(weight) or is_sharded(weight)):
        return f"lora_linear, beside the product of its {type(weight).__name__}"
    return "lora_linear"


def _add_to_parameter_wrapper(plan: Plan) -> None:
    wrappers, base = [], plan.module
    while adapts_a_parameter(base):
        wrappers.append(base)
        base = own_modules(base)["base_layer"]
    code, reason = "", "it adapts a parameter of a module that does not run moe_experts"
    if form := plan.options["experts"] and experts_rule.form_below(plan, base):
        reason = on_experts.why_merged(wrappers, base, form).partition(";")[0]
    if not reason:
        code, reason = _code_or_reason(plan)
    if code:
        plan.add_members((on_experts.CODE, code), partial(on_experts.members, plan.stock, code))
        plan.report_replaced("lora", "moe_experts")
    else:
        plan.report_left("lora", reason)


def add_to(plan: Plan, is_reported: bool = True) -> None:
    """A layer that is not reported warns of all that keeps the op from running."""
    if not has_adapters(plan.module):
        plan.last_edits.append(partial(call_sites.edit, plan))
        return
    if adapts_a_parameter(plan.module):
        _add_to_parameter_wrapper(plan)
        return
    code, reason = "", _why_not_linear(plan.module)
    if not reason:
        code, reason = _code_or_reason(plan)
    if code:
        # What holds today may not hold for the next active adapter, so the layer is edited anyway.
        adapters = layers.active_adapters(plan.module)
        reason = adapters if isinstance(adapters, str) else ""
        warns = not (reason and is_reported)
        plan.add_members(
            (layers.CODE, code, warns), partial(layers.members, plan.stock, code, warns)
        )
    if reason:
        plan.report_left("lora", reason.partition("; pass lora=False")[0])
    else:
        plan.report_replaced("lora", _detail(plan.module))
