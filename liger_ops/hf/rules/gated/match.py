"""Finds `activation(gate) * up` in a module's code, wherever gate and up come from."""

import ast
from functools import partial
from typing import Any

from torch import nn

from torch_library_defs.core.torch_internals import own_modules, own_parameters

from ...engine import bindings, overwrites
from ...engine.class_swap import EDITABLE, stock_class
from ...engine.plan import Plan
from ...engine.source import Method, load, mentions
from . import fragments, projection
from .probe import recognise
from .runtime import (
    RELU_SQUARED,
    ActivationForm,
    activate_alone,
    gated_product,
    relu_squared_members,
    run_fragment,
)

# The variable that says whether a branch has had to apply the activation early.
_IS_ACTIVE = "_liger_is_active"


def _assignments(method: Method, name: str) -> list[tuple[ast.Assign, ast.expr]]:
    """Each statement `name = value` or `name, other = value, other_value`, with that value."""
    found = []
    for statement in (each for each in method.nodes(ast.Assign) if len(each.targets) == 1):
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                pairs = list(zip(targets, values, strict=True))
            case _:
                pairs = [(statement.targets[0], statement.value)]
        found += [(statement, x) for to, x in pairs if isinstance(to, ast.Name) and to.id == name]
    return found


def _is_switched_off(method: Method, test: ast.expr) -> bool:
    match test:
        case ast.Compare(ast.Attribute(owner) as setting, [ast.IsNot()], [ast.Constant(None)]):
            return method.resolve(owner) is method.module and method.resolve(setting) is None
    return False


def _idle_branch(method: Method, assignment: ast.stmt, factor: ast.Name) -> ast.If | None:
    """An `if self.limit is not None` that is not taken, and has the variable's other uses."""
    block = next(block for block in method.blocks() if assignment in block)
    match block[block.index(assignment) + 1 :]:
        case [ast.If(test, _, []) as branch, last, *_] if factor in mentions(last, factor.id):
            is_alone = len(method.mentions(factor.id)) == 2 + len(mentions(branch, factor.id))
            return branch if is_alone and _is_switched_off(method, test) else None
    return None


def _activation_call(method: Method, factor: ast.expr) -> tuple[ast.Call | None, ast.If | None]:
    """The call `f(x)` that the factor is or holds, and a branch that has its only other uses."""
    branch = None
    if isinstance(factor, ast.Name) and factor.id not in method.parameters:
        assignment, value = next(iter(_assignments(method, factor.id)), (None, factor))
        if assignment is not None and len(method.mentions(factor.id)) > 2:
            branch = _idle_branch(method, assignment, factor)
            value = value if branch else factor
        factor = value
    match factor:
        case ast.Call(function, [argument], []) if not isinstance(argument, ast.Starred):
            return (factor, branch) if callable(method.resolve(function)) else (None, None)
    return None, None


def _activate_in(method: Method, branch: ast.If, gate: str, activation: ast.expr) -> None:
    def assignment(name: str, value: ast.expr) -> ast.stmt:
        return ast.Assign([ast.Name(name, ast.Store())], value)

    first, activated = branch.body[0], method.call(activate_alone, activation, load(gate))
    method.insert_before(branch, assignment(_IS_ACTIVE, ast.Constant(False)))
    method.insert_before(first, assignment(gate, activated))
    method.insert_before(first, assignment(_IS_ACTIVE, ast.Constant(True)))


def _relu_squared_form(plan: Plan, module: Any) -> ActivationForm | None:
    """The form of a module that computes `relu(x) ** 2` and nothing else."""
    if not isinstance(module, nn.Module) or own_modules(module) or own_parameters(module):
        return None
    code = bindings.reach(stock_class(module))
    if code.words.isdisjoint(fragments.RELU_WORDS) or code.may_communicate:
        return None
    form = plan.probe_once(recognise, module)
    return form if form is not None and form.kind == RELU_SQUARED else None


