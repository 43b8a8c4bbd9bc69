"""Modules whose `forward` ends in a call of one of their children, as BERT's head does.

Such a module runs in two calls. With `liger_front=True` it stops before that child, and returns the
input of the last linear map. From there on it counts as a linear map itself.
"""

import ast
import copy
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

from torch_library_defs.core.torch_internals import constant_while_tracing

from ...engine import bindings, class_swap
from ...engine.source import Method, SourceUnavailableError, assigned_name, load

FRONT_KEYWORD = "liger_front"
# The attributes that lead to the child, those that lead to a bias which is added to its result, and
# whether the result is cast to fp32. It is a plain tuple, which Dynamo can treat as a constant.
Ending = tuple[tuple[str, ...], tuple[str, ...], bool]


class _LastCall(NamedTuple):
    statement: ast.stmt
    call: ast.Call
    ending: Ending


def _attributes(method: Method, node: ast.expr) -> tuple[str, ...]:
    """`("a", "b")` for `self.a.b`; else nothing."""
    first, *names = ast.unparse(node).split(".")
    return tuple(names) if first == method.self_name and all(map(str.isidentifier, names)) else ()


def _last_call(method: Method) -> _LastCall | None:
    """Works back from the only `return`, through statements that directly follow each other."""
    body: list[Any] = method.tree.body
    if method.nodes(ast.Return) != body[-1:]:
        return None
    index, node, upcasts = len(body) - 1, body[-1].value, False
    bias: tuple[str, ...] = ()
    while True:
        match node:
            case ast.Name(name) if index > 0 and assigned_name(body[index - 1]) == name:
                index -= 1
                node = body[index].value
            case ast.Call(ast.Attribute(logits, "float"), [], []):
                node, upcasts = logits, True
            case ast.BinOp(logits, ast.Add(), added) if not bias and _attributes(method, added):
                node, bias = logits, _attributes(method, added)
            case ast.IfExp(test, ast.Call(child) as call) if ast.unparse(test) in (
                ast.unparse(child),
                f"{ast.unparse(child)} is not None",
            ):
                node = call
            case ast.Call(child, [_, *_]) if names := _attributes(method, child):
                return _LastCall(body[index], node, (names, bias, upcasts))
            case _:
                return None


def undecorated_source(function: Any, owner: Any) -> Method | None:
    """None for a library's own function, and for one whose decorator could do anything."""
    if not isinstance(function, FunctionType) or hasattr(function, "__wrapped__"):
        return None
    if bindings.module_of(function).startswith(("torch.", "peft.", "liger_ops.")):
        return None
    try:
        return Method(function, owner)
    except SourceUnavailableError:
        return None


@cache
def _ending(forward: Any) -> Ending | None:
    method = undecorated_source(forward, None)
    found = method and _last_call(method)
    return found.ending if found else None


@constant_while_tracing
def ending_of(cls: type) -> Ending | None:
    """How the `forward` of this class ends, if it is in a call of a child."""
    stock: Any = class_swap.without_patch(cls)
    return _ending(stock.forward)


def follow(module: Any, names: tuple[str, ...]) -> Any:
    for name in names:
        module = getattr(module, name, None)
    return module


def add_front(method: Method, front: Callable[..., Any]) -> bool:
    """Makes the method return `front(child, ...)` when asked to, and says whether that worked."""
    found = _last_call(method)
    if found is not None:
        call = copy.deepcopy(found.call)
        early = ast.Return(method.call(front, call.func, *call.args, keywords=call.keywords))
        method.add_parameter(FRONT_KEYWORD)
        method.insert_before(found.statement, ast.If(load(FRONT_KEYWORD), [early], []))
    return found is not None
