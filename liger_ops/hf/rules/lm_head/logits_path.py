"""Follows the logits from a head to a cross entropy, along every branch of a model's `forward`."""

import ast
import dataclasses
from enum import Enum
from typing import NamedTuple

from torch import Tensor, nn

from ...engine.source import Method, walk
from . import conditions, lazy_logits
from .conditions import Clause, Condition
from .effects import Changes, changed_in_place, names
from .patterns import (
    Head,
    helper_source,
    is_bias,
    is_loss,
    is_output_class,
    logits_argument,
    may_hold_loss,
    names_torch_loss,
    possible_heads,
)

READS_LOGITS = "its forward reads the logits for more than the loss"
_NO_HEAD = "its logits do not come straight from a linear layer"
_UNCLEAR = "it is not clear beforehand whether it computes a loss"
# A method with more ways through it than this is not followed.
_MOST_BRANCHES = 16
_DEEPEST_HELPER = 2
# These evaluate their parts later, repeatedly or not at all.
_UNFOLLOWED = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Helper(NamedTuple):
    """A function that is given the logits, and returns either logits again or their loss."""

    method: Method
    path: "LogitsPath"


@dataclasses.dataclass
class LogitsPath:
    """Every place in a method's syntax tree that makes or uses one head's logits."""

    head: Head
    # The arithmetic and the calls of tanh. Methods and indexing need no edit.
    transforms: list[ast.AST] = dataclasses.field(default_factory=list)
    # The operations that leave each token where it is, each with the logits that it takes.
    same_tokens: dict[ast.AST, ast.expr] = dataclasses.field(default_factory=dict)
    helpers: dict[ast.Call, Helper] = dataclasses.field(default_factory=dict)
    loss_calls: list[ast.Call] = dataclasses.field(default_factory=list)
    # Whether the loss is transformers' `self.loss_function`, rather than torch's.
    is_token_loss: bool = False
    # The logits that go into the result, and the statements that put a result together.
    returned: list[ast.expr] = dataclasses.field(default_factory=list)
    packing: list[ast.stmt] = dataclasses.field(default_factory=list)
    # Whether the head's input may be overwritten while the loss still needs it.
    needs_copy: bool = False
    # When the loss is computed, and when the logits may be returned or read for anything else.
    computes_loss: Condition = dataclasses.field(default_factory=list)
    returns_logits: Condition = dataclasses.field(default_factory=list)
    reads_logits: Condition = dataclasses.field(default_factory=list)


class _Value(Enum):
    LOGITS = "the logits, or what a `LazyLogits` can make of them"
    RESULT = "a tuple, a dict or an output that holds them"


class _Branch(NamedTuple):
    """One way through the statements since the head's."""

    clause: Clause
    values: dict[str, _Value]
    changed: Changes = Changes()

    def given(self, test: ast.expr, outcome: bool) -> "_Branch":
        return self._replace(clause=self.clause + conditions.clause_of(test, outcome, self.changed))


def _children(node: ast.AST) -> list[ast.expr]:
    """The expressions that the node uses. A method's object counts as an argument of the call."""
    if isinstance(node, ast.Call):
        callee = node.func.value if isinstance(node.func, ast.Attribute) else node.func
        return [callee, *node.args, *(keyword.value for keyword in node.keywords)]
    return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]


