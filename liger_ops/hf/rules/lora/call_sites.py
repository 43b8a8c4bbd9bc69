"""Finds where a method gives one input to several projections, and edits it to run them together.

The projections may be plain linear layers now, and get their adapters after the patch.
"""

import ast
from collections.abc import Iterator
from typing import Any

from ...engine.plan import Plan
from ...engine.source import Method, load, mentions, walk
from ..gated.projection import is_projection
from ..gated.runtime import projected_product
from .probe import has_adapters
from .runtime import gated_mlp, project_together, take

# What lies under these nodes may be skipped, or be evaluated many times.
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Compare, ast.Lambda, ast.comprehension, ast.NamedExpr)


def _projected_name(method: Method, node: Any) -> str | None:
    """`x`, for a call `self.projection(x)`."""
    match node:
        case ast.Call(ast.Attribute(ast.Name(owner)) as function, [ast.Name(name)], []):
            if owner == method.self_name and is_projection(method.resolve(function)):
                return name
    return None


def _fuse_mlps(method: Method) -> None:
    """Looks for `self.down(...)` round a gated product that has been recognised."""
    for call in method.nodes(ast.Call):
        match call:
            case ast.Call(helper, [form, code, down], keywords) if (
                method.constant_of(helper) is projected_product
            ):
                operands: dict[Any, Any] = {keyword.arg: keyword.value for keyword in keywords}
                gate, up = operands["gate"], operands["up"]
                name = _projected_name(method, gate)
                # In another order, dropout would draw its masks in another order.
                in_order = keywords[-1].value is up
                if in_order and name and name == _projected_name(method, up):
                    first = (form, code, operands["activation"], load(name))
                    method.replace(call, method.call(gated_mlp, *first, gate.func, up.func, down))


def _is_straight(statement: ast.stmt) -> bool:
    """Whether all of it is evaluated once, and it assigns to nothing but variables."""
    if not isinstance(statement, (ast.Assign, ast.Return)):
        return False
    for node in walk(statement):
        stores = isinstance(getattr(node, "ctx", None), ast.Store)
        if isinstance(node, _CONDITIONAL) or (
            stores and not isinstance(node, (ast.Name, ast.Tuple))
        ):
            return False
        if isinstance(node, ast.Attribute) and node.attr.endswith("_"):  # It may work in place.
            return False
        if isinstance(node, ast.keyword) and node.arg in ("out", "inplace"):
            return False
    return True


def _calls_from(method: Method, statements: list[ast.stmt], name: str) -> Iterator[ast.Call]:
    """The projections of a variable, for as long as nothing else can have changed it."""
    for statement in statements:
        calls = [node for node in walk(statement) if _projected_name(method, node) == name]
        if not _is_straight(statement) or len(mentions(statement, name, ast.Load)) != len(calls):
            return
        yield from sorted(calls, key=lambda call: (call.lineno, call.col_offset))
        if mentions(statement, name, ast.Store):
            return


def _share_inputs(method: Method) -> None:
    for block in list(method.blocks()):
        for statement in list(block):
            for name in dict.fromkeys(_projected_name(method, node) for node in walk(statement)):
                following = block[block.index(statement) :]
                calls = list(_calls_from(method, following, name)) if name else []
                if name and len(calls) > 1:
                    results = f"_liger_of_{name}"
                    together = method.call(project_together, load(name), *(c.func for c in calls))
                    assignment = ast.Assign([ast.Name(results, ast.Store())], together)
                    method.insert_before(statement, assignment)
                    for at, call in enumerate(calls):
                        place = (load(results), ast.Constant(at))
                        method.replace(call, method.call(take, *place, call.func, load(name)))


def edit(plan: Plan) -> None:
    """A module with no adapter is edited only if its class is being swapped anyway."""
    if plan.has_edits() or any(map(has_adapters, plan.module.children())):
        method = plan.method("forward")
        if method is not None:
            _fuse_mlps(method)
            _share_inputs(method)
