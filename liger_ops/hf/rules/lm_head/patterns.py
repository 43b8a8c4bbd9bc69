"""What the source of a `forward` shows a single expression to be: a head, a loss or a helper."""

import ast
import dataclasses
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ...engine.class_swap import stock_class
from ...engine.source import Method
from . import lazy_logits, torch_loss
from .larger_heads import undecorated_source


class Head(NamedTuple):
    """`callee(...)`, or else a product of `x` with `operands`, which are a weight and any bias."""

    node: ast.expr
    x: ast.expr
    callee: ast.expr | None
    operands: tuple[ast.expr, ...] = ()


def makes_torch_loss(method: Method, node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and method.resolve(node.func) is nn.CrossEntropyLoss


def names_torch_loss(method: Method, callee: ast.expr) -> bool:
    if isinstance(callee, ast.Name) and (values := method.values_assigned_to(callee.id)):
        return all(makes_torch_loss(method, value) for value in values)
    return makes_torch_loss(method, callee) or torch_loss.is_torch_loss(method.resolve(callee))


def is_loss(method: Method, call: ast.Call) -> bool:
    is_named = getattr(call.func, "attr", "") == "loss_function"
    if is_named and ast.unparse(call.func) == f"{method.self_name}.loss_function":
        return True
    return names_torch_loss(method, call.func)


def logits_argument(call: ast.Call) -> ast.expr | None:
    by_keyword = (k.value for k in call.keywords if k.arg in lazy_logits.LOGITS_KEYWORDS)
    return call.args[0] if call.args else next(by_keyword, None)


def is_bias(method: Method, node: ast.expr) -> bool:
    match node:
        case ast.Call(ast.Attribute(tensor, "to" | "float" | "type_as")):
            return is_bias(method, tensor)
    bias = method.resolve(node)
    return isinstance(bias, Tensor) and bias.dim() > 0 and bias.shape[:-1].numel() == 1


def is_output_class(cls: Any) -> bool:
    is_class = isinstance(cls, type)
    return is_class and (dataclasses.is_dataclass(cls) or issubclass(cls, (dict, tuple)))


def possible_heads(method: Method) -> Iterator[Head]:
    """Each call of a module, and each product with a weight, that could make logits."""

    def is_weight(node: ast.expr) -> bool:
        weight = method.resolve(node)
        return isinstance(weight, Tensor) and weight.dim() == 2

    for node in (*method.nodes(ast.Call), *method.nodes(ast.BinOp)):
        match node:
            case ast.Call(callee, [x, *_]) if isinstance(method.resolve(callee), nn.Module):
                yield Head(node, x, callee)
            case ast.Call(ast.Attribute(home, "linear"), [x, weight, *bias], []):
                if method.resolve(home) is F and is_weight(weight):
                    yield Head(node, x, None, (weight, *bias))
            case ast.BinOp(x, ast.MatMult(), ast.Attribute(weight, "T" | "mT")) | ast.BinOp(
                x, ast.MatMult(), ast.Call(ast.Attribute(weight, "t"), [], [])
            ) if is_weight(weight):
                yield Head(node, x, None, (weight,))


def _function_and_owner(method: Method, call: ast.Call) -> tuple[Any, Any]:
    callee = method.resolve(call.func)
    if isinstance(callee, nn.Module):
        return stock_class(callee).forward, callee
    return (callee.__func__, callee.__self__) if isinstance(callee, MethodType) else (callee, None)


def may_hold_loss(method: Method, call: ast.Call) -> bool:
    """Whether the code that is called names a cross entropy. This needs no source."""
    function, owner = _function_and_owner(method, call)
    names = function.__code__.co_names if isinstance(function, FunctionType) else ()
    children = dict(owner.named_children()) if names and isinstance(owner, nn.Module) else {}
    return any(
        name in ("cross_entropy", "CrossEntropyLoss")
        or torch_loss.is_torch_loss(children.get(name))
        for name in names
    )


def helper_source(method: Method, call: ast.Call, argument: ast.expr) -> tuple[Method, str] | None:
    """The source of the function, method or module called, and the argument's name in it."""
    function, owner = _function_and_owner(method, call)
    source = undecorated_source(function, owner)
    if source is None or any(isinstance(node, ast.Starred) for node in call.args):
        return None
    parameters = (*source.tree.args.posonlyargs, *source.tree.args.args)[owner is not None :]
    names = {node: each.arg for node, each in zip(call.args, parameters, strict=False)}
    names |= {k.value: str(k.arg) for k in call.keywords if k.arg in source.parameters}
    return (source, names[argument]) if argument in names else None
