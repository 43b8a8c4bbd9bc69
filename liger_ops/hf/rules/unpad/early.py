"""Rewrites an expression from after a model's call of its decoder, to be evaluated before it."""

import ast
import copy
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ...engine.source import Method, assigned_name, load, mentions, walk
from ..lm_head.effects import changed_in_place
from ..lm_head.lazy_logits import METHODS, QUERIES
from ..lm_head.logits_path import LogitsPath

# The variable that stands for the logits in a rewritten expression.
POSITIONS = "_liger_positions"
# What may be called once more without anything noticing.
_PURE_METHODS = (
    *METHODS,
    *QUERIES,
    "long",
    "clone",
    "roll",
    "masked_fill",
    "get",
    "get_text_config",
)
_PURE_FUNCTIONS = (nn.CrossEntropyLoss, F.pad, torch.where, torch.roll, torch.cat, torch.full_like)
_PURE_NODES = (
    *(ast.Constant, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.List, ast.keyword),
    *(ast.UnaryOp, ast.BinOp, ast.BoolOp, ast.Compare, ast.IfExp),
    *(ast.Load, ast.unaryop, ast.operator, ast.boolop, ast.cmpop),
)


class NotKnownEarlyError(Exception):
    """The expression may depend on what happens after the call."""


def _statements_before(block: list[ast.stmt], node: ast.AST) -> Iterator[ast.stmt]:
    """The statements that always run before the node, the latest first."""
    index = next(index for index, statement in enumerate(block) if node in walk(statement))
    for inner in (getattr(block[index], field, []) for field in ("body", "orelse")):
        if any(node in walk(statement) for statement in inner):
            yield from _statements_before(inner, node)
    yield from reversed(block[:index])


def _may_change_in_place(statement: ast.stmt, name: str) -> bool:
    targets = list(changed_in_place(statement))
    for node in walk(statement):
        match node:
            case ast.Attribute(target, _, ast.Store() | ast.Del()) | ast.Expr(ast.Call() as target):
                targets.append(target)
    # `name /= 2` stores to the variable, which `_keeps_tokens` looks at.
    return any(mentions(target, name, ast.Load) for target in targets)


class EarlyValues:
    """`statements` are the method's from the call of the decoder on."""

    def __init__(self, method: Method, path: LogitsPath, statements: list[ast.stmt]) -> None:
        self._method, self._path, self._statements = method, path, statements

    def _has_same_tokens(self, value: ast.AST, name: str) -> bool:
        """Whether it is the logits in that variable, at most scaled, cast or with fewer classes."""
        match value:
            case ast.Subscript(logits, ast.Tuple([ast.Constant(first), ast.Slice()])):
                return first is Ellipsis and self._has_same_tokens(logits, name)
            case ast.Name():
                return value.id == name
        operand = self._path.same_tokens.get(value)
        return operand is not None and self._has_same_tokens(operand, name)

    def _keeps_tokens(self, statement: ast.stmt, name: str) -> bool:
        kept = [
            node
            for node in walk(statement)
            if (assigned_name(node) == name and self._has_same_tokens(node.value, name))
            or (node in self._path.transforms and getattr(node, "target", None) is not None)
        ]
        targets = [
            node.targets[0] if isinstance(node, ast.Assign) else node.target for node in kept
        ]
        return all(store in targets for store in mentions(statement, name, ast.Store))

    def _variable(self, name: str, place: ast.AST) -> ast.expr:
        for statement in _statements_before(self._statements, place):
            if _may_change_in_place(statement, name):
                raise NotKnownEarlyError
            if isinstance(statement, ast.Assign) and assigned_name(statement) == name:
                return self.of(statement.value)
            if not self._keeps_tokens(statement, name):
                raise NotKnownEarlyError
        return load(name)

    def _is_pure(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Call):
            return isinstance(node, _PURE_NODES)
        function = self._method.resolve(node.func)
        return (
            node in self._path.loss_calls
            or getattr(node.func, "attr", "") in _PURE_METHODS
            or any(function is pure for pure in _PURE_FUNCTIONS)
        )

    def of(self, node: Any, place: ast.AST | None = None) -> Any:
        """An expression for the node where it stands, or at `place`. Its device may differ."""
        match node:
            case list():
                return [self.of(item, place) for item in node]
            case _ if node is self._path.head.node:
                return load(POSITIONS)
            case ast.Name(name):
                return self._variable(name, place or node)
            case ast.Call(ast.Attribute(tensor, "to"), [ast.Attribute(_, "device")], []):
                return self.of(tensor, place)
            case ast.AST() if node in self._path.same_tokens:
                return self.of(self._path.same_tokens[node], place)
            case ast.AST():
                if not self._is_pure(node):
                    raise NotKnownEarlyError
                new = copy.copy(node)
                for field, value in ast.iter_fields(node):
                    setattr(new, field, self.of(value, place))
                return new
        return node