class _Trace:
    """Runs the statements from one head's on, knowing only which variables hold its logits."""

    def __init__(
        self, method: Method, head: Head, sources: dict[ast.Call, Method], depth: int = 0
    ) -> None:
        self.method, self.path, self.depth = method, LogitsPath(head), depth
        # One copy of the helper for each call, since it may take the logits of several heads.
        self.sources = sources
        self.losses = [call for call in method.nodes(ast.Call) if is_loss(method, call)]
        self.packs_logits = False
        self.at_loss: list[Clause] = []
        self.at_return: list[Clause] = []
        self.at_read: list[Clause] = []
        # A `with` may switch autocast or gradients, so the loss must be in the same as the head.
        self.is_in_context = True

    def _is_arithmetic(self, op: ast.operator, other: ast.expr, is_right: bool) -> bool:
        if isinstance(op, ast.Add):
            return is_bias(self.method, other)
        is_scaling = isinstance(op, ast.Mult) or (isinstance(op, ast.Div) and is_right)
        return is_scaling and not isinstance(self.method.resolve(other), Tensor)

    def _transformed(self, node: ast.expr, logits: ast.expr) -> _Value:
        self.path.transforms.append(node)
        self.path.same_tokens[node] = logits
        return _Value.LOGITS

    def _trace_helper(self, call: ast.Call, logits: ast.expr) -> "_Trace | None":
        """None unless the logits only go through it, or only to a loss that it always computes."""
        found = helper_source(self.method, call, logits) if self.depth < _DEEPEST_HELPER else None
        if found is None or not self.is_in_context:
            return None
        method, name = self.sources.setdefault(call, found[0]), found[1]
        inner = _Trace(method, self.path.head, self.sources, self.depth + 1)
        inner.run(method.tree.body, [_Branch((), {name: _Value.LOGITS})])
        # A change in place would show in the caller's variable.
        in_place = any(isinstance(node, ast.AugAssign) for node in inner.path.transforms)
        if inner.at_read or inner.packs_logits or in_place or any(inner.at_loss):
            return None
        if not all(names_torch_loss(method, loss.func) for loss in inner.path.loss_calls):
            return None
        return inner if bool(inner.at_loss) != bool(inner.at_return) else None

    def _of_logits(self, node: ast.expr, logits: ast.expr, branch: _Branch) -> _Value | None:
        """What the node makes of the logits, which are the only such value among its children."""
        match node:
            case ast.Call() if node in self.losses and logits is logits_argument(node):
                if self.is_in_context:
                    self.path.loss_calls.append(node)
                    self.at_loss.append(branch.clause)
                    return None
            case ast.Attribute(_, name) if name in lazy_logits.PROPERTIES:
                return None
            case ast.Call(ast.Attribute(owner, name)) if owner is logits:
                if name in lazy_logits.QUERIES:
                    return None
                if name in lazy_logits.KEEP_TOKENS:
                    self.path.same_tokens[node] = logits
                if name in lazy_logits.METHODS:
                    return _Value.LOGITS
            case ast.Subscript(owner, _, ast.Load()) | ast.Attribute(owner, "mT"):
                if owner is logits:
                    return _Value.LOGITS
            case ast.Call(function, [_], []) if lazy_logits.is_tanh(self.method.resolve(function)):
                return self._transformed(node, logits)
            case ast.BinOp(left, op, right):
                if self._is_arithmetic(op, right if logits is left else left, logits is left):
                    return self._transformed(node, logits)
            case ast.Call() if inner := self._trace_helper(node, logits):
                self.path.helpers[node] = Helper(inner.method, inner.path)
                if inner.at_loss:
                    self.at_loss.append(branch.clause)
                    return None
                return _Value.LOGITS
        self.at_read.append(branch.clause)
        return None

    def _holds_its_children(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Call):
            return is_output_class(self.method.resolve(node.func))
        return isinstance(node, (ast.Tuple, ast.List, ast.Dict))

    def _skip(self, node: ast.AST, branch: _Branch) -> None:
        """Passes over code that is not followed, where any mention of the logits is a read."""
        for part in walk(node):
            if part is self.path.head.node or getattr(part, "id", None) in branch.values:
                self.at_read.append(branch.clause)

    def _read(self, node: ast.expr, branch: _Branch) -> None:
        if self._evaluate(node, branch):
            self.at_read.append(branch.clause)

    def _evaluate(self, node: ast.expr, branch: _Branch) -> _Value | None:
        if node is self.path.head.node:
            return _Value.LOGITS
        if isinstance(node, ast.Name):
            return branch.values.get(node.id)
        # Whether a loss after `and` or `or` is computed would take a test of its own.
        hides_loss = isinstance(node, ast.BoolOp) and any(n in self.losses for n in walk(node))
        if hides_loss or isinstance(node, _UNFOLLOWED):
            self._skip(node, branch)
            return None
        if isinstance(node, ast.IfExp):
            self._read(node.test, branch)
            first = self._evaluate(node.body, branch.given(node.test, True))
            second = self._evaluate(node.orelse, branch.given(node.test, False))
            if first and second and first is not second:
                self.at_read.append(branch.clause)
            return first or second
        evaluated = ((child, self._evaluate(child, branch)) for child in _children(node))
        found = {child: value for child, value in evaluated if value}
        logits = [child for child, value in found.items() if value is _Value.LOGITS]
        if not found:
            return None
        if self._holds_its_children(node):
            self.path.returned += logits
            self.packs_logits = True
            return _Value.RESULT
        if not logits and isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            return _Value.RESULT
        if len(found) == len(logits) == 1:
            return self._of_logits(node, logits[0], branch)
        self.at_read.append(branch.clause)
        return None

    def _run_if(self, statement: ast.If, branch: _Branch) -> list[_Branch]:
        self._read(statement.test, branch)
        starts = [branch.given(statement.test, outcome) for outcome in (True, False)]
        ends = [*self.run(statement.body, starts[:1]), *self.run(statement.orelse, starts[1:])]
        returns = any(isinstance(node, ast.Return) for node in walk(statement))
        if ends and not returns and all(end.values == ends[0].values for end in ends):
            changed = branch.changed.after(self.method, statement)
            return [_Branch(branch.clause, ends[0].values, changed)]
        return ends

    def _run(self, statement: ast.stmt, branch: _Branch) -> list[_Branch]:
        if isinstance(statement, ast.If):
            return self._run_if(statement, branch)
        self._note_writes(statement, branch)
        values = branch.values
        match statement:
            case ast.Return(ast.IfExp(test, first, second)):
                return self._run_if(ast.If(test, [ast.Return(first)], [ast.Return(second)]), branch)
            case ast.Return(result):
                if result is not None and (value := self._evaluate(result, branch)):
                    self.path.returned += [result] if value is _Value.LOGITS else []
                    self.at_return.append(branch.clause)
                return []
            case ast.Assign([ast.Name(name)], new) | ast.AnnAssign(ast.Name(name), _, new) if new:
                value = self._evaluate(new, branch)
                values = {other: held for other, held in values.items() if other != name}
                values |= {name: value} if value else {}
                self.path.packing += [statement] if value is _Value.RESULT else []
            case ast.AugAssign(ast.Name(name), op, operand) if name in values:
                self._read(operand, branch)
                # A change in place would show through any other name for the same tensor.
                if values == {name: _Value.LOGITS} and self._is_arithmetic(op, operand, True):
                    self.path.transforms.append(statement)
                else:
                    self.at_read.append(branch.clause)
            case ast.Delete(targets) if all(isinstance(target, ast.Name) for target in targets):
                deleted = set(map(ast.unparse, targets))
                values = {name: held for name, held in values.items() if name not in deleted}
            case ast.Assign() | ast.AugAssign() | ast.Expr() | ast.Assert() | ast.Raise():
                for child in _children(statement):
                    if isinstance(getattr(child, "ctx", None), ast.Store):
                        self._skip(child, branch)
                    else:
                        self._read(child, branch)
                if isinstance(statement, ast.Raise):
                    return []
            case _:
                self._skip(statement, branch)
        # A function that is defined in the method could read such a variable at any time.
        if not values.keys().isdisjoint(self.method.function.__code__.co_cellvars):
            self.at_read.append(())
        return [_Branch(branch.clause, values, branch.changed.after(self.method, statement))]

    def _note_writes(self, statement: ast.stmt, branch: _Branch) -> None:
        """The head's product is put off until the loss, and its operands are kept for backward."""
        method, head = self.method, self.path.head
        inputs = names(head.x) - {method.self_name}
        for target in changed_in_place(statement):
            if any(isinstance(method.resolve(part), nn.Parameter) for part in walk(target)):
                self.at_read.append(branch.clause)
            elif names(target).isdisjoint(branch.values):
                # Before the loss, any tensor counts, since it could be a view of the input.
                self.path.needs_copy |= not self.at_loss or bool(names(target) & inputs)
        # A module may work in place too, as `nn.ReLU(inplace=True)` does.
        for call in set(walk(statement)).difference(walk(head.node)):
            callee = method.resolve(call.func) if isinstance(call, ast.Call) else None
            if isinstance(callee, nn.Module) and not isinstance(callee, nn.Linear):
                given = (part for part in call.args if head.node not in walk(part))
                self.path.needs_copy |= any(names(part) & inputs for part in given)

    def run(self, statements: list[ast.stmt], branches: list[_Branch]) -> list[_Branch]:
        """Returns the branches that get to the end of the statements."""
        for statement in statements:
            branches = [after for before in branches for after in self._run(statement, before)]
            if len(branches) > _MOST_BRANCHES:
                self.at_read.append(())
                return []
        return branches

    def run_from_head(self, block: list[ast.stmt]) -> list[_Branch]:
        node = self.path.head.node
        index = next(index for index, statement in enumerate(block) if node in walk(statement))
        statement = block[index]
        if isinstance(statement, (ast.If, ast.With)):
            for inner in (statement.body, getattr(statement, "orelse", [])):
                if any(node in walk(part) for part in inner):
                    branches = self.run_from_head(inner)
                    self.is_in_context &= isinstance(statement, ast.If)
                    return self.run(block[index + 1 :], branches)
        return self.run(block[index:], [_Branch((), {})])


