"""Finds the modules that hold a layer's experts in stacked weights, as transformers' do."""

import inspect
from collections.abc import Iterator
from functools import partial
from types import FunctionType
from typing import Any

from torch import nn

from torch_library_defs.core.checks import FLOATS
from torch_library_defs.core.torch_internals import own_modules

from ...engine import bindings, probe
from ...engine.class_swap import hiding_forward, stock_class, wrappers
from ...engine.plan import Plan
from ...engine.weights import full_shape, own_weights
from ..gated.probe import describe
from .probe import Layout, Subject, recognise
from .runtime import FORM, ExpertsForm, Names, members

# transformers' own ways to run experts. Any other has been chosen for a reason, and stays.
_IMPLEMENTATIONS = (None, "eager", "grouped_mm", "batched_mm", "auto")
# Expert parallelism changes these, and each call checks the first for itself.
_NOT_SETTINGS = ("num_experts", "_is_expert_parallel", "config")


def _shapes(module: nn.Module) -> dict[str, Any]:
    return {name: full_shape(module, name, x) for name, x in own_weights(module).items()}


def holds_experts(module: nn.Module) -> bool:
    shapes = _shapes(module)
    return len(shapes.get("down_proj", ())) == 3 and any("up_proj" in name for name in shapes)


def _layouts(first: Any, second: Any, gated: bool) -> Iterator[Layout]:
    """The ways to read the two shapes. Only a probe can tell some of them apart."""
    for transposed, order in ((False, 1), (True, -1)):
        hidden, inner = second[1:][::order]
        if tuple(first) == (second[0], *(inner * (1 + gated), hidden)[::order]):
            yield Layout(transposed, gated, second[0], hidden, inner)


def _registry(stock: Any) -> Any:
    """The `ExpertsInterface` in which the class's forward looks for its implementation, if any."""
    for function in wrappers(stock.forward):
        if isinstance(function, FunctionType):
            for value in inspect.getclosurevars(function).nonlocals.values():
                if hasattr(value, "get_interface"):
                    return value
    return None


def _form(plan: Plan, module: Any) -> ExpertsForm | str:
    stock, shapes = stock_class(module), _shapes(module)
    parameters = tuple(inspect.signature(stock.forward).parameters)[1:]
    if len(parameters) != 3 or bindings.is_liger_kernel(stock.forward):
        return "its forward does not take tokens, their experts and their weights"
    first = "gate_up_proj" if "gate_up_proj" in shapes else "up_proj"
    biases = [name if name in shapes else None for name in (f"{first}_bias", "down_proj_bias")]
    names = Names(first, "down_proj", *biases)
    is_plain = all(weight.dtype in FLOATS for weight in own_weights(module).values())
    if shapes.keys() != set(filter(None, names)) or not is_plain:
        return "it has weights that the op does not take, as quantised experts do"

    functions: dict[str | None, Any] = {None: None}
    if (registry := _registry(stock)) is not None:
        chosen = module.config._experts_implementation
        if chosen not in _IMPLEMENTATIONS:
            return f"its implementation, {chosen}, is not one of transformers' plain ones"
        offered = (name for name in _IMPLEMENTATIONS if name in (None, "eager", *registry))
        functions = {name: registry.get(name) for name in (chosen, *offered)}
    apply_gate = getattr(stock, "_apply_gate", None)
    code = bindings.reach(stock, apply_gate, *functions.values())
    read = {n: x for n, x in probe.own_attributes(module).items() if n in code.words - {"forward"}}
    held = {name: x for name, x in {**read, **own_modules(module)}.items() if callable(x)}
    parts = {name: describe(part) for name, part in held.items()}
    settings = probe.settings_of(module, stock, code, *_NOT_SETTINGS, *shapes, *held)
    checked = {*dict(settings or ()), *_NOT_SETTINGS, *shapes, *held}
    if settings is None or None in parts.values() or not checked.issuperset(read):
        return "it holds modules or runs code with state of their own"

    if code.may_communicate:
        return "its own code may communicate with other ranks"

    described = tuple(
        (name, stock_class(part), probe.own_attributes(part))
        if isinstance(part, nn.Module)
        else (name, part, None)
        for name, part in held.items()
    )
    layouts = tuple(_layouts(shapes[first], shapes["down_proj"], first == "gate_up_proj"))
    subject = Subject(names, layouts, settings, described, tuple(functions), code.key)
    found = plan.probe_once(recognise, stock, subject)
    if found is None:
        return "its experts are not MLPs of a form that moe_experts has"
    return ExpertsForm(
        *(names, found.transposed, found.gate, parameters),
        lookup=None if registry is None else registry.get,
        implementations=tuple((name, functions[name]) for name in found.implementations),
        code=code.key,
        apply_gate=apply_gate,
        settings=settings,
        parts=tuple((name, form) for name, form in parts.items() if form is not None),
    )


def form_below(plan: Plan, module: nn.Module) -> ExpertsForm | None:
    """The form that a module below the plan's has, or will get from a plan of its own."""
    is_ours = stock_class(module).__module__.startswith("liger_ops.")
    if is_ours or not holds_experts(module) or hiding_forward(module):
        return None
    form = _form(plan, module)
    return None if isinstance(form, str) else form


def add_to(plan: Plan) -> None:
    if not holds_experts(plan.module):
        return
    form = _form(plan, plan.module)
    if isinstance(form, str):
        plan.report_left("experts", form)
        return
    plan.add_members((FORM, form), partial(members, plan.stock, form))
    plan.absorb()
    plan.report_replaced("experts", "moe_experts")
