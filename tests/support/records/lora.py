"""LoRA. Here `width` is that of x. The two records that are not public serve `patch`."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from tests.support.inputs import BF16, F16, F32
from tests.support.records.record import (
    WIDTHS,
    Bad,
    OddShape,
    OpRecord,
    as_floats,
    as_integers,
    narrower,
)
from torch_library_defs.lora import linear, mlp
from torch_library_defs.lora.projection import SUFFIXES, Projection


def _with_adapter(base, x, lora_a, lora_b, scale, mask):
    """As peft adds an adapter, but in the wider of its dtype and x's."""
    dtype = torch.promote_types(x.dtype, lora_a.dtype)
    seen = (x if mask is None else x * mask).to(dtype)
    term = F.linear(F.linear(seen, lora_a.to(dtype)), lora_b.to(dtype)) * scale
    return (base + term).to(base.dtype)


def lora_linear(x, weight, lora_a, lora_b, scale, bias=None, dropout=0.0, mask=None):
    assert mask is not None or not dropout
    return _with_adapter(F.linear(x, weight, bias), x, lora_a, lora_b, scale / (1 - dropout), mask)


def _layer(maker, tokens, width, outputs, rank, with_bias, masked, wide_adapters):
    dtype = F32 if wide_adapters else maker.param_dtype
    return dict(
        weight=maker.activation(outputs, width, std=(width or 1) ** -0.5),
        lora_a=maker.place(maker.randn(rank, width) * (width or 1) ** -0.5, dtype),
        lora_b=maker.place(maker.randn(outputs, rank) * rank**-0.5, dtype),
        scale=0.75,
        bias=maker.activation(outputs) if with_bias else None,
        mask=maker.place(maker.randn(*tokens, width) > -0.7, torch.bool) if masked else None,
    )


def _sample_lora_linear(maker, batch, seq, width, outputs, masked, wide_adapters=False, **options):
    x, outputs = maker.activation(batch, seq, width), outputs if width else 0
    layer = _layer(
        maker, (batch, seq), width, outputs, masked=masked, wide_adapters=wide_adapters, **options
    )
    return dict(x=x, **layer, dropout=0.25 if masked else 0.0)


def _is_narrow(tensor, arguments):
    return tensor.shape == (*arguments["x"].shape[:-1], len(arguments["lora_a"]))


def _by_token(dim):
    return lambda arguments: {n: dim for n in ("x", "mask") if arguments.get(n) is not None}


_SLOTS = """
    Tensor x, bool rounds, Tensor lora_a, Tensor lora_b, float scale, Tensor? weight=None,
    Tensor? bias=None, Tensor? base=None, Tensor? mask=None,
    Tensor? lora_a_2=None, Tensor? lora_b_2=None, float scale_2=1.0, Tensor? weight_2=None,
    Tensor? bias_2=None, Tensor? base_2=None, Tensor? mask_2=None,
    Tensor? lora_a_3=None, Tensor? lora_b_3=None, float scale_3=1.0, Tensor? weight_3=None,
    Tensor? bias_3=None, Tensor? base_3=None, Tensor? mask_3=None"""
_GRADIENTS = f"({', '.join(['Tensor?'] * 13)})"
_OPTIONS = {
    "width": WIDTHS,
    "outputs": (24, 67, 11),
    "rank": (4, 16, 8, 1, 80, 40),
    "with_bias": (True, False, True),
    "masked": (True, False),
}

LORA_LINEAR = OpRecord(
    formula=lora_linear,
    build=_sample_lora_linear,
    options=_OPTIONS,
    per_token=("x", "mask"),
    bad=(
        Bad("x", as_integers, TypeError),
        Bad("weight", narrower),
        Bad("weight", lambda weight: weight.double(), TypeError),
        Bad("lora_a", narrower),
        Bad("lora_a", lambda a: a[:0]),
        Bad("lora_a", as_integers, TypeError),
        Bad("lora_b", lambda b: b.t()),
        Bad("bias", narrower),
        Bad("mask", as_floats, TypeError),
        Bad("mask", narrower),
        Bad("dropout", 1.5),
    ),
    schemas=f"""
        lora_linear(Tensor x, Tensor weight, Tensor lora_a, Tensor lora_b, float scale,
            Tensor? bias=None, float dropout=0.0, Tensor? mask=None) -> Tensor
        lora_projections({_SLOTS}) -> (Tensor, Tensor, Tensor?, Tensor?)
        lora_projections_backward(Tensor grad, Tensor? grad_2, Tensor? grad_3, int needs,
            Tensor narrow, {_SLOTS}) -> {_GRADIENTS}
        lora_mlp(str activation, {_SLOTS}) -> (Tensor, Tensor, Tensor, Tensor)
        lora_mlp_start(str activation, {_SLOTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)
        lora_mlp_finish(Tensor addend, Tensor narrow, Tensor gate, Tensor up, Tensor hidden,
            str activation, {_SLOTS}) -> Tensor
        lora_mlp_backward(Tensor grad, int needs, Tensor narrow, Tensor gate,
            Tensor up, str activation, {_SLOTS}) -> {_GRADIENTS}
    """,
    shardings={"batch": _by_token(0), "sequence": _by_token(1)},
    odd_shapes=(
        OddShape(BF16, "contiguous", 3, 47, width=1153, rank=40, wide_adapters=True),
        OddShape(BF16, "packed", 3, 7, width=72, masked=False, wide_adapters=True),
        OddShape(F16, "unaligned", 3, 7, width=7, rank=1),
    ),
    many_tiles=(dict(seq=390, width=200),),
    ahead_of_time=(dict(width=512, rank=64, wide_adapters=True),),
    gemm=True,
    uses_matrix_units=True,
    rounds_like="x",
    may_save=_is_narrow,
)


