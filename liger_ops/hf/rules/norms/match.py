"""Recognises norm modules by probing them, and finds the residual sums that feed an RMS norm."""

import ast
import inspect
from collections.abc import Hashable
from functools import partial
from types import FunctionType
from typing import Any

from torch import nn

from torch_library_defs.core.torch_internals import own_buffers, own_modules

from ...engine import bindings, overwrites, probe
from ...engine.class_swap import stock_class
from ...engine.plan import Plan
from ...engine.source import Method, load
from ...engine.weights import full_shape, own_weights
from .direct import find_direct_form
from .form import NormForm
from .probe import Subject, find_form
from .runtime import add_then_norm, call_norm, direct_members, norm_members

# The width of the probe's input for a norm that has no shape of its own.
_DEFAULT_WIDTH = 24
# The variable that carries a fused norm's result from the sum to where the norm was called.
_NORMED = "_liger_normed"
# A probe runs the code. With no attribute that may be eps, it is tried only if it has one of these.
_REDUCTIONS = ("mean", "sum", "var", "var_mean", "norm", "vector_norm", "layer_norm", "rms_norm")

# Norms with equal code, shapes and settings share a probe.
_forms: dict[Hashable, NormForm | None] = {}


def _inputs(stock: Any) -> tuple[str, ...]:
    _, *parameters = inspect.signature(stock.forward).parameters.values()
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)


def _may_be_norm(code: bindings.Reach) -> bool:
    return not (code.words.isdisjoint(_REDUCTIONS) or code.may_communicate)


def _op_name(form: NormForm) -> str:
    return "layer_norm" if form.is_layer_norm else "gated_rms_norm" if form.gate else "rms_norm"


def _subject(module: nn.Module) -> Subject | None:
    weights = own_weights(module)
    shapes = {full_shape(module, name, tensor) for name, tensor in weights.items()}
    if len(weights) > 2 or len(shapes) > 1 or any(len(s) != 1 or s == (0,) for s in shapes):
        return None
    stock = stock_class(module)
    inputs = _inputs(stock)
    if len(inputs) > 2:
        return None
    attributes = probe.own_attributes(module)
    strings = [x for x in (*attributes.values(), *vars(stock).values()) if isinstance(x, str)]
    code = bindings.reach(stock, keys=strings)
    buffers = own_buffers(module)
    if buffers and not code.words.isdisjoint((*buffers, "buffers", "named_buffers")):
        return None
    settings = probe.settings_of(module, stock, code, *weights)
    may_be_norm = _may_be_norm(code)
    if settings is None or (len(inputs) > 1 and not may_be_norm):
        return None
    unchecked = probe.unchecked(module, code, settings, *weights)
    shape = next(iter(shapes), vars(module).get("normalized_shape"))
    width = shape[-1] if isinstance(shape, tuple) else _DEFAULT_WIDTH
    return Subject(inputs, (*weights,), width, settings, code.key, may_be_norm and not unchecked)


def _recognise(module: Any) -> NormForm | None:
    is_leaf = isinstance(module, nn.Module) and not own_modules(module)
    subject = _subject(module) if is_leaf else None
    if subject is None:
        return None
    key = (stock_class(module), subject)
    if key not in _forms:
        _forms[key] = find_form(module, subject)
    return _forms[key]


def is_rms_norm(module: Any) -> bool:
    form = _recognise(module)
    return form is not None and form.is_plain_rms_norm


class _Calling(nn.Module):
    """Lets a function be probed as a module is."""

    def __init__(self, function: FunctionType) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Any) -> Any:
        return self.function(x)


def _recognise_function(function: FunctionType) -> NormForm | None:
    code = bindings.reach(function)
    if not (code.is_pure and _may_be_norm(code)):
        return None
    form = find_form(_Calling(function), Subject(("x",), (), _DEFAULT_WIDTH, (), code.key, True))
    return None if form is None or form.channels_first else form


