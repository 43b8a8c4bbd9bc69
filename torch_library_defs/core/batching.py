"""vmap rules, which keep `torch.vmap` on the kernels.

A mapped dimension joins the rows when only an op's per-row arguments have it. When a parameter has
it too, as in an ensemble, the op is called once for each index.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import embedding, gated, layer_norm, poly_norm, qk_norm_rope, rms_norm, rotary
from ..losses import cross_entropy, linear_cross_entropy
from .op import OPS, Op

_PER_ROW = {
    rms_norm.rms_norm: ("x",),
    rms_norm.fused_add_rms_norm: ("x", "residual"),
    layer_norm.layer_norm: ("x",),
    poly_norm.poly_norm: ("x",),
    gated.swiglu: ("gate", "up"),
    gated.geglu: ("gate", "up"),
    embedding.embedding: ("indices",),
    cross_entropy.cross_entropy_rows: ("logits", "target"),
    linear_cross_entropy.linear_cross_entropy_rows: ("x", "target"),
}
# These take exactly four dimensions, so the mapped one joins the batch. The value is the table.
_PER_SAMPLE = {
    rotary.rope: "cos",
    rotary.llama4_rope: "freqs_cis",
    rotary.qwen2vl_mrope: "cos",
    qk_norm_rope.qk_norm_rope: "cos",
}


def _mapped_first(value: Tensor, dim: int | None, size: int) -> Tensor:
    return value.expand(size, *value.shape) if dim is None else value.movedim(dim, 0)


def _each(function: Callable[..., Any], *results: Any) -> Any:
    """Applies the function across corresponding results, which may be None or in tuples."""
    if isinstance(results[0], tuple):
        return tuple(_each(function, *same) for same in zip(*results, strict=True))
    return None if results[0] is None else function(*results)


def _call(op: Op, size: int, dims: Sequence[Any], args: Sequence[Any]) -> Any:
    """The results, with the mapped dimension first."""
    named = dict(zip(op.argument_names, args, strict=True))
    mapped = {name: dim for name, dim in zip(named, dims, strict=False) if isinstance(dim, int)}
    joined = ("q", "k") if op in _PER_SAMPLE else _PER_ROW.get(op, ())
    if set(mapped) <= set(joined):
        first = {name: _mapped_first(named[name], mapped.get(name), size) for name in joined}
        if op in _PER_ROW:
            return op(*(named | first).values())
        table = named[_PER_SAMPLE[op]]
        if table.dim() == 2 or table.shape[-3] == 1:
            results = op(*(named | {name: x.flatten(0, 1) for name, x in first.items()}).values())
            return _each(lambda y: y.unflatten(0, first["q"].shape[:2]), results)
    if size == 0:
        shaped = {
            name: named[name].sum(dim, dtype=named[name].dtype) for name, dim in mapped.items()
        }
        return _each(lambda y: y.expand(0, *y.shape), op(*(named | shaped).values()))
    slices = zip(*(named[name].unbind(dim) for name, dim in mapped.items()), strict=True)
    calls = [op(*(named | dict(zip(mapped, one, strict=True))).values()) for one in slices]
    return _each(lambda *ys: torch.stack(ys), *calls)


def _register(op: Op) -> None:
    @op.definition.register_vmap
    def rule(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        results = _call(op, info.batch_size, dims, op.with_defaults(args))
        return results, _each(lambda _: 0, results)


def register_rules() -> None:
    for op in OPS:
        _register(op)
