"""The norms."""

import torch

from tests.support.inputs import BF16, F16, F32, F64
from tests.support.records.record import (
    WIDTHS,
    Bad,
    OddShape,
    OpRecord,
    as_integers,
    by_token,
    narrower,
    upcast,
)

RMS_OPTIONS = {"eps": (1e-6, 0.1), "offset": (0.0, 1.0), "casting_mode": ("llama", "gemma", "none")}
BAD_RMS = (Bad("x", as_integers, TypeError), Bad("weight", narrower), Bad("casting_mode", "qwen"))
# A row that a kernel holds whole, and one that is too wide for that.
FULL_TILES = (dict(width=2304), dict(width=20000))
# The cores of an H100, or the two that the slow interpreter plans for.
CORES = 132 if torch.cuda.is_available() else 2


def _normalize(x, eps):
    return x / torch.sqrt((x * x).mean(-1, keepdim=True) + eps)


def norm_weight(maker, width, present=True):
    return maker.param(width, mean=1.0, std=0.5) if present else None


def rms_norm(x, weight=None, eps=1e-6, offset=0.0, casting_mode="llama"):
    n = _normalize(upcast(x), eps)
    if weight is None:
        return n.to(x.dtype)
    if casting_mode == "gemma":
        return (n * (offset + upcast(weight))).to(x.dtype)
    y = n.to(x.dtype) * (offset + weight)
    return y if casting_mode == "llama" else y.to(x.dtype)


def _sample_rms_norm(maker, batch, seq, width, affine, **options):
    x = maker.activation(batch, seq, width, mean=0.25)
    return dict(x=x, weight=norm_weight(maker, width, affine), **options)


RMS_NORM = OpRecord(
    formula=rms_norm,
    build=_sample_rms_norm,
    options=dict(RMS_OPTIONS, width=WIDTHS, affine=(True,) * 4 + (False,)),
    per_token=("x",),
    bad=BAD_RMS,
    schemas="""
        rms_norm(Tensor x, Tensor? weight=None, float eps=1e-06, float offset=0.0,
            str casting_mode="llama") -> Tensor
        rms_norm_backward(Tensor grad, int needs, Tensor x, Tensor? weight=None, float eps=1e-06,
            float offset=0.0, str casting_mode="llama") -> (Tensor?, Tensor?)
    """,
    shardings=by_token("x"),
    odd_shapes=(
        OddShape(BF16, "unaligned", 3, 37, width=7),
        OddShape(BF16, "packed", 3, 7, width=1160, casting_mode="gemma", offset=1.0),
        OddShape(F16, "contiguous", 1, 5, width=20000),
        OddShape(BF16, "unaligned", 1, CORES + 3, width=12291),
        OddShape(F32, "shifted", 1, 3, width=65537),
    ),
    many_tiles=(dict(seq=300, width=80), dict(seq=7, width=20000)),
    # Rows of 3 are computed in float64.
    ahead_of_time=(dict(width=3), dict(width=24584), dict(width=65540)),
    full_tiles=FULL_TILES,
)


def fused_add_rms_norm(x, residual, weight=None, eps=1e-6, offset=0.0, casting_mode="llama"):
    h = x + residual
    return rms_norm(h, weight, eps, offset, casting_mode), h


def _sample_fused_add_rms_norm(maker, batch, seq, width, **options):
    arguments = _sample_rms_norm(maker, batch, seq, width, **options)
    return dict(arguments, residual=maker.param(batch, seq, width))


