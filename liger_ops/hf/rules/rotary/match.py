"""Recognises rotary functions by probing them, and finds the per-head norms that come before."""

import ast
import itertools
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_library_defs import rotary as definitions

from ...engine import bindings, probe
from ...engine.plan import Plan
from ...engine.source import Method, assigned_name, mentions
from ..norms.match import is_rms_norm
from .runtime import RotaryForm, norm_then_rotate, rotate, rotate_with


def _samples(form: RotaryForm, rotary_dim: int, head_size: int) -> list[Tensor]:
    """Random q, k and tables in the form's layout."""
    tokens = (5,) if form.heads_dim == 0 else (2, 5)
    q, k = (probe.sample(*tokens, heads, head_size) * 100 for heads in (4, 3))
    if form.heads_dim == 1:
        q, k = q.transpose(1, 2), k.transpose(1, 2)
    if form.table_layout == "complex":
        return [q, k, probe.sample(*tokens, rotary_dim // 2, dtype=torch.complex64)]
    width = rotary_dim // 2 if form.table_layout == "pair" else rotary_dim
    return [q, k, probe.sample(*tokens, width), probe.sample(*tokens, width)]


def _reference(form: RotaryForm) -> Any:
    return partial(rotate_with, form, definitions.rope_reference, definitions.llama4_reference)


def _recognise(function: Any, table_count: int, keywords: tuple[Any, ...]) -> RotaryForm | None:
    """Tries each layout in turn, and then finds out what else the function accepts."""
    stock, code = partial(function, **dict(keywords)), bindings.reach(function)
    if not code.is_pure:
        return None
    layouts = itertools.product((1, 2, 0), (False, True), ("channel", "pair", "first half"))
    with probe.probing():
        for layout in layouts if table_count == 2 else [(2, True, "complex")]:
            form = RotaryForm(function, code.key, keywords, *layout)
            ours = _reference(form)
            if all(probe.agree(stock, ours, *_samples(form, size, size)) for size in (12, 128)):
                q, k, *tables = _samples(form, 12, 12)
                in_bf16 = probe.attempt(stock, q.bfloat16(), k.bfloat16(), *tables)
                unbatched = form._replace(heads_dim=0)
                unbatched_inputs = _samples(unbatched, 12, 12)
                return form._replace(
                    allows_unbatched=form.heads_dim == 2
                    and form.table_layout != "complex"
                    and probe.agree(stock, _reference(unbatched), *unbatched_inputs),
                    allows_partial=probe.agree(stock, ours, *_samples(form, 8, 20)),
                    keeps_dtype=bool(in_bf16 and in_bf16[0].dtype == torch.bfloat16),
                )
    return None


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
    if form.interleaved or form.heads_dim == 0:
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
                    method.replace(call, method.call(norm_then_rotate, *rotary, *norms, *call.args))
                    return True
    return False


def _rewrite(plan: Plan, method: Method, call: ast.Call) -> bool:
    """Replaces the call if it is of a rotary function, and returns whether it was."""
    keywords = [(k.arg, k.value.value) for k in call.keywords if isinstance(k.value, ast.Constant)]
    if len(call.args) not in (3, 4) or len(keywords) != len(call.keywords):
        return False
    function, table_count = method.resolve(call.func), len(call.args) - 2
    if bindings.is_liger_kernel(function):
        return False
    form = plan.probe_once(_recognise, function, table_count, tuple(keywords))
    if form is None:
        return False
    form = form._replace(eager_only=plan.options["compile"])
    if plan.options["norms"] and _fuse_norms(method, call, form):
        plan.report_replaced("rotary", "qk_norm_rope")
    else:
        method.replace(call, method.call(rotate, method.constant(form), call.func, *call.args))
        plan.report_replaced("rotary", "llama4_rope" if form.table_layout == "complex" else "rope")
    return True


def add_to(plan: Plan) -> None:
    method = plan.method("forward")
    if method is None:
        return
    # A probe runs the function, so it is tried only on calls whose result is unpacked.
    unpacked = [s.value for s in method.nodes(ast.Assign) if isinstance(s.targets[0], ast.Tuple)]
    for call in method.nodes(ast.Call):
        if not isinstance(call.func, ast.Name) or not callable(method.resolve(call.func)):
            continue
        name = call.func.id
        replaced = call in unpacked and _rewrite(plan, method, call)
        if not replaced and ("rotary" in name or "rope" in name):
            reason = f"{name}, as it is called, is none of the rotary ops"
            if bindings.is_liger_kernel(function := method.resolve(call.func)):
                reason = bindings.replaced(name, function)
            plan.report_left("rotary", reason)
