"""What an edited method calls in place of its rotary function, and of the norms before it."""

from typing import Any

import torch
from torch import Tensor

from liger_ops import functional
from torch_library_defs.core.precision import autocasting

from ...engine import bindings, fallback, guards
from ..cuda_graphs.backend import traces_for_the_host
from ..norms.runtime import fusable_arguments
from .form import (
    Layout,
    RotaryForm,
    RotaryOps,
    by_token,
    cos_and_sin,
    rotary_dim,
    rotate_with,
    seq_dim,
)

_NOT_AS_PROBED = "its tables do not have the layout that was probed; pass rotary=False"


def _fits(layout: Layout, heads: list[Tensor], table: Tensor) -> bool:
    q, k, seq = heads[0], heads[-1], seq_dim(layout)
    rank = 3 if layout.heads_dim == 0 else 4
    if q.dim() != rank or k.dim() != rank or table.dim() != layout.table_rank:
        return False
    if layout.table_rank == 4 and table.shape[layout.heads_dim] != 1:
        return False
    table = by_token(layout, table, q)
    if table.dim() == 3 and table.shape[0] != 1 and table.shape[0] != q.shape[0]:
        return False
    return k.shape[0] == q.shape[0] and table.shape[-2] == q.shape[seq] == k.shape[seq]


def _are_tables_for(form: RotaryForm, tables: list[Any], heads: list[Tensor]) -> bool:
    """Whether their types and widths are as probed."""
    first, last = tables[0], tables[-1]
    if type(first) is not Tensor or type(last) is not Tensor or first.shape != last.shape:
        return False
    if not (first.is_complex() if len(tables) == 1 else guards.plain_floats(*tables)):
        return False
    width, head_size = rotary_dim(form.rotation, first), heads[0].shape[-1]
    is_partial = form.rotation.partial is not None and width < head_size
    return (width == head_size or is_partial) and heads[-1].shape[-1] == head_size


def _keeps_dtype(form: RotaryForm, x: Tensor, table: Tensor) -> bool:
    if form.result_dtype == "other":
        return x.dtype is torch.float32 and table.dtype in (torch.float32, torch.complex64)
    return form.result_dtype == "heads" or torch.promote_types(x.dtype, table.dtype) is x.dtype


def _in_stock_order(form: RotaryForm, turned: Any) -> Any:
    if not form.makes_contiguous:
        return turned
    if isinstance(turned, Tensor):
        return turned.contiguous()
    return turned[0].contiguous(), turned[1].contiguous()


def _layout(form: RotaryForm, function: Any, heads: list[Any], tables: list[Any]) -> Layout | str:
    """The layout of a call that is like those that were probed, or why the op cannot take it."""
    if function is not form.function:
        return fallback.replaced("the rotary function", function, "call patch again")
    # The `kernels` package turns rotary functions into modules.
    if isinstance(function, torch.nn.Module) and not guards.can_bypass(function):
        return fallback.hooked("the rotary function", function)
    if not guards.plain_floats(*heads):
        return fallback.unsupported(*heads)
    q, k, table = heads[0], heads[-1], tables[0]
    if q is None or k is None or not _are_tables_for(form, tables, heads):
        return _NOT_AS_PROBED
    # The op keeps q's dtype. Under autocast, attention rounds the stock fp32 results to it anyway.
    if not (all(_keeps_dtype(form, x, table) for x in heads) or autocasting(q)):
        if q.dtype == k.dtype == table.dtype:
            return "it returns another dtype than q's; cast its results back, or use autocast"
        return "q, k and the tables differ in dtype; use one dtype, or autocast"
    # A function that moves its tables to the heads' device has been probed on a single one.
    if table.device != q.device:
        return "its tables are on another device than q; move them"
    for layout in form.layouts:
        if _fits(layout, heads, table):
            return bindings.changed(form.code) or layout
    return _NOT_AS_PROBED


def _is_left_to_inductor() -> bool:
    return guards.compiling() and traces_for_the_host()


def _pick(places: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return [kwargs[place] if isinstance(place, str) else args[place] for place in places]


def rotate(form: RotaryForm, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_left_to_inductor():
        return function(*args, **kwargs)
    layout: Layout | str = "it got an argument that it was not probed with; pass rotary=False"
    is_complete = len(args) + len(kwargs) == form.argument_count
    if is_complete and all(value is None for value in _pick(form.unset, args, kwargs)):
        heads, tables = _pick(form.heads, args, kwargs), _pick(form.tables, args, kwargs)
        layout = _layout(form, function, heads, tables)
    if not isinstance(layout, str):
        ops = RotaryOps(functional.rope, functional.rope_single, functional.llama4_rope)
        return _in_stock_order(form, rotate_with(form.rotation, layout, ops, heads, tables))
    fallback.warn("rotary", layout)
    return function(*args, **kwargs)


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
    /,
    **constants: Any,
) -> Any:
    """With `transposed`, q and k swap dimensions 1 and 2 between their norms and the rotation."""
    q_arguments = k_arguments = None
    if not _is_left_to_inductor():
        q_arguments = fusable_arguments(q_norm, q, "rotary")
        k_arguments = fusable_arguments(k_norm, k, "rotary")
    if q_arguments is not None and k_arguments is not None:
        q_weight, *q_options = q_arguments
        k_weight, *k_options = k_arguments
        heads = [q.transpose(1, 2), k.transpose(1, 2)] if transposed else [q, k]
        layout = _layout(form, function, heads, [cos, sin])
        if q_options == k_options and q.dim() == 4 and not isinstance(layout, str):
            tables = cos_and_sin(form.rotation, [by_token(layout, t, heads[0]) for t in (cos, sin)])
            eps, offset, mode = q_options
            turned = functional.qk_norm_rope(
                heads[0], heads[1], q_weight, k_weight, *tables, eps, offset, mode, layout.heads_dim
            )
            return _in_stock_order(form, turned)
    q, k = q_norm(q), k_norm(k)
    if transposed:
        q, k = q.transpose(1, 2), k.transpose(1, 2)
    return rotate(form, function, q, k, cos, sin, **constants)
