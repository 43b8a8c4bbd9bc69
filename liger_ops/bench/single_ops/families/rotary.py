"""The rotary ops on q and k."""

from typing import Any

import torch
from torch import Tensor

from liger_ops.bench.single_ops import formulas
from liger_ops.bench.single_ops.formulas import EPS, Pair
from liger_ops.bench.single_ops.record import (
    HEADS,
    Case,
    Maker,
    Op,
    Shape,
    passes,
    peer,
    q_and_k_elements,
    scaled,
)


def _rope_inputs(make: Maker, shape: Shape) -> list[Any]:
    _, length, _, _, size = shape
    return [*make.q_and_k(shape), *make.rotary_tables(1, length, size)]


def _qk_norm_rope_inputs(make: Maker, shape: Shape) -> list[Any]:
    _, length, _, _, size = shape
    q, k = make.q_and_k(shape)
    q_weight, k_weight = make.norm_weight(size), make.norm_weight(size)
    return [q, k, q_weight, k_weight, *make.rotary_tables(1, length, size)]


def _mrope_inputs(make: Maker, shape: Shape) -> list[Any]:
    batch, length, _, _, size = shape
    spatial = 3 * size // 16  # Qwen2-VL's proportions: 16, 24, 24 for heads of 128
    sections = [size // 2 - 2 * spatial, spatial, spatial]
    return [*make.q_and_k(shape), *make.rotary_tables(3, batch, length, size), sections]


def _llama4_inputs(make: Maker, shape: Shape) -> list[Any]:
    batch, length, q_heads, k_heads, size = shape
    angles = make.angles(1, length, size // 2)
    q, k = (make.leaf(batch, length, heads, size) for heads in (q_heads, k_heads))
    return [q, k, torch.view_as_complex(torch.stack((angles.cos(), angles.sin()), dim=-1))]


_peer_rms_norm, _peer_rope = peer("liger_rms_norm", EPS), peer("liger_rope")


def _peer_qk_norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, *tables: Tensor
) -> Pair:
    """liger-kernel has no such op; this is what its patched Qwen3 runs."""
    q = _peer_rms_norm(q.transpose(1, 2), q_weight).transpose(1, 2)
    k = _peer_rms_norm(k.transpose(1, 2), k_weight).transpose(1, 2)
    return _peer_rope(q, k, *tables)


OPS = {
    "rope": Op(
        HEADS,
        _rope_inputs,
        formulas.rope,
        passes(forward=2, backward=2, elements=q_and_k_elements),
        results=2,
        heads_first=True,
        liger_kernel=_peer_rope,
    ),
    "qwen2vl_mrope": Op(
        HEADS,
        _mrope_inputs,
        formulas.qwen2vl_mrope,
        passes(forward=2, backward=2, elements=q_and_k_elements),
        results=2,
        heads_first=True,
        liger_kernel=peer("liger_qwen2vl_mrope"),
    ),
    "llama4_rope": Op(
        HEADS,
        _llama4_inputs,
        formulas.llama4_rope,
        passes(forward=2, backward=2, elements=q_and_k_elements),
        results=2,
        liger_kernel=peer("LigerLlama4RopeFunction"),
    ),
    "qk_norm_rope": Op(
        HEADS,
        _qk_norm_rope_inputs,
        formulas.qk_norm_rope,
        passes(forward=2, backward=3, elements=q_and_k_elements),
        results=2,
        heads_first=True,
        liger_kernel=_peer_qk_norm_rope,
    ),
}

# Query heads, key heads and head size.
_ODD_HEADS = (
    *((9, 3, 64), (14, 2, 64), (71, 1, 64), (16, 16, 72), (32, 32, 80), (32, 32, 96)),
    *((12, 2, 128), (28, 4, 128), (40, 10, 128), (32, 8, 160), (8, 1, 256)),
)
_MROPE_HEADS = ((28, 4, 96), (12, 2, 128), (16, 2, 128), (28, 4, 128))

SUITES = {
    "ops": [Case(op, (4, 4096, 32, 8, 128)) for op in ("rope", "qwen2vl_mrope", "llama4_rope")],
    "fused": [
        Case("qk_norm_rope", (4, 4096, *heads))
        for heads in ((32, 8, 128), (16, 8, 128), (8, 4, 256))
    ],
    "sweep": [
        *(Case(op, (4, 4096, *heads)) for op in ("rope", "qk_norm_rope") for heads in _ODD_HEADS),
        *(Case("qwen2vl_mrope", (4, 4096, *heads)) for heads in _MROPE_HEADS),
        *scaled("rope", (2, 4096, 32, 8, 128)),
    ],
}