def _follow(method: Method, head: Head, sources: dict[ast.Call, Method]) -> LogitsPath | str | None:
    """None if the head's result does not get to a loss."""
    trace = _Trace(method, head, sources)
    trace.run_from_head(method.tree.body)
    path = trace.path
    if not trace.at_loss:
        return None
    if any(None in clause for clause in trace.at_loss):
        return _UNCLEAR
    path.computes_loss = conditions.necessary(trace.at_loss)
    path.returns_logits = conditions.necessary(trace.at_return)
    path.reads_logits = conditions.necessary(trace.at_read)
    if conditions.follows_from(path.reads_logits, path.computes_loss):
        return READS_LOGITS
    # Each branch that comes by a node has recorded it.
    path.transforms = list(dict.fromkeys(path.transforms))
    path.loss_calls = list(dict.fromkeys(path.loss_calls))
    path.returned = list(dict.fromkeys(path.returned))
    path.is_token_loss = not all(names_torch_loss(method, call.func) for call in path.loss_calls)
    return path


def find_logits_paths(method: Method) -> list[LogitsPath | str]:
    """For each head whose result gets to a loss, the path or the reason why it has to be built.

    If there is no such head, the list holds the reason for that.
    """
    calls = method.nodes(ast.Call)
    if not any(is_loss(method, call) or may_hold_loss(method, call) for call in calls):
        return ["its forward calls neither self.loss_function nor torch's cross entropy"]
    sources: dict[ast.Call, Method] = {}
    found = {head.node: _follow(method, head, sources) for head in possible_heads(method)}
    # A module that takes another's logits, such as a softcap, is not a head itself.
    helpers = [call for path in found.values() for call in getattr(path, "helpers", ())]
    return [path for node, path in found.items() if path and node not in helpers] or [_NO_HEAD]
