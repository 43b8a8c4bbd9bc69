"""Recognises rotary functions by probing them, and fuses the per-head norms that come before."""

import ast
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_library_defs import rotary as definitions
from torch_library_defs.core.precision import autocasting

from .. import functional
from . import guards, norms, probe
from .plan import Plan
from .source import Method, assigned_name, mentions


class RotaryForm(NamedTuple):
    function: Callable[..., Any]
    # The constant keyword arguments of the call.
    keywords: tuple[tuple[str, Any], ...]
    # 1 for [B, H, S, D], 2 for [B, S, H, D], and 0 for a vision tower's [S, H, D].
    heads_dim: int
    interleaved: bool
    # A column for each "channel", for each "pair", for each pair and then as many unused ("first
    # half"), or one "complex" table.
    tables: str
    # Whether tables narrower than a head leave the other channels as they are.
    partial: bool = False
    # Whether the results keep q's and k's dtype when the tables are wider.
    casts_back: bool = False
    # Whether a function for [B, S, H, D] takes [S, H, D] too, as broadcasting lets most do.
    any_rank: bool = False
    # Whether Inductor gets the stock code. Layers that are compiled one by one wait for the host,
    # where its kernels cost less than a call of ours.
    eager_only: bool = False


def _heads_dim(form: RotaryForm, q: Tensor) -> int:
    return 0 if form.any_rank and q.dim() == 3 else form.heads_dim