def _rewrite_product(plan: Plan, method: Method, product: ast.BinOp, factor: Any, up: Any) -> bool:
    call, branch = _activation_call(method, factor)
    if call is None or isinstance(up, ast.Constant):
        return False
    activation, spelling = method.resolve(call.func), ast.unparse(call.func)
    if _relu_squared_form(plan, activation):  # The activation's own `forward` is replaced.
        plan.report_replaced("gated", f"relu_squared for {spelling}")
        return True
    form = plan.probe_once(recognise, activation)
    if form is None or form.kind == RELU_SQUARED:
        # `_looks_gated` reports other spellings in an MLP. Elsewhere, strict calls pass them.
        is_plain = call is factor or (not branch and call in method.values_assigned_to(factor.id))
        if "act" in spelling and is_plain:
            name = getattr(activation, "__name__", type(activation).__name__)
            plan.report_left("gated", f"its activation, {name}, is not SiLU or GELU")
        return False
    # Elsewhere a sigmoid often gives one weight to a whole row, which the op does not take.
    if form.kind == "sigmoid" and not (_looks_gated(plan) or "act" in spelling):
        return False
    (stock_gate,) = call.args
    overwrites.protect(method, lambda each: each is call)
    # Autograd would catch an edit of what an op saves, but not one that comes before the op.
    if call.args[0] is stock_gate and branch is None:
        overwrites.protect_until(method, stock_gate, product)
    (gate,) = call.args
    if call is not factor:  # The variable now holds the gate before its activation.
        method.replace(call, gate)
        gate = factor
    operands = [ast.keyword("gate", gate), ast.keyword("up", up)]
    if up is not product.right:  # They must be evaluated in the order of the source.
        operands.reverse()
    keywords = [ast.keyword("activation", call.func), *operands]
    fused: ast.expr = method.call(gated_product, method.constant(form), keywords=keywords)
    if branch is not None:
        _activate_in(method, branch, factor.id, call.func)
        fused = ast.IfExp(
            load(_IS_ACTIVE), ast.BinOp(product.left, product.op, product.right), fused
        )
    method.replace(product, fused)
    plan.report_replaced("gated", {"silu": "swiglu", "sigmoid": "glu"}.get(form.kind, "geglu"))
    return True


def _products(method: Method) -> list[ast.BinOp]:
    return [node for node in method.nodes(ast.BinOp) if isinstance(node.op, ast.Mult)]


def _rewrite(plan: Plan, method: Method) -> None:
    def runs_relu_squared(call: ast.Call) -> bool:
        is_fragment = method.constant_of(call.func) is run_fragment
        return is_fragment or _relu_squared_form(plan, method.resolve(call.func)) is not None

    fragments.rewrite_relu_squared(plan, method)
    overwrites.protect(method, runs_relu_squared)
    fragments.rewrite_clamped_gates(plan, method)
    for product in _products(method):
        if not _rewrite_product(plan, method, product, product.left, product.right):
            _rewrite_product(plan, method, product, product.right, product.left)
    plan.last_edits.append(partial(projection.edit, plan, method))


def _looks_gated(plan: Plan) -> bool:
    parts = {*own_modules(plan.module), *own_parameters(plan.module)}
    if "gate_up_proj" in parts or {"gate_proj", "up_proj"} <= parts:
        return True
    # On its own, a `gate_proj` may also give the logits of a softmax or of a router.
    method = plan.method("forward") if "gate_proj" in parts else None
    return "gate_proj" in parts and (method is None or bool(_products(method)))


def add_to(plan: Plan) -> None:
    if plan.is_absorbed:
        return
    if form := _relu_squared_form(plan, plan.module):
        plan.add_members(form, partial(relu_squared_members, plan.stock, form))
        plan.report_replaced("gated", RELU_SQUARED)
        return
    for name in EDITABLE:
        method = plan.method(name)
        if method is not None and (name == "forward" or getattr(plan.module, "has_gate", True)):
            _rewrite(plan, method)
    if _looks_gated(plan) and all(finding.kind != "gated" for finding in plan.findings):
        plan.report_left(
            "gated", plan.why_unreadable or "it does not compute activation(gate) * up"
        )