def slots_of(arguments):
    return [
        Projection(*(arguments.get(field + suffix) for field in Projection._fields))
        for suffix in SUFFIXES
        if f"lora_a{suffix}" in arguments
    ]


def _adapted(x, slot):
    base = F.linear(x, slot.weight, slot.bias) if slot.base is None else slot.base
    return _with_adapter(base, x, slot.lora_a, slot.lora_b, slot.scale, slot.mask)


def _in_slots(layers):
    pairs = zip(SUFFIXES, layers, strict=False)
    return {name + suffix: value for suffix, layer in pairs for name, value in layer.items()}


def _sample_projections(
    maker, batch, seq, width, outputs, rank, with_bias, masks, own_base, wide_adapters=False
):
    """`masks` has an entry for each projection, and `own_base` lists those with their own."""
    layers = []
    for at, masked in enumerate(masks):
        options = (rank + 8 * at, with_bias and at != 1, masked, wide_adapters)
        layers.append(_layer(maker, (batch, seq), width, outputs + 8 * at, *options))
        layers[-1]["scale"] += at
        if at in own_base:
            base = maker.activation(batch, seq, outputs + 8 * at)
            layers[-1].update(weight=None, bias=None, base=base)
    return dict(x=maker.activation(batch, seq, width), **_in_slots(layers))


def lora_projections(x, **arguments):
    return tuple(_adapted(x, slot) for slot in slots_of(arguments))


_SHARED = {name: values for name, values in _OPTIONS.items() if name != "masked"}
_PLAIN, _MASKED = (False,) * 3, (True,) * 3
LORA_PROJECTIONS = replace(
    LORA_LINEAR,
    formula=lora_projections,
    build=_sample_projections,
    options={
        **_SHARED,
        "masks": (_PLAIN, _MASKED, (False, False), (True, False), (False,), _PLAIN),
        "own_base": ((1,), (), (), (0, 1, 2), (0,)),
    },
    inner=lambda x, **arguments: tuple(linear.project(x, slots_of(arguments))),
    odd_shapes=(OddShape(BF16, "unaligned", 3, 47, width=70, masks=_MASKED),),
    ahead_of_time=(),
)


def _sample_mlp(
    maker, batch, seq, width, outputs, rank, with_bias, masks, activation, wide_adapters=False
):
    sizes = ((width, outputs), (width, outputs), (outputs, width))
    layers = [
        _layer(maker, (batch, seq), *size, rank + 8 * at, with_bias, masked, wide_adapters)
        for at, (size, masked) in enumerate(zip(sizes, masks, strict=True))
    ]
    layers[1]["scale"] += 1
    return dict(x=maker.activation(batch, seq, width), activation=activation, **_in_slots(layers))


def lora_mlp(x, activation, **arguments):
    gate, up, down = slots_of(arguments)
    gate = _adapted(x, gate)
    gate = F.silu(gate) if activation == "silu" else F.gelu(gate, approximate=activation)
    return _adapted(gate * _adapted(x, up), down)


LORA_MLP = replace(
    LORA_LINEAR,
    formula=lora_mlp,
    build=_sample_mlp,
    options={
        **_SHARED,
        "masks": (_PLAIN, _MASKED, _PLAIN, (False, True, False), (False, False, True)),
        "activation": ("silu", "tanh", "none"),
    },
    inner=lambda x, activation, **arguments: mlp.gated_mlp(x, slots_of(arguments), activation),
    odd_shapes=(OddShape(BF16, "contiguous", 3, 47, width=72, outputs=131, rank=12),),
    ahead_of_time=(),
)