def _per_channel(form: RotaryForm, table: Tensor) -> Tensor:
    if form.tables == "channel":
        return table
    if form.tables == "first half":
        table = table[..., : table.shape[-1] // 2]
    if form.interleaved:
        return torch.stack((table, table), -1).flatten(-2)
    return torch.cat((table, table), -1)


def _rotate(
    form: RotaryForm, rope: Any, llama4_rope: Any, q: Tensor, k: Tensor, *tables: Tensor
) -> tuple[Tensor, Tensor]:
    if form.tables == "complex":
        return llama4_rope(q, k, *tables)
    cos, sin = _per_channel(form, tables[0]), _per_channel(form, tables[1])
    if _heads_dim(form, q) == 0:
        q, k = rope(q[None], k[None], cos, sin, 2, form.interleaved)
        return q[0], k[0]
    return rope(q, k, cos, sin, form.heads_dim, form.interleaved)


def _samples(form: RotaryForm, turning: int, head_size: int) -> list[Tensor]:
    tokens = (5,) if form.heads_dim == 0 else (2, 5)
    q, k = (probe.sample(*tokens, heads, head_size) * 100 for heads in (4, 3))
    if form.heads_dim == 1:
        q, k = q.transpose(1, 2), k.transpose(1, 2)
    if form.tables == "complex":
        return [q, k, probe.sample(*tokens, turning // 2, dtype=torch.complex64)]
    width = turning // 2 if form.tables == "pair" else turning
    return [q, k, probe.sample(*tokens, width), probe.sample(*tokens, width)]


def _recognise(function: Any, tables: int, keywords: tuple[Any, ...]) -> RotaryForm | None:
    # Not cached: what a function computes changes when a global that it calls is rebound.
    stock = partial(function, **dict(keywords))
    layouts = itertools.product((1, 2, 0), (False, True), ("channel", "pair", "first half"))
    with probe.probing():
        for layout in layouts if tables == 2 else [(2, True, "complex")]:
            form = RotaryForm(function, keywords, *layout)
            ours = partial(_rotate, form, definitions.rope_reference, definitions.llama4_reference)
            if all(probe.agree(stock, ours, *_samples(form, size, size)) for size in (12, 128)):
                q, k, *rest = _samples(form, 12, 12)
                narrow = probe.attempt(stock, q.bfloat16(), k.bfloat16(), *rest) or (q,)
                unbatched = _samples(form._replace(heads_dim=0), 12, 12)
                as_vision = partial(
                    _rotate, form._replace(heads_dim=0), definitions.rope_reference, None
                )
                return form._replace(
                    any_rank=form.heads_dim == 2 and probe.agree(stock, as_vision, *unbatched),
                    partial=probe.agree(stock, ours, *_samples(form, 8, 20)),
                    casts_back=narrow[0].dtype == torch.bfloat16,
                )
    return None


def _fits(form: RotaryForm, function: Any, q: Any, k: Any, tables: tuple[Any, ...]) -> bool:
    """Whether this call is one that the probe speaks for."""
    table = tables[0]
    if form.eager_only and guards.compiling():
        return False
    if function is not form.function or not guards.ordinary(q, k) or type(table) is not Tensor:
        return False
    heads_dim = _heads_dim(form, q)
    rank = 3 if heads_dim == 0 else 4
    if q.dim() != rank or k.dim() != rank or table.dim() != rank - 1:
        return False
    turning = table.shape[-1] * (2 if form.tables in ("pair", "complex") else 1)
    seq_dim = (0, 2, 1)[heads_dim]
    if turning != q.shape[-1] and not (form.partial and turning < q.shape[-1]):
        return False
    if k.shape[-1] != q.shape[-1] or not table.shape[-2] == q.shape[seq_dim] == k.shape[seq_dim]:
        return False
    # Under autocast the stock code's fp32 results go on to be rounded by attention.
    return form.casts_back or q.dtype == k.dtype == table.dtype or autocasting(q)


def rotate(form: RotaryForm, function: Any, q: Any, k: Any, *tables: Any) -> Any:
    if _fits(form, function, q, k, tables):
        return _rotate(form, functional.rope, functional.llama4_rope, q, k, *tables)
    return function(q, k, *tables, **dict(form.keywords))


def norm_then_rotate(
    form: RotaryForm,
    function: Any,
    q_norm: Any,
    k_norm: Any,
    transposed: bool,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
) -> Any:
    """With `transposed`, q and k swap dimensions 1 and 2 between their norms and the rotation."""
    q_arguments, k_arguments = (
        norms.fusable_arguments(q_norm, q),
        norms.fusable_arguments(k_norm, k),
    )
    heads = (q.transpose(1, 2), k.transpose(1, 2)) if transposed else (q, k)
    if (
        q_arguments is not None
        and k_arguments is not None
        and q_arguments[1:] == k_arguments[1:]
        and q.dim() == 4
        and _fits(form, function, heads[0], heads[1], (cos, sin))
    ):
        cos, sin = _per_channel(form, cos), _per_channel(form, sin)
        weights, (eps, offset, mode) = (q_arguments[0], k_arguments[0]), q_arguments[1:]
        return functional.qk_norm_rope(
            *heads, *weights, cos, sin, eps, offset, mode, form.heads_dim
        )
    q, k = q_norm(q), k_norm(k)
    if transposed:
        q, k = q.transpose(1, 2), k.transpose(1, 2)
    return rotate(form, function, q, k, cos, sin)


def _norm_before(method: Method, earlier: list[ast.stmt], name: str) -> tuple[Any, ...] | None:
    """If the last mention of the name is `name = self.norm(x)`, perhaps with `.transpose(1, 2)`:
    the value, the norm, x, and whether it is transposed."""
    last = next((s for s in reversed(earlier) if mentions(s, name)), None)
    if not isinstance(last, ast.Assign) or assigned_name(last) != name:
        return None
    inner = last.value
    match inner:
        case ast.Call(ast.Attribute(normed, "transpose"), [ast.Constant(1), ast.Constant(2)], []):
            inner = normed
    match inner:
        case ast.Call(norm, [x], []):
            form = norms.recognise(method.resolve(norm))
            if form is not None and not form.centred:
                return last.value, norm, x, inner is not last.value
    return None


def _fuse_norms(method: Method, call: ast.Call, form: RotaryForm) -> bool:
    """For `q, k = rotary(q, k, cos, sin)`, which leaves the normalised q and k to nobody else."""
    if form.interleaved or form.heads_dim == 0:
        return False
    for block in method.blocks():
        for at, statement in enumerate(block):
            match statement, call.args:
                case ast.Assign([ast.Tuple([ast.Name(q), ast.Name(k)])], value), [
                    ast.Name(q_in),
                    ast.Name(k_in),
                    ast.Name(),
                    ast.Name(),
                ] if value is call and (q, k) == (q_in, k_in) and q != k:
                    of_q, of_k = (_norm_before(method, block[:at], name) for name in (q, k))
                    if of_q is None or of_k is None or of_q[3] != of_k[3]:
                        return False
                    for normed, _, x, _ in (of_q, of_k):
                        method.replace(normed, x)
                    first = (
                        method.constant(form),
                        call.func,
                        of_q[1],
                        of_k[1],
                        ast.Constant(of_q[3]),
                    )
                    method.replace(call, method.call(norm_then_rotate, *first, *call.args))
                    return True
    return False


def _rewrite(plan: Plan, method: Method, call: ast.Call) -> bool:
    keywords = [(k.arg, k.value.value) for k in call.keywords if isinstance(k.value, ast.Constant)]
    if len(call.args) not in (3, 4) or len(keywords) != len(call.keywords):
        return False
    function = method.resolve(call.func)
    form = _recognise(function, len(call.args) - 2, tuple(keywords))
    if form is None:
        return False
    form = form._replace(eager_only=plan.options["compile"])
    if plan.options["norms"] and _fuse_norms(method, call, form):
        plan.replaced("rotary", "qk_norm_rope")
    else:
        method.replace(call, method.call(rotate, method.constant(form), call.func, *call.args))
        plan.replaced("rotary", "llama4_rope" if form.tables == "complex" else "rope")
    return True


def add_to(plan: Plan) -> None:
    method = plan.method("forward")
    if method is None:
        return
    # Only what returns a pair is probed: a probe runs the function.
    pairs = [s.value for s in method.nodes(ast.Assign) if isinstance(s.targets[0], ast.Tuple)]
    for call in method.nodes(ast.Call):
        if not isinstance(call.func, ast.Name) or not callable(method.resolve(call.func)):
            continue
        name = call.func.id
        if not (call in pairs and _rewrite(plan, method, call)) and (
            "rotary" in name or "rope" in name
        ):
            plan.left("rotary", f"{name}, as it is called, is none of the rotary ops")
