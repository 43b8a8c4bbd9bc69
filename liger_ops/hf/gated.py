"""Finds `activation(gate) * up` in a module's code, wherever gate and up come from."""

import ast
import inspect
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .. import functional
from . import guards, probe
from .plan import Plan
from .source import Method, assigned_name, mentions

_ACTIVATIONS: dict[str, Any] = {
    "silu": F.silu,
    "tanh": partial(F.gelu, approximate="tanh"),
    "none": F.gelu,
}


class Activation(NamedTuple):
    kind: Any
    # The class of the module that was probed, or the function itself.
    probed: Any
    settings: probe.Settings


def _recognise(activation: Any) -> Activation | None:
    function, probed = activation, activation
    settings: probe.Settings = ()
    if isinstance(activation, nn.Module):
        holds_state = activation._modules or activation._parameters or activation._buffers
        if holds_state or getattr(activation, "inplace", False):
            return None
        function, probed = partial(type(activation).forward, activation), type(activation)
        settings = probe.settings(activation)
    elif inspect.ismethod(activation):  # a probe must not disturb the object behind it
        return None
    with probe.probing():
        inputs = [probe.sample(2, 3, 16, dtype=torch.float64) * size for size in (2, 30, 1e4)]
        for kind, ours in _ACTIVATIONS.items():
            if all(probe.agree(function, ours, x, tolerance=1e-8) for x in inputs):
                return Activation(kind, probed, settings)
    return None


def gated(form: Activation, *, activation: Any, gate: Any, up: Any) -> Any:
    if isinstance(activation, nn.Module):
        same = type(activation) is form.probed and guards.unobserved(activation)
        same = same and probe.still_has(activation, form.settings)
    else:
        same = activation is form.probed
    supported = guards.ordinary(gate, up) or guards.alike_sharded((gate, up), (), 0)
    if not (same and supported and gate.shape == up.shape):
        return activation(gate) * up
    if not guards.compiling():
        if form.kind == "silu":
            return functional.swiglu(gate, up)
        return functional.geglu(gate, up, form.kind)

    def product(gate: Tensor, up: Tensor) -> Tensor:
        return _ACTIVATIONS[form.kind](gate) * up

    # Backward recomputes the product rather than keep it. Inductor does that within its backward
    # kernel, where the op would need a pass of its own.
    if torch.is_grad_enabled():
        return checkpoint(product, gate, up, use_reentrant=False)
    return product(gate, up)


def _activation_call(method: Method, factor: ast.expr) -> ast.Call | None:
    """The factor if it is `f(x)`, or the `f(x)` that it names, if nothing else uses that name."""
    if isinstance(factor, ast.Name) and len(mentions(method.tree, factor.id)) == 2:
        named = [s.value for s in method.nodes(ast.Assign) if assigned_name(s) == factor.id]
        factor = named[0] if named and factor.id not in method.parameters else factor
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
            form = _recognise(activation)
            if form is None:
                if "act" in ast.unparse(call.func):
                    name = getattr(activation, "__name__", type(activation).__name__)
                    plan.left("gated", f"its activation, {name}, is not SiLU or GELU")
                continue
            if call is not factor:
                method.replace(call, call.args[0])
            gate = call.args[0] if call is factor else factor
            # In the order of the source, which is the order of evaluation.
            operands = [ast.keyword("gate", gate), ast.keyword("up", up)]
            keywords = [
                ast.keyword("activation", call.func),
                *operands[:: 1 if up is product.right else -1],
            ]
            method.replace(product, method.call(gated, method.constant(form), keywords=keywords))
            plan.replaced("gated", "swiglu" if form.kind == "silu" else "geglu")
            break


def add_to(plan: Plan) -> None:
    for name in ("forward", "_apply_gate"):
        method = plan.method(name)
        if method is not None and (name == "forward" or getattr(plan.module, "has_gate", True)):
            _rewrite(plan, method)
    parts = (*plan.module._modules, *plan.module._parameters)
    if {"gate_proj", "gate_up_proj"} & set(parts) and all(f[0] != "gated" for f in plan.findings):
        plan.left("gated", plan.unreadable or "it does not compute activation(gate) * up")
