"""What the source shows that a piece of a `forward` may change."""

import ast
import dis
from collections.abc import Iterator
from types import MethodType
from typing import NamedTuple

from ...engine.source import Method, walk

_CONTAINER_METHODS = ("append", "extend", "add", "pop", "update", "setdefault", "clear")


class Changes(NamedTuple):
    """The names of variables and attributes."""

    rebound: frozenset[str] = frozenset()
    in_place: frozenset[str] = frozenset()

    def after(self, method: Method, statement: ast.stmt) -> "Changes":
        targets = (names(target) for target in changed_in_place(statement))
        in_place = self.in_place.union(*targets) - {method.self_name}
        return Changes(self.rebound.union(_rebound(method, statement)), in_place)


def name_of(node: ast.AST) -> str:
    """The name of a variable or an attribute; else empty."""
    return getattr(node, "id", None) or getattr(node, "attr", "")


def names(root: ast.AST) -> set[str]:
    return set(map(name_of, walk(root))) - {""}


def _rebound(method: Method, statement: ast.stmt) -> Iterator[str]:
    for node in walk(statement):
        if isinstance(getattr(node, "ctx", None), ast.Store) and name_of(node):
            yield name_of(node)
        elif isinstance(node, ast.Call):
            callee = method.resolve(node.func)
            if isinstance(callee, MethodType) and hasattr(callee, "__code__"):
                steps = dis.get_instructions(callee)
                yield from (step.argval for step in steps if step.opname == "STORE_ATTR")


def changed_in_place(root: ast.AST) -> Iterator[ast.expr]:
    """The tensors and containers that the code under the node writes into."""
    for node in walk(root):
        match node:
            case ast.Subscript(target, _, ast.Store() | ast.Del()) | ast.AugAssign(target):
                yield target
            case ast.Call(callee, arguments, keywords):
                is_in_place = name_of(callee).endswith("_")
                owner = getattr(callee, "value", None)
                if owner is not None and (is_in_place or name_of(callee) in _CONTAINER_METHODS):
                    yield owner
                if is_in_place or any(keyword.arg == "inplace" for keyword in keywords):
                    yield from arguments[:1]
                yield from (keyword.value for keyword in keywords if keyword.arg == "out")
