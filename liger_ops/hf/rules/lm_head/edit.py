"""Edits the operations on a path of the logits, so that they take a `LazyLogits` too."""

import ast
import copy
from collections.abc import Hashable
from typing import Any

from ...engine.source import Method, load
from . import conditions, lazy_logits, linear_maps, runtime, torch_loss
from .logits_path import Helper, LogitsPath
from .patterns import Head, makes_torch_loss, names_torch_loss

# Models that are edited alike share their edits, which takes the same copy of each helper.
_edited_helpers: dict[Hashable, Any] = {}


def head_expression(method: Method, head: Head) -> ast.expr:
    if head.callee is None:
        return method.call(linear_maps.Product, *copy.deepcopy(head.operands))
    return copy.deepcopy(head.callee)


def new_loss(method: Method, node: Any) -> ast.expr:
    """The expression, such that Dynamo can look into any `CrossEntropyLoss` that it makes."""
    if not makes_torch_loss(method, node):
        return node
    return method.call(torch_loss.make_loss, node.func, *node.args, keywords=node.keywords)


def _edit_transform(method: Method, node: ast.AST) -> None:
    def arithmetic(op: ast.operator, in_place: bool, *operands: ast.expr) -> ast.expr:
        constants = ast.Constant(type(op).__name__), ast.Constant(in_place)
        return method.call(lazy_logits.arithmetic, *constants, *operands)

    match node:
        case ast.BinOp(left, op, right):
            method.replace(node, arithmetic(op, False, left, right))
        case ast.AugAssign(ast.Name(name) as target, op, operand):
            method.replace(node, ast.Assign([target], arithmetic(op, True, load(name), operand)))
        case ast.Call(function, arguments):
            method.replace(node, method.call(lazy_logits.call_tanh, function, *arguments))


def _edit_losses(method: Method, calls: list[ast.Call], is_listed: bool) -> None:
    is_torch = [ast.Constant(names_torch_loss(method, call.func)) for call in calls]
    for call in calls:
        is_variable = isinstance(call.func, ast.Name)
        for node in (
            method.values_assigned_to(ast.unparse(call.func)) if is_variable else [call.func]
        ):
            method.replace(node, new_loss(method, node))
    for call, flag in zip(calls, is_torch, strict=True):
        operands = (ast.Constant(is_listed), flag, call.func, *call.args)
        method.replace(call, method.call(runtime.call_loss, *operands, keywords=call.keywords))


def _edit_helper(method: Method, call: ast.Call, helpers: list[Helper], is_listed: bool) -> None:
    inner = helpers[0].method
    _edit_operations(inner, [helper.path for helper in helpers], is_listed)
    key = inner.function, inner.key()
    if key not in _edited_helpers:
        _edited_helpers[key] = inner.build()
    functions = map(method.constant, (inner.function, _edited_helpers[key]))
    operands = (*functions, call.func, *call.args)
    method.replace(call, method.call(runtime.call_helper, *operands, keywords=call.keywords))


def _edit_operations(method: Method, paths: list[LogitsPath], is_listed: bool) -> None:
    """The paths of several heads may share nodes, each of which is edited once."""
    losses = dict.fromkeys(call for path in paths for call in path.loss_calls)
    _edit_losses(method, list(losses), is_listed)
    for node in dict.fromkeys(node for path in paths for node in path.transforms):
        _edit_transform(method, node)
    for call in dict.fromkeys(call for path in paths for call in path.helpers):
        helpers = [path.helpers[call] for path in paths if call in path.helpers]
        _edit_helper(method, call, helpers, is_listed)


def edit_model(
    method: Method, sites: list[tuple[LogitsPath, runtime.HeadSite]], skip_logits: ast.expr
) -> None:
    for node in dict.fromkeys(node for path, _ in sites for node in path.returned):
        method.replace(node, method.call(lazy_logits.logits_to_return, node))
    is_listed = any(site.is_listed for _, site in sites)
    _edit_operations(method, [path for path, _ in sites], is_listed)
    for path, site in sites:
        head: Any = path.head
        site = site._replace(is_only_head=len(sites) == 1)
        tests = (path.computes_loss, path.returns_logits, path.reads_logits)
        new = method.call(
            runtime.call_lm_head,
            *(load(method.self_name), method.constant(site), *map(conditions.expression, tests)),
            *(copy.copy(skip_logits), head_expression(method, head)),
            *(head.node.args if head.callee else [head.x]),
            keywords=head.node.keywords if head.callee else (),
        )
        method.replace(head.node, new)
