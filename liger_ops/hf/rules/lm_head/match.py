"""Follows the logits from the lm_head to `self.loss_function` in a model's `forward`."""

import ast
import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from ...engine.class_swap import stock_class
from ...engine.plan import Plan
from ...engine.source import Method, load, mentions, walk
from . import runtime

# The note that holds the lm_head which a model's plan fuses with the loss.
_FUSED_LM_HEAD = "fused lm_head"


class _Transform(NamedTuple):
    """An expression that `LazyLogits` support, and `helper(logits, *operands)` to replace it."""

    expression: ast.expr
    helper: Callable[..., Any]
    logits: ast.Name
    operands: tuple[ast.expr, ...] = ()


class LogitsPath(NamedTuple):
    """Every place in a method's syntax tree that makes or reads the logits."""

    lm_head_call: ast.Call
    # The test of the `if` under which the loss is computed.
    loss_condition: ast.expr
    transforms: list[_Transform]
    loss_call: ast.Call
    # The uses of the logits in `return` statements.
    returned: list[ast.Name]


def _tests_only_arguments(method: Method, test: ast.expr) -> bool:
    """Whether the test is like `labels is not None`, and so can be made before the lm_head runs."""
    match test:
        case ast.BoolOp(_, values):
            return all(_tests_only_arguments(method, value) for value in values)
        case ast.Compare(ast.Name(name), [ast.IsNot()], [ast.Constant(None)]):
            return name in method.parameters
    return False


def _as_transform(value: ast.expr, name: str) -> _Transform | None:
    """Recognises a scaling, a tanh or an upcast of the variable `name`."""
    match value:
        case ast.BinOp(ast.Name(used) as logits, ast.Mult() | ast.Div() as op, factor) if (
            used == name
        ):
            divides = ast.Constant(isinstance(op, ast.Div))
            return _Transform(value, runtime.scale_logits, logits, (factor, divides))
        case ast.BinOp(factor, ast.Mult(), ast.Name(used) as logits) if used == name:
            return _Transform(value, runtime.scale_logits, logits, (factor, ast.Constant(False)))
        case ast.Call(ast.Attribute(ast.Name("torch"), "tanh"), [ast.Name(used) as logits], []) if (
            used == name
        ):
            return _Transform(value, runtime.tanh_logits, logits)
        case ast.Call(ast.Attribute(ast.Name(used) as logits, "tanh"), [], []) if used == name:
            return _Transform(value, runtime.tanh_logits, logits)
        case ast.Call(ast.Attribute(ast.Name(used) as logits, "float"), [], []) if used == name:
            return _Transform(value, runtime.upcast_logits, logits)
    return None


def _returned_uses(method: Method, name: str) -> list[ast.Name]:
    """Where a `return` holds the variable itself, as a keyword argument or in a tuple or list."""
    return [
        node
        for result in method.nodes(ast.Return)
        for holder in walk(result)
        for node in (
            [holder.value] if isinstance(holder, ast.keyword) else getattr(holder, "elts", [])
        )
        if isinstance(node, ast.Name) and node.id == name
    ]


def find_logits_path(method: Method) -> LogitsPath | str:
    """The path, or the reason why the logits have to be built."""
    wanted = f"{method.self_name}.loss_function"
    calls = [call for call in method.nodes(ast.Call) if ast.unparse(call.func) == wanted]
    if len(calls) != 1:
        return "its forward does not call self.loss_function once"
    (loss_call,) = calls
    by_keyword = (keyword.value for keyword in loss_call.keywords if keyword.arg == "logits")
    logits = loss_call.args[0] if loss_call.args else next(by_keyword, None)
    if not isinstance(logits, ast.Name):
        return "it changes the logits on the way to the loss"
    name, body = logits.id, method.tree.body
    match next((s for s in body if mentions(s, name)), None):
        case ast.Assign([ast.Name()], ast.Call(_, [_], []) as lm_head_call):
            pass
        case _:
            return "its logits do not come straight from a linear layer"
    branch = next(s for s in body if loss_call in walk(s))
    if not (
        isinstance(branch, ast.If)
        and any(getattr(statement, "value", None) is loss_call for statement in branch.body)
        and _tests_only_arguments(method, branch.test)
    ):
        return "it is not clear beforehand whether it computes a loss"
    later = [value for value in method.values_assigned_to(name) if value is not lm_head_call]
    transforms = [found for value in later if (found := _as_transform(value, name))]
    returned = _returned_uses(method, name)
    understood = [logits, *(transform.logits for transform in transforms), *returned]
    if any(use not in understood for use in method.mentions(name, ast.Load)):
        return "its forward reads the logits for more than the loss"
    if len(method.mentions(name, ast.Store)) != len(transforms) + 1:
        return "it changes the logits on the way to the loss"
    return LogitsPath(lm_head_call, branch.test, transforms, loss_call, returned)


def _why_not_fused(plan: Plan, lm_head: Any) -> str | None:
    if not isinstance(lm_head, nn.Linear) or stock_class(lm_head).forward is not nn.Linear.forward:
        cls = type(lm_head)
        return f"its head is a {cls.__module__}.{cls.__name__}, not a plain nn.Linear"
    if runtime.shifts_labels(getattr(plan.module, "loss_function", None)) is None:
        return "it has a loss_function of its own"
    return None


def has_lm_head(plan: Plan) -> bool:
    """Whether the module is a language model that takes labels, fusable or not."""
    if not hasattr(plan.stock, "get_output_embeddings"):
        return False
    takes_labels = "labels" in inspect.signature(plan.stock.forward).parameters
    return takes_labels and plan.stock.get_output_embeddings(plan.module) is not None


def add_to(plan: Plan) -> None:
    method = plan.method("forward")
    path = find_logits_path(method) if method else plan.why_unreadable or "it has no forward"
    if method is None or isinstance(path, str):
        if has_lm_head(plan):
            plan.report_left("loss_head", str(path))
        return
    lm_head = method.resolve(path.lm_head_call.func)
    reason = _why_not_fused(plan, lm_head)
    if reason is not None:
        plan.report_left("loss_head", reason)
        return
    call = path.loss_call
    loss = method.call(runtime.call_loss_function, call.func, *call.args, keywords=call.keywords)
    method.replace(call, loss)
    if plan.options["keep_logits"]:
        plan.report_replaced("loss_head", "cross_entropy, on the logits that keep_logits asks for")
        return
    call = path.lm_head_call
    operands = (load(method.self_name), call.func, *call.args, copy.deepcopy(path.loss_condition))
    method.replace(call, method.call(runtime.call_lm_head, *operands))
    for each in path.transforms:
        method.replace(each.expression, method.call(each.helper, each.logits, *each.operands))
    for name in path.returned:
        method.replace(name, method.call(runtime.logits_to_return, name))
    plan.notes[_FUSED_LM_HEAD] = lm_head
    detail = "fused_linear_cross_entropy in training mode"
    if not runtime.hooks_only_place_weights(lm_head):
        detail += ", once the hooks on the head are removed"
    plan.report_replaced("loss_head", detail)


def fused_lm_head(plan: Plan) -> nn.Module | None:
    """The lm_head that this model's plan fuses with the loss, if any."""
    return plan.notes.get(_FUSED_LM_HEAD)


def add_to_lm_head(plan: Plan) -> None:
    """Plans the lm_head's own part, which is to run the loss inside its `forward`."""
    plan.add_members(runtime.TAKES_LOSS, partial(runtime.lm_head_members, plan.stock))
