"""The rule that follows from an op's axes, and what the rotary ops and attention add to it."""

import math
from typing import Any

import torch.nn.functional as F

from torch_library_defs import attention, qk_norm_rope, rotary
from torch_library_defs.core.layout import memory_order
from torch_library_defs.core.op import Op

from .split import Split


def on_local_shards(op: Op, split: Split) -> Any:
    return split.results(op.overload(*split.locals().values()))


def _with_order_of_heads(split: Split, found: Any) -> Any:
    heads = {key: x for key, x in split.arguments.items() if key in ("q", "k", "x")}
    orders = {key: memory_order(x.shape, x.stride()) for key, x in heads.items()}
    return split.results(found, orders=orders)


def _rotary(op: Op, split: Split) -> Any:
    return _with_order_of_heads(split, op.overload(*split.locals().values()))


def _llama4_rope(op: Op, split: Split) -> Any:
    """It reads a table that is longer than the sequence from row 0, which must be this shard's."""
    local, seq = split.locals(), split.arguments["q"].shape[1]
    table = local["freqs_cis"]
    is_long = rotary.SEQUENCE in split.mesh_axes and table.dim() == 2 and table.shape[0] > seq
    start = split.start(rotary.SEQUENCE, seq) if is_long else 0
    if start:
        local["freqs_cis"] = table[start:]
    found = op.overload(*local.values())
    if start and op is rotary.llama4_rope_backward:
        grad_q, grad_k, grad_table = found
        found = grad_q, grad_k, None if grad_table is None else F.pad(grad_table, (0, 0, start, 0))
    return _with_order_of_heads(split, found)


def _attention(op: Op, split: Split) -> Any:
    """A rank's query heads must be whole groups: those of its own key heads."""
    query_heads, key_heads = (split.arguments[key].shape[1] for key in ("q", "k"))
    shards = math.prod(split.mesh.size(dim) for dim, axis in enumerate(split.mesh_axes) if axis)
    if query_heads != key_heads and key_heads % shards:
        split.gather_all()
    return on_local_shards(op, split)


RULES = {
    rotary.rope: _rotary,
    rotary.rope_backward: _rotary,
    rotary.rope_single: _rotary,
    rotary.rope_single_backward: _rotary,
    rotary.qwen2vl_mrope: _rotary,
    rotary.qwen2vl_mrope_backward: _rotary,
    qk_norm_rope.qk_norm_rope: _rotary,
    qk_norm_rope.qk_norm_rope_backward: _rotary,
    rotary.llama4_rope: _llama4_rope,
    rotary.llama4_rope_backward: _llama4_rope,
    attention.varlen_attention_forward: _attention,
    attention.varlen_attention_backward: _attention,
}
