"""Finds activations that a method spells out: `relu(x) ** 2`, and a clamped gate.

Code that may be one is lifted into a function of its own, a fragment. That is probed, and it runs
when the op cannot.
"""

import ast
import copy
from collections.abc import Hashable
from types import FunctionType
from typing import Any

from torch import nn

from ...engine import bindings
from ...engine.plan import Plan
from ...engine.source import Method, load, walk
from .probe import describe, find_clamp, is_relu_squared
from .runtime import FragmentForm, run_fragment

# A probe runs the code, so it is tried only on code that has one of these words.
RELU_WORDS = ("relu", "clamp", "clamp_min", "maximum")
_GATE_WORDS = ("sigmoid",)
# A fragment's parameter, and the variable that carries its result.
_INPUT, _RESULT = "_liger_input", "_liger_gated"

# Equal code gives one function, so that modules which are alike share their edits.
_functions: dict[Hashable, FunctionType] = {}


def _variables(method: Method, roots: list[Any], context: type[ast.expr_context]) -> set[str]:
    code = method.function.__code__
    own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars} - {method.self_name}
    names = (node for root in roots for node in walk(root) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, context)} & own


def _function(method: Method, body: list[ast.stmt], parameter: str) -> FunctionType:
    tree: Any = ast.parse(f"def fragment({method.self_name}, {parameter}): pass")
    tree.body[0].body = body
    key = (method.function, ast.dump(tree))
    if key not in _functions:
        filename, made = method.function.__code__.co_filename, dict[str, Any]()
        code = compile(ast.fix_missing_locations(tree), filename, "exec", dont_inherit=True)
        exec(code, method.function.__globals__, made)
        _functions[key] = made["fragment"]
    return _functions[key]


def _lift(
    method: Method, statements: list[ast.stmt], value: ast.expr, operand: ast.expr
) -> FragmentForm | None:
    """The code as a function of its operand, if each call can check all else that it reads."""
    parameter = operand.id if isinstance(operand, ast.Name) else _INPUT
    body = copy.deepcopy([*statements, ast.Return(value)], {id(operand): load(parameter)})
    stored = _variables(method, body, ast.Store)
    others = _variables(method, body, ast.Load) - stored - {parameter}
    if others or parameter in (*stored, method.self_name):
        return None
    settings, parts = {}, {}
    for node in (node for statement in body for node in walk(statement)):
        match node:
            case ast.Attribute(ast.Name(method.self_name), name):
                found = getattr(method.module, name, None)
                if bindings.is_immutable(found) and name != "training":
                    settings[name] = found
                elif callable(found) and (part := describe(found)):
                    parts[name] = part
                else:
                    return None
    function = _function(method, body, parameter)
    code = bindings.reach(function)
    if not code.is_pure or code.may_communicate:
        return None
    return FragmentForm(function, code.key, (*settings.items(),), (*parts.items(),))


def _has_word(form: FragmentForm, words: tuple[str, ...]) -> bool:
    code = bindings.reach(form.function, *(part.probed for _, part in form.parts))
    return not code.words.isdisjoint(words)


def _call(method: Method, form: FragmentForm, operand: ast.expr) -> ast.Call:
    return method.call(run_fragment, method.constant(form), load(method.self_name), operand)


def _operand(method: Method, node: ast.expr) -> ast.expr | None:
    """`x`, in `f(x)`, `f(x, 2)`, `x.f()`, `x.f(2)` and `x ** 2`."""
    match node:
        case ast.BinOp(x, ast.Pow(), ast.Constant()):
            return x
        case ast.Call(ast.Attribute(x), [] | [ast.Constant()], []):
            return x
        case ast.Call(function, [x] | [x, ast.Constant()], []) if not isinstance(x, ast.Starred):
            return x if callable(method.resolve(function)) else None
    return None


def rewrite_relu_squared(plan: Plan, method: Method) -> None:
    for node in method.nodes(ast.expr):
        inner = _operand(method, node)
        called = method.resolve(node.func) if isinstance(node, ast.Call) else None
        # A module that does it all has its own `forward` replaced.
        if inner is None or isinstance(called, nn.Module):
            continue
        is_square = isinstance(node, ast.BinOp) or ast.unparse(node.func).endswith(
            ("square", "pow")
        )
        operand = _operand(method, inner) if is_square else inner
        if operand is None or not (is_square or isinstance(called, FunctionType)):
            continue
        form = _lift(method, [], node, operand)
        if form and _has_word(form, RELU_WORDS) and is_relu_squared(form, plan.module):
            method.replace(node, _call(method, form, operand))
            plan.report_replaced("gated", "relu_squared")


def _leading_up_to(method: Method, earlier: list[ast.stmt], value: ast.expr) -> list[Any]:
    """The last assignments, back to where all that the value reads comes from one variable."""
    needed = _variables(method, [value], ast.Load)
    for count, statement in enumerate(reversed(earlier), 1):
        stored = _variables(method, [statement], ast.Store)
        if not isinstance(statement, ast.Assign) or needed.isdisjoint(stored):
            break
        needed = needed - stored | _variables(method, [statement], ast.Load)
        if len(needed) == 1:
            return earlier[-count:]
    return []


def _is_all_that_reads(method: Method, statements: list[ast.stmt], value: ast.expr) -> bool:
    """Whether nothing else in the method reads a variable that the statements assign."""
    inside = [node for root in (*statements, value) for node in walk(root)]
    names = _variables(method, statements, ast.Store)
    return all(read in inside for name in names for read in method.mentions(name, ast.Load))


def _rewrite_clamped_gate(method: Method, earlier: list[ast.stmt], product: ast.BinOp) -> bool:
    statements = _leading_up_to(method, earlier, product)
    if not statements or not _is_all_that_reads(method, statements, product):
        return False
    nodes = walk(statements[0].value)
    calls = (n for n in nodes if isinstance(n, ast.Call))
    projections = (call for call in calls if isinstance(method.resolve(call.func), nn.Module))
    variables = (n for n in nodes if isinstance(n, ast.Name) and _variables(method, [n], ast.Load))
    operand = next(projections, None) or next(variables, None)
    form = operand and _lift(method, statements, product, operand)
    if not (operand and form and _has_word(form, _GATE_WORDS)):
        return False
    leaves = [n for root in (*statements, product) for n in walk(root)]
    numbers = [n.value for n in leaves if isinstance(n, ast.Constant)]
    numbers += [method.resolve(n) for n in leaves if isinstance(n, (ast.Name, ast.Attribute))]
    clamp = find_clamp(form, method.module, numbers)
    if clamp is None:
        return False
    fused = _call(method, form._replace(clamp=clamp), operand)
    method.replace(product, load(_RESULT))
    method.replace(statements[0], ast.Assign([ast.Name(_RESULT, ast.Store())], fused))
    for statement in statements[1:]:
        method.replace(statement, ast.Pass())
    return True


def rewrite_clamped_gates(plan: Plan, method: Method) -> None:
    for block in method.blocks():
        for index, statement in enumerate(block):
            nodes = walk(statement) if isinstance(statement, (ast.Assign, ast.Return)) else []
            if any(isinstance(node, (ast.Lambda, ast.comprehension)) for node in nodes):
                continue
            products = (n for n in nodes if isinstance(n, ast.BinOp) and isinstance(n.op, ast.Mult))
            if any(_rewrite_clamped_gate(method, block[:index], product) for product in products):
                plan.report_replaced("gated", "clamped_swiglu")
