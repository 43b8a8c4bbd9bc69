"""Protects an op's input from a later edit in place, as in `x += mlp(norm(x))`.

An op saves its input for backward. The stock code may have saved only its result or a cast copy.
An activation that is fused with a later product also reads its input later.
"""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from .source import Method


def _in_order_of_completion(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield from _in_order_of_completion(child)
    yield node


def _edited_variable(node: ast.AST) -> str | None:
    match node:
        case ast.AugAssign(ast.Name(name)):
            return name
        case ast.Assign([ast.Subscript(ast.Name(name))]):
            return name
        case ast.AugAssign(ast.Subscript(ast.Name(name))):
            return name
        case ast.Call(ast.Attribute(ast.Name(name), called)) if called.endswith("_"):
            return name
    return None


def _overwritten_reads(method: Method) -> set[ast.AST]:
    """The reads of a variable whose value the method edits afterwards, under any of its names."""
    found: set[ast.AST] = set()
    # A value is known by the statement that made it, or else by its first name.
    values: dict[str, Any] = {}
    reads: dict[Any, list[ast.AST]] = defaultdict(list)
    for node in _in_order_of_completion(method.tree):
        match node:
            case ast.Name(name, ast.Load()):
                reads[values.get(name, name)].append(node)
            case ast.Assign([ast.Name(name)], ast.Name(source)):
                values[name] = values.get(source, source)
            case ast.Assign([ast.Name(name)]):
                values[name] = node
            case _ if edited := _edited_variable(node):
                found.update(reads[values.get(edited, edited)])
    return found


def _may_edit(node: ast.AST) -> bool:
    match node:
        case ast.Expr(ast.Call()):  # A call whose result is dropped is there for its effects.
            return True
        case ast.keyword("out" | "inplace") | ast.AugAssign() | ast.Subscript(ctx=ast.Store()):
            return True
        case ast.Call(ast.Attribute(_, called)):
            return called.endswith("_")
    return False


def _copy(x: Any) -> Any:
    return x.clone() if isinstance(x, Tensor) else x


def protect_until(method: Method, argument: ast.expr, later_read: ast.expr) -> None:
    """Copies a value if anything before its later read could edit it, be it through a view."""
    nodes = list(_in_order_of_completion(method.tree))
    if any(map(_may_edit, nodes[nodes.index(argument) + 1 : nodes.index(later_read)])):
        method.replace(argument, method.call(_copy, argument))


def protect(method: Method, runs_op: Callable[[ast.Call], Any]) -> None:
    """Gives each call that `runs_op` a copy of any argument that is edited in place afterwards."""
    if not any(map(_edited_variable, method.nodes(ast.AST))):
        return
    overwritten = _overwritten_reads(method)
    for call in method.nodes(ast.Call):
        arguments = (*call.args, *(keyword.value for keyword in call.keywords))
        for argument in (each for each in arguments if each in overwritten and runs_op(call)):
            method.replace(argument, method.call(_copy, argument))