FUSED_ADD_RMS_NORM = OpRecord(
    formula=fused_add_rms_norm,
    build=_sample_fused_add_rms_norm,
    options=RMS_NORM.options,
    per_token=("x", "residual"),
    bad=(*BAD_RMS, Bad("residual", lambda r: r[:1])),
    schemas="""
        fused_add_rms_norm(Tensor x, Tensor residual, Tensor? weight=None, float eps=1e-06,
            float offset=0.0, str casting_mode="llama") -> (Tensor, Tensor)
        fused_add_rms_norm_backward(Tensor grad_y, Tensor? grad_h, int needs, Tensor h,
            Tensor? weight=None, float eps=1e-06, float offset=0.0, str casting_mode="llama")
            -> (Tensor?, Tensor?)
    """,
    shardings=by_token("x", "residual"),
    odd_shapes=(
        OddShape(F32, "contiguous", 3, 37, width=1, affine=False),
        OddShape(BF16, "contiguous", 3, 7, width=2520),
        OddShape(BF16, "shifted", 1, 5, width=20000),
        OddShape(F16, "packed", 1, 3, width=65537),
    ),
    many_tiles=(dict(seq=7, width=12291),),
    ahead_of_time=(dict(width=8192),),
    full_tiles=FULL_TILES,
    never_saves=("x", "residual"),
    saves_result=1,
)


def gated_rms_norm(
    x,
    gate,
    weight=None,
    eps=1e-6,
    activation="silu",
    gate_first=False,
    group_size=None,
    casting_mode="llama",
):
    factor = torch.sigmoid(upcast(gate)) * (upcast(gate) if activation == "silu" else 1)
    y = upcast(x) * factor if gate_first else upcast(x)
    y = torch.cat([_normalize(part, eps) for part in y.split(group_size or x.shape[-1], -1)], -1)
    dtype = x.dtype
    if weight is not None and casting_mode == "llama":
        y, dtype = y.to(dtype) * weight, torch.promote_types(dtype, weight.dtype)
    elif weight is not None:
        y = y * weight
    return (y if gate_first else y * factor).to(dtype)


def _sample_gated_rms_norm(maker, batch, seq, width, groups, **options):
    """With several groups, `width` is that of one."""
    arguments = _sample_rms_norm(maker, batch, seq, groups * width, **options)
    gate = maker.activation(batch, seq, groups * width, std=2.0)
    return dict(arguments, gate=gate, group_size=width if groups > 1 else None)


GATED_RMS_NORM = OpRecord(
    formula=gated_rms_norm,
    build=_sample_gated_rms_norm,
    options={
        "width": WIDTHS,
        "affine": RMS_NORM.options["affine"],
        "eps": RMS_OPTIONS["eps"],
        "activation": ("silu", "silu", "sigmoid"),
        "gate_first": (False, True),
        "groups": (1, 1, 3, 3),
        "casting_mode": RMS_OPTIONS["casting_mode"],
    },
    per_token=("x", "gate"),
    bad=(
        *BAD_RMS,
        Bad("gate", narrower),
        Bad("gate", as_integers, TypeError),
        Bad("activation", "gelu"),
        Bad("group_size", 0),
        Bad("group_size", 48),
    ),
    schemas="""
        gated_rms_norm(Tensor x, Tensor gate, Tensor? weight=None, float eps=1e-06,
            str activation="silu", bool gate_first=False, int? group_size=None,
            str casting_mode="llama") -> Tensor
        gated_rms_norm_backward(Tensor grad, int needs, Tensor x, Tensor gate, Tensor? weight=None,
            float eps=1e-06, str activation="silu", bool gate_first=False, int? group_size=None,
            str casting_mode="llama") -> (Tensor?, Tensor?, Tensor?)
    """,
    shardings=by_token("x", "gate"),
    odd_shapes=(
        OddShape(BF16, "unaligned", 3, 37, width=7, groups=5, activation="sigmoid"),
        OddShape(BF16, "packed", 3, 7, width=1160, groups=3, gate_first=True),
        OddShape(F16, "heads", 3, 37, width=80, groups=2, affine=False),
        OddShape(F32, "shifted", 1, 3, width=20001, groups=2, gate_first=True),
    ),
    # A simulated device has programs for two groups and some to spare, but not for seven.
    many_tiles=(
        dict(seq=150, width=80, groups=2),
        dict(seq=3, width=1160, groups=7, gate_first=True),
        dict(seq=3, width=20000, groups=2),
    ),
    ahead_of_time=(dict(width=8192, gate_first=True), dict(width=20000, groups=2)),
    full_tiles=tuple(
        dict(width=width, gate_first=first, groups=2)
        for width in (1024, 20000)
        for first in (False, True)
    ),
)


