"""Follows the logits from the lm_head to `self.loss_function` in a model's `forward`."""

import ast
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...engine.source import Method, load, walk
from . import runtime

_CHANGED = "it changes the logits on the way to the loss"


class Transform(NamedTuple):
    """An operation that `LazyLogits` support, and `helper(logits, *operands)` to replace it."""

    node: ast.expr | ast.AugAssign
    helper: Callable[..., Any]
    logits: ast.expr
    operands: tuple[ast.expr, ...] = ()


class LogitsPath(NamedTuple):
    """Every place in a method's syntax tree that makes or reads the logits."""

    lm_head_call: ast.Call
    # The test of the `if` under which the loss is computed.
    loss_condition: ast.expr
    # An operation comes before those that are nested in it.
    transforms: list[Transform]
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


def _readings(method: Method, node: ast.AST) -> list[Transform]:
    """Each way to read the node as a scaling, a tanh or an upcast of something."""

    def scaling(logits: ast.expr, factor: ast.expr, op: ast.operator) -> list[Transform]:
        if isinstance(method.resolve(factor), Tensor):
            return []
        assert isinstance(node, (ast.BinOp, ast.AugAssign))
        divides = ast.Constant(isinstance(op, ast.Div))
        return [Transform(node, runtime.scale_logits, logits, (factor, divides))]

    match node:
        case ast.BinOp(left, ast.Mult() as op, right):
            return scaling(left, right, op) + scaling(right, left, op)
        case ast.BinOp(left, ast.Div() as op, right):
            return scaling(left, right, op)
        case ast.AugAssign(ast.Name(name), ast.Mult() | ast.Div() as op, factor):
            return scaling(load(name), factor, op)
        case ast.Call(function, [logits], []) if method.resolve(function) is torch.tanh:
            return [Transform(node, runtime.tanh_logits, logits)]
        case ast.Call(ast.Attribute(logits, "tanh"), [], []):
            return [Transform(node, runtime.tanh_logits, logits)]
        case ast.Call(ast.Attribute(logits, "float"), [], []):
            return [Transform(node, runtime.upcast_logits, logits)]
    return []


class _Trace:
    """Works back from the loss's argument through operations and variables to module calls."""

    def __init__(self, method: Method) -> None:
        self.method = method
        self.calls: list[ast.Call] = []
        self.transforms: list[Transform] = []
        self.names: set[str] = set()
        # The reads and writes of those variables that are accounted for.
        self.uses: list[ast.AST] = []

    def _is_module_call(self, node: ast.AST) -> bool:
        match node:
            case ast.Call(function, [argument], []) if not isinstance(argument, ast.Starred):
                return isinstance(self.method.resolve(function), nn.Module)
        return False

    def _is_logits(self, node: ast.AST, seen: frozenset[str] = frozenset()) -> bool:
        if isinstance(node, ast.Name):
            values = [] if node.id in seen else self.method.values_assigned_to(node.id)
            return any(self._is_logits(value, seen | {node.id}) for value in values)
        readings = _readings(self.method, node)
        return self._is_module_call(node) or any(self._is_logits(r.logits, seen) for r in readings)

    def _follow_variable(self, name: str) -> None:
        self.names.add(name)
        for statement in (*self.method.nodes(ast.Assign), *self.method.nodes(ast.AugAssign)):
            match statement:
                case ast.Assign([ast.Name() as target], value) if target.id == name:
                    self.uses += [target] if self.follow(value) else []
                case ast.AugAssign(ast.Name() as target) if target.id == name:
                    self.uses += [target] if self.follow(statement) else []

    def follow(self, node: ast.AST) -> bool:
        """Records the node and all that it comes from. False if it does not hold the logits."""
        if not self._is_logits(node):
            return False
        if isinstance(node, ast.Name):
            self.uses.append(node)
            if node.id not in self.names:
                self._follow_variable(node.id)
        elif isinstance(node, ast.Call) and self._is_module_call(node):
            self.calls.append(node)
        else:
            found = next(r for r in _readings(self.method, node) if self._is_logits(r.logits))
            self.transforms.append(found)
            self.follow(found.logits)
        return True


def _held_names(method: Method, node: ast.expr | None) -> list[ast.Name]:
    """The variables that a returned expression holds as they are, in a container or an output."""
    parts: list[Any] = []
    match node:
        case ast.Tuple(parts) | ast.List(parts) | ast.Dict(_, parts):
            pass
        case ast.Call(function, _, keywords) if isinstance(method.resolve(function), type):
            parts = [keyword.value for keyword in keywords]
        case ast.BinOp(first, ast.Add(), second) | ast.IfExp(_, first, second):
            return _held_names(method, first) + _held_names(method, second)
    return [part for part in parts if isinstance(part, ast.Name)]


def find_logits_path(method: Method) -> LogitsPath | str:
    """The path, or the reason why the logits have to be built."""
    wanted = f"{method.self_name}.loss_function"
    calls = [call for call in method.nodes(ast.Call) if ast.unparse(call.func) == wanted]
    if len(calls) != 1:
        return "its forward does not call self.loss_function once"
    (loss_call,) = calls
    by_keyword = (keyword.value for keyword in loss_call.keywords if keyword.arg == "logits")
    logits = loss_call.args[0] if loss_call.args else next(by_keyword, None)
    trace = _Trace(method)
    if logits is None or not trace.follow(logits) or len(trace.calls) != 1:
        if isinstance(logits, ast.Name):
            return "its logits do not come straight from a linear layer"
        return _CHANGED
    branch = next(s for s in method.tree.body if loss_call in walk(s))
    if not (
        isinstance(branch, ast.If)
        and any(getattr(statement, "value", None) is loss_call for statement in branch.body)
        and _tests_only_arguments(method, branch.test)
    ):
        return "it is not clear beforehand whether it computes a loss"
    held = [name for end in method.nodes(ast.Return) for name in _held_names(method, end.value)]
    returned = [name for name in held if name.id in trace.names]
    uses = [use for name in trace.names for use in method.mentions(name)]
    others = [use for use in uses if use not in (*trace.uses, *returned)]
    if any(isinstance(use.ctx, ast.Load) for use in others):
        return "its forward reads the logits for more than the loss"
    # A change in place would show through any other name for the same tensor.
    in_place = any(isinstance(each.node, ast.AugAssign) for each in trace.transforms)
    if others or (in_place and len(trace.names) > 1):
        return _CHANGED
    return LogitsPath(trace.calls[0], branch.test, trace.transforms, loss_call, returned)
