"""Follows a decoder's last hidden state to the head, which it must reach token by token."""

import ast
from typing import Any

from torch import nn

from ...engine import probe
from ...engine.source import Method, assigned_name, mentions, walk
from ..lm_head.lazy_logits import PROPERTIES
from .token_wise import why_not_token_wise

_LAST_LOGITS = "slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep"


def _only_value(method: Method, name: str) -> ast.expr | None:
    """The value of a variable that is assigned exactly once."""
    values = method.values_assigned_to(name)
    return values[0] if len(values) == len(method.mentions(name, ast.Store)) == 1 else None


def _keeps_every_token(slicer: Any) -> bool:
    """Whether `slicer(states, logits_to_keep)` returns the states as they are when that is 0."""
    with probe.probing():
        return probe.agree(lambda x: x, lambda x: slicer(x, 0), probe.sample(2, 5, 4))


def _is_number(method: Method, node: ast.expr) -> bool:
    match node:
        case ast.BinOp(left, _, right):
            return _is_number(method, left) and _is_number(method, right)
        case ast.UnaryOp(_, operand):
            return _is_number(method, operand)
    value = node.value if isinstance(node, ast.Constant) else method.resolve(node)
    return isinstance(value, (int, float))


class StatesTrace:
    """Works back from the head's input, in the statements after `outputs = self.model(...)`."""

    def __init__(self, method: Method, outputs: str, statements: list[ast.stmt]) -> None:
        self._method, self._outputs = method, outputs
        self._block = ast.Module(statements, [])
        self._names: set[str] = set()
        # The uses of `outputs` and of the variables on the way that are accounted for.
        self.uses: list[ast.AST] = []
        # The functions that slice by `logits_to_keep`, and the modules that are called on the way.
        self.slicers: list[ast.expr] = []
        self.modules: list[ast.expr] = []

    def _follow_variable(self, name: str) -> bool:
        self._names.add(name)
        assignments = [node for node in walk(self._block) if assigned_name(node) == name]
        self.uses += [assignment.targets[0] for assignment in assignments]
        return bool(assignments) and all(self._follow(each.value) for each in assignments)

    def _follow(self, node: ast.expr) -> bool:
        method = self._method
        match node:
            case ast.Attribute(ast.Name(name) as use, "last_hidden_state") | ast.Subscript(
                ast.Name(name) as use, ast.Constant(0)
            ) if name == self._outputs:
                self.uses.append(use)
                return True
            case ast.Name(name):
                self.uses.append(node)
                return name in self._names or self._follow_variable(name)
            case ast.IfExp(_, first, second):
                return self._follow(first) and self._follow(second)
            case ast.Subscript(states, ast.Tuple([rows, ast.Name(tokens), channels])):
                slices = [rows, _only_value(method, tokens), channels]
                texts = [part and ast.unparse(part) for part in slices]
                return texts == [":", _LAST_LOGITS, ":"] and self._follow(states)
            case ast.Call(ast.Name() as slicer, [states, ast.Name("logits_to_keep")], []):
                self.slicers.append(slicer)
                return _keeps_every_token(method.resolve(slicer)) and self._follow(states)
            case ast.BinOp(number, ast.Mult(), states) if _is_number(method, number):
                return self._follow(states)
            case ast.BinOp(states, ast.Mult() | ast.Div(), number):
                return _is_number(method, number) and self._follow(states)
            case ast.Call(callee, [states], []) if isinstance(method.resolve(callee), nn.Module):
                self.modules.append(callee)
                return not why_not_token_wise(method.resolve(callee)) and self._follow(states)
            case ast.Call(ast.Attribute(states, "to" | "float" | "contiguous")):
                return self._follow(states)
        return False

    def is_only_reader(self, node: ast.expr) -> bool:
        """Whether the node is the last state, token by token, and nothing else reads a step."""
        if not self._follow(node):
            return False
        if not self._names.isdisjoint(self._method.function.__code__.co_cellvars):
            return False
        described = [n.value for n in walk(self._block) if getattr(n, "attr", "") in PROPERTIES]
        uses = (use for name in self._names for use in mentions(self._block, name))
        return all(use in self.uses or use in described for use in uses)