def layer_norm(x, weight=None, bias=None, eps=1e-5):
    wide = upcast(x)
    y = _normalize(wide - wide.mean(-1, keepdim=True), eps)
    if weight is not None:
        y = y * weight
    if bias is not None:
        y = y + bias
    return y.to(x.dtype)


def _sample_layer_norm(maker, batch, seq, width, affine, biased, **options):
    bias = maker.param(width) if biased else None
    return dict(_sample_rms_norm(maker, batch, seq, width, affine, **options), bias=bias)


LAYER_NORM = OpRecord(
    formula=layer_norm,
    build=_sample_layer_norm,
    options={
        "width": WIDTHS,
        "affine": (True, True, False),
        "biased": (True, False),
        "eps": (1e-5, 0.1),
    },
    per_token=("x",),
    bad=(Bad("x", as_integers, TypeError), Bad("weight", narrower), Bad("bias", lambda b: b[None])),
    schemas="""
        layer_norm(Tensor x, Tensor? weight=None, Tensor? bias=None, float eps=1e-05) -> Tensor
        layer_norm_backward(Tensor grad, int needs, Tensor x, Tensor? weight=None,
            Tensor? bias=None, float eps=1e-05) -> (Tensor?, Tensor?, Tensor?)
    """,
    shardings=by_token("x"),
    odd_shapes=(
        OddShape(F64, "contiguous", 3, 37, width=33),
        OddShape(BF16, "unaligned", 3, 7, width=5121),
        OddShape(BF16, "contiguous", 3, 37, width=75),
        # This plan reads two rows ahead, so each program needs more than two.
        OddShape(BF16, "contiguous", 1, 2 * CORES + 3, width=12280),
        OddShape(BF16, "packed", 1, 5, width=20000),
        OddShape(F16, "contiguous", 1, 3, width=65537),
    ),
    many_tiles=(dict(seq=13, width=2304), dict(seq=7, width=12280), dict(seq=7, width=40001)),
    ahead_of_time=(dict(width=12288),),
    full_tiles=FULL_TILES,
)


def poly_norm(x, weight, bias, eps=1e-6):
    wide, weight = upcast(x), upcast(weight)
    terms = [w * _normalize(wide**power, eps) for w, power in zip(weight, (3, 2, 1), strict=True)]
    return (sum(terms) + upcast(bias).reshape(())).to(x.dtype)


def _sample_poly_norm(maker, batch, seq, width, bias_shape, **options):
    x = maker.activation(batch, seq, width, mean=0.25)
    weight = maker.param(3, mean=0.5, std=0.25)
    return dict(x=x, weight=weight, bias=maker.param(*bias_shape), **options)


POLY_NORM = OpRecord(
    formula=poly_norm,
    build=_sample_poly_norm,
    options={"width": WIDTHS, "bias_shape": ((1,), ()), "eps": (1e-6, 1e-6, 0.1)},
    per_token=("x",),
    bad=(
        Bad("x", as_integers, TypeError),
        Bad("weight", narrower),
        Bad("bias", lambda b: b.expand(2)),
    ),
    schemas="""
        poly_norm(Tensor x, Tensor weight, Tensor bias, float eps=1e-06) -> Tensor
        poly_norm_backward(Tensor grad, int needs, Tensor x, Tensor weight, Tensor bias,
            float eps=1e-06) -> (Tensor?, Tensor?, Tensor?)
    """,
    shardings=by_token("x"),
    odd_shapes=(
        OddShape(F16, "transposed", 3, 37, width=13),
        OddShape(BF16, "contiguous", 3, 7, width=1153),
        OddShape(F32, "unaligned", 1, 5, width=20000),
        OddShape(F32, "contiguous", 1, 3, width=65537),
    ),
    many_tiles=(dict(seq=7, width=5121),),
    full_tiles=FULL_TILES,
)
