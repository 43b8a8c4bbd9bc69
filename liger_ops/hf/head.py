"""Finds the way from a loss head to `self.loss_function`, and sends unbuilt logits along it."""

import ast
import copy
import inspect
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from .classes import stock_class
from .plan import Plan
from .source import Method, assigned_name, mentions
from .unbuilt import (
    MARK,
    head_members,
    loss,
    multiplied,
    only_places_weights,
    project,
    returned,
    shifts_labels,
    squashed,
    widened,
)


def _tests_only_arguments(method: Method, test: ast.expr) -> bool:
    """Whether it is `labels is not None` or the like, which can be asked earlier."""
    match test:
        case ast.BoolOp(_, values):
            return all(_tests_only_arguments(method, value) for value in values)
        case ast.Compare(ast.Name(name), [ast.IsNot()], [ast.Constant(None)]):
            return name in method.parameters
    return False


def _step(statement: ast.Assign, name: str) -> tuple[Any, ...] | None:
    """For `logits = f(logits)` with an f that unbuilt logits support: its helper and arguments."""
    match statement.value:
        case ast.BinOp(ast.Name(used) as logits, ast.Mult() | ast.Div() as op, factor) if (
            used == name
        ):
            return multiplied, logits, factor, ast.Constant(isinstance(op, ast.Div))
        case ast.BinOp(factor, ast.Mult(), ast.Name(used) as logits) if used == name:
            return multiplied, logits, factor, ast.Constant(False)
        case ast.Call(ast.Attribute(ast.Name("torch"), "tanh"), [ast.Name(used) as logits], []) if (
            used == name
        ):
            return squashed, logits
        case ast.Call(
            ast.Attribute(ast.Name(used) as logits, "tanh" | "float" as call), [], []
        ) if used == name:
            return squashed if call == "tanh" else widened, logits
    return None


class Route(NamedTuple):
    """The way from the head to the loss, in a method's syntax tree."""

    projection: ast.Call
    condition: ast.expr
    steps: list[tuple[ast.expr, tuple[Any, ...]]]
    loss_call: ast.Call
    in_results: list[ast.Name]


def find_route(method: Method) -> Route | str:
    """The route, or why there is none."""
    wanted = f"{method.self_name}.loss_function"
    calls = [call for call in method.nodes(ast.Call) if ast.unparse(call.func) == wanted]
    if len(calls) != 1:
        return "its forward does not call self.loss_function once"
    (call,) = calls
    given = call.args[:1] or [keyword.value for keyword in call.keywords if keyword.arg == "logits"]
    if not given or not isinstance(given[0], ast.Name):
        return "it changes the logits on the way to the loss"
    name, body = given[0].id, method.tree.body
    start = next((s for s in body if mentions(s, name)), None)
    match start:
        case ast.Assign([ast.Name()], ast.Call(_, [_], []) as projection):
            pass
        case _:
            return "its logits do not come straight from a linear layer"
    branch = next(s for s in body if call in ast.walk(s))
    if not (
        isinstance(branch, ast.If)
        and any(getattr(statement, "value", None) is call for statement in branch.body)
        and _tests_only_arguments(method, branch.test)
    ):
        return "it is not clear beforehand whether it computes a loss"
    later = [s for s in method.nodes(ast.Assign) if assigned_name(s) == name and s is not start]
    steps = [(s.value, step) for s in later if (step := _step(s, name))]
    in_results = [
        node
        for result in method.nodes(ast.Return)
        for holder in ast.walk(result)
        for node in (
            [holder.value] if isinstance(holder, ast.keyword) else getattr(holder, "elts", [])
        )
        if isinstance(node, ast.Name) and node.id == name
    ]
    understood = [given[0], *(step[1] for _, step in steps), *in_results]
    if any(use not in understood for use in mentions(method.tree, name, ast.Load)):
        return "its forward reads the logits for more than the loss"
    if len(mentions(method.tree, name, ast.Store)) != len(steps) + 1:
        return "it changes the logits on the way to the loss"
    return Route(projection, branch.test, steps, call, in_results)


def _objection(plan: Plan, head: Any) -> str | None:
    if not isinstance(head, nn.Linear) or stock_class(head).forward is not nn.Linear.forward:
        return f"its head is a {type(head).__module__}.{type(head).__name__}, not a plain nn.Linear"
    if shifts_labels(getattr(plan.module, "loss_function", None)) is None:
        return "it has a loss_function of its own"
    return None


def has_language_head(plan: Plan) -> bool:
    if not hasattr(plan.stock, "get_output_embeddings"):
        return False
    takes_labels = "labels" in inspect.signature(plan.stock.forward).parameters
    return takes_labels and plan.stock.get_output_embeddings(plan.module) is not None


def add_to(plan: Plan) -> None:
    method = plan.method("forward")
    route = (plan.unreadable or "it has no forward") if method is None else find_route(method)
    if method is None or isinstance(route, str):
        if has_language_head(plan):
            plan.left("loss_head", str(route))
        return
    head = method.resolve(route.projection.func)
    objection = _objection(plan, head)
    if objection is not None:
        plan.left("loss_head", objection)
        return
    call = route.loss_call
    method.replace(call, method.call(loss, call.func, *call.args, keywords=call.keywords))
    if plan.options["keep_logits"]:
        plan.replaced("loss_head", "cross_entropy, on the logits that keep_logits asks for")
        return
    model = ast.Name(method.self_name, ast.Load())
    operands = (
        model,
        route.projection.func,
        *route.projection.args,
        copy.deepcopy(route.condition),
    )
    method.replace(route.projection, method.call(project, *operands))
    for value, step in route.steps:
        method.replace(value, method.call(*step))
    for name in route.in_results:
        method.replace(name, method.call(returned, name))
    plan.head = head
    hooked = "" if only_places_weights(head) else ", once the hooks on the head are removed"
    plan.replaced("loss_head", f"fused_linear_cross_entropy in training mode{hooked}")


def make_head(plan: Plan) -> None:
    plan.add_members(MARK, partial(head_members, plan.stock))
