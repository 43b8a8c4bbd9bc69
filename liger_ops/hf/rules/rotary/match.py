"""Finds the calls of rotary functions, and the per-head norms that come before them."""

import ast
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...engine import bindings
from ...engine.plan import Plan
from ...engine.source import Method, assigned_name, mentions
from ..norms.match import is_rms_norm
from .form import RotaryForm
from .probe import Call, Place, find_form
from .runtime import norm_then_rotate, rotate

# A rotation has to put its pairs of channels together again, in one of these ways.
_JOINS = ("cat", "concat", "concatenate", "stack", "view_as_real", "roll", "flip", "empty_like")
# For each number of tensors, how many of them may be heads. The others are tables.
_HEAD_COUNTS = {4: (2,), 3: (2, 1), 2: (1,)}


def _parameters(function: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []


def _readings(function: Any, call: ast.Call) -> Iterator[Call]:
    """The ways in which the arguments may be heads, then tables, then options that are None."""
    # In `rotary(q, k, *tables)`, the last stands for cos and sin.
    args = [each for arg in call.args for each in [arg] * (1 + isinstance(arg, ast.Starred))]
    if any(keyword.arg is None for keyword in call.keywords):
        return
    parameters = _parameters(function)
    order: dict[Any, int] = {each.name: at for at, each in enumerate(parameters)}
    keywords: list[Any] = sorted(call.keywords, key=lambda each: order.get(each.arg, len(order)))
    given: dict[Place, ast.expr] = dict(enumerate(args)) | {k.arg: k.value for k in keywords}
    constants = tuple((at, x.value) for at, x in given.items() if isinstance(x, ast.Constant))
    variables = tuple(at for at, x in given.items() if not isinstance(x, ast.Constant))
    optional = {p for at, x in enumerate(parameters) if x.default is None for p in (at, x.name)}
    for count, head_counts in _HEAD_COUNTS.items():
        tensors, unset = variables[:count], variables[count:]
        if len(tensors) == count and optional.issuperset(unset):
            for heads in head_counts:
                yield Call(tensors[:heads], tensors[heads:], unset, constants)


def _is_worth_a_probe(function: Any, is_unpacked: bool) -> bool:
    """A probe runs the function, so it is tried only on those that look the part."""
    if bindings.is_liger_kernel(function) or isinstance(function, type):
        return False
    code = bindings.reach(function)
    return (is_unpacked or not code.words.isdisjoint(_JOINS)) and not code.may_communicate


class _NormedHeads(NamedTuple):
    """The parts of a statement `name = self.norm(x)` or `name = self.norm(x).transpose(1, 2)`."""

    value: ast.expr
    norm: ast.expr
    x: ast.expr
    transposed: bool


def _norm_before(method: Method, earlier: list[ast.stmt], name: str) -> _NormedHeads | None:
    """The last earlier statement that mentions the name, if it assigns an RMS norm's result."""
    last = next((s for s in reversed(earlier) if mentions(s, name)), None)
    if not isinstance(last, ast.Assign) or assigned_name(last) != name:
        return None
    inner = last.value
    match inner:
        case ast.Call(ast.Attribute(normed, "transpose"), [ast.Constant(1), ast.Constant(2)], []):
            inner = normed
    match inner:
        case ast.Call(norm, [x], []) if is_rms_norm(method.resolve(norm)):
            return _NormedHeads(last.value, norm, x, inner is not last.value)
    return None


def _fuse_norms(method: Method, call: ast.Call, form: RotaryForm) -> bool:
    """Moves q's and k's norms into the rotary call, and returns whether it could.

    The statement must be `q, k = rotary(q, k, cos, sin)`. It overwrites q and k, so no later code
    can read their normalised values.
    """
    is_plain = form.rotation.pairs == "halves" and form.rotation.partial != "trailing"
    is_in_order = form.heads + form.tables == (0, 1, 2, 3) and not form.unset
    if not (is_plain and is_in_order) or form.layouts[0].heads_dim == 0:
        return False
    for block in method.blocks():
        for index, statement in enumerate(block):
            match statement, call.args:
                case ast.Assign([ast.Tuple([ast.Name(q), ast.Name(k)])], value), [
                    ast.Name(q_in),
                    ast.Name(k_in),
                    ast.Name(),
                    ast.Name(),
                ] if value is call and (q, k) == (q_in, k_in) and q != k:
                    of_q, of_k = (_norm_before(method, block[:index], name) for name in (q, k))
                    if of_q is None or of_k is None or of_q.transposed != of_k.transposed:
                        return False
                    for normed in (of_q, of_k):
                        method.replace(normed.value, normed.x)
                    rotary = (method.constant(form), call.func)
                    norms = (of_q.norm, of_k.norm, ast.Constant(of_q.transposed))
                    arguments = (*rotary, *norms, *call.args)
                    fused = method.call(norm_then_rotate, *arguments, keywords=call.keywords)
                    method.replace(call, fused)
                    return True
    return False


def _rebinds_heads(method: Method, call: ast.Call, form: RotaryForm) -> bool:
    """Whether it is `q, k = rotary(q, k, ...)`, after which no name shows an edit in place."""
    given: dict[Any, ast.expr] = dict(enumerate(call.args))
    given |= {keyword.arg: keyword.value for keyword in call.keywords}
    targets = [x for s in method.nodes(ast.Assign) if s.value is call for x in s.targets]
    heads = [given.get(place) for place in form.heads]
    return all(
        isinstance(x, ast.Name) and any(mentions(to, x.id, ast.Store) for to in targets)
        for x in heads
    )


def _rewrite(plan: Plan, method: Method, call: ast.Call, is_unpacked: bool) -> bool:
    """Replaces the call if it is of a rotary function, and returns whether it was."""
    function = method.resolve(call.func)
    readings = list(_readings(function, call))
    if not readings or not plan.probe_once(_is_worth_a_probe, function, is_unpacked):
        return False
    form = next(filter(None, (plan.probe_once(find_form, function, r) for r in readings)), None)
    if form is None or (form.writes_to_input and not _rebinds_heads(method, call, form)):
        return False
    # transformers' attention takes heads in any order, and is spared the copy.
    makes_contiguous = form.makes_contiguous and bindings.is_foreign(method.function)
    form = form._replace(makes_contiguous=makes_contiguous)
    if plan.options["norms"] and _fuse_norms(method, call, form):
        plan.report_replaced("rotary", "qk_norm_rope")
        return True
    arguments = (method.constant(form), call.func, *call.args)
    method.replace(call, method.call(rotate, *arguments, keywords=call.keywords))
    of_two = "llama4_rope" if form.rotation.table_layout == "complex" else "rope"
    plan.report_replaced("rotary", of_two if len(form.heads) == 2 else "rope_single")
    return True


def add_to(plan: Plan) -> None:
    method = plan.method("forward")
    if method is None:
        return
    unpacked = [s.value for s in method.nodes(ast.Assign) if isinstance(s.targets[0], ast.Tuple)]
    for call in method.nodes(ast.Call):
        if not isinstance(call.func, ast.Name) or not callable(method.resolve(call.func)):
            continue
        name = call.func.id
        replaced = _rewrite(plan, method, call, call in unpacked)
        if not replaced and ("rotary" in name or "rope" in name):
            reason = f"{name}, as it is called, is none of the rotary ops"
            if bindings.is_liger_kernel(function := method.resolve(call.func)):
                reason = bindings.replaced(name, function)
            plan.report_left("rotary", reason)
