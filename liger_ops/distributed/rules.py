"""Rules for the norms, the gated activations, the rotary ops, attention and embedding."""

import math
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

import torch_library_defs as defs
from torch_library_defs.core.layout import memory_order
from torch_library_defs.core.op import as_tuple

from .split import Arguments, Axes, Split, decompose, leading, register


def _rowwise(
    names: tuple[str, ...], whole: int, likes: tuple[str, ...], op: Any, arguments: Arguments
) -> Any:
    """`names` have one shape, whose last `whole` dimensions cannot be split."""
    first = arguments[names[0]]
    axes = dict.fromkeys(names, leading(first, first.dim() - whole))
    split = Split(op.public_name, arguments, axes)
    found = as_tuple(op.overload(*split.locals().values()))
    results = tuple(split.like(key, local) for key, local in zip(likes, found, strict=True))
    return results if len(results) > 1 else results[0]


def _register_rowwise(op: Any, names: str, likes: str, whole: int = 1) -> None:
    register(op, partial(_rowwise, tuple(names.split()), whole, tuple(likes.split())))


_register_rowwise(defs.rms_norm.rms_norm, "x", "x")
_register_rowwise(defs.rms_norm.rms_norm_backward, "x grad", "x weight")
_register_rowwise(defs.rms_norm.fused_add_rms_norm, "residual x", "x x")
_register_rowwise(defs.rms_norm.fused_add_rms_norm_backward, "h grad_y grad_h", "h weight")
_register_rowwise(defs.layer_norm.layer_norm, "x", "x")
_register_rowwise(defs.layer_norm.layer_norm_backward, "x grad", "x weight bias")
_register_rowwise(defs.poly_norm.poly_norm, "x", "x")
_register_rowwise(defs.poly_norm.poly_norm_backward, "x grad", "x weight bias")
_register_rowwise(defs.gated.swiglu, "gate up", "gate", whole=0)
_register_rowwise(defs.gated.swiglu_backward, "gate up grad", "gate up", whole=0)
_register_rowwise(defs.gated.geglu, "gate up", "gate", whole=0)
_register_rowwise(defs.gated.geglu_backward, "gate up grad", "gate up", whole=0)


def _table_axes(table: Tensor, batch: int, seq: int) -> Axes:
    """A dimension that is broadcast, or is longer than the sequence, stays whole."""
    along_seq = "seq" if table.shape[-2] == seq else None
    if table.dim() == 2:
        return along_seq, None
    along_batch = "batch" if table.shape[-3] == batch else None
    return *(None,) * (table.dim() - 3), along_batch, along_seq, None


def _rotary(wrt: tuple[str, ...] | None, op: Any, arguments: Arguments) -> Any:
    heads_first = arguments.get("unsqueeze_dim", 2) == 1
    heads: Axes = (
        ("batch", "heads", "seq", None) if heads_first else ("batch", "seq", "heads", None)
    )
    batch, seq = (arguments["q"].shape[heads.index(axis)] for axis in ("batch", "seq"))
    axes = dict.fromkeys(("q", "k", "grad_q", "grad_k"), heads)
    for key in ("cos", "sin", "freqs_cis"):
        if key in arguments:
            axes[key] = _table_axes(arguments[key], batch, seq)
    split = Split(op.public_name, arguments, axes)
    local, table = split.locals(), arguments.get("freqs_cis")
    # llama4_rope reads a long table from its first row, which must be this shard's.
    skips = "seq" in split.chosen and table is not None and table.dim() == 2
    start = split.start("seq", seq) if skips and local["freqs_cis"].shape[0] > seq else 0
    if start:
        local["freqs_cis"] = local["freqs_cis"][start:]
    found = dict(zip(wrt or ("q", "k"), op.overload(*local.values()), strict=True))
    if start and found.get("freqs_cis") is not None:
        found["freqs_cis"] = F.pad(found["freqs_cis"], (0, 0, start, 0))
    orders = {key: memory_order(arguments[key].shape, arguments[key].stride()) for key in "qk"}
    return tuple(split.gradient(key, part, order=orders.get(key)) for key, part in found.items())


def _register_rotary(forward: Any, backward: Any, *others: str) -> None:
    register(forward, partial(_rotary, None))
    register(backward, partial(_rotary, ("q", "k", *others)))


_register_rotary(defs.rotary.rope, defs.rotary.rope_backward, "cos", "sin")
_register_rotary(defs.rotary.llama4_rope, defs.rotary.llama4_rope_backward, "freqs_cis")
_register_rotary(defs.rotary.qwen2vl_mrope, defs.rotary.qwen2vl_mrope_backward, "cos", "sin")
_register_rotary(
    defs.qk_norm_rope.qk_norm_rope,
    defs.qk_norm_rope.qk_norm_rope_backward,
    *("q_weight", "k_weight", "cos", "sin"),
)


def _split_heads(op: Any, arguments: Arguments) -> Split:
    heads: Axes = (None, "heads", None)
    axes = dict.fromkeys(("q", "k", "v", "grad", "out"), heads)
    split = Split(op.public_name, arguments, {**axes, "sinks": ("heads",), "lse": ("heads", None)})
    # A rank's query heads must be whole groups, those of its own key heads.
    query_heads, key_heads = (arguments[key].shape[1] for key in "qk")
    shards = math.prod(split.mesh.size(dim) for dim, axis in enumerate(split.chosen) if axis)
    whole_groups = query_heads == key_heads or key_heads % shards == 0
    return split if whole_groups else Split(op.public_name, arguments, {})


def _attention(op: Any, arguments: Arguments) -> Any:
    split = _split_heads(op, arguments)
    out, lse = op.overload(*split.locals().values())
    tokens, heads, _ = arguments["q"].shape
    return split.like("q", out), split.result(lse, ("heads", None), (heads, tokens))


def _attention_backward(op: Any, arguments: Arguments) -> Any:
    split = _split_heads(op, arguments)
    found = op.overload(*split.locals().values())
    return tuple(map(split.gradient, ("q", "k", "v", "sinks"), found))


register(defs.attention.varlen_attention, decompose)
register(defs.attention.varlen_attention_forward, _attention)
register(defs.attention.varlen_attention_backward, _attention_backward)


def _embedding(op: Any, arguments: Arguments) -> Any:
    weight, indices = arguments["weight"], arguments["indices"]
    tokens = leading(indices, indices.dim())
    split = Split(op.public_name, arguments, {"weight": (None, "width"), "indices": tokens})
    rows = op.overload(*split.locals().values())
    return split.result(rows, (*tokens, "width"), (*indices.shape, weight.shape[1]))


def _embedding_backward(op: Any, arguments: Arguments) -> Any:
    grad, indices = arguments["grad"], arguments["indices"]
    tokens = leading(indices, indices.dim())
    split = Split(op.public_name, arguments, {"grad": (*tokens, "width"), "indices": tokens})
    table = op.overload(*split.locals().values())
    return split.result(table, (None, "width"), (arguments["num_embeddings"], grad.shape[-1]))


register(defs.embedding.embedding, _embedding)
register(defs.embedding.embedding_backward, _embedding_backward)
