"""The tests under which a statement runs, as far as they can be made before the head is called."""

import ast
import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...engine.source import Method, walk
from .effects import Changes, names

# What an expression may consist of if evaluating it early, and once more, is to change nothing.
_HARMLESS = (
    *(ast.Name, ast.Attribute, ast.Constant, ast.Compare, ast.BoolOp, ast.UnaryOp),
    *(ast.Load, ast.cmpop, ast.boolop, ast.unaryop),
)


class Test(NamedTuple):
    expression: ast.expr
    outcome: bool


# Tests that all hold, in the order in which they are made. None is one that cannot be made early.
Clause = tuple[Test | None, ...]
# It holds if any of its clauses does.
Condition = list[tuple[Test, ...]]


def clause_of(test: ast.expr, outcome: bool, changed: Changes) -> Clause:
    """What follows from the test's outcome, given what has changed since the head ran."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return clause_of(operand, not outcome, changed)
        case ast.BoolOp(op, values) if isinstance(op, ast.And) == outcome:
            return tuple(part for value in values for part in clause_of(value, outcome, changed))
        case ast.Compare(left, [ast.Is()], [right]):
            return clause_of(ast.Compare(left, [ast.IsNot()], [right]), not outcome, changed)
    is_identity = isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.IsNot)
    stale = changed.rebound if is_identity else changed.rebound | changed.in_place
    if names(test) & stale or not all(isinstance(node, _HARMLESS) for node in walk(test)):
        return (None,)
    return (Test(copy.deepcopy(test), outcome),)


def necessary(clauses: Iterable[Clause]) -> Condition:
    """A condition that holds whenever one of the clauses does.

    Each clause ends before its first unknown test, which may be what makes the next one safe.
    """
    known = (itertools.takewhile(lambda test: test is not None, clause) for clause in clauses)
    return [tuple(filter(None, clause)) for clause in known]


def expression(condition: Condition) -> ast.expr:
    def joined(op: ast.boolop, parts: list[ast.expr]) -> ast.expr:
        if len(parts) > 1:
            return ast.BoolOp(op, parts)
        return parts[0] if parts else ast.Constant(isinstance(op, ast.And))

    def made(test: Test) -> ast.expr:
        value = copy.deepcopy(test.expression)
        return value if test.outcome else ast.UnaryOp(ast.Not(), value)

    if not all(condition):
        return ast.Constant(True)
    return joined(ast.Or(), [joined(ast.And(), list(map(made, tests))) for tests in condition])


class _InTraining(ast.NodeTransformer):
    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return ast.Constant(True) if node.attr == "training" else self.generic_visit(node)


def _outcomes(method: Method, test: ast.expr) -> tuple[bool, ...]:
    """The outcome in training, or both if it depends on more than the module's settings."""
    source = ast.unparse(_InTraining().visit(copy.deepcopy(test)))
    try:
        return (bool(eval(source, {"__builtins__": {}, method.self_name: method.module})),)
    except Exception:
        return True, False


def _cases(method: Method, *conditions: Condition) -> Iterator[list[bool]]:
    """Whether each condition holds, in every case that can arise in training."""
    clauses = (clause for condition in conditions for clause in condition)
    tests = {ast.dump(test.expression): test.expression for clause in clauses for test in clause}
    for outcomes in itertools.product(*(_outcomes(method, test) for test in tests.values())):
        case = dict(zip(tests, outcomes, strict=True))
        yield [
            any(all(case[ast.dump(test)] == wanted for test, wanted in c) for c in condition)
            for condition in conditions
        ]


def follows_from(conclusion: Condition, premise: Condition) -> bool:
    """Whether the tests alone show that, however the module is set."""

    def tests(clause: tuple[Test, ...]) -> set[tuple[str, bool]]:
        return {(ast.dump(test), outcome) for test, outcome in clause}

    return all(any(tests(part) <= tests(clause) for part in conclusion) for clause in premise)


def is_avoidable(method: Method, avoided: Condition, given: Condition) -> bool:
    """Whether a training step can meet `given` and not `avoided`, as the module is set now."""
    return [False, True] in _cases(method, avoided, given)
