"""Finds the linear layer that takes a gated product, so that the product need not be saved."""

import ast
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from torch_library_defs.core.torch_internals import own_parameters, without_dispatch_modes

from ...engine import bindings, probe
from ...engine.plan import Plan
from ...engine.source import Method, assigned_name, load, mentions
from ..lora.probe import has_adapters
from .runtime import gated_product, projected_product


def is_projection(module: Any) -> bool:
    """peft can put adapters on a linear layer after the patch, or take them off."""
    return isinstance(module, nn.Linear) or has_adapters(module)


def _recognise(cls: type[nn.Linear]) -> str:
    """The key of the bindings of the class's code. Empty unless that is a plain linear map."""
    code = bindings.reach(cls)

    def stock(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        layer = object.__new__(cls)
        nn.Module.__init__(layer)
        own_parameters(layer).update(weight=weight, bias=bias)
        layer.out_features, layer.in_features = weight.shape
        return layer.forward(x)

    def ours(x: Tensor, weight: Tensor, bias: Any = 0) -> Tensor:
        return x @ weight.T + bias

    # One probe cannot speak for code that may read or store anything.
    if code.foreign:
        return ""
    with without_dispatch_modes(), probe.probing():
        inputs = probe.sample(2, 3, 6), probe.sample(5, 6), probe.sample(5)
        agrees = probe.agree(stock, ours, *inputs) and probe.agree(stock, ours, *inputs[:2])
    return code.key if agrees else ""


def _is_product(method: Method, node: Any) -> bool:
    return isinstance(node, ast.Call) and method.constant_of(node.func) is gated_product


def _operand(method: Method, node: Any) -> ast.expr | None:
    """`x`, for a call `self.projection(x)`."""
    match node:
        case ast.Call(ast.Attribute() as layer, [x], []) if is_projection(method.resolve(layer)):
            return x
    return None


def _is_last_use(method: Method, statement: ast.stmt, name: str) -> bool:
    """Whether nothing can read the variable's value after this statement."""
    if name in method.function.__code__.co_cellvars or method.nodes(ast.Try):
        return False
    ends = isinstance(statement, ast.Return) or assigned_name(statement) == name
    is_local = name in method.function.__code__.co_varnames
    return is_local and (ends or len(method.mentions(name)) == 2)


def edit(plan: Plan, method: Method) -> None:
    def projected(call: Any, product: Any) -> ast.Call:
        code = method.constant(plan.probe_once(_recognise, nn.Linear))
        return method.call(
            projected_product, *product.args, code, call.func, keywords=product.keywords
        )

    if not any(_is_product(method, call) for call in method.nodes(ast.Call)):
        return
    for call in method.nodes(ast.Call):
        if _is_product(method, product := _operand(method, call)):
            method.replace(call, projected(call, product))
    pairs: Any = [pair for block in method.blocks() for pair in pairwise(block)]
    for first, second in pairs:
        name = assigned_name(first)
        if not (name and _is_product(method, first.value) and _is_last_use(method, second, name)):
            continue
        call = second.value if isinstance(second, (ast.Assign, ast.Return)) else None
        if call and mentions(second, name, ast.Load) == [_operand(method, call)]:
            method.replace(first.value, projected(call, first.value))
            method.replace(call, load(name))
