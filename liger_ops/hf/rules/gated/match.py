"""Finds `activation(gate) * up` in a module's code, wherever gate and up come from."""

import ast
import inspect
from functools import partial
from typing import Any

import torch
from torch import nn

from torch_library_defs.core.torch_internals import own_buffers, own_modules, own_parameters

from ...engine import bindings, guards, probe
from ...engine.class_swap import EDITABLE
from ...engine.plan import Plan
from ...engine.source import Method
from .runtime import ACTIVATIONS, ActivationForm, gated_product


def describe(activation: Any) -> ActivationForm | None:
    """A form with no kind. None if it has state, or code that cannot be checked in each call."""
    probed, code = activation, bindings.reach(activation)
    settings: guards.Settings | None = () if code.is_pure else None
    if isinstance(activation, nn.Module):
        holds_state = any(own(activation) for own in (own_modules, own_parameters, own_buffers))
        if holds_state or getattr(activation, "inplace", False):
            return None
        probed = type(activation)
        settings = probe.settings_of(activation, probed, code)
    # Running a method could change the object that it is bound to.
    if settings is None or inspect.ismethod(activation):
        return None
    return ActivationForm(None, probed, code.key, settings)


def _recognise(activation: Any) -> ActivationForm | None:
    form, function = describe(activation), activation
    if form is None:
        return None
    if isinstance(activation, nn.Module):
        function = partial(type(activation).forward, activation)
    with probe.probing():
        # Large inputs expose a clamp.
        inputs = [probe.sample(2, 3, 16, dtype=torch.float64) * size for size in (2, 30, 1e4)]
        for kind, ours in ACTIVATIONS.items():
            if all(probe.agree(function, ours, x, tolerance=1e-8) for x in inputs):
                return form._replace(kind=kind)
    return None


def _activation_call(method: Method, factor: ast.expr) -> ast.Call | None:
    """The call `f(x)` that the factor is, or that it holds as a variable with no other use."""
    if isinstance(factor, ast.Name) and len(method.mentions(factor.id)) == 2:
        values = method.values_assigned_to(factor.id)
        factor = values[0] if values and factor.id not in method.parameters else factor
    match factor:
        case ast.Call(function, [argument], []) if not isinstance(argument, ast.Starred):
            return factor if callable(method.resolve(function)) else None
    return None


def _rewrite(plan: Plan, method: Method) -> None:
    for product in method.nodes(ast.BinOp):
        if not isinstance(product.op, ast.Mult):
            continue
        for factor, up in ((product.left, product.right), (product.right, product.left)):
            call = _activation_call(method, factor)
            if call is None or isinstance(up, ast.Constant):
                continue
            activation = method.resolve(call.func)
            form = plan.probe_once(_recognise, activation)
            if form is None:
                if "act" in ast.unparse(call.func):
                    name = getattr(activation, "__name__", type(activation).__name__)
                    plan.report_left("gated", f"its activation, {name}, is not SiLU or GELU")
                continue
            (gate,) = call.args
            if call is not factor:  # The variable now holds the gate before its activation.
                method.replace(call, gate)
                gate = factor
            operands = [ast.keyword("gate", gate), ast.keyword("up", up)]
            if up is not product.right:  # They must be evaluated in the order of the source.
                operands.reverse()
            keywords = [ast.keyword("activation", call.func), *operands]
            fused = method.call(gated_product, method.constant(form), keywords=keywords)
            method.replace(product, fused)
            plan.report_replaced("gated", "swiglu" if form.kind == "silu" else "geglu")
            break


def add_to(plan: Plan) -> None:
    if any(kind == "experts" and is_replaced for kind, is_replaced, _ in plan.findings):
        return
    for name in EDITABLE:
        method = plan.method(name)
        if method is not None and (name == "forward" or getattr(plan.module, "has_gate", True)):
            _rewrite(plan, method)
    parts = {*own_modules(plan.module), *own_parameters(plan.module)}
    looks_gated = not parts.isdisjoint(("gate_proj", "gate_up_proj"))
    if looks_gated and all(finding.kind != "gated" for finding in plan.findings):
        plan.report_left(
            "gated", plan.why_unreadable or "it does not compute activation(gate) * up"
        )