def _function_form(plan: Plan, function: Any) -> NormForm | None:
    is_function = isinstance(function, FunctionType)
    return plan.probe_once(_recognise_function, function) if is_function else None


def _calls_norm(plan: Plan, method: Method, call: ast.Call) -> bool:
    called = method.resolve(call.func)
    if isinstance(called, nn.Module):
        return bool(_recognise(called) or find_direct_form(called))
    return isinstance(call.func, ast.Name) and _function_form(plan, called) is not None


def _replace_functions(plan: Plan, method: Method) -> None:
    """Edits the calls of a global function that is a norm with no weight."""
    for call in method.nodes(ast.Call):
        match call:
            case ast.Call(ast.Name(name), [x], []) if not isinstance(x, ast.Starred):
                function = method.resolve(call.func)
                if form := _function_form(plan, function):
                    probed = method.constant(form), method.constant(function)
                    method.replace(call, method.call(call_norm, *probed, call.func, *call.args))
                    plan.report_replaced("norms", f"{_op_name(form)} for {name}")


def _first_call(value: ast.expr) -> ast.Call | None:
    """The call that is made first in an expression such as `x + self.mlp(self.norm(x))`."""
    match value:
        case ast.BinOp(ast.Name() | ast.Constant(), _, right):
            return _first_call(right)
        case ast.BinOp(left):
            return _first_call(left)
        case ast.Call(_, [ast.Name()], []):
            return value
        case ast.Call(function, [first, *_]) if "(" not in ast.unparse(function):
            return _first_call(first)
    return None


def _norm_call_after(method: Method, total: str, following: list[ast.stmt]) -> ast.Call | None:
    """The call `self.norm(total)`, if only statements like `alias = total` run before it."""
    aliases = {total}
    for statement in following:
        match statement:
            case ast.Assign([ast.Name(alias)], ast.Name(source)) if source in aliases:
                aliases.add(alias)
                continue
            case ast.Assign([ast.Name()], value) | ast.Return(ast.expr() as value):
                call: Any = _first_call(value)
                if call and call.args[0].id in aliases and is_rms_norm(method.resolve(call.func)):
                    return call
        break
    return None


def _fuse_residual_sums(plan: Plan, method: Method) -> None:
    """Turns `total = a + b` and the `self.norm(total)` after it into one `add_then_norm`."""
    for block in method.blocks():
        for index, statement in enumerate(block):
            match statement:
                case ast.Assign([ast.Name(total) as target], ast.BinOp(first, ast.Add(), second)):
                    call = _norm_call_after(method, total, block[index + 1 :])
                    if call is None:
                        continue
                    results = ast.Tuple([ast.Name(_NORMED, ast.Store()), target], ast.Store())
                    method.replace(target, results)
                    method.replace(call, load(_NORMED))
                    fused = method.call(add_then_norm, call.func, first, second)
                    method.replace(statement.value, fused)
                    plan.report_replaced(
                        "norms", f"fused_add_rms_norm for {ast.unparse(call.func)}"
                    )


def add_to(plan: Plan) -> None:
    form = _recognise(plan.module)
    if form is not None:
        plan.add_members(form, partial(norm_members, plan.stock, form))
        plan.absorb()
        plan.report_replaced("norms", _op_name(form))
    elif direct := find_direct_form(plan.module):
        plan.add_members(direct, partial(direct_members, plan.stock, direct))
        plan.report_replaced("norms", direct.op)
    elif plan.stock.__name__.endswith(("Norm", "NormGated")):
        reason = "it is not rms_norm, layer_norm or group_norm"
        if bindings.is_liger_kernel(plan.stock):
            reason = bindings.replaced("it", plan.stock)
        elif len(_inputs(plan.stock)) > 1:
            reason = "it takes a second input, and is not gated_rms_norm"
        plan.report_left("norms", bindings.reach(plan.stock).changed_torch or reason)
    elif method := plan.method("forward"):
        overwrites.protect(method, partial(_calls_norm, plan, method))
        _fuse_residual_sums(plan, method)
        _replace_functions(plan, method)
