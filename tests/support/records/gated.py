"""The activations of MLPs."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from tests.support.inputs import BF16, F16, F32
from tests.support.records.record import (
    WIDTHS,
    Bad,
    OddShape,
    OpRecord,
    as_integers,
    by_token,
    by_token_or_column,
    narrower,
)
from torch_library_defs import gated_linear

BAD = (Bad("gate", as_integers, TypeError), Bad("up", lambda up: up[:1]))


def _sample_gated(maker, batch, seq, width, **options):
    shape = (batch, seq, width)
    return dict(gate=maker.activation(*shape, std=2.0), up=maker.param(*shape), **options)


def swiglu(gate, up):
    return F.silu(gate) * up


SWIGLU = OpRecord(
    formula=swiglu,
    build=_sample_gated,
    options={"width": WIDTHS},
    per_token=("gate", "up"),
    bad=BAD,
    schemas="""
        swiglu(Tensor gate, Tensor up) -> Tensor
        swiglu_backward(Tensor grad, int needs, Tensor gate, Tensor up) -> (Tensor?, Tensor?)
        swiglu_linear(Tensor gate, Tensor up, Tensor weight, Tensor? bias) -> Tensor
        swiglu_linear_backward(Tensor grad, int needs, Tensor gate, Tensor up, Tensor weight,
            Tensor? bias) -> (Tensor?, Tensor?, Tensor?, Tensor?)
    """,
    shardings=by_token_or_column("gate", "up"),
    odd_shapes=(
        OddShape(BF16, "contiguous", 3, 7, width=1153),
        OddShape(BF16, "packed", 3, 7, width=2520),
    ),
)


def geglu(gate, up, approximate="tanh"):
    return F.gelu(gate, approximate=approximate) * up


GEGLU = OpRecord(
    formula=geglu,
    build=_sample_gated,
    options={"width": WIDTHS, "approximate": ("tanh", "none", "none")},
    per_token=("gate", "up"),
    bad=(*BAD, Bad("approximate", "sigmoid")),
    schemas="""
        geglu(Tensor gate, Tensor up, str approximate="tanh") -> Tensor
        geglu_backward(Tensor grad, int needs, Tensor gate, Tensor up, str approximate="tanh")
            -> (Tensor?, Tensor?)
        geglu_linear(Tensor gate, Tensor up, Tensor weight, Tensor? bias, str approximate) -> Tensor
        geglu_linear_backward(Tensor grad, int needs, Tensor gate, Tensor up, Tensor weight,
            Tensor? bias, str approximate) -> (Tensor?, Tensor?, Tensor?, Tensor?)
    """,
    shardings=by_token_or_column("gate", "up"),
    odd_shapes=(
        OddShape(F16, "contiguous", 3, 7, width=1160),
        OddShape(F32, "unaligned", 3, 7, width=7, approximate="none"),
    ),
    many_tiles=(dict(seq=13, width=1153),),
    full_tiles=(dict(width=4096, approximate="tanh"),),
)


def _sample_with_linear(maker, batch, seq, width, outputs, with_bias, **options):
    return dict(
        gate=maker.activation(batch, seq, width, std=2.0),
        up=maker.activation(batch, seq, width),
        weight=maker.activation(outputs, width, std=(width or 1) ** -0.5),
        bias=maker.activation(outputs) if with_bias else None,
        **options,
    )


def swiglu_linear(gate, up, weight, bias):
    return F.linear(swiglu(gate, up), weight, bias)


# This record and the next serve `patch`, and are not public.
SWIGLU_LINEAR = replace(
    SWIGLU,
    formula=swiglu_linear,
    build=_sample_with_linear,
    options={"width": WIDTHS, "outputs": (24, 11, 67), "with_bias": (True, False)},
    bad=(
        *BAD,
        Bad("up", lambda up: up.double(), TypeError),
        Bad("weight", narrower),
        Bad("weight", lambda weight: weight.double(), TypeError),
        Bad("bias", narrower),
    ),
    inner=lambda gate, up, weight, bias: gated_linear.swiglu_linear(gate, up, weight, bias),
    gemm=True,
)


def geglu_linear(gate, up, weight, bias, approximate):
    return F.linear(geglu(gate, up, approximate), weight, bias)


GEGLU_LINEAR = replace(
    SWIGLU_LINEAR,
    formula=geglu_linear,
    options={**SWIGLU_LINEAR.options, "approximate": GEGLU.options["approximate"]},
    bad=(*SWIGLU_LINEAR.bad, Bad("approximate", "silu")),
    inner=lambda gate, up, weight, bias, approximate: gated_linear.geglu_linear(
        gate, up, weight, bias, approximate
    ),
    odd_shapes=GEGLU.odd_shapes,
)


def glu(gate, up):
    return torch.sigmoid(gate) * up


GLU = OpRecord(
    formula=glu,
    build=_sample_gated,
    options={"width": WIDTHS},
    per_token=("gate", "up"),
    bad=BAD,
    schemas="""
        glu(Tensor gate, Tensor up) -> Tensor
        glu_backward(Tensor grad, int needs, Tensor gate, Tensor up) -> (Tensor?, Tensor?)
    """,
    shardings=by_token_or_column("gate", "up"),
)


def clamped_swiglu(gate_up, alpha=1.702, limit=7.0, up_offset=1.0, interleaved=True):
    gate, up = (
        gate_up.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else gate_up.tensor_split(2, -1)
    )
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (up + up_offset) * (gate * torch.sigmoid(gate * alpha))


def _sample_clamped_swiglu(maker, batch, seq, width, **options):
    return dict(gate_up=maker.activation(batch, seq, 2 * width, std=2.0), **options)


CLAMPED_SWIGLU = OpRecord(
    formula=clamped_swiglu,
    build=_sample_clamped_swiglu,
    options={
        "width": WIDTHS,
        "alpha": (1.702, 1.702, 1.0),
        "limit": (2.5, 7.0, None),
        "up_offset": (1.0, 1.0, 0.0),
        "interleaved": (True, False),
    },
    per_token=("gate_up",),
    bad=(Bad("gate_up", as_integers, TypeError), Bad("gate_up", narrower), Bad("limit", -1.0)),
    schemas="""
        clamped_swiglu(Tensor gate_up, float alpha=1.702, float? limit=7.0, float up_offset=1.0,
            bool interleaved=True) -> Tensor
        clamped_swiglu_backward(Tensor grad, int needs, Tensor gate_up, float alpha=1.702,
            float? limit=7.0, float up_offset=1.0, bool interleaved=True) -> Tensor?
    """,
    shardings=by_token("gate_up"),
    odd_shapes=(
        OddShape(BF16, "contiguous", 3, 7, width=1153),
        OddShape(F16, "packed", 3, 7, width=1160),
        OddShape(F32, "unaligned", 3, 7, width=7, interleaved=False),
    ),
    many_tiles=(dict(seq=7, width=2520), dict(seq=7, width=2520, interleaved=False)),
    full_tiles=(dict(width=4096), dict(width=4096, interleaved=False)),
)


def relu_squared(x):
    return F.relu(x) ** 2


RELU_SQUARED = OpRecord(
    formula=relu_squared,
    build=lambda maker, batch, seq, width: dict(x=maker.activation(batch, seq, width, std=2.0)),
    options={"width": WIDTHS},
    per_token=("x",),
    bad=(Bad("x", as_integers, TypeError),),
    schemas="""
        relu_squared(Tensor x) -> Tensor
        relu_squared_backward(Tensor grad, int needs, Tensor x) -> Tensor?
    """,
    shardings=by_token_or_column("x"),
)
