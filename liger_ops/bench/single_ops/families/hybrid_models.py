"""The gated norm, and the activations and rotary forms of models that are not built like Llama."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import liger_ops
from liger_ops.bench.single_ops.formulas import EPS, Pair
from liger_ops.bench.single_ops.record import (
    HEADS,
    ROWS,
    Case,
    Maker,
    Op,
    Shape,
    passes,
    peer,
    q_and_k_elements,
)

# What Mamba 2's projection holds beside the gate and the input: B and C of 8 groups, and the steps.
_MAMBA_STATE_COLUMNS = 2 * 8 * 128 + 128
# The channels of DeepSeek V3's query heads and of its latent key that are not rotated.
_PLAIN_QUERY_CHANNELS, _PLAIN_KEY_CHANNELS = 128, 512


def _normalized(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS)


def _gate_after(activation: str) -> Op:
    """As in Qwen3.5, or with a sigmoid in Kimi Linear."""
    activate = getattr(F, activation)

    def inputs(make: Maker, shape: Shape) -> list[Any]:
        return [make.leaf(*shape), make.leaf(*shape), make.norm_weight(shape[1])]

    def eager(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        return (weight * _normalized(x.float()).to(x.dtype) * activate(gate.float())).to(x.dtype)

    def aten(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, EPS) * activate(gate)

    options: dict[str, Any] = {"eps": EPS, "activation": activation}
    ours = partial(liger_ops.gated_rms_norm, **options)
    return Op(ROWS, inputs, eager, passes(forward=3, backward=5), aten=aten, ours=ours)


def _mamba_inputs(make: Maker, shape: Shape) -> list[Any]:
    rows, width, group_size = shape
    gate = make.normal(rows, 2 * width + _MAMBA_STATE_COLUMNS)[:, :width].requires_grad_()
    return [make.leaf(rows, width), gate, make.norm_weight(width), group_size]


def _mamba_norm(x: Tensor, gate: Tensor, weight: Tensor, group_size: int) -> Tensor:
    groups = (x.float() * F.silu(gate.float())).unflatten(-1, (-1, group_size))
    return weight * _normalized(groups).flatten(-2).to(x.dtype)


def _aten_mamba_norm(x: Tensor, gate: Tensor, weight: Tensor, group_size: int) -> Tensor:
    gated = x * F.silu(gate)
    if group_size == len(weight):
        return F.rms_norm(gated, (group_size,), weight, EPS)
    groups = gated.unflatten(-1, (-1, group_size))
    return weight * F.rms_norm(groups, (group_size,), None, EPS).flatten(-2)


def _our_mamba_norm(x: Tensor, gate: Tensor, weight: Tensor, group_size: int) -> Tensor:
    return liger_ops.gated_rms_norm(x, gate, weight, EPS, gate_first=True, group_size=group_size)


def _clamped_inputs(make: Maker, shape: Shape) -> list[Any]:
    gate_up = make.normal(*shape, std=3.0)
    # Values equal to the limit are common in 16 bits, and peers pick different subgradients there.
    return [gate_up.masked_fill_(gate_up.abs() == 7.0, 0.0).requires_grad_()]


def _clamped_swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up[..., ::2].clamp(max=7.0), gate_up[..., 1::2].clamp(-7.0, 7.0)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


def _rope_single_inputs(make: Maker, shape: Shape) -> list[Any]:
    _, length, _, size = shape
    return [make.leaf(*shape), *make.rotary_tables(1, length, size)]


def _rope_single(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos.unsqueeze(2) + torch.cat((-second, first), -1) * sin.unsqueeze(2)


def _deinterleave_inputs(make: Maker, shape: Shape) -> list[Any]:
    """q and k are the last channels of wider heads."""
    batch, length, q_heads, k_heads, size = shape
    q, k = (
        make.normal(batch, length, heads, plain + size)[..., plain:].transpose(1, 2)
        for heads, plain in ((q_heads, _PLAIN_QUERY_CHANNELS), (k_heads, _PLAIN_KEY_CHANNELS))
    )
    return [q.requires_grad_(), k.requires_grad_(), *make.rotary_tables(1, length, size)]


def _deinterleaving_rope(q: Tensor, k: Tensor, *tables: Tensor) -> Pair:
    cos, sin = (table.chunk(2, -1)[0].unsqueeze(1) for table in tables)

    def rotate(x: Tensor) -> Tensor:
        even, odd = x[..., ::2], x[..., 1::2]
        return torch.cat((even * cos - odd * sin, odd * cos + even * sin), -1)

    return rotate(q), rotate(k)


OPS = {
    "gated_rms_norm": _gate_after("silu"),
    "gated_rms_norm_sigmoid": _gate_after("sigmoid"),
    "gated_rms_norm_first": Op(
        "ROWSxWIDTHxGROUP_SIZE",
        _mamba_inputs,
        _mamba_norm,
        passes(forward=3, backward=5, elements=lambda shape: shape[0] * shape[1]),
        aten=_aten_mamba_norm,
        ours=_our_mamba_norm,
    ),
    "relu_squared": Op(
        ROWS,
        lambda make, shape: [make.leaf(*shape)],
        lambda x: F.relu(x).square(),
        passes(forward=2, backward=3),
        liger_kernel=peer("LigerReLUSquaredFunction"),
    ),
    "clamped_swiglu": Op(
        ROWS,
        _clamped_inputs,
        _clamped_swiglu,
        passes(forward=3, backward=5, elements=lambda shape: math.prod(shape) // 2),
        result_shape=lambda shape: (shape[0], shape[1] // 2),
    ),
    "glu": Op(
        ROWS,
        lambda make, shape: [make.leaf(*shape), make.leaf(*shape)],
        lambda gate, up: gate.sigmoid() * up,
        passes(forward=3, backward=5),
    ),
    "rope_single": Op(
        "BATCHxLENGTHxHEADSxHEAD_SIZE",
        _rope_single_inputs,
        _rope_single,
        passes(forward=2, backward=2),
        ours=partial(liger_ops.rope_single, unsqueeze_dim=2),
    ),
    "rope_deinterleave": Op(
        HEADS,
        _deinterleave_inputs,
        _deinterleaving_rope,
        passes(forward=2, backward=2, elements=q_and_k_elements),
        results=2,
        heads_first=True,
        ours=partial(liger_ops.rope, deinterleave=True),
    ),
}

# Mamba 2, Nemotron-H and Falcon-H1, as the width and the group size.
_MAMBA_NORMS = ((3072, 3072), (4096, 512), (5120, 5120), (8192, 1024), (8192, 8192))

SUITES = {
    "hybrid": [
        Case("gated_rms_norm", (16384 * 32, 128)),
        Case("gated_rms_norm_sigmoid", (16384 * 32, 128)),
        *(Case("gated_rms_norm_first", (16384, *norm)) for norm in _MAMBA_NORMS),
        *(Case("relu_squared", (8192, width)) for width in (9216, 21504)),
        Case("clamped_swiglu", (32768, 5760)),
        Case("glu", (16384, 4096)),
        *(Case("rope_single", (4, 4096, *heads)) for heads in ((8, 256), (32, 256), (8, 512))),
        Case("rope_deinterleave", (4, 4096, 128, 1, 64)),
    ]
}
