"""The gated activations."""

import torch.nn.functional as F

from tests.support.inputs import BF16, F16, F32
from tests.support.records.record import (
    WIDTHS,
    Bad,
    OddShape,
    OpRecord,
    as_integers,
    by_token_or_column,
)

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
    """,
    shardings=by_token_or_column("gate", "up"),
    odd_shapes=(
        OddShape(F16, "contiguous", 3, 7, width=1160),
        OddShape(F32, "unaligned", 3, 7, width=7, approximate="none"),
    ),
    many_tiles=(dict(seq=13, width=1153),),
    full_tiles=(dict(width=4096, approximate="tanh"),),
)
